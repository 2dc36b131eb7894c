// Adds up each token's results in FP32, in the order of its slots and then the shared experts'. blockIdx.x is the
// token, and a thread takes a run. Constants: TYPE, WEIGHTS_ON_INPUT, HAS_SHARED, HAS_SHARED_GATE.
#include "layer/slots.cuh"
#include "token/run.cuh"

static_assert(sizeof(combine_params) == PARAM_BYTES);

constexpr int RUN = LAYER_RUN_VALUES, TERMS = TOPK + HAS_SHARED;
constexpr int BATCH = ceil_div(TERMS, ceil_div(TERMS, 10)); // Terms whose loads are in flight at once.

// The rows of results are padded to whole runs, and what lies there is never stored.
inline void add_terms(const combine_params &p, const Slots &slots, int first, u64 offset, float (&sums)[RUN]) {
    int rows[BATCH];
    float weights[BATCH];
    InputRun<TYPE, RUN, true> runs[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
        const int slot = first + i;
        rows[i] = slot < TOPK ? p.routing.slot_rows[blockIdx.x * TOPK + slot] : slot < TERMS ? int(blockIdx.x) : NO_ROW;
        weights[i] = slot < TOPK ? (WEIGHTS_ON_INPUT ? 1 : slots.weights(blockIdx.x)[slot])
                                 : (HAS_SHARED_GATE ? p.gates[blockIdx.x] : 1);
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
        runs[i] = {};
        if (rows[i] != NO_ROW)
            runs[i].load_aligned((first + i < TOPK ? p.results : p.shared_results) + rows[i] * p.results_stride +
                                 offset);
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
        // A skipped slot's weight may be anything.
        const float weight = rows[i] != NO_ROW ? weights[i] : 0;
#pragma unroll
        for (int value = 0; value < RUN; value++)
            sums[value] = fmaf(weight, runs[i][value], sums[value]);
    }
}

extern "C" __global__ void __launch_bounds__(COMBINE_THREADS, 6) KERNEL_NAME(const __grid_constant__ combine_params p) {
    const Slots slots(p.routing);
    const u32 column = (blockIdx.y * COMBINE_THREADS + threadIdx.x) * RUN;
    const u64 offset = u64(column) * type_bytes(TYPE);
    const bool is_live = blockIdx.x < slots.tokens && column < p.hidden;
    if (is_live && !WEIGHTS_ON_INPUT && threadIdx.x == 0)
        prefetch_line(slots.weights(blockIdx.x));
    begin_kernel();
    if (!is_live)
        return;
    float sums[RUN] = {};
#pragma unroll 1
    for (int first = 0; first < TERMS; first += BATCH)
        add_terms(p, slots, first, offset, sums);
    OutputRun<TYPE, RUN>(sums).store(slots.row_of(p.y, p.y_stride, blockIdx.x) + offset, int(p.hidden - column));
}
