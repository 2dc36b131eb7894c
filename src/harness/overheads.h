/* What the library costs on the host. */
#pragma once

#include "harness/gpu.h"

typedef struct {
    double compile_seconds;     /* The median of several kernels, compiled one at a time into an empty cache. */
    double ready_milliseconds;  /* The first call in a new context, whose kernel is in the cache. */
    double call_microseconds;   /* A warm call. */
    double launch_microseconds; /* The driver's launch of the same kernel, with its parameters ready. */
} overheads;

dg_status overheads_measure(gpu_rig *gpu, overheads *measured);
