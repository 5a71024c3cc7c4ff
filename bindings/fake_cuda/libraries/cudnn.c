/* cuDNN: convolutions through its graph interface, which offers one engine for everything, and batch normalisation. */
#include "bindings/fake_cuda/libraries/libraries.h"

enum { ALLOC_FAILED = 4003, EXECUTION_FAILED = 5000 };

/* From cudnnBackendAttributeName_t and cudnnBackendAttributeType_t. */
enum { CONFIG_KNOB_CHOICES = 302, CONFIG_WORKSPACE = 303, PLAN_WORKSPACE = 402, ENGINE_KNOBS = 1302 };
enum { TYPE_INT64 = 3, TYPE_DESCRIPTOR = 15 };

/* A real workspace depends on the shapes and the GPU. This one makes the caller allocate. */
#define WORKSPACE_BYTES ((int64_t)4 << 20)

/* clang-format off */
OPENS(cudnnCreate) DESTROYS(cudnnDestroy) SETS(cudnnSetStream, stream) GETS(cudnnGetStream, stream)
CREATES(cudnnCreateTensorDescriptor) DESTROYS(cudnnDestroyTensorDescriptor) ACCEPTS(cudnnSetTensorNdDescriptor)
DESTROYS(cudnnBackendDestroyDescriptor) ACCEPTS(cudnnBackendSetAttribute) ACCEPTS(cudnnBackendFinalize)
LAUNCHES(cudnnBackendExecute)
LAUNCHES(cudnnBatchNormalizationForwardTrainingEx) LAUNCHES(cudnnBatchNormalizationForwardInference)
LAUNCHES(cudnnBatchNormalizationBackwardEx)

#define NEEDS_NO_ROOM(name, ...) EXPORT(name, __VA_ARGS__, size_t *size) { *size = 0; return 0; }

NEEDS_NO_ROOM(cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize, SKIP_4, SKIP_4)
NEEDS_NO_ROOM(cudnnGetBatchNormalizationBackwardExWorkspaceSize, SKIP_4, SKIP_4, SKIP, SKIP)
NEEDS_NO_ROOM(cudnnGetBatchNormalizationTrainingExReserveSpaceSize, SKIP_4, SKIP)

EXPORT(cudnnBackendCreateDescriptor, int type, library_object **out) { return export_cudnnCreateTensorDescriptor(out); }
/* clang-format on */

/* A descriptor that is asked for is one that the caller has made, so there is nothing to write for it. */
EXPORT(cudnnBackendGetAttribute, SKIP, int name, int type, int64_t room, int64_t *count, int64_t *out) {
  bool has_one = type == TYPE_INT64 || (type == TYPE_DESCRIPTOR && name != CONFIG_KNOB_CHOICES && name != ENGINE_KNOBS);
  if (count) *count = has_one;
  if (type == TYPE_INT64 && room > 0 && out)
    *out = name == PLAN_WORKSPACE || name == CONFIG_WORKSPACE ? WORKSPACE_BYTES : 0;
  return 0;
}
