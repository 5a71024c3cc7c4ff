/* Turning bytes into UTF-8, through the C library's iconv. */
#pragma once

#include <errno.h>
#include <iconv.h>

#include "support/base.h"

typedef struct {
  char *in, *out;
  size_t in_bytes, out_bytes; /* that are left */
  const char *first_invalid;
} mp_conversion;

/* Writes "?" for each code unit that is not valid. False if this machine's iconv cannot read the encoding.
 * It goes by way of code points, since glibc lets those past the end of Unicode through, and Python refuses them. */
static inline bool mp_convert_to_utf8(mp_conversion *c, const char *encoding, size_t unit_bytes) {
  iconv_t none = (iconv_t)-1; /* NOLINT(performance-no-int-to-ptr) */
  iconv_t decoder = iconv_open("WCHAR_T", encoding), encoder = iconv_open("UTF-8", "WCHAR_T");
  while (c->in_bytes && decoder != none && encoder != none) {
    wchar_t points[512];
    char *start = (char *)points, *end = start;
    size_t bytes = sizeof points - sizeof *points;
    bool invalid = iconv(decoder, &c->in, &c->in_bytes, &end, &bytes) == (size_t)-1 && errno != E2BIG;
    size_t count = (size_t)(end - start) / sizeof *points;
    for (size_t i = 0; i < count; i++) points[i] = points[i] > 0x10FFFF ? '?' : points[i];
    if (invalid) {
      size_t skipped = mp_min(unit_bytes, c->in_bytes);
      if (!c->first_invalid) c->first_invalid = c->in;
      points[count++] = '?', c->in += skipped, c->in_bytes -= skipped;
    }
    bytes = count * sizeof *points;
    iconv(encoder, &start, &bytes, &c->out, &c->out_bytes);
  }
  if (decoder != none) iconv_close(decoder);
  if (encoder != none) iconv_close(encoder);
  return !c->in_bytes;
}

static inline bool mp_is_ascii(const char *bytes, size_t size) {
  for (size_t at = 0; at < size; at++) {
    if (bytes[at] & 0x80) return false;
  }
  return true;
}
