/* How much host memory is left, read from a made-up /proc and /sys. */
#include <stdio.h>
#include <stdlib.h>

#include "spec/support/harness.h"
#include "support/host_memory.h"

static char root[] = "/tmp/moonpool-host-XXXXXX";

static void run(const char *format, const char *first, const char *second) {
  char command[1024];
  snprintf(command, sizeof command, format, root, first, second);
  EXPECT(!system(command)); /* NOLINT(cert-env33-c) */
}

static void put(const char *path, const char *text) {
  run("f=%s/%s; mkdir -p \"${f%%/*}\"; printf '%s' >$f", path, text);
}

static void begin(void) {
  EXPECT(mkdtemp(root));
  put("proc/meminfo", "MemTotal: 9000000 kB\\nMemFree: 1024 kB\\nMemAvailable:    8192000 kB\\n");
}

static mp_host_room finish(int node) {
  mp_host_room room = mp_read_host_room(root, node);
  run("rm -r %s%s%s", "", "");
  return room;
}

CASE("host memory is what the machine has available, and for pages what their node has free or cached") {
  begin();
  put("sys/devices/system/node/node1/meminfo",
      "Node 1 MemFree: 1024 kB\\nNode 1 Inactive(file): 4096 kB\\nNode 1 Active(file): 2048 kB\\n");
  mp_host_room room = finish(1);
  EXPECT(room.bytes == 8000 * MIB && room.node_bytes == 7 * MIB);
}

CASE("host memory is bounded by the tightest cgroup above the process, in which page cache is free") {
  begin();
  put("proc/self/cgroup", "0::/slurm/job/step\\n");
  put("sys/fs/cgroup/slurm/job/step/memory.max", "max\\n");
  put("sys/fs/cgroup/slurm/job/memory.max", "1000\\n");
  put("sys/fs/cgroup/slurm/job/memory.current", "900\\n");
  put("sys/fs/cgroup/slurm/job/memory.stat", "anon 600\\ninactive_file 200\\nactive_file 30\\n");
  put("sys/fs/cgroup/slurm/memory.max", "5000\\n");
  mp_host_memory parts = mp_read_host_memory(root);
  EXPECT(parts.available_bytes == 8000 * MIB && parts.cgroup_limit_bytes == 1000 && parts.cgroup_room_bytes == 330);
  mp_host_room room = finish(0);
  EXPECT(room.bytes == 1000 - 900 + 200 + 30 && room.node_bytes == room.bytes);
}

CASE("host memory is bounded by a container's cgroup of version 1, which is the mount itself") {
  begin();
  put("proc/self/cgroup", "10:cpu:/docker/a1\\n4:memory:/docker/a1\\n");
  put("sys/fs/cgroup/memory/memory.limit_in_bytes", "700\\n");
  put("sys/fs/cgroup/memory/memory.usage_in_bytes", "300\\n");
  EXPECT(finish(0).bytes == 400);
}
