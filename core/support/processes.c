/* Reading /proc/PID/stat. */
#include "support/processes.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

mp_process mp_read_process(int pid) {
  mp_process process = {.exists = pid > 0 && (!kill(pid, 0) || errno == EPERM)};
  char path[32], line[64] = "";
  snprintf(path, sizeof path, "/proc/%d/stat", pid);
  int file = process.exists ? open(path, O_RDONLY | O_CLOEXEC) : -1;
  if (file < 0) return process;
  bool is_read = read(file, line, sizeof line - 1) > 0;
  close(file);
  const char *name = strchr(line, '('), *end = strrchr(line, ')'); /* "PID (NAME) STATE ..." */
  if (!is_read || !name || !end || end < name || !end[1]) return process;
  process.is_stopped = end[2] == 'T';
  for (size_t at = 0; ++name < end && at < sizeof process.name - 1; at++)
    process.name[at] = (char)(*name >= ' ' && *name <= '~' ? *name : '?');
  return process;
}
