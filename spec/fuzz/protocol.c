/* Fuzzes the socket's messages: what is said of some bytes must still hold when more arrive. */
#include "control/protocol.h"

#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t size);

static void require(bool condition) {
  if (!condition) abort();
}

/* A neighbour's. */
static void check_reply(const char *bytes, size_t size, size_t count) {
  uint64_t figures[MP_MOST_FIGURES], again[MP_MOST_FIGURES];
  mp_parse early = mp_parse_figures(bytes, size / 2, again, count),
           whole = mp_parse_figures(bytes, size, figures, count);
  require(early == MP_INCOMPLETE || early == whole);
  require(whole != MP_INCOMPLETE || size < MP_MOST_FIGURES_BYTES); /* The asker has that room. */
  if (whole != MP_COMPLETE) return;
  mp_message sent = mp_format_figures(figures, count);
  require(mp_parse_figures(sent.bytes, sent.size, again, count) == MP_COMPLETE);
  require(!memcmp(again, figures, count * sizeof *figures));
}

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t size) {
  const char *bytes = (const char *)input;
  mp_command command, early_command;
  mp_parse whole = mp_parse_request(bytes, size, &command), early = mp_parse_request(bytes, size / 2, &early_command);
  require(early == MP_INCOMPLETE || early == whole);
  require(whole != MP_INCOMPLETE || size < MP_HEADER_CHARS + MP_MOST_ARGUMENT_BYTES); /* The server has that room. */
  if (whole == MP_COMPLETE &&
      (command.kind == MP_RELOAD || command.kind == MP_SLEEP_REGION || command.kind == MP_WAKE_REGION))
    require(command.name + strlen(command.name) < bytes + size);
  if (whole == MP_COMPLETE && command.kind >= MP_TRIM) require(command.device >= -1);

  if (whole == MP_COMPLETE && command.kind == MP_GIVE) {
    mp_message sent = mp_format_give_request(&command.card, &command.ask);
    require(mp_parse_request(sent.bytes, sent.size, &early_command) == MP_COMPLETE);
    require(early_command.ask.bytes == command.ask.bytes && !strcmp(early_command.ask.run_name, command.ask.run_name));
    require(command.ask.timeout_us >= 0 && command.ask.waited_us >= 0 && command.ask.pid >= 0);
  }
  check_reply(bytes, size, sizeof(mp_standing) / sizeof(uint64_t));
  check_reply(bytes, size, sizeof(mp_given) / sizeof(uint64_t));

  mp_header header, again;
  char line[MP_HEADER_CHARS];
  if (mp_parse_header(bytes, size, &header) != MP_COMPLETE) return 0;
  require(mp_parse_header(line, mp_format_header(line, header.word, header.size), &again) == MP_COMPLETE);
  require(again.size == header.size && !strcmp(again.word, header.word));
  return 0;
}
