/* What the public functions do, with the further choices that the command and the harness need. */
#pragma once

#include "dgjit/core.h"
#include "ops/operator.h"
#include "tuning/table.h"

/* Runs `function` with the candidate `forced` or, if that is null, the tuned table's or planner's. Error text starts
 * with the function's name. */
dg_status runtime_call(dg_context *context, const op_function *function, const void *args, const dg_queue *queue,
                       const op_config *forced);

/* The workspace that the same call needs. Compiles nothing. */
dg_status runtime_workspace_size(dg_context *context, const op_function *function, const void *args,
                                 const dg_queue *queue, const op_config *forced, uint64_t *bytes);

/* dg_prepare. */
dg_status runtime_prepare(dg_context *context, const op_function *function, const void *args, int64_t min_rows,
                          int64_t max_rows);

/* Compiles what the cache lacks, in parallel, and loads every kernel into the current CUDA context. With a device
 * profile it only fills the cache. */
dg_status runtime_load_kernels(dg_context *context, const kernel_set *set);

/* The context's profile, or the GPU of the current CUDA context. */
dg_status runtime_device(dg_context *context, device_info *device);
/* The table that calls on that device follow, which may be empty. It lives as long as the context. */
dg_status runtime_tuned_table(dg_context *context, const tuned_table **table);
