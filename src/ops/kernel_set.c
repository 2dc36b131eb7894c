#include "ops/operator.h"

#include "base/arith.h"
#include "base/error.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

typedef struct {
    config_sink sink;
    kernel_set *set;
    const device_info *device;
    op_call call;
    dg_status status;
    op_plan plan;
} collector;

/* The slot of `places` that has the kernel, or the free one where it belongs. */
static int *place_of(const kernel_set *set, const kernel_spec *kernel) {
    int64_t values[KERNEL_MAX_CONSTANTS];
    for (int i = 0; i < kernel->constant_count; i++)
        values[i] = kernel->constants[i].value;
    uint64_t hash = XXH3_64bits_withSeed(values, (size_t)kernel->constant_count * sizeof *values,
                                         XXH3_64bits(kernel->name, strlen(kernel->name)));
    for (;; hash++) {
        int *place = &set->places[hash % (2 * (uint64_t)set->capacity)];
        if (*place == 0 || kernel_spec_equal(&set->kernels[*place - 1], kernel))
            return place;
    }
}

static bool grow(kernel_set *set) {
    const int capacity = 2 * set->capacity + 16;
    int *places = calloc(2 * (size_t)capacity, sizeof *places);
    kernel_spec *kernels = places ? realloc(set->kernels, (size_t)capacity * sizeof *kernels) : NULL;
    if (!kernels) {
        free(places);
        return false;
    }
    free(set->places);
    set->places = places;
    set->kernels = kernels;
    set->capacity = capacity;
    for (int i = 0; i < set->count; i++)
        *place_of(set, &kernels[i]) = i + 1;
    return true;
}

static bool add_kernel(kernel_set *set, const kernel_spec *kernel) {
    if (set->count == set->capacity && !grow(set))
        return false;
    int *place = place_of(set, kernel);
    if (*place == 0) {
        set->kernels[set->count] = *kernel;
        *place = ++set->count;
    }
    return true;
}

dg_status kernel_set_add_plan(kernel_set *set, const op_plan *plan) {
    for (const plan_step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
        if (!add_kernel(set, &step->kernel))
            return FAIL(DG_OUT_OF_MEMORY, "no memory for a list of kernels");
        for (int i = 0; i < step->address_count; i++)
            set->reports_faults |= step->addresses[i].slot == SLOT_FAULT_BOARD;
    }
    return DG_OK;
}

static void collect_kernels(config_sink *sink, const op_config *config, double cost) {
    (void)cost;
    collector *state = (collector *)sink;
    if (state->status == DG_OK)
        state->status = op_plan_with(&state->call, state->device, config, &state->plan);
    if (state->status == DG_OK)
        state->status = kernel_set_add_plan(state->set, &state->plan);
}

static dg_status collect_at(collector *state, const op_call *call, int64_t rows) {
    const op_field *rows_field = op_rows_field(call->op);
    state->call = *call;
    if (rows_field) {
        *field_integer(&state->call.problem, rows_field) = rows;
        call->op->derive(&state->call.problem);
    }
    TRY(op_check(&state->call, state->device));
    call->op->candidates(&state->call.problem, state->device, &state->sink);
    return state->status;
}

dg_status kernel_set_add_call(kernel_set *set, const op_call *call, int64_t min_rows, int64_t max_rows,
                              const device_info *device) {
    const op_field *field = op_rows_field(call->op);
    if (field && (min_rows < field->min || min_rows > max_rows || max_rows > field->max))
        return FAIL(DG_INVALID, "%s = %" PRId64 "..%" PRId64 ": must rise, within %" PRId64 "..%" PRId64, field->name,
                    min_rows, max_rows, field->min, field->max);
    /* A plan would take half of the 64 KiB of stack that a caller's thread may have. */
    collector *state = calloc(1, sizeof *state);
    if (!state)
        return FAIL(DG_OUT_OF_MEMORY, "no memory for a plan");
    state->sink.add = collect_kernels;
    state->set = set;
    state->device = device;
    dg_status status = collect_at(state, call, max_rows);
    /* Each size class but the last ends at a power of two. */
    for (int64_t rows = 1; status == DG_OK && field && rows < max_rows; rows *= 2)
        if (rows >= min_rows)
            status = collect_at(state, call, rows);
    free(state);
    return status;
}

void kernel_set_free(kernel_set *set) {
    free(set->kernels);
    free(set->places);
    *set = (kernel_set){0};
}
