/* A device and calls to plan for. Each function fails the test on an error. */
#pragma once

#include "manifest/call.h"

device_info profile_named(const char *name);
device_info h100(void);
call_range parsed_range(const char *line);
op_call parsed_call(const char *line);
/* How many of the set's kernels equal this one. */
int count_kernel(const kernel_set *set, const kernel_spec *kernel);
