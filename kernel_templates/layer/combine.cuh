// Adds up each token's results in FP32, in the order of its slots and then the shared experts'. A block has a few
// tokens along x, and along y a piece of their columns. A team takes one token at a time, a run in each thread.
// Constants: TYPE, WEIGHTS_ON_INPUT, HAS_SHARED, HAS_SHARED_GATE.
#include "layer/follow.cuh"
#include "layer/slots.cuh"
#include "ptx/shared.cuh"
#include "token/run.cuh"

static_assert(sizeof(combine_params) == PARAM_BYTES);

constexpr int RUN = LAYER_RUN_VALUES, TERMS = TOPK + HAS_SHARED, LINE_LANES = LINE_BYTES / (RUN * type_bytes(TYPE));
constexpr int BATCH = ceil_div(TERMS, ceil_div(TERMS, 9)); // Terms whose loads are in flight at once.

struct alignas(8) Term {
    int row;
    float weight;
};
static_assert(sizeof(Term) == COMBINE_TERM_BYTES);

// All that it reads is [settled]. A skipped slot's weight may be anything.
inline Term find_term(const combine_params &p, const Slots &slots, u32 token, u32 slot) {
    if (HAS_SHARED && slot == TOPK)
        return {int(token), HAS_SHARED_GATE ? __uint_as_float(load_settled(p.gates + token)) : 1};
    const int row = load_settled(p.routing.slot_rows + token * TOPK + slot);
    const float weight = WEIGHTS_ON_INPUT ? 1 : __uint_as_float(load_settled(slots.weights(token) + slot));
    return {row, row == NO_ROW ? 0 : weight};
}

inline const char *result_of(const combine_params &p, int slot, int row, u32 offset) {
    return (slot < TOPK ? p.results : p.shared_results) + offset + u64{u32(row)} * u32(p.results_stride);
}

// The rows of results are padded to whole runs, and what lies there is never stored.
inline void add_terms(const combine_params &p, const Term *terms, int first, u32 offset, float (&sums)[RUN]) {
    float weights[BATCH];
    InputRun<TYPE, RUN, true> runs[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
        const Term term = first + i < TERMS ? terms[first + i] : Term{NO_ROW, 0};
        runs[i] = {}, weights[i] = term.weight;
        if (term.row != NO_ROW)
            runs[i].load_aligned(result_of(p, first + i, term.row, offset));
    }
#pragma unroll
    for (int i = 0; i < BATCH * RUN; i++)
        sums[i % RUN] = fmaf(weights[i / RUN], runs[i / RUN][i % RUN], sums[i % RUN]);
}

// The lanes that read a line share its terms.
inline void discard_terms(const combine_params &p, const Term *terms, u32 line_offset) {
#pragma unroll 1
    for (int slot = lane_index() % LINE_LANES; slot < TERMS; slot += LINE_LANES)
        if (terms[slot].row != NO_ROW)
            discard_line(result_of(p, slot, terms[slot].row, line_offset));
}

inline void await_results(const combine_params &p, u32 column) {
    const u32 sweep = column / p.sweep_columns, rows = load_settled(p.routing.offsets + p.routing.experts);
    await_progress(p.progress + sweep, rows * min(p.hidden - sweep * p.sweep_columns, p.sweep_columns));
}

extern "C" __global__ void __launch_bounds__(COMBINE_THREADS, 6) KERNEL_NAME(const __grid_constant__ combine_params p) {
    Term *const terms = shared_pointer<Term>(0);
    const Slots slots(p.routing);
    const u32 first_token = blockIdx.x * p.block_tokens;
    const u32 tokens = first_token < slots.tokens ? min(slots.tokens - first_token, p.block_tokens) : 0;
    const u32 team = threadIdx.x >> p.team_log2, first_column = (blockIdx.y << p.team_log2) * RUN;
    const u32 column = first_column + (threadIdx.x - (team << p.team_log2)) * RUN;
    const u32 offset = column * type_bytes(TYPE), line_offset = offset / LINE_BYTES * LINE_BYTES;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < tokens * TERMS; i += COMBINE_THREADS)
        terms[i] = find_term(p, slots, first_token + i / TERMS, i % TERMS);
    // Either way the terms pass a [barrier].
    if (p.progress) {
        await_results(p, first_column);
    } else {
        sync_block();
        begin_kernel();
    }

#pragma unroll 1
    for (u32 token = team; token - team < tokens; token += COMBINE_THREADS >> p.team_log2) {
        if (token < tokens && column < p.hidden) {
            float sums[RUN] = {};
#pragma unroll 1
            for (int first = 0; first < TERMS; first += BATCH)
                add_terms(p, terms + token * TERMS, first, offset, sums);
            OutputRun<TYPE, RUN>(sums).store(slots.row_of(p.y, p.y_stride, first_token + token) + offset,
                                             int(p.hidden - column));
        }
        __syncwarp(); // [barrier] Each line has been read.
        if (p.discards && token < tokens && line_offset < p.results_stride)
            discard_terms(p, terms + token * TERMS, line_offset);
    }
    end_following();
}
