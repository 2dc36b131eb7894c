#include "harness/token/mirror.h"

#include "base/arith.h"
#include "harness/token/reference.h"
#include "ops/tensor.h"

#include <string.h>

void *token_begin_with(op_trial *trial, dg_function function, size_t state_bytes) {
    token_state *state = gpu_alloc_host(trial->gpu, state_bytes);
    if (state)
        state->random = trial->options.seed;
    trial->function = function;
    trial->state = state;
    return state;
}

token_state *token_begin(op_trial *trial, dg_function function) {
    return token_begin_with(trial, function, sizeof(token_state));
}

token_variation token_variation_of(const op_trial *trial) {
    return trial->options.variation ? *(const token_variation *)trial->options.variation : (token_variation){0};
}

static uint8_t *poisoned_host_bytes(gpu_rig *gpu, size_t bytes) {
    uint8_t *memory = gpu_alloc_host(gpu, bytes);
    if (memory)
        memset(memory, POISON_BYTE, bytes);
    return memory;
}

mirror *mirror_add(op_trial *trial, mirror_spec spec) {
    token_state *state = trial->state;
    const int64_t gap = token_variation_of(trial).gap * max64(spec.alignment, 1), element = dtype_bytes(spec.dtype);
    const int64_t shape[] = {spec.ndim > 2 ? spec.groups : 1, spec.ndim > 1 ? spec.rows : 1, spec.columns};
    const int64_t pitch = (spec.column_major ? round_up(shape[1], 4) : shape[2]) + gap;
    const int64_t strides[] = {pitch * shape[spec.column_major ? 2 : 1] + gap, spec.column_major ? 1 : pitch,
                               spec.column_major ? pitch : 1};

    mirror *added = &state->mirrors[state->mirror_count++];
    *added = (mirror){.name = spec.name, .tensor = {.dtype = (int32_t)spec.dtype, .ndim = spec.ndim}};
    int64_t span = 1;
    for (int dim = 0; dim < spec.ndim; dim++) {
        added->tensor.shape[dim] = shape[3 - spec.ndim + dim];
        added->tensor.stride[dim] = strides[3 - spec.ndim + dim];
        span += (added->tensor.shape[dim] - 1) * added->tensor.stride[dim];
    }
    /* Ends with the last element, so that a step past it lands in a guard band. */
    added->bytes = tensor_empty(&added->tensor) ? 0 : (size_t)(span * element);
    char *start = gpu_alloc(trial->gpu, added->bytes + (size_t)(gap * element));
    added->tensor.data = start && added->bytes ? start + gap * element : NULL;
    if (!trial->options.timed || (!spec.output && spec.dtype >= DG_INT32))
        added->host = poisoned_host_bytes(trial->gpu, added->bytes);
    if (!trial->options.timed && spec.output)
        added->seen = poisoned_host_bytes(trial->gpu, added->bytes);
    return added;
}

mirror *mirror_find(const op_trial *trial, const char *name) {
    token_state *state = trial->state;
    for (int i = 0; i < state->mirror_count; i++)
        if (strcmp(state->mirrors[i].name, name) == 0)
            return &state->mirrors[i];
    return NULL;
}

int64_t mirror_offset(const mirror *view, int64_t group, int64_t row, int64_t column) {
    const dg_tensor *tensor = &view->tensor;
    const int last = tensor->ndim - 1;
    return dtype_bytes(tensor->dtype) *
           (column * tensor->stride[last] + (last > 0 ? row * tensor->stride[last - 1] : 0) +
            (last > 1 ? group * tensor->stride[0] : 0));
}

int64_t mirror_scale_offset(const mirror *scales, int64_t group, int64_t row, int64_t block) {
    const int64_t packing = scales->tensor.dtype == DG_UE8M0X4 ? 4 : 1;
    return mirror_offset(scales, group, row, block / packing) + block % packing;
}

static int64_t value_type(const mirror *view) {
    return view->tensor.dtype == DG_UE8M0X4 ? DG_UE8M0 : view->tensor.dtype;
}

float read_real(const mirror *view, const uint8_t *at) {
    uint32_t bits = 0;
    memcpy(&bits, at, (size_t)dtype_bytes(value_type(view)));
    return reference_decode(value_type(view), bits);
}

void write_real(const mirror *view, uint8_t *at, float value) {
    const int64_t dtype = value_type(view);
    const uint32_t bits = dtype == DG_UE8M0 ? reference_ceil_ue8m0(value) : reference_encode(dtype, value);
    memcpy(at, &bits, (size_t)dtype_bytes(dtype));
}

int64_t read_integer(const mirror *view, const uint8_t *at) {
    int64_t value = 0;
    memcpy(&value, at, (size_t)dtype_bytes(view->tensor.dtype));
    return view->tensor.dtype == DG_INT32 ? (int32_t)value : value;
}

void write_integer(const mirror *view, uint8_t *at, int64_t value) {
    memcpy(at, &value, (size_t)dtype_bytes(view->tensor.dtype));
}

int64_t integer_at(const mirror *view, int64_t row, int64_t column) {
    return read_integer(view, view->host + mirror_offset(view, 0, row, column));
}

void set_integer(const mirror *view, int64_t row, int64_t column, int64_t value) {
    write_integer(view, view->host + mirror_offset(view, 0, row, column), value);
}

void mirror_read_row(const mirror *view, int64_t group, int64_t row, float *values) {
    for (int64_t column = 0; column < view->tensor.shape[view->tensor.ndim - 1]; column++)
        values[column] = read_real(view, view->host + mirror_offset(view, group, row, column));
}

void mirror_upload(op_trial *trial, const mirror *input) {
    if (input->bytes)
        gpu_upload(trial->gpu, input->tensor.data, input->host, input->bytes);
}

void mirror_download(op_trial *trial, const mirror *output) {
    if (!output->bytes)
        return;
    gpu_download(trial->gpu, output->seen, output->tensor.data, output->bytes);
    memset(output->host, POISON_BYTE, output->bytes);
}

void mirror_compare(const mirror *output, trial_verdict *verdict) {
    for (size_t at = 0; at < output->bytes; at++) {
        if (output->seen[at] != output->host[at]) {
            verdict_fail(verdict, "byte %zu of %s is 0x%02x, not 0x%02x", at, output->name, output->seen[at],
                         output->host[at]);
            return;
        }
    }
}

void token_download_outputs(op_trial *trial) {
    const token_state *state = trial->state;
    for (int i = 0; i < state->mirror_count; i++)
        if (state->mirrors[i].seen)
            mirror_download(trial, &state->mirrors[i]);
}

void token_compare_outputs(const op_trial *trial, trial_verdict *verdict) {
    const token_state *state = trial->state;
    for (int i = 0; i < state->mirror_count; i++)
        if (state->mirrors[i].seen)
            mirror_compare(&state->mirrors[i], verdict);
}

void mirror_fill_normal_as(op_trial *trial, const mirror *input, int dtype, float deviation) {
    token_state *state = trial->state;
    if (input->bytes)
        gpu_fill_normal(trial->gpu, input->tensor.data, dtype, (int64_t)input->bytes / dtype_bytes(dtype), deviation,
                        random_next(&state->random));
}

void mirror_fill_normal(op_trial *trial, const mirror *input) {
    mirror_fill_normal_as(trial, input, input->tensor.dtype, 1);
}

void token_reset(op_trial *trial) {
    const token_state *state = trial->state;
    for (const mirror *output = state->mirrors; output < state->mirrors + state->mirror_count; output++)
        if (output->seen && output->bytes)
            gpu_set_bytes(trial->gpu, output->tensor.data, POISON_BYTE, output->bytes);
}

const void *token_arguments(op_trial *trial, int copy) {
    token_state *state = trial->state;
    /* The structs all start alike, so any member of the union reaches the first tensor. */
    if (state->copies[copy])
        state->args.quantize.input.data = state->copies[copy];
    return &state->args;
}
