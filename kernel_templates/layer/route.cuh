// Gives many slots their rows, in two launches with a thread for each slot and a block for each segment. The first
// counts each segment's slots by expert. The second, with PLACES, adds those counts up.
#include "layer/slots.cuh"
#include "token/run.cuh"

static_assert(sizeof(routing_params) == PARAM_BYTES);

// Leaves in `slot_rows` each slot's expert x SEGMENT_SLOTS, plus its rank among the segment's slots of that expert.
inline void count_segment(const routing_params &p, const Slots &slots, u32 slot) {
    constexpr int WORDS = SEGMENT_SLOTS / 32 / 4;
    __shared__ u32 of_warps[WORDS][LAYER_MAX_EXPERTS]; // A byte for each warp's count.
    const int warp = threadIdx.x / 32;
#pragma unroll
    for (auto &words : of_warps)
        words[threadIdx.x] = 0;
    if (slot < slots.tokens * TOPK)
        prefetch_line(slots.id_address(slot));
    sync_block();
    begin_kernel();

    int experts[1];
    slots.find_experts(slot, 0, experts);
    const int expert = experts[0];
    const u32 alike = __match_any_sync(ALL_LANES, expert);
    u32 rank = __popc(alike & ((1U << lane_index()) - 1));
    if (expert != NO_EXPERT && rank == 0)
        reinterpret_cast<u8 *>(&of_warps[warp / 4][expert])[warp % 4] = __popc(alike);
    sync_block(); // [barrier]

    u32 count = 0;
#pragma unroll
    for (int word = 0; word < WORDS; word++) {
        constexpr u32 ONES = 0x01010101;
        const int lower_warps = clamp(warp - 4 * word, 0, 4);
        rank = __dp4a(of_warps[word][max(expert, 0)], u32(u64(ONES) >> (32 - 8 * lower_warps)), rank);
        count = __dp4a(of_warps[word][threadIdx.x], ONES, count);
    }
    if (threadIdx.x < p.experts)
        p.counts[blockIdx.x * p.experts + threadIdx.x] = count;
    if (slot < slots.tokens * TOPK)
        p.slot_rows[slot] = expert == NO_EXPERT ? NO_ROW : expert * SEGMENT_SLOTS + int(rank);
}

inline void place_segment(const routing_params &p, const Slots &slots, u32 slot) {
    __shared__ ExpertCounts counts;
    counts.clear(p);
    // Several threads share an expert's segments.
    const u32 sharers = SEGMENT_SLOTS / p.experts, expert = threadIdx.x % p.experts, first = threadIdx.x / p.experts;
    begin_kernel();

    const int ranked = slot < slots.tokens * TOPK ? p.slot_rows[slot] : NO_ROW;
    if (first < sharers) {
        u32 before = 0, rest = 0;
#pragma unroll 8
        for (u32 segment = first; segment < gridDim.x; segment += sharers) {
            const u32 count = p.counts[segment * p.experts + expert];
            before += segment < blockIdx.x ? count : 0;
            rest += segment < blockIdx.x ? 0 : count;
        }
        counts.add(expert, before, true);
        counts.add(expert, rest, false);
    }
    counts.add_lower_experts(p, blockIdx.x == 0);
    if (ranked != NO_ROW)
        p.slot_rows[slot] = counts.before[ranked / SEGMENT_SLOTS] + ranked % SEGMENT_SLOTS;
}

extern "C" __global__ void __launch_bounds__(SEGMENT_SLOTS, 1) KERNEL_NAME(const __grid_constant__ routing_params p) {
    static_assert(int(LAYER_MAX_EXPERTS) == SEGMENT_SLOTS, "a thread for each expert");
    const u32 slot = blockIdx.x * SEGMENT_SLOTS + threadIdx.x;
    if constexpr (PLACES)
        place_segment(p, Slots(p), slot);
    else
        count_segment(p, Slots(p), slot);
}
