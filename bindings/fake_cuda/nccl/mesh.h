/* Messages among the ranks of one communicator, which are threads or processes of one user on one machine. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct mesh mesh;

/* Messages from one rank on one channel arrive in order. */
typedef enum { COLLECTIVE, POINT_TO_POINT } channel;

/* What the sender was asked to do. Its peers must have been asked the same. */
typedef struct {
  uint64_t count;
  int32_t kind, type, reduction, root;
} signature;

typedef struct {
  signature signature;
  uint64_t size;
  int32_t source, channel;
  int64_t basis; /* of the sender's bytes, whether or not they follow */
} envelope;

typedef struct message {
  struct message *next;
  envelope envelope;
  char bytes[];
} message;

/* Joins the ranks that give the same `id`, without waiting for them. NULL, with errno, if it cannot. */
mesh *mesh_open(uint64_t id, int rank, int size);
/* The first message to a rank waits for that rank to join. False if it has left. */
bool mesh_send(mesh *self, int peer, envelope head, const void *bytes);
/* NULL if the peer has left, or this rank has. The caller frees it. */
message *mesh_receive(mesh *self, int peer, channel on);
/* Ends this rank's waits, and its peers' waits for it. */
void mesh_leave(mesh *self);
/* No other thread may be in a call. */
void mesh_close(mesh *self);
