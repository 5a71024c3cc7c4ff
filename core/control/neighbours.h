/* Reaching a job's neighbours through their sockets. */
#pragma once

#include "alloc/host.h"

/* It lasts as long as the process. With MOONPOOL_SOCKETS=none it finds nobody. */
mp_neighbours *mp_socket_neighbours(void);
