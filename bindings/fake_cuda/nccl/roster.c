/* Which ranks of a communicator run, and which are played.
 *
 * NCCL's interface does not say who the members are, so the host writes them in the netName of a communicator's
 * configuration: "moonpool 0 ?1 ?2 3" has the job's ranks 0 to 3, of which 1 and 2 are played. */
#include <stdlib.h>
#include <string.h>

#include "bindings/fake_cuda/fake_cuda.h"
#include "bindings/fake_cuda/nccl/communicator.h"

static const char prefix[] = "moonpool ";
static _Thread_local const char *pair;

void fake_cuda_name_pair(const char *roster) { pair = roster; }

const char *roster_in(const nccl_config *config, int size) {
  if (size == 2 && pair) return pair;
  /* An attribute that is not set is NULL. A rank that sends to itself has its whole group's configuration. */
  const char *name = config && size != 1 ? config->net_name : NULL;
  return name && !strncmp(name, prefix, strlen(prefix)) ? name : NULL;
}

int roster_size(const char *roster) {
  int size = 0;
  for (; *roster; roster++) size += *roster == ' ';
  return size;
}

/* A played rank does as the next one that runs, since the first of a group is the likeliest to differ. */
int read_roster(const char *roster, member *members, int size) {
  int links = 0;
  for (int rank = 0; rank < size; rank++) {
    roster = roster ? strchr(roster, ' ') + 1 : NULL;
    bool is_played = roster && *roster == '?';
    int in_job = roster ? (int)strtol(roster + is_played, NULL, 10) : rank;
    members[rank] = (member){in_job, .link = links, .is_played = is_played};
    links += !is_played;
  }
  for (int rank = size - 1; rank >= 0 && members[rank].is_played; rank--) members[rank].link = links - 1;
  return links;
}
