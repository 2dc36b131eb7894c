/* One kernel launch, for plans and for users' kernels. */
#pragma once

#include "runtime/kernel_table.h"

typedef struct {
    uint32_t grid[3], block[3], cluster[3]; /* Each at least 1. */
    uint32_t shared_bytes;
    bool wants_most_shared; /* Of the memory that an SM divides between shared memory and L1. */
} launch_shape;

/* Checks the caller's queue, which may be null, and copies it. */
dg_status queue_read(const dg_queue *given, dg_queue *queue);
/* Fills in the workspace from the queue's get_workspace, if that is to give it. No lock may be held. */
dg_status queue_get_workspace(dg_queue *queue, uint64_t bytes);

/* `overlap` asks for programmatic dependent launch, where the GPU has it. Graphs have it only from CUDA 12.3. */
dg_status launch_kernel(const gpu_state *gpu, const loaded_kernel *kernel, const launch_shape *shape, CUstream stream,
                        bool overlap, void **params);
