/* Which engines cuDNN would offer for a graph on this card, and the workspace of each. */
#pragma once

#include "bindings/fake_cuda/libraries/cudnn_descriptors.h"

/* Gives final heuristics their results: configs, the best first, each with its engine and its workspace.
 * Returns cuDNN's error. */
int list_configs(descriptor *heuristics);

/* The first convolution in a graph, or NULL. */
const descriptor *convolution_in(const descriptor *operation_graph);
