/* Reading and writing messages. Nothing here trusts its input. */
#include "control/protocol.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "support/error.h"

enum { MOST_DIGITS = 18, ASK_FIGURES = 6, LONGEST_TIMEOUT_US = 60000000 };
#define LARGEST_NUMBER 999999999999999999ULL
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

/* The bytes have that many zeros. */
static const char *read_numbers(const char *at, uint64_t *out, size_t count) {
  for (size_t i = 0; at && i < count; i++) at = read_number(at, 0, &out[i]);
  return at;
}

static bool read_between_jobs(const char *at, size_t count, mp_command *out) {
  size_t figure_count = out->kind == MP_GIVE ? ASK_FIGURES : 1;
  if (count != 1 + figure_count + (out->kind == MP_GIVE) || strlen(at) != sizeof out->card.uuid - 1) return false;
  memcpy(out->card.uuid, at, sizeof out->card.uuid);
  uint64_t figures[ASK_FIGURES] = {0};
  if (!(at = read_numbers(at + sizeof out->card.uuid, figures, figure_count))) return false;
  out->bytes = figures[0];
  out->ask = (mp_ask){figures[0],
                      figures[1],
                      (int64_t)figures[2],
                      (int64_t)mp_min(figures[3], LONGEST_TIMEOUT_US),
                      (int)mp_min(figures[4], INT32_MAX),
                      figures[5]};
  if (out->kind == MP_GIVE) memcpy(out->ask.run_name, at, strnlen(at, sizeof out->ask.run_name - 1));
  return true;
}

static size_t count_zeros(const char *bytes, size_t size) {
  size_t count = 0;
  for (size_t i = 0; i < size; i++) count += !bytes[i];
  return count;
}

static bool read_arguments(const char *at, size_t size, mp_command *out) {
  size_t count = count_zeros(at, size);
  if (size && at[size - 1]) return false;
  if (out->kind >= MP_STANDING) return read_between_jobs(at, count, out);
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
  static const char *const words[] = {"status", "snapshot", "reload",   "trim", "limit",
                                      "sleep",  "wake",     "standing", "give"};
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

/* ---- Between jobs ---- */

/* Either text may be NULL. */
static mp_message format(const char *word, const char *first, const void *figures, size_t count, const char *last) {
  char body[MP_MOST_FIGURES_BYTES], *end = first ? stpcpy(body, first) + 1 : body;
  for (size_t at = 0; at < count; at++) {
    uint64_t figure;
    memcpy(&figure, (const char *)figures + at * sizeof figure, sizeof figure);
    end += snprintf(end, MOST_DIGITS + 1, "%" PRIu64, (uint64_t)mp_min(figure, LARGEST_NUMBER)) + 1;
  }
  if (last) end = stpcpy(end, last) + 1;
  mp_message message;
  size_t size = (size_t)(end - body);
  message.size = mp_format_header(message.bytes, word, size) + size;
  memcpy(message.bytes + message.size - size, body, size);
  return message;
}

mp_message mp_format_standing_request(const mp_card *card, size_t wanted) {
  return format("standing", card->uuid, &(uint64_t){wanted}, 1, NULL);
}

mp_message mp_format_give_request(const mp_card *card, const mp_ask *ask) {
  uint64_t figures[ASK_FIGURES] = {
      ask->bytes,         ask->elsewhere, (uint64_t)ask->waited_us, (uint64_t)ask->timeout_us,
      (uint64_t)ask->pid, ask->is_patient};
  return format("give", card->uuid, figures, ASK_FIGURES, ask->run_name);
}

mp_message mp_format_figures(const void *figures, size_t count) { return format("ok", NULL, figures, count, NULL); }

mp_parse mp_parse_figures(const char *bytes, size_t size, void *out, size_t count) {
  _Static_assert(sizeof(mp_standing) <= MP_MOST_FIGURES * sizeof(uint64_t), "the largest reply");
  mp_header header;
  mp_parse parse = mp_parse_header(bytes, size, &header);
  if (parse != MP_COMPLETE) return parse;
  bool is_ours = header.version == MP_PROTOCOL && !strcmp(header.word, "ok");
  if (!is_ours || header.length + header.size > MP_MOST_FIGURES_BYTES) return MP_MALFORMED;
  if (size < header.length + header.size) return MP_INCOMPLETE;
  uint64_t figures[MP_MOST_FIGURES];
  bytes += header.length;
  if (count_zeros(bytes, header.size) != count || !read_numbers(bytes, figures, count)) return MP_MALFORMED;
  memcpy(out, figures, count * sizeof *figures);
  return MP_COMPLETE;
}
