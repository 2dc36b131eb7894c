#include "ops/layer/workspace.h"

#include "base/arith.h"
#include "gemm/params.h"
#include "ops/layer/steps.h"

enum {
    CHUNK_BYTES = 960 << 20,
    CHUNK_SLOTS = 1 << 18 /* Every block of route.cuh reads the counts of all. */
};

/* The second linear's results replace the first's input. */
static int64_t outer_row_bytes(const layer_problem *layer, int mlp) {
    return max64(layer_input_stride(layer, 2 * mlp), layer_output_stride(layer, 2 * mlp + 1));
}

/* With what a GEMM needs to reorder its A, which is up to three times as long where a shard cuts its groups. */
static int64_t bytes_for_each_token(const layer_problem *layer) {
    int64_t bytes = (2 * layer->topk + 1) * (int64_t)sizeof(int32_t);
    for (int linear = 0; linear < layer_linear_count(layer); linear++) {
        const int64_t input = layer_input_stride(layer, linear);
        const bool is_second = linear % 2, reorders = layer_linear_of(layer, linear).packing & DG_WEIGHTS_REORDERED;
        const int64_t row =
            (is_second ? input : outer_row_bytes(layer, linear / 2) + layer_output_stride(layer, linear)) +
            layer_scale_columns(layer, linear) * (int64_t)sizeof(float) + (reorders ? input * (is_second ? 3 : 1) : 0);
        bytes += layer_rows(layer, linear, 1) * row;
    }
    return bytes;
}

layer_chunks layer_chunks_of(const layer_problem *layer) {
    if (layer_is_dense(layer))
        return (layer_chunks){1, max64(layer->tokens, 1), power_of_two_from(max64(layer->tokens, 1))};
    const int64_t most = max64(min64(CHUNK_BYTES / bytes_for_each_token(layer), CHUNK_SLOTS / layer->topk), 1);
    const int64_t tokens = max64(layer->tokens, 1), passes = ceil_div(tokens, most);
    return (layer_chunks){passes, ceil_div(tokens, passes), min64(power_of_two_from(tokens), most)};
}

int64_t layer_first_sweep_counter(const layer_problem *layer, int64_t tokens) {
    return ceil_div(tokens * layer->topk, PROGRESS_ROWS);
}

int64_t layer_progress_count(const layer_problem *layer, int64_t tokens) {
    return layer_first_sweep_counter(layer, tokens) + ceil_div(layer->hidden, LAYER_LINE_VALUES);
}

static uint64_t reserve(op_plan *plan, int64_t count, int64_t bytes_of_each) {
    return plan_reserve_workspace(plan, (uint64_t)(count * bytes_of_each));
}

layer_places layer_reserve_workspace(op_plan *plan, const layer_problem *layer, int64_t tokens) {
    const int64_t slots = tokens * layer->topk;
    layer_places at = {0};
    at.offsets = reserve(plan, layer->experts + 3, sizeof(int32_t));
    at.slot_rows = reserve(plan, slots, sizeof(int32_t));
    at.counts = reserve(plan, ceil_div(slots, SEGMENT_SLOTS) * layer->experts, sizeof(int32_t));
    at.gates = reserve(plan, layer->has_shared_gate ? tokens : 0, sizeof(float));
    at.row_tokens = reserve(plan, slots, sizeof(int32_t));
    at.progress = reserve(plan, layer_progress_count(layer, tokens), sizeof(uint32_t));
    for (int linear = 0; linear < layer_linear_count(layer); linear++) {
        const int64_t rows = layer_rows(layer, linear, tokens);
        linear_places *own = &at.linears[linear];
        own->offsets = at.offsets;
        own->input =
            reserve(plan, rows, linear % 2 ? layer_input_stride(layer, linear) : outer_row_bytes(layer, linear / 2));
        own->scales = reserve(plan, layer_scale_columns(layer, linear), layer_scale_stride(rows));
        own->output = linear % 2 ? own[-1].input : reserve(plan, rows, layer_output_stride(layer, linear));
    }
    return at;
}
