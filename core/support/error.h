/* The message behind moonpool_last_error(). */
#pragma once

#include "moonpool.h"
#include "support/base.h"

enum { MP_ERROR_CHARS = 2048 };

/* Sets this thread's message, as UTF-8. The arguments may include the old one. */
MP_PRINTF(1) void mp_set_error(const char *format, ...);

#define MP_FAIL(code, ...) (mp_set_error(__VA_ARGS__), (code))
#define MP_MISUSE(...) MP_FAIL(MOONPOOL_ERROR_MISUSE, __VA_ARGS__)
#define MP_NO_HOST_MEMORY() MP_FAIL(MOONPOOL_ERROR_HOST_MEMORY, "out of host memory")

/* A size as PyTorch's messages give it, such as "1.50 GiB" or "1024.00 MiB". */
typedef struct {
  char text[32];
} mp_size_text;
mp_size_text mp_format_size(size_t bytes);
