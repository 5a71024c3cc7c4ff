/* How much more host memory the process could pin, from /proc and /sys. */
#include "support/host_memory.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "support/error.h"

enum { KIB = 1024 };

static FILE *open_in(const char *folder, const char *name) {
  char path[PATH_MAX];
  return snprintf(path, sizeof path, "%s/%s", folder, name) < (int)sizeof path ? fopen(path, "re") : NULL;
}

/* The number after `key` on the first line that has it as a word, or `otherwise`. */
static size_t number_in(const char *folder, const char *name, const char *key, size_t otherwise) {
  FILE *file = open_in(folder, name);
  char line[256], *end;
  while (file && fgets(line, sizeof line, file)) {
    const char *at = strstr(line, key);
    if (!at || (at > line && at[-1] != ' ')) continue;
    size_t number = strtoull(at + strlen(key), &end, 10);
    if (end > at + strlen(key)) otherwise = number;
    break;
  }
  if (file) fclose(file);
  return otherwise;
}

typedef struct {
  const char *controller, *mount, *limit, *usage, *cache[2];
} cgroup_version;

static const cgroup_version cgroup_versions[] = {
    {"0::", "sys/fs/cgroup", "memory.max", "memory.current", {"active_file ", "inactive_file "}},
    {":memory:",
     "sys/fs/cgroup/memory",
     "memory.limit_in_bytes",
     "memory.usage_in_bytes",
     {"total_active_file ", "total_inactive_file "}},
};

/* A limit on any ancestor binds too. In a container the mount may be the cgroup itself. */
static void bound_by_cgroup(mp_host_memory *memory, const char *root, const cgroup_version *version, const char *path) {
  char folder[2 * PATH_MAX];
  size_t top = (size_t)snprintf(folder, PATH_MAX, "%s/%s", root, version->mount);
  snprintf(folder + top, PATH_MAX, "%.*s/", (int)strcspn(path, "\n"), path);
  for (char *slash; (slash = strrchr(folder + top, '/'));) {
    *slash = 0;
    size_t limit = number_in(folder, version->limit, "", SIZE_MAX), used = number_in(folder, version->usage, "", 0);
    for (size_t i = 0; i < MP_COUNT(version->cache); i++)
      used = mp_excess(used, number_in(folder, "memory.stat", version->cache[i], 0));
    if (limit == SIZE_MAX || mp_excess(limit, used) >= memory->cgroup_room_bytes) continue;
    memory->cgroup_limit_bytes = limit;
    memory->cgroup_room_bytes = mp_excess(limit, used);
  }
}

mp_host_memory mp_read_host_memory(const char *root) {
  size_t kib = number_in(root, "proc/meminfo", "MemAvailable:", SIZE_MAX);
  mp_host_memory memory = {kib == SIZE_MAX ? kib : kib * KIB, SIZE_MAX, SIZE_MAX};
  FILE *file = open_in(root, "proc/self/cgroup");
  for (char line[PATH_MAX]; file && fgets(line, sizeof line, file);) {
    for (const cgroup_version *version = cgroup_versions; version < cgroup_versions + MP_COUNT(cgroup_versions);
         version++) {
      const char *at = strstr(line, version->controller);
      if (at) bound_by_cgroup(&memory, root, version, at + strlen(version->controller));
    }
  }
  if (file) fclose(file);
  return memory;
}

bool mp_read_host_override(size_t *bytes) {
  const char *text = getenv("MOONPOOL_HOST_BYTES");
  *bytes = 0;
  if (!text) return true;
  if (text[strspn(text, "0123456789")])
    return MP_FAIL(false, "MOONPOOL_HOST_BYTES=%.40s is no whole number of bytes, such as 17179869184 for 16 GiB",
                   text);
  *bytes = strtoull(text, NULL, 10);
  return true;
}

mp_host_room mp_read_host_room(const char *root, int node) {
  mp_host_memory memory = mp_read_host_memory(root);
  size_t bytes = mp_min(memory.available_bytes, memory.cgroup_room_bytes);
  char name[64];
  snprintf(name, sizeof name, "sys/devices/system/node/node%d/meminfo", node);
  size_t kib = number_in(root, name, "MemFree:", SIZE_MAX);
  if (kib == SIZE_MAX) return (mp_host_room){bytes, bytes};
  kib += number_in(root, name, "Active(file):", 0) + number_in(root, name, "Inactive(file):", 0);
  return (mp_host_room){bytes, mp_min(bytes, kib * KIB)};
}
