/* The seccomp filter that stops a job at each system call that names a file, for its tracer to look at. */
#pragma once

#include "support/base.h"

/* For this process and all that it starts. With no tracer the calls fail. False, with errno, if it cannot be done. */
bool mp_install_filter(void);

/* The name of the call that the filter gave this number. */
const char *mp_filtered_call(unsigned long number);
