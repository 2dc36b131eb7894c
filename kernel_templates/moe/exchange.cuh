// The two kernels around an expert layer whose tokens cross ranks in 16 bits. Each starts with a barrier across ranks,
// and then only reads from its peers. A pool has `most_tokens` rows for each rank, and so a token's row needs no
// counting. The layer leaves its results there. A rank's next dispatch overwrites them only after a barrier, which its
// peers reach once they have combined. Constants: those of buffer.cuh, TYPE and COMBINES.
#include "common/activation.cuh"
#include "moe/waits.cuh"
#include "ptx/report_fault.cuh"
#include "token/team.cuh"

static_assert(PARAM_BYTES == sizeof(ExchangeParams));

constexpr int RUN = 8, RUN_BYTES = 16, ROW_BYTES = 2 * HIDDEN;
constexpr int SEGMENTS = ceil_div(ROW_BYTES, MOE_SEGMENT_BYTES);

// False after a failure, in this call or before.
inline bool meet_ranks(const MoeCall &call, int point, u32 number) {
    if constexpr (RANKS > 1) {
        const RankBarrier barrier{call, point, number};
        if (blockIdx.x == 0)
            barrier.arrive();
        barrier.wait();
    }
    let_next_kernel_start();
    return !__syncthreads_or(threadIdx.x == 0 && has_failed(call));
}

// A warp copies one segment of a token, if that has an expert here. The first segment's also writes the routing.
inline void pull_segment(const ExchangeParams &p, u32 rank, u32 token, u32 segment, bool exists) {
    const MoeCall &call = p.call;
    const u32 row = rank * p.most_tokens + token, pair = token * TOPK + lane_index();
    const bool has_slot = exists && lane_index() < TOPK;
    const u64 id = has_slot ? of_rank<u64>(call, rank, call.layout.topk_idx)[pair] - call.first_expert : EXPERTS;
    const float weight = has_slot && segment == 0 ? of_rank<float>(call, rank, call.layout.topk_weights)[pair] : 0;
    const u64 expert = id - call.rank * LOCAL_EXPERTS;
    if (segment == 0 && lane_index() < TOPK) {
        own<int>(call, call.layout.pool_idx)[row * TOPK + lane_index()] = expert < LOCAL_EXPERTS ? int(id) : -1;
        own<float>(call, call.layout.pool_weights)[row * TOPK + lane_index()] = weight;
        if (p.received && expert < LOCAL_EXPERTS)
            atomicAdd(p.received + expert, 1);
    }
    if (!__any_sync(ALL_LANES, expert < LOCAL_EXPERTS))
        return;
    constexpr int STEP = 32 * RUN_BYTES, RUNS = MOE_SEGMENT_BYTES / STEP;
    const u32 byte = segment * MOE_SEGMENT_BYTES + lane_index() * RUN_BYTES;
    const char *from = of_rank<char>(call, rank, call.layout.x + i64{token} * ROW_BYTES + byte);
    char *to = own<char>(call, call.layout.l1_acts + i64{row} * ROW_BYTES + byte);
    u32 words[RUNS][4] = {};
#pragma unroll
    for (int i = 0; i < RUNS; i++)
        if (byte + i * STEP < ROW_BYTES)
            load_global<RUN_BYTES>(from + i * STEP, words[i]);
#pragma unroll
    for (int i = 0; i < RUNS; i++)
        if (byte + i * STEP < ROW_BYTES)
            store_global<RUN_BYTES>(to + i * STEP, words[i]);
}

// Neighbouring warps read from different ranks, which spreads the load over the links.
inline void dispatch(const ExchangeParams &p) {
    __shared__ u32 tokens_of[RANKS];
    const MoeCall &call = p.call;
    const u32 number = header(call)->combined + 1, thread = blockIdx.x * blockDim.x + threadIdx.x;
    if (thread == 0)
        header(call)->calls = number, header(call)->tokens = call.tokens;
    const bool well = meet_ranks(call, BARRIER_COUNTED, number);
    if (threadIdx.x < RANKS)
        tokens_of[threadIdx.x] = !well                      ? 0
                                 : threadIdx.x == call.rank ? call.tokens
                                                            : of_rank<MoeHeader>(call, threadIdx.x, 0)->tokens;
    sync_block(); // [barrier]
#pragma unroll 1
    for (u32 id = thread; id < EXPERTS; id += gridDim.x * blockDim.x)
        own<int>(call, call.layout.expert_map)[id] = id / LOCAL_EXPERTS == call.rank ? int(id % LOCAL_EXPERTS) : -1;
#pragma unroll 1
    for (u32 item = thread / 32; item < p.most_tokens * RANKS * SEGMENTS; item += gridDim.x * blockDim.x / 32) {
        const u32 rank = (item + call.rank) % RANKS, token = item / (RANKS * SEGMENTS);
        pull_segment(p, rank, token, item / RANKS % SEGMENTS, token < tokens_of[rank]);
    }
}

// The whole block calls it. The team's size follows from H alone, and so does the sum's order.
inline float shared_weight(const ExchangeParams &p, Team &team, u32 token) {
    float sum = 0;
#pragma unroll 1
    for (u32 byte = team.rank * RUN_BYTES; byte < ROW_BYTES && token < p.call.tokens; byte += team.size * RUN_BYTES) {
        InputRun<TYPE, RUN> x, gate;
        x.load_aligned(own<char>(p.call, p.call.layout.x + i64{token} * ROW_BYTES + byte));
        gate.load_aligned(p.shared_gate + byte);
#pragma unroll
        for (int i = 0; i < RUN; i++)
            sum = fmaf(x[i], gate[i], sum);
    }
    return sigmoid(team.sum(sum));
}

// `ranks` has a bit for each that holds a part.
inline void add_parts(const ExchangeParams &p, u32 ranks, i64 offset, float (&sums)[RUN]) {
    constexpr int BATCH = RANKS < 8 ? RANKS : 8;
#pragma unroll 1
    for (int first = 0; first < RANKS; first += BATCH) {
        InputRun<TYPE, RUN, true> parts[BATCH] = {};
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            if (ranks >> (first + i) & 1)
                parts[i].load_aligned(of_rank<char>(p.call, first + i, offset));
#pragma unroll
        for (int i = 0; i < BATCH * RUN; i++)
            sums[i % RUN] += parts[i / RUN][i % RUN];
    }
}

// A team takes a token at a time. After a failure it writes NaN and tells the host.
inline void combine(const ExchangeParams &p) {
    const MoeCall &call = p.call;
    const u32 number = header(call)->calls;
    if (blockIdx.x == 0 && threadIdx.x == 0)
        header(call)->combined = number;
    const bool well = meet_ranks(call, BARRIER_COMPUTED, number);
    if (!well && threadIdx.x == 0)
        post_fault(p.faults, FAULT_MEGA_MOE, {{header(call)->failure.bits, u64(call.buffer), u64(call.rank)}});
    Team team(p.team_size);
#pragma unroll 1
    for (u32 token = team.first_row(); token - team.index < call.tokens; token += team.teams_in_grid()) {
        const float weight = p.shared_gate ? shared_weight(p, team, token) : 1;
        if (token >= call.tokens)
            continue;
        const int expert = well && lane_index() < TOPK ? expert_of(call, token * TOPK + lane_index()) : -1;
        const u32 ranks = __reduce_or_sync(ALL_LANES, expert < 0 ? 0 : 1 << expert / LOCAL_EXPERTS);
        const i64 row = call.layout.l1_acts + i64{call.rank * p.most_tokens + token} * ROW_BYTES;
#pragma unroll 1
        for (u32 byte = team.rank * RUN_BYTES; byte < ROW_BYTES; byte += team.size * RUN_BYTES) {
            float sums[RUN] = {};
            InputRun<TYPE, RUN> shared = {};
            if (p.shared)
                shared.load_aligned(p.shared + token * p.shared_stride + byte);
            add_parts(p, ranks, row + byte, sums);
#pragma unroll
            for (int i = 0; i < RUN; i++)
                sums[i] = well ? fmaf(weight, shared[i], sums[i]) : __uint_as_float(0x7fffffff);
            OutputRun<TYPE, RUN>(sums).store_aligned(p.y + token * p.y_stride + byte);
        }
    }
}

extern "C" __global__ void __launch_bounds__(MOE_COMBINE_THREADS, 1)
    KERNEL_NAME(const __grid_constant__ ExchangeParams p) {
    wait_for_earlier_kernels();
    if constexpr (COMBINES)
        combine(p);
    else
        dispatch(p);
}
