/* cuDNN's handles and tensors, and the layers of its older interface: batch normalisation, sampling and the CTC loss.
 */
#include "bindings/fake_cuda/libraries/cudnn.h"

#include <string.h>

/* clang-format off */
OPENS(cudnnCreate) DESTROYS(cudnnDestroy) SETS(cudnnSetStream, stream) GETS(cudnnGetStream, stream)
CREATES_A(tensor_descriptor, cudnnCreateTensorDescriptor) DESTROYS(cudnnDestroyTensorDescriptor)

LAUNCHES(cudnnBatchNormalizationForwardTrainingEx) LAUNCHES(cudnnBatchNormalizationForwardInference)
LAUNCHES(cudnnBatchNormalizationBackwardEx)
/* The reserve is for an activation that is fused in, which PyTorch does not ask for. */
NEEDS_NO_ROOM(cudnnGetBatchNormalizationTrainingExReserveSpaceSize, SKIP_4, SKIP)
NEEDS_NO_ROOM(cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize, SKIP_4, SKIP_4)
NEEDS_NO_ROOM(cudnnGetBatchNormalizationBackwardExWorkspaceSize, SKIP_4, SKIP_4, SKIP, SKIP)

CREATES(cudnnCreateSpatialTransformerDescriptor) DESTROYS(cudnnDestroySpatialTransformerDescriptor)
ACCEPTS(cudnnSetSpatialTransformerNdDescriptor)
LAUNCHES(cudnnSpatialTfGridGeneratorForward) LAUNCHES(cudnnSpatialTfGridGeneratorBackward)
LAUNCHES(cudnnSpatialTfSamplerForward) LAUNCHES(cudnnSpatialTfSamplerBackward)

CREATES(cudnnCreatePoolingDescriptor) DESTROYS(cudnnDestroyPoolingDescriptor) ACCEPTS(cudnnSetPooling2dDescriptor)
LAUNCHES(cudnnPoolingForward)
    /* clang-format on */

    EXPORT(cudnnSetTensorNdDescriptor, tensor_descriptor *tensor, int type, int rank, const int *sizes,
           const int *strides) {
  if (rank < 1 || rank > MOST_DIMENSIONS) return rank < 1 ? BAD_PARAM : NOT_SUPPORTED;
  for (int i = 0; i < rank; i++) {
    if (sizes[i] < 1 || strides[i] < 1) return BAD_PARAM;
  }
  *tensor = (tensor_descriptor){type, rank};
  memcpy(tensor->sizes, sizes, (size_t)rank * sizeof *sizes);
  memcpy(tensor->strides, strides, (size_t)rank * sizeof *strides);
  return 0;
}

EXPORT(cudnnGetTensorNdDescriptor, const tensor_descriptor *tensor, int room, int *type, int *rank, int *sizes,
       int *strides) {
  if (type) *type = tensor->type;
  if (rank) *rank = tensor->rank;
  for (int i = 0; i < room && i < tensor->rank; i++) {
    if (sizes) sizes[i] = tensor->sizes[i];
    if (strides) strides[i] = tensor->strides[i];
  }
  return 0;
}

/* ---- The CTC loss ---- */

enum { LONGEST_LABEL = 256 };

typedef struct {
  int longest_label;
} ctc_descriptor;

/* clang-format off */
CREATES_A(ctc_descriptor, cudnnCreateCTCLossDescriptor) DESTROYS(cudnnDestroyCTCLossDescriptor)
ACCEPTS(cudnnSetCTCLossDescriptorEx) LAUNCHES(cudnnCTCLoss) LAUNCHES(cudnnCTCLoss_v8)
    /* clang-format on */

    EXPORT(cudnnSetCTCLossDescriptor_v9, ctc_descriptor *loss, SKIP, SKIP, SKIP, int longest_label) {
  loss->longest_label = longest_label;
  return longest_label < 0 ? BAD_PARAM : 0;
}

/* The probabilities, which are time by batch by alphabet, and a forward variable for each label and each blank. */
static int size_ctc_workspace(const tensor_descriptor *scores, int longest_label, size_t *size) {
  if (scores->rank != 3) return BAD_PARAM;
  size_t frames = (size_t)scores->sizes[0] * (size_t)scores->sizes[1];
  *size = frames * ((size_t)scores->sizes[2] + 2 * (size_t)longest_label + 1) * element_bytes(scores->type);
  return 0;
}

EXPORT(cudnnGetCTCLossWorkspaceSize, SKIP, const tensor_descriptor *scores, SKIP, SKIP, const int *label_lengths, SKIP,
       SKIP, SKIP, size_t *size) {
  int longest = 0;
  for (int i = 0; i < scores->sizes[1]; i++) longest = label_lengths[i] > longest ? label_lengths[i] : longest;
  return longest > LONGEST_LABEL ? BAD_PARAM : size_ctc_workspace(scores, longest, size);
}

EXPORT(cudnnGetCTCLossWorkspaceSize_v8, SKIP, SKIP, const ctc_descriptor *loss, const tensor_descriptor *scores, SKIP,
       size_t *size) {
  return size_ctc_workspace(scores, loss->longest_label, size);
}
