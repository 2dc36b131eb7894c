/* A plan whose kernels are loaded and whose tensor maps are encoded: only addresses are missing. */
#pragma once

#include "runtime/launch.h"

#include <stdalign.h>

typedef struct {
    const loaded_kernel *kernel;
    launch_shape shape;
    uint16_t map_count, hole_count; /* The holes are the tensor maps, then the plain addresses. */
    uint16_t params_at, holes_at;   /* Indices into ready_plan.pool. */
} ready_step;

/* For all steps together. A ready plan lies on the caller's stack, which could not hold the largest of each. */
enum { READY_POOL_BYTES = 21 << 10 };

typedef struct {
    uint64_t workspace_bytes;
    bool only_sized; /* For dg_workspace_size, which compiles nothing: it has no steps, and cannot run. */
    int step_count, passes;
    ready_step steps[PLAN_MAX_STEPS];
    /* Each step's parameter bytes and holes, packed, so that a warm call copies what its plan uses and no more. */
    alignas(CUtensorMap) plan_address pool[READY_POOL_BYTES / sizeof(plan_address)];
} ready_plan;

/* The leading bytes that are in use, which are all that a copy needs. */
size_t ready_plan_bytes(const ready_plan *ready);

/* Compiles and loads what is missing. */
dg_status ready_plan_make(gpu_state *gpu, const op_plan *plan, ready_plan *ready);

/* Writes the call's addresses into `ready` and launches its steps. */
dg_status ready_plan_run(gpu_state *gpu, ready_plan *ready, const op_call *call, const char *const *address_names,
                         const dg_queue *queue);
