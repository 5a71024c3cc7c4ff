/* The graphs that come of captures: instantiating, launching and destroying them. */
#include <inttypes.h>

#include "bindings/fake_cuda/driver/captures.h"

CUresult cuGraphGetNodes(CUgraph made, CUgraphNode *nodes, size_t *count) {
  TRY(check_call(__func__));
  if (!made) return CUDA_ERROR_INVALID_VALUE;
  LISTS_LOCKED();
  for (size_t i = 0; nodes && i < *count; i++) nodes[i] = i < made->launches ? (CUgraphNode)(i + 1) : NULL;
  *count = nodes ? mp_min(*count, made->launches) : made->launches;
  return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *out, CUgraph made, unsigned long long flags) {
  IN_CONTEXT();
  if (!made) return CUDA_ERROR_INVALID_VALUE;
  made->references++;
  *out = (CUgraphExec)made;
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  IN_CONTEXT();
  const graph *made = (graph *)executable;
  if (!made) return CUDA_ERROR_INVALID_VALUE;
  for (size_t i = 0; i < made->nodes.count; i++) {
    node then = made->nodes.items[i], now = node_of(then.work);
    /* A graph holds addresses, so their pages may have been replaced, as a region's are when it wakes. */
    bool target_moved = now.spans[0] != then.spans[0];
    if (target_moved || now.spans[1] != then.spans[1]) {
      mp_fake_report(gpu, "a graph uses %#" PRIxPTR ", which was unmapped after its capture",
                     target_moved ? then.work.to : then.work.from);
      continue;
    }
    /* The capture checked access from its own stream, which may be another device's than this one. */
    if (then.work.kind == COPY) then.work.kind = PEER_COPY;
    TRY(submit(stream, then.work));
  }
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph made) { return release_graph(made); }

CUresult cuGraphExecDestroy(CUgraphExec executable) { return release_graph((graph *)executable); }
