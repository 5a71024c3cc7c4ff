/* What a job and its clients say to each other. A connection carries one request and one reply, and each is a line
 * "moonpool VERSION WORD SIZE\n" and then SIZE bytes.
 *
 * A request's word is its command, and its bytes are the arguments, each ending in a zero. A reply's word is "ok", with
 * a value of LuaJIT's string.buffer, or "error", with a message. Jobs send each other "standing" and "give", and the
 * reply to those has numbers, written as arguments are. */
#pragma once

#include "alloc/host.h"

enum { MP_PROTOCOL = 2, MP_HEADER_CHARS = 64, MP_MOST_ARGUMENT_BYTES = 4096 };
#define MP_MOST_REPLY_BYTES (2000 * MP_MIB)

typedef struct {
  uint64_t version, size;
  char word[16];
  size_t length; /* of the line */
} mp_header;

typedef enum { MP_INCOMPLETE, MP_MALFORMED, MP_COMPLETE } mp_parse;

mp_parse mp_parse_header(const char *bytes, size_t size, mp_header *out);

/* Returns its length. */
size_t mp_format_header(char line[MP_HEADER_CHARS], const char *word, size_t size);

typedef enum {
  MP_STATUS,
  MP_SNAPSHOT,
  MP_RELOAD,
  MP_TRIM,
  MP_LIMIT,
  MP_SLEEP_REGION,
  MP_WAKE_REGION,
  MP_STANDING,
  MP_GIVE,
  MP_COMMAND_KINDS
} mp_command_kind;

typedef struct {
  mp_command_kind kind;
  const char *name; /* of a policy or a region; it points into the request */
  bool keep;        /* for a sleep */
  size_t bytes;     /* for a trim or a limit; SIZE_MAX for all, or none */
  int device;       /* for those; -1 for each in use */
  mp_card card;     /* for the last two kinds. The first has what is wanted as its bytes. */
  mp_ask ask;
} mp_command;

/* A malformed request sets the error message. */
mp_parse mp_parse_request(const char *bytes, size_t size, mp_command *out);

/* ---- Between jobs ---- */

enum { MP_MOST_FIGURES = 11, MP_MOST_FIGURES_BYTES = 256 };

typedef struct {
  size_t size;
  char bytes[MP_HEADER_CHARS + MP_MOST_FIGURES_BYTES];
} mp_message;

mp_message mp_format_standing_request(const mp_card *card, size_t wanted);
mp_message mp_format_give_request(const mp_card *card, const mp_ask *ask);

/* A reply, from a struct of that many numbers; and back. `out` is written only if the reply is complete. */
mp_message mp_format_figures(const void *figures, size_t count);
mp_parse mp_parse_figures(const char *bytes, size_t size, void *out, size_t count);
