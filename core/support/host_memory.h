/* How much more host memory the process could pin. */
#pragma once

#include "support/base.h"

typedef struct {
  size_t bytes;      /* what the machine and the process's cgroups have left; SIZE_MAX if Linux does not say */
  size_t node_bytes; /* the same, on one NUMA node */
} mp_host_room;

/* `root` comes before /proc and /sys: it is "" but in tests. Page cache counts as free. */
mp_host_room mp_read_host_room(const char *root, int node);

/* The parts of that. The cgroup is the one that leaves the least. What is unknown or unbounded is SIZE_MAX. */
typedef struct {
  size_t available_bytes, cgroup_limit_bytes, cgroup_room_bytes;
} mp_host_memory;
mp_host_memory mp_read_host_memory(const char *root);

/* MOONPOOL_HOST_BYTES, which overrules the reading; 0 if it is unset. False, with an error, if it is malformed. */
bool mp_read_host_override(size_t *bytes);
