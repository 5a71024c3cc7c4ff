/* cuDNN's graph interface, through which PyTorch runs convolutions and attention. A plan is one kernel. */
#include <string.h>

#include "bindings/fake_cuda/libraries/cudnn_heuristics.h"

EXPORT(cudnnBackendCreateDescriptor, int kind, descriptor **out) {
  return !ensure_context() && (*out = new_descriptor(kind)) ? 0 : ALLOC_FAILED;
}

EXPORT(cudnnBackendDestroyDescriptor, descriptor *old) {
  release(old);
  return 0;
}

EXPORT(cudnnBackendSetAttribute, descriptor *owner, int name, int type, int64_t count, const void *values) {
  if (!owner || owner->is_final || count < 0 || (count && !values)) return BAD_PARAM;
  for (int64_t i = 0; type == TYPE_DESCRIPTOR && i < count; i++) {
    if (!((descriptor *const *)values)[i]) return BAD_PARAM;
  }
  return set_attribute(owner, name, type, (size_t)count, values);
}

/* A config that the caller has put together itself is for an engine of last resort. */
static int64_t workspace_of(const descriptor *config) {
  const attribute *size = find_attribute(config, CONFIG_WORKSPACE);
  return size ? size->values[0] : 0;
}

/* PyTorch makes a further plan for a convolution in two cases. If the last one's workspace did not fit, no larger one
 * will. And a benchmark allocates the largest workspace that there is room for, which says nothing of what the job
 * needs. So each further plan has to take less. */
static int finalize_plan(descriptor *plan) {
  const descriptor *config = find_descriptor(plan, PLAN_CONFIG, 0);
  if (!config) return BAD_PARAM;
  plan->workspace_bytes = workspace_of(config);
  descriptor *whole = find_descriptor(find_descriptor(config, CONFIG_ENGINE, 0), ENGINE_GRAPH, 0);
  if (!convolution_in(whole)) return 0;
  if (whole->planned && whole->planned != config && plan->workspace_bytes >= whole->workspace_bytes)
    return NOT_SUPPORTED;
  whole->planned = config;
  whole->workspace_bytes = plan->workspace_bytes;
  plan->graph = whole;
  return 0;
}

EXPORT(cudnnBackendFinalize, descriptor *made) {
  if (!made || made->is_final) return BAD_PARAM;
  int failure = 0;
  if (made->kind == GRAPH && !find_descriptor(made, GRAPH_OPERATIONS, 0)) failure = BAD_PARAM;
  if (made->kind == HEURISTICS) failure = list_configs(made);
  if (made->kind == PLAN) failure = finalize_plan(made);
  made->is_final = !failure;
  return failure;
}

static int give_number(int64_t number, int type, int64_t room, int64_t *count, void *out) {
  if (type != TYPE_INT64 && type != TYPE_INT32) return BAD_PARAM;
  if (count) *count = 1;
  if (room > 0 && type == TYPE_INT64) *(int64_t *)out = number;
  if (room > 0 && type == TYPE_INT32) *(int32_t *)out = (int32_t)number;
  return 0;
}

/* A descriptor is given by filling in one that the caller has made. */
static int give_descriptor(descriptor *to, const descriptor *from) {
  if (!to || to->kind != from->kind) return BAD_PARAM;
  return to == from ? 0 : copy_attributes(to, from);
}

/* What was not set and is not computed, such as an engine's knobs, is an empty list. */
EXPORT(cudnnBackendGetAttribute, const descriptor *owner, int name, int type, int64_t room, int64_t *count, void *out) {
  if (!owner) return BAD_PARAM;
  if (!out) room = 0; /* It asks only for the count. */
  if (name == PLAN_WORKSPACE)
    return owner->is_final ? give_number(owner->workspace_bytes, type, room, count, out) : NOT_FINALIZED;
  if (name == CONFIG_WORKSPACE) return give_number(workspace_of(owner), type, room, count, out);
  if (name == CONFIG_SHARED_MEMORY) return give_number(0, type, room, count, out);
  if (name == GRAPH_ENGINE_COUNT) return give_number(1, type, room, count, out);
  const attribute *found = find_attribute(owner, name);
  if (found && found->type != type) return BAD_PARAM;
  size_t all = found ? found->count : 0, given = room > 0 ? mp_min(all, (size_t)room) : 0;
  if (count) *count = (int64_t)(room > 0 ? given : all);
  if (given && type != TYPE_DESCRIPTOR) memcpy(out, found->values, given * attribute_element_bytes(type));
  int failure = 0;
  for (size_t i = 0; type == TYPE_DESCRIPTOR && i < given && !failure; i++)
    failure = give_descriptor(((descriptor **)out)[i], (descriptor *)found->values[i]);
  return failure;
}

/* Times on the fake are noise. A benchmark runs all its plans on one variant pack, so the first of them is made to win,
 * which is the heuristics' choice among those that fit. */
EXPORT(cudnnBackendExecute, const library_object *handle, const descriptor *plan, descriptor *pack) {
  if (!handle || !plan || !pack || plan->kind != PLAN || pack->kind != VARIANT_PACK) return BAD_PARAM;
  if (!plan->is_final || !pack->is_final) return NOT_FINALIZED;
  const attribute *workspace = find_attribute(pack, PACK_WORKSPACE);
  if (plan->workspace_bytes && !(workspace && workspace->values[0])) return BAD_PARAM;
  if (plan->graph && plan->graph == pack->graph && plan != pack->plan_run) return NOT_SUPPORTED;
  pack->plan_run = plan;
  pack->graph = plan->graph;
  return LAUNCH_ON(handle->stream);
}
