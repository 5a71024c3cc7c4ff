/* Noticing Ctrl-C from any thread that waits. The program's own handler still runs. */
#pragma once

#include "support/base.h"

typedef struct {
  bool is_on;
  unsigned count_before;
} mp_interrupt_watch;

/* Each does nothing if the watch is that way already. */
void mp_begin_watch(mp_interrupt_watch *watch);
void mp_end_watch(mp_interrupt_watch *watch);

/* Since the watch began. False for NULL. */
bool mp_is_interrupted(const mp_interrupt_watch *watch);
