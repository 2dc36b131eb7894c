// The pre-norm GEMM's loads. One lane of each team fills that team's ring. What lies outside A or B arrives as zeros.
#pragma once
#include "indexer/prenorm_work.cuh"
#include "ptx/copy.cuh"

struct Loader {
    const PrenormParams &p;
    const Work &work;

    __forceinline__ int first_k() const { return work.first_k + work.team * STAGE_K; }
    __forceinline__ u32 full(u32 slot) const { return barrier_at(p.barriers_offset, 1 + slot * TEAMS + work.team); }
    __forceinline__ u64 a_policy() const { return p.streams_a ? L2_EVICT_FIRST : L2_EVICT_NORMAL; }

    // Prefetches the start of the block's rows into L2, a row for each thread, while earlier kernels still run. The
    // first tile of rows does so for B, which as a weight is seldom there.
    __forceinline__ void prefetch(int warp) const {
        const int count = min(work.end_k - work.first_k, p.prefetched_k), row = lane_index() * PRENORM_WARPS + warp;
        if (count <= 0 || blockIdx.x >= p.early_blocks)
            return;
        if (row < p.tile_rows)
            prefetch_bytes_to_l2(p.a + 2 * ((work.first_row + row) * p.a_stride + work.first_k), 2 * count, a_policy());
        if (row < p.n && work.first_row == 0)
            prefetch_bytes_to_l2(p.b + 4 * (row * p.b_stride + work.first_k), 4 * count, L2_EVICT_NORMAL);
    }

    // With WAITS, the wait for earlier kernels comes last before the copies.
    template <bool WAITS>
    __forceinline__ void request(u32 slot, int k) const {
        const Stage &stage = *shared_pointer<Stage>(stage_offset(slot, work.team));
        barrier_arrive_expecting(full(slot), p.tile_rows * 128 + sizeof stage.b);
        if constexpr (WAITS)
            wait_for_earlier_kernels();
        load_box(address_of(stage.a), &p.a_map, {k, work.first_row, 0}, full(slot), a_policy());
#pragma unroll
        for (int step = 0; step < STEPS; step++)
            load_box(address_of(stage.b[step]), &p.b_map, {k + step * PRENORM_STEP, 0, 0}, full(slot), L2_EVICT_NORMAL);
    }

    // Requests the first stages. Every thread returns after earlier kernels have ended: [grid].
    __forceinline__ void fill_ring(u32 first_slot) const {
        const int end_k = min(work.end_k, work.first_k + p.stages * TEAMS * STAGE_K);
        RingCursor at = {first_slot};
        if (work.warp_row == 0 && elect_one())
#pragma unroll 1
            for (int k = first_k(); k < end_k; k += TEAMS * STAGE_K, at.advance(p.stages))
                request<true>(at.slot, k);
        __syncwarp();
        wait_for_earlier_kernels();
    }

    // The team has read the stage with plain loads, and TMA overwrites it: [barrier], then [proxy].
    __forceinline__ void refill(u32 slot, int k) const {
        sync_team(work.team);
        if (work.warp_row == 0 && elect_one()) {
            fence_proxy_async();
            request<false>(slot, k);
        }
    }
};
