/* The processes on a card, from NVML. */
#pragma once

#include "device/driver.h"

/* As mp_driver's `list_processes`. */
size_t mp_nvml_processes(mp_driver *unused, const mp_card *card, mp_card_process out[MP_MOST_CARD_PROCESSES]);
