#include "harness/indexer/state.h"

#include "base/arith.h"
#include "ops/tensor.h"

#include <string.h>

indexer_state *indexer_begin(op_trial *trial, dg_function function) {
    return token_begin_with(trial, function, sizeof(indexer_state));
}

const void *indexer_arguments(op_trial *trial, int copy) {
    indexer_state *state = trial->state;
    if (state->rotating)
        state->rotating->data = state->tensors.copies[copy];
    return &state->args;
}

void indexer_rotate(op_trial *trial, const mirror *input, dg_tensor *argument) {
    indexer_state *state = trial->state;
    if (!trial->options.timed)
        return;
    state->rotating = argument;
    trial_rotate(trial, input->tensor.data, input->bytes, state->tensors.copies);
}

void fetch_input(op_trial *trial, const mirror *input) {
    if (input->host && input->bytes)
        gpu_download(trial->gpu, input->host, input->tensor.data, input->bytes);
}

float take_real(const mirror *output, int64_t group, int64_t row, int64_t column) {
    const int64_t offset = mirror_offset(output, group, row, column);
    memcpy(output->host + offset, output->seen + offset, (size_t)dtype_bytes(output->tensor.dtype));
    return read_real(output, output->seen + offset);
}

void sample_ranges(op_trial *trial, const mirror *starts, const mirror *ends, int64_t keys) {
    uint64_t *random = &((indexer_state *)trial->state)->tensors.random;
    key_range run = {0, keys};
    for (int64_t row = 0; row < starts->tensor.shape[0]; row++) {
        if (row == 1 || (row > 0 && random_below(random, 20) == 0)) {
            run.start = random_below(random, keys + 1);
            run.end = run.start + random_below(random, keys - run.start + 1);
        }
        const key_range odd[] = {{0, 0},           {run.end, run.start},   {-5, run.end},
                                 {keys, keys + 9}, {INT32_MIN, INT32_MAX}, {INT32_MAX, INT32_MIN}};
        const int64_t pick = row == 0 ? COUNT_OF(odd) : random_below(random, 40);
        const key_range range = pick < COUNT_OF(odd) ? odd[pick] : run;
        set_integer(starts, 0, row, range.start);
        set_integer(ends, 0, row, range.end);
        run.end++;
    }
    mirror_upload(trial, starts);
    mirror_upload(trial, ends);
}

key_range range_at(const mirror *starts, const mirror *ends, int64_t row, int64_t keys) {
    const int64_t start = min64(max64(integer_at(starts, 0, row), 0), keys);
    return (key_range){start, min64(max64(integer_at(ends, 0, row), start), keys)};
}
