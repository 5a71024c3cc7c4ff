/* cuDNN's recurrent layers: where each weight lies, and how much room a pass takes. The sizes follow what cuDNN 9.19
 * answers; docs/fake-libraries.md says how closely. */
#include "bindings/fake_cuda/libraries/cudnn.h"

/* From cudnnRNNMode_t, cudnnRNNBiasMode_t and the flags. */
enum { LSTM = 2, GRU = 3, NO_BIAS = 0, INPUT_BIAS = 1, DOUBLE_BIAS = 2, RECURRENT_BIAS = 3, PADDED_IO = 1 };

enum { RANDOM_STATE_BYTES = 48, STEPS_AT_ONCE = 256, PRODUCT_WORKSPACE_BYTES = 8 << 20, RESERVE_HEADER_BYTES = 256 };

typedef struct {
  float probability;
} dropout_descriptor;

typedef struct {
  int cell, bias, type;
  size_t gates, directions, layers;
  size_t input, hidden, output; /* The output is narrower than the hidden state if it is projected. */
  bool drops, is_padded;
} rnn_descriptor;

typedef struct {
  size_t steps, batch, width, tokens;
} sequence_descriptor;

/* clang-format off */
CREATES_A(dropout_descriptor, cudnnCreateDropoutDescriptor) DESTROYS(cudnnDestroyDropoutDescriptor)
CREATES_A(rnn_descriptor, cudnnCreateRNNDescriptor) DESTROYS(cudnnDestroyRNNDescriptor)
CREATES_A(sequence_descriptor, cudnnCreateRNNDataDescriptor) DESTROYS(cudnnDestroyRNNDataDescriptor)
    /* clang-format on */

    /* ---- Dropout ---- */

    /* A generator for half of the threads that the device can run at once. */
    static size_t dropout_state_bytes(void) {
  size_t processors = (size_t)attribute_of(current_device(), CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  size_t threads = (size_t)attribute_of(current_device(), CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR);
  return mp_round_up(processors * threads / 2, 256) * RANDOM_STATE_BYTES;
}

EXPORT(cudnnDropoutGetStatesSize, SKIP, size_t *size) {
  *size = dropout_state_bytes();
  return 0;
}

EXPORT(cudnnRestoreDropoutDescriptor, dropout_descriptor *dropout, SKIP, float probability, void *states, size_t size) {
  if (probability < 0 || probability > 1 || (states && size < dropout_state_bytes())) return BAD_PARAM;
  dropout->probability = probability;
  return 0;
}

EXPORT(cudnnSetDropoutDescriptor, dropout_descriptor *dropout, library_object *handle, float probability, void *states,
       size_t size) {
  int failure = export_cudnnRestoreDropoutDescriptor(dropout, handle, probability, states, size);
  return failure || !states ? failure : LAUNCH_ON(handle->stream);
}

/* ---- Descriptors ---- */

EXPORT(cudnnSetRNNDescriptor_v8, rnn_descriptor *rnn, SKIP, int cell, int bias, int is_bidirectional, int skips_input,
       int type, SKIP, SKIP, int input, int hidden, int output, int layers, const dropout_descriptor *dropout,
       unsigned flags) {
  if (cell < 0 || cell > GRU || bias < 0 || bias > RECURRENT_BIAS) return BAD_PARAM;
  if (input < 1 || output < 1 || output > hidden || layers < 1) return BAD_PARAM;
  if (skips_input || (output != hidden && cell != LSTM)) return NOT_SUPPORTED;
  static const size_t gates[] = {1, 1, [LSTM] = 4, [GRU] = 3};
  *rnn = (rnn_descriptor){.cell = cell,
                          .bias = bias,
                          .type = type,
                          .gates = gates[cell],
                          .directions = is_bidirectional ? 2 : 1,
                          .layers = (size_t)layers,
                          .input = (size_t)input,
                          .hidden = (size_t)hidden,
                          .output = (size_t)output,
                          .drops = dropout && dropout->probability > 0,
                          .is_padded = flags & PADDED_IO};
  return 0;
}

EXPORT(cudnnSetRNNDataDescriptor, sequence_descriptor *sequences, SKIP, SKIP, int steps, int batch, int width,
       const int *lengths) {
  if (steps < 1 || batch < 1 || width < 1) return BAD_PARAM;
  *sequences = (sequence_descriptor){(size_t)steps, (size_t)batch, (size_t)width};
  for (int i = 0; i < batch; i++) {
    if (lengths[i] < 0 || lengths[i] > steps) return BAD_PARAM;
    sequences->tokens += (size_t)lengths[i];
  }
  return 0;
}

/* ---- Weights. Each direction of each layer is a pseudo-layer. All their matrices come first, then their biases. ----
 */

static bool is_projected(const rnn_descriptor *rnn) { return rnn->output != rnn->hidden; }

static size_t input_width(const rnn_descriptor *rnn, size_t pseudo_layer) {
  return pseudo_layer < rnn->directions ? rnn->input : rnn->output * rnn->directions;
}

/* In elements, of the pseudo-layers before this one. */
static size_t matrices_before(const rnn_descriptor *rnn, size_t pseudo_layer) {
  size_t columns = 0;
  for (size_t i = 0; i < pseudo_layer; i++)
    columns += rnn->gates * (input_width(rnn, i) + rnn->output) + (is_projected(rnn) ? rnn->output : 0);
  return columns * rnn->hidden;
}

static size_t biases_per_layer(const rnn_descriptor *rnn) {
  return rnn->bias == NO_BIAS ? 0 : rnn->gates * (rnn->bias == DOUBLE_BIAS ? 2 : 1);
}

static size_t weight_bytes(const rnn_descriptor *rnn) {
  size_t count = rnn->layers * rnn->directions;
  return (matrices_before(rnn, count) + count * biases_per_layer(rnn) * rnn->hidden) * element_bytes(rnn->type);
}

EXPORT(cudnnGetRNNWeightSpaceSize, SKIP, const rnn_descriptor *rnn, size_t *size) {
  *size = weight_bytes(rnn);
  return rnn->layers ? 0 : BAD_PARAM;
}

/* A place in the weights. One with no rows does not exist. */
typedef struct {
  size_t offset, rows, columns;
} weight;

/* `id` counts the gates' matrices for the input, then those for the state, and then the projection. */
static weight find_matrix(const rnn_descriptor *rnn, size_t pseudo_layer, size_t id) {
  size_t width = input_width(rnn, pseudo_layer), for_input = mp_min(id, rnn->gates);
  size_t offset =
      matrices_before(rnn, pseudo_layer) + rnn->hidden * (for_input * width + (id - for_input) * rnn->output);
  if (id == 2 * rnn->gates) return (weight){offset, is_projected(rnn) ? rnn->output : 0, rnn->hidden};
  return (weight){offset, rnn->hidden, id < rnn->gates ? width : rnn->output};
}

static weight find_bias(const rnn_descriptor *rnn, size_t pseudo_layer, size_t id) {
  if (id == 2 * rnn->gates) return (weight){0};
  if (rnn->bias != DOUBLE_BIAS && rnn->bias != (id < rnn->gates ? INPUT_BIAS : RECURRENT_BIAS)) return (weight){0};
  size_t before = pseudo_layer * biases_per_layer(rnn) + id % biases_per_layer(rnn);
  return (weight){matrices_before(rnn, rnn->layers * rnn->directions) + before * rnn->hidden, rnn->hidden, 1};
}

static void describe_weight(weight found, int type, uintptr_t weights, tensor_descriptor *tensor, uintptr_t *address) {
  int rows = (int)found.rows, columns = (int)found.columns;
  if (tensor) *tensor = (tensor_descriptor){type, rows ? 3 : 0, {1, rows, columns}, {rows * columns, columns, 1}};
  if (address) *address = rows ? weights + found.offset * element_bytes(type) : 0;
}

EXPORT(cudnnGetRNNWeightParams, SKIP, const rnn_descriptor *rnn, unsigned pseudo_layer, size_t size, uintptr_t weights,
       unsigned id, tensor_descriptor *matrix, uintptr_t *matrix_address, tensor_descriptor *bias,
       uintptr_t *bias_address) {
  if (pseudo_layer >= rnn->layers * rnn->directions || id >= 2 * rnn->gates + (rnn->cell == LSTM)) return BAD_PARAM;
  if (size < weight_bytes(rnn)) return BAD_PARAM;
  describe_weight(find_matrix(rnn, pseudo_layer, id), rnn->type, weights, matrix, matrix_address);
  describe_weight(find_bias(rnn, pseudo_layer, id), rnn->type, weights, bias, bias_address);
  return 0;
}

/* ---- Room ---- */

/* What the backward pass needs of each token: every layer's gates and states, the outputs between layers, and a bit
 * for each of those that may have been dropped. */
static size_t reserve_bytes(const rnn_descriptor *rnn, const sequence_descriptor *in) {
  size_t in_cell = (rnn->cell == LSTM ? 5 : rnn->cell == GRU ? 6 : 1) * rnn->hidden;
  if (is_projected(rnn)) in_cell += rnn->hidden + rnn->output;
  size_t kept = rnn->directions * (rnn->layers * in_cell + (rnn->layers - 1) * rnn->hidden);
  size_t bits = rnn->drops ? (rnn->layers - 1) * rnn->directions * rnn->directions * rnn->output : 0;
  return in->tokens * kept * element_bytes(rnn->type) + in->steps * in->batch * bits / 8 + RESERVE_HEADER_BYTES;
}

/* The larger of what the two passes take, a copy of the weights, and room for each pseudo-layer's products. */
static size_t workspace_bytes(const rnn_descriptor *rnn, const sequence_descriptor *in, bool is_training) {
  size_t hidden = rnn->hidden, count = rnn->layers * rnn->directions, widest = mp_max(rnn->input, hidden);
  size_t forward, backward;
  if (rnn->directions == 1) {
    forward = mp_min(in->tokens, STEPS_AT_ONCE * in->batch) * rnn->gates * hidden;
    backward = in->tokens * (widest + (rnn->layers == 1 ? hidden : 0));
  } else {
    forward = in->tokens * (2 * rnn->gates + 4) * hidden;
    backward = in->tokens * (4 * widest + (rnn->layers == 1 ? 2 : 4) * hidden);
  }
  /* Padded inputs and outputs are packed first, and so are their gradients. */
  size_t packed = rnn->is_padded ? in->steps * in->batch * (rnn->input + rnn->directions * hidden) : 0;
  size_t states = count * in->batch * hidden * (rnn->cell == LSTM ? 2 : 1) * (rnn->is_padded ? 5 : 3);
  size_t elements = mp_max(forward + packed, is_training ? backward + 2 * packed : 0) + states;
  return elements * element_bytes(rnn->type) + weight_bytes(rnn) + count * PRODUCT_WORKSPACE_BYTES;
}

EXPORT(cudnnGetRNNTempSpaceSizes, SKIP, const rnn_descriptor *rnn, int is_training, const sequence_descriptor *in,
       size_t *workspace, size_t *reserve) {
  if (!rnn->layers || !in->batch) return BAD_PARAM;
  if (workspace) *workspace = workspace_bytes(rnn, in, is_training);
  if (reserve) *reserve = is_training ? reserve_bytes(rnn, in) : 0;
  return 0;
}

/* ---- Passes ---- */

/* How the parameters of each pass end. */
#define SPACES size_t weights, SKIP, size_t workspace, SKIP, size_t reserve
#define RUN_PASS(is_training)                                                                                     \
  (in->width != rnn->input || weights < weight_bytes(rnn) || workspace < workspace_bytes(rnn, in, is_training) || \
           ((is_training) && reserve < reserve_bytes(rnn, in))                                                    \
       ? BAD_PARAM                                                                                                \
       : LAUNCH_ON(handle->stream))

EXPORT(cudnnRNNForward, const library_object *handle, const rnn_descriptor *rnn, int is_training, SKIP,
       const sequence_descriptor *in, SKIP_4, SKIP_4, SKIP, SPACES) {
  return RUN_PASS(is_training);
}

EXPORT(cudnnRNNBackwardData_v8, const library_object *handle, const rnn_descriptor *rnn, SKIP_4,
       const sequence_descriptor *in, SKIP_4, SKIP_4, SKIP, SPACES) {
  return RUN_PASS(true);
}

EXPORT(cudnnRNNBackwardWeights_v8, const library_object *handle, const rnn_descriptor *rnn, SKIP, SKIP,
       const sequence_descriptor *in, SKIP_4, SKIP, SPACES) {
  return RUN_PASS(true);
}
