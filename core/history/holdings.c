/* The rules that give a block its kind. */
#include "history/holdings.h"

#include <string.h>

const char *const mp_holding_names[] = {"other",         "parameters",  "buffers",
                                        "gradients",     "optimizer",   "optimizer_temporaries",
                                        "communication", "activations", "graph_pools"};
const char *const mp_holding_labels[] = {
    "other tensors",         "parameters",           "buffers",     "gradients",  "optimiser state",
    "optimiser temporaries", "DDP and FSDP buffers", "activations", "graph pools"};
const char *const mp_origin_names[] = {"other",           "forward",       "backward", "optimizer",
                                       "optimizer_state", "communication", "loading"};

/* A name that ends in a star is a prefix. NULL matches any name, or any file. */
typedef struct {
  const char *name, *file;
  mp_origin origin;
} rule;

/* The innermost frame that matches one of these decides. */
static const rule rules[] = {
    {NULL, "<autograd>", MP_IN_BACKWARD},
    {"torch::autograd::Engine::*", NULL, MP_IN_BACKWARD},
    {"backward", NULL, MP_IN_BACKWARD},
    {"unpack_hook", "utils/checkpoint.py", MP_IN_BACKWARD},
    {"_init_group", NULL, MP_IN_OPTIMIZER_STATE},
    {"load_state_dict", "optim/optimizer.py", MP_IN_OPTIMIZER_STATE},
    {"wrapper", "optim/optimizer.py", MP_IN_OPTIMIZER},
    {"forward", NULL, MP_IN_FORWARD},
    {"_call_impl", NULL, MP_IN_FORWARD},
    {"_apply", "modules/module.py", MP_IN_LOADING},
    {"_recursive_to", "distributed/utils.py", MP_IN_FORWARD},
    {"_ddp_init_helper", "parallel/distributed.py", MP_IN_COMMUNICATION},
    {"_pre_forward", "parallel/distributed.py", MP_IN_COMMUNICATION},
    {"c10d::Reducer::initialize_buckets*", NULL, MP_IN_COMMUNICATION},
    {"_init_sharded_param", "distributed/fsdp/", MP_IN_LOADING},
    {"_move_states_to_device", "distributed/fsdp/", MP_IN_LOADING},
    {"_get_shard", "distributed/fsdp/", MP_IN_LOADING},
    {"flatten_tensors", "distributed/fsdp/", MP_IN_LOADING},
    {"_cast_fp_tensor", "distributed/fsdp/", MP_IN_FORWARD},
    {NULL, "distributed/fsdp/", MP_IN_COMMUNICATION},
};

/* These count only where no frame matches one above: a forward pass builds objects too. */
static const rule weak_rules[] = {
    {"__init__", NULL, MP_IN_LOADING},         {"__deepcopy__", "nn/parameter.py", MP_IN_LOADING},
    {"from_pretrained", NULL, MP_IN_LOADING},  {"_materialize_copy", NULL, MP_IN_LOADING},
    {NULL, "nn/functional.py", MP_IN_FORWARD},
};

static bool is_named(const char *name, const char *pattern) {
  for (; *pattern && *pattern == *name; pattern++) name++;
  return *pattern == '*' || *pattern == *name;
}

/* A file from Windows has backslashes. */
static bool has_part(const char *path, const char *part) {
  for (; (path = strchr(path, *part)); path++) {
    size_t at = 1;
    while (part[at] && (path[at] == part[at] || (path[at] == '\\' && part[at] == '/'))) at++;
    if (!part[at]) return true;
  }
  return false;
}

static mp_origin first_match(const rule *all, size_t count, const moonpool_frame *frames, size_t depth) {
  for (const moonpool_frame *frame = frames; frame < frames + depth; frame++) {
    const char *name = frame->name ? frame->name : "", *file = frame->filename ? frame->filename : "";
    if (!strcmp(file, "<label>")) continue; /* Its name is the job's own text. */
    for (const rule *r = all; r < all + count; r++) {
      if ((!r->name || is_named(name, r->name)) && (!r->file || has_part(file, r->file))) return r->origin;
    }
  }
  return MP_IN_OTHER;
}

mp_origin mp_origin_of(const moonpool_frame *frames, size_t depth) {
  mp_origin origin = first_match(rules, MP_COUNT(rules), frames, depth);
  return origin ? origin : first_match(weak_rules, MP_COUNT(weak_rules), frames, depth);
}

bool mp_is_in_backward(const moonpool_frame *frames, size_t depth) {
  for (size_t at = depth; at--;) {
    if (first_match(rules, MP_COUNT(rules), frames + at, 1) == MP_IN_BACKWARD) return true;
  }
  return false;
}

mp_holding_kind mp_undeclared_kind(mp_origin origin, mp_birth birth, bool in_private_pool) {
  if (in_private_pool) return MP_HOLDS_GRAPH_POOLS;
  if (origin == MP_IN_COMMUNICATION) return MP_HOLDS_COMMUNICATION;
  if (origin == MP_IN_OPTIMIZER_STATE) return MP_HOLDS_OPTIMIZER;
  if (origin == MP_IN_LOADING || birth == MP_BORN_EARLIER) return MP_HOLDS_OTHER;
  if (origin == MP_IN_OPTIMIZER) return MP_HOLDS_OPTIMIZER_TEMPORARIES;
  return origin == MP_IN_OTHER && birth == MP_BORN_UNKNOWN ? MP_HOLDS_OTHER : MP_HOLDS_ACTIVATIONS;
}
