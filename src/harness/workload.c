#include "harness/workload.h"

#include "base/arith.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum { ROTATED_BYTES = 256 << 20 };

#define WORKLOAD(name) extern const workload name;
#include "harness/list.h"
#undef WORKLOAD

const workload *const all_workloads[] = {
#define WORKLOAD(name) &(name),
#include "harness/list.h" // NOLINT(readability-duplicate-include)
#undef WORKLOAD
    NULL};

const workload *workload_find(const char *operator_name) {
    for (const workload *const *each = all_workloads; *each; ++each)
        for (const char *const *name = (*each)->operators; *name; ++name)
            if (strcmp(*name, operator_name) == 0)
                return *each;
    return NULL;
}

void trial_count_copies(op_trial *trial, size_t bytes) {
    const bool rotates = trial->options.timed && bytes > 0;
    trial->copies = rotates ? (int)min64(ceil_div(ROTATED_BYTES, (int64_t)bytes), TRIAL_MAX_COPIES) : 1;
}

void trial_rotate(op_trial *trial, void *first, size_t bytes, void *copies[TRIAL_MAX_COPIES]) {
    trial_count_copies(trial, bytes);
    trial_rotate_along(trial, first, bytes, copies);
}

void trial_rotate_along(op_trial *trial, void *first, size_t bytes, void *copies[TRIAL_MAX_COPIES]) {
    trial->rotating_bytes += bytes;
    copies[0] = first;
    for (int i = 1; i < trial->copies; ++i) {
        copies[i] = gpu_alloc(trial->gpu, bytes);
        gpu_copy(trial->gpu, copies[i], first, bytes);
    }
}

void verdict_fail(trial_verdict *verdict, const char *format, ...) {
    if (verdict->wrong)
        return;
    verdict->wrong = true;
    va_list values;
    va_start(values, format);
    vsnprintf(verdict->reason, sizeof verdict->reason, format, values);
    va_end(values);
}

dg_tensor packed_tensor(void *data, int dtype, int ndim, const int64_t *shape) {
    dg_tensor tensor = {.data = data, .dtype = dtype, .ndim = ndim};
    int64_t stride = 1;
    for (int dim = ndim - 1; dim >= 0; --dim) {
        tensor.shape[dim] = shape[dim];
        tensor.stride[dim] = stride;
        stride *= shape[dim];
    }
    return tensor;
}

/* SplitMix64. */
uint64_t random_next(uint64_t *state) {
    uint64_t x = *state += 0x9E3779B97F4A7C15;
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
    return x ^ (x >> 31);
}

int64_t random_below(uint64_t *state, int64_t count) {
    return (int64_t)(random_next(state) % (uint64_t)count);
}
