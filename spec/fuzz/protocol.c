/* Fuzzes the socket's messages: what is said of some bytes must still hold when more arrive. */
#include "control/protocol.h"

#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t size);

static void require(bool condition) {
  if (!condition) abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t size) {
  const char *bytes = (const char *)input;
  mp_command command, early_command;
  mp_parse whole = mp_parse_request(bytes, size, &command), early = mp_parse_request(bytes, size / 2, &early_command);
  require(early == MP_INCOMPLETE || early == whole);
  require(whole != MP_INCOMPLETE || size < MP_HEADER_CHARS + MP_MOST_ARGUMENT_BYTES); /* The server has that room. */
  if (whole == MP_COMPLETE && (command.kind == MP_RELOAD || command.kind >= MP_SLEEP_REGION))
    require(command.name + strlen(command.name) < bytes + size);
  if (whole == MP_COMPLETE && command.kind >= MP_TRIM) require(command.device >= -1);

  mp_header header, again;
  char line[MP_HEADER_CHARS];
  if (mp_parse_header(bytes, size, &header) != MP_COMPLETE) return 0;
  require(mp_parse_header(line, mp_format_header(line, header.word, header.size), &again) == MP_COMPLETE);
  require(again.size == header.size && !strcmp(again.word, header.word));
  return 0;
}
