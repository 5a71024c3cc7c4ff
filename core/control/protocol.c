/* Reading and writing messages. Nothing here trusts its input. */
#include "control/protocol.h"

#include <stdio.h>
#include <string.h>

#include "support/error.h"

enum { MOST_DIGITS = 18 };
static const char greeting[] = "moonpool ";

/* Gives what follows the number and its terminator, or NULL. */
static const char *read_number(const char *at, char terminator, uint64_t *out) {
  size_t digits = strspn(at, "0123456789");
  if (!digits || digits > MOST_DIGITS || at[digits] != terminator) return NULL;
  for (*out = 0; digits; digits--) *out = *out * 10 + (uint64_t)(*at++ - '0');
  return at + 1;
}

mp_parse mp_parse_header(const char *bytes, size_t size, mp_header *out) {
  if (memcmp(bytes, greeting, mp_min(size, strlen(greeting))) != 0) return MP_MALFORMED;
  const char *newline = memchr(bytes, '\n', mp_min(size, MP_HEADER_CHARS - 1));
  if (!newline) return size < MP_HEADER_CHARS - 1 ? MP_INCOMPLETE : MP_MALFORMED;
  char line[MP_HEADER_CHARS] = "";
  *out = (mp_header){.length = (size_t)(newline - bytes) + 1};
  memcpy(line, bytes, out->length);
  const char *word = read_number(line + strlen(greeting), ' ', &out->version);
  size_t letters = word ? strspn(word, "abcdefghijklmnopqrstuvwxyz") : 0;
  if (!letters || letters >= sizeof out->word || word[letters] != ' ') return MP_MALFORMED;
  memcpy(out->word, word, letters);
  return read_number(word + letters + 1, '\n', &out->size) ? MP_COMPLETE : MP_MALFORMED;
}

size_t mp_format_header(char line[MP_HEADER_CHARS], const char *word, size_t size) {
  return (size_t)snprintf(line, MP_HEADER_CHARS, "%s%d %.15s %zu\n", greeting, MP_PROTOCOL, word, size);
}

/* An empty argument stands for the largest value. */
static const char *read_optional(const char *at, uint64_t *out) {
  *out = UINT64_MAX;
  return *at ? read_number(at, 0, out) : at + 1;
}

static bool read_arguments(const char *at, size_t size, mp_command *out) {
  size_t count = 0;
  for (size_t i = 0; i < size; i++) count += !at[i];
  if (size && at[size - 1]) return false;
  if (out->kind == MP_STATUS || out->kind == MP_SNAPSHOT) return !count;
  out->name = at;
  if (out->kind == MP_RELOAD || out->kind == MP_WAKE_REGION) return count == 1;
  if (out->kind == MP_SLEEP_REGION) {
    out->keep = count == 2 && at[strlen(at) + 1];
    return count == 2;
  }
  uint64_t bytes, device;
  if (count != 2 || !(at = read_optional(at, &bytes)) || !read_optional(at, &device)) return false;
  out->bytes = bytes;
  out->device = device == UINT64_MAX ? -1 : (int)mp_min(device, INT32_MAX);
  return true;
}

mp_parse mp_parse_request(const char *bytes, size_t size, mp_command *out) {
  static const char *const words[] = {"status", "snapshot", "reload", "trim", "limit", "sleep", "wake"};
  mp_header header;
  mp_parse parse = mp_parse_header(bytes, size, &header);
  if (parse == MP_INCOMPLETE) return parse;
  if (parse == MP_MALFORMED) return MP_FAIL(MP_MALFORMED, "that is not a request");
  if (header.version != MP_PROTOCOL) {
    return MP_FAIL(MP_MALFORMED, "it runs moonpool %s, which speaks another protocol; use the command of that version",
                   MOONPOOL_VERSION);
  }
  if (header.size > MP_MOST_ARGUMENT_BYTES) return MP_FAIL(MP_MALFORMED, "the request is too long");
  if (size < header.length + header.size) return MP_INCOMPLETE;
  for (size_t kind = 0; kind < MP_COUNT(words); kind++) {
    *out = (mp_command){(mp_command_kind)kind};
    if (strcmp(header.word, words[kind]) != 0) continue;
    if (read_arguments(bytes + header.length, header.size, out)) return MP_COMPLETE;
    return MP_FAIL(MP_MALFORMED, "the arguments of %s are wrong", header.word);
  }
  return MP_FAIL(MP_MALFORMED, "there is no command %s", header.word);
}
