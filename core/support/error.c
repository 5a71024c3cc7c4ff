/* The message behind moonpool_last_error(). */
#include "support/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "support/utf8.h"

static _Thread_local char last_error[MP_ERROR_CHARS];

const char *moonpool_last_error(void) { return last_error; }

void mp_set_error(const char *format, ...) {
  char message[MP_ERROR_CHARS];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  size_t size = strlen(message) + 1;
  memcpy(last_error, message, size);
  /* A path may hold any bytes, and a cut may fall within a character. Python would raise another error for either. */
  if (!mp_is_ascii(message, size)) mp_convert_to_utf8(&(mp_conversion){message, last_error, size, size}, "UTF-8", 1);
}

mp_size_text mp_format_size(size_t bytes) {
  static const char *const units[] = {"bytes", "KiB", "MiB", "GiB"};
  double value = (double)bytes;
  size_t unit = 0;
  for (; value > 1024 && unit + 1 < MP_COUNT(units); unit++) value /= 1024;
  mp_size_text out;
  snprintf(out.text, sizeof out.text, "%.*f %s", unit ? 2 : 0, value, units[unit]);
  return out;
}
