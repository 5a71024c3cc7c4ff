/* Telling `moonpool run` that its job has started the allocator. */
#include "control/started.h"

#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

socklen_t mp_watcher_address(const char *name, struct sockaddr_un *out) {
  size_t length = strnlen(name, sizeof out->sun_path - 1);
  *out = (struct sockaddr_un){AF_UNIX};
  memcpy(out->sun_path + 1, name, length);
  return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length);
}

void mp_tell_watcher(void) {
  const char *name = getenv(MP_WATCHER_VARIABLE);
  if (!name || !*name) return;
  struct sockaddr_un address;
  socklen_t size = mp_watcher_address(name, &address);
  int line = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (line >= 0) {
    sendto(line, &(char){MP_WATCHER_LEAVE}, 1, MSG_NOSIGNAL, (struct sockaddr *)&address, size);
    close(line);
  }
}
