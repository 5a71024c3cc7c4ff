/* The shipped policies: bare, with each option, and with each pair of options. A spec keeps the list complete. */
#include "shipped.h"

#include <stdio.h>
#include <string.h>

#include "support/base.h"

enum { MOST_SETTINGS = 12, MOST_CHARS = 160 };

static const struct {
  const char *name, *settings[MOST_SETTINGS];
} policies[] = {
    {"budget", {"limit=150MiB", "fraction=0.6"}},
    {"compact", {"steps=0", "steps=1"}},
    {"default", {"slack=0", "slack=0.5", "page=20MiB", "page=6MiB", "page=7MiB", "stitch=1", "stitch=3"}},
    {"interval_monitor", {"every=3", "device=1", "snapshot_step=2", "folder=shots", "seconds=2"}},
    {"leak_watch", {"every=2", "rises=1", "min_growth=1MiB", "seconds=2"}},
    {"memory_monitor", {"every=2", "file=", "seconds=2"}},
    {"on_host", {"tag=cache", "budget=60MiB"}},
    {"oom_observer",
     {"folder=dumps", "filename=oom{seq}", "remote=copies", "timeout=1", "overwrite=true", "require_empty=true",
      "max_entries=10", "reports=[trace_plot.html]", "burst=1", "interval=0", "wait=false"}},
    {"prometheus", {"file=gpu.prom", "seconds=2"}},
    {"pytorch",
     {"max_split_size_mb=20", "max_split_size_mb=48", "max_non_split_rounding_mb=64",
      "garbage_collection_threshold=0.4", "per_process_memory_fraction=0.8", "roundup_power2_divisions=4",
      "roundup_power2_divisions=[4:1,32:2,>:8]", "expandable_segments=true", "throw_on_cudamalloc_oom=true"}},
    {"serving", {NULL}},
    {"share", {"wait=0.5"}},
    {"snapshot_window", {"skip=0", "steps=1", "file=window.json", "remote=copies", "overwrite=true"}},
    {"spill", {"budget=0", "budget=70MiB", "headroom=0", "headroom=30MiB"}},
    {"watermark", {"fraction=0.2", "file=level.pickle", "remote=copies"}},
};

static bool go_together(const char *policy, const char *first, const char *second) {
  bool has_two_periods = strstr(first, "every=") && strstr(second, "seconds=") && strcmp(policy, "memory_monitor") != 0;
  return !has_two_periods && strcmp(policy, "budget") != 0 && strncmp(first, second, strcspn(first, "=") + 1) != 0;
}

/* Counts them all, and writes out the one with this number. */
static size_t enumerate(size_t wanted, char *text) {
  size_t count = 0;
  for (size_t at = 0; at < MP_COUNT(policies); at++) {
    const char *name = policies[at].name;
    if (count++ == wanted) snprintf(text, MOST_CHARS, "%s", name);
    for (const char *const *first = policies[at].settings; *first; first++) {
      if (count++ == wanted) snprintf(text, MOST_CHARS, "%s:%s", name, *first);
      for (const char *const *second = first + 1; *second; second++) {
        if (go_together(name, *first, *second) && count++ == wanted)
          snprintf(text, MOST_CHARS, "%s:%s,%s", name, *first, *second);
      }
    }
  }
  return count;
}

static char chosen[MOST_CHARS];

size_t shipped_count(void) { return enumerate(SIZE_MAX, chosen); }

const char *shipped_policy(size_t number) {
  enumerate(number, chosen);
  return chosen;
}
