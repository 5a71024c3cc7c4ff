/* What a capture builds, and a graph launch reads. */
#pragma once

#include "bindings/fake_cuda/driver/driver.h"
#include "support/array.h"

typedef struct {
  operation work;
  uint64_t spans[2];       /* the segments or reservations of its target and its source, when it was captured */
  void (*release)(void *); /* for the argument of a HOST_CALL */
} node;

/* One struct is the capture, then the graph, and each executable graph made from it. */
struct CUgraph_st {
  graph *next; /* among the open captures */
  uint64_t id;
  CUstreamCaptureMode mode;
  pthread_t thread;
  stream_state *origin, *members;
  atomic_bool invalidated;
  atomic_int references;
  size_t launches;      /* all that was captured */
  MP_ARRAY(node) nodes; /* the same, with one for each run of kernels */
};

/* The work, with the spans in which its addresses are mapped now. */
node node_of(operation work);
CUresult release_graph(graph *made);
