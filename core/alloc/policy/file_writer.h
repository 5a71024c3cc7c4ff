/* Where a policy's files are written, away from the job's threads. */
#pragma once

#include "support/base.h"

struct mp_snapshot;

/* Stands for the urgent tasks that a thread is going to wait for. 0 is none. */
typedef uint64_t mp_file_receipt;

typedef struct {
  const char *text; /* for lua/moonpool/writer */
  size_t size;
  struct mp_snapshot *snapshot; /* or NULL */
  bool urgent;
  bool supersedes;          /* the task that is kept for the exit */
  bool at_exit;             /* It is kept until the job ends. */
  mp_file_receipt *receipt; /* or NULL. An urgent task joins it, or fills it in; it must then go to `await_urgent`. */
} mp_file_task;

typedef struct mp_file_writer mp_file_writer;
struct mp_file_writer {
  /* False if the task was dropped, which an urgent one is only without host memory, or behind 64 others on a disk that
   * is stuck. */
  bool (*submit)(mp_file_writer *, const mp_file_task *task);
  /* Waits for the receipt's tasks, and puts the path of their last dump, or "", in room for PATH_MAX, if not NULL.
   * With no receipt it waits until few urgent tasks are left, or a loop of OOMs would fill the host with copies. */
  void (*await_urgent)(mp_file_writer *, mp_file_receipt receipt, char *dump_path);
  /* Waits a while for every task, those that were kept for later too. */
  void (*drain)(mp_file_writer *);
  void (*destroy)(mp_file_writer *);
};
