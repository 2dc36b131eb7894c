// A pass's tokens, their slots' experts and weights, and where each expert's rows start. Constants: TOPK, ID_BYTES.
#pragma once

#include "layer/params.h"
#include "ptx/scan.cuh"

constexpr int NO_EXPERT = -1;

// Tokens and slots count from the pass's first.
struct Slots {
    const routing_params &p;
    const u32 first_token, tokens;

    explicit Slots(const routing_params &p)
        : p(p), first_token(u32(p.chunk.pass) * p.chunk.size),
          tokens(min(p.chunk.size, p.chunk.all_tokens - first_token)) {}

    template <typename Byte>
    Byte *row_of(Byte *data, i64 stride, u32 token) const {
        return data + (first_token + token) * stride;
    }

    const char *id_address(u32 slot) const { return row_of(p.ids, p.ids_stride, slot / TOPK) + slot % TOPK * ID_BYTES; }

    const float *weights(u32 token) const {
        return reinterpret_cast<const float *>(row_of(p.slot_weights, p.slot_weights_stride, token));
    }

    template <int COUNT>
    void map_ids(const i64 (&ids)[COUNT], int (&experts)[COUNT]) const {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            experts[i] = u64(ids[i]) < p.id_count ? int(ids[i]) : NO_EXPERT;
            if (p.expert_map && experts[i] != NO_EXPERT)
                experts[i] = p.expert_map[experts[i]];
        }
#pragma unroll
        for (int &expert : experts)
            expert = u32(expert) < p.experts ? expert : NO_EXPERT;
    }

    // The experts of COUNT slots that lie `step` apart, with all their loads in flight at once.
    template <int COUNT>
    void find_experts(u32 first, u32 step, int (&experts)[COUNT]) const {
        i64 ids[COUNT];
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const u32 slot = first + i * step;
            ids[i] = NO_EXPERT;
            if (slot < tokens * TOPK)
                ids[i] = ID_BYTES == 8 ? *reinterpret_cast<const i64 *>(id_address(slot))
                                       : *reinterpret_cast<const int *>(id_address(slot));
        }
        map_ids(ids, experts);
    }
};

// In shared memory. A block counts each expert's slots, and so learns the row of its own first one.
struct ExpertCounts {
    u32 all[LAYER_MAX_EXPERTS];
    u32 before[LAYER_MAX_EXPERTS]; // Those before the block's own.
    u32 of_warps[32];

    void clear(const routing_params &p) {
        for (u32 expert = threadIdx.x; expert < p.experts; expert += blockDim.x)
            all[expert] = before[expert] = 0;
        sync_block();
    }

    void add(int expert, u32 count, bool is_before) {
        atomicAdd(&all[expert], count);
        if (is_before)
            atomicAdd(&before[expert], count);
    }

    // Adds the slots of all lower experts to `before`. [barrier] The block's counting comes before, and its reading
    // after.
    void add_lower_experts(const routing_params &p, bool writes_offsets) {
        const u32 each = (p.experts + blockDim.x - 1) / blockDim.x, warp = threadIdx.x / 32;
        const u32 first = min(threadIdx.x * each, p.experts), end = min(first + each, p.experts);
        sync_block();
        u32 own = 0;
#pragma unroll 1
        for (u32 expert = first; expert < end; expert++)
            own += all[expert];
        const u32 through_own = running_sum<u32>(own);
        if (lane_index() == 31)
            of_warps[warp] = through_own;
        sync_block();
        u32 start = through_own - own + __reduce_add_sync(ALL_LANES, lane_index() < warp ? of_warps[lane_index()] : 0);
#pragma unroll 1
        for (u32 expert = first; expert < end; expert++) {
            if (writes_offsets)
                p.offsets[expert] = start;
            before[expert] += start;
            start += all[expert];
        }
        if (writes_offsets && threadIdx.x == blockDim.x - 1)
            p.offsets[p.experts] = start, p.offsets[p.experts + 1] = p.offsets[p.experts + 2] = 0;
        sync_block();
    }
};
