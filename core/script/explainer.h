/* The explainer of OOMs, which runs lua/moonpool/why/message.lua. */
#pragma once

#include "alloc/host.h"

/* Gives the allocator one, unless it has one. False without host memory. */
bool mp_start_explainer(moonpool *allocator);
