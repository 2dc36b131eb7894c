// The pre-norm GEMM's shared memory, and the loads that fill its ring of stages.
#pragma once
#include "indexer/params.h"
#include "ptx/barrier.cuh"
#include "ptx/copy.cuh"
#include "ptx/shared.cuh"

constexpr int K_WARPS = PRENORM_THREADS / 32 / ROW_WARPS, WARP_ROWS = 16 * ROW_TILES, ROWS = ROW_WARPS * WARP_ROWS;
constexpr int STAGE_K = K_WARPS * PRENORM_STEP, PREFETCHED_K = 2048;
constexpr int COLUMNS = 8 * COLUMN_TILES + 1; // The last is the sum of squares.

// Boxes have swizzled rows of 128 bytes: two steps of A, or one of B.
struct Stage {
    char a[K_WARPS / 2][ROWS * 128], b[K_WARPS][8 * COLUMN_TILES * 128];
};

struct Scratch {
    union {
        Stage stages[STAGES];
        float warp_sums[K_WARPS][ROWS * COLUMNS];
    };
    float inbox[ROWS * COLUMNS + 4 * PRENORM_MAX_CLUSTER];
    u64 full[STAGES], sums_arrived;
};
static_assert(sizeof(Scratch) == SHARED_BYTES);

// What one block does for one tile of rows and one split.
struct Work {
    int split, first_row, rows, first_k, end_k;

    __forceinline__ Work(const PrenormParams &p, u32 index) {
        const u32 tile = index / p.splits;
        split = index - tile * p.splits;
        first_row = tile * ROWS;
        rows = min(ROWS, p.m - first_row);
        first_k = ((split << p.cluster_shift) + cluster_rank()) * p.block_k;
        end_k = min(first_k + p.block_k, p.k);
    }
};

// Each of the first K_WARPS warps loads the boxes that start at its step. What lies outside A or B arrives as zeros.
struct Loader {
    const PrenormParams &p;
    const Work &work;
    const int warp;

    // B is a weight, so it is seldom in L2. One tile of rows fetches it for all.
    __forceinline__ void prefetch_b() const {
        const int end_k = min(work.end_k, work.first_k + PREFETCHED_K);
        if (work.first_row != 0 || !elect_one())
            return;
#pragma unroll 1
        for (int k = work.first_k + warp * PRENORM_STEP; k < end_k; k += PRENORM_THREADS / 32 * PRENORM_STEP)
            prefetch_box_to_l2(&p.b_map, {k, 0, 0});
    }

    __forceinline__ void request(Scratch &scratch, u32 slot, int stage_k) const {
        if (warp >= K_WARPS || stage_k >= work.end_k || !elect_one())
            return;
        const Stage &stage = scratch.stages[slot];
        const u32 full = address_of(scratch.full + slot);
        const int k = stage_k + warp * PRENORM_STEP;
        const bool loads_b = k < work.end_k, loads_a = loads_b && warp % 2 == 0;
        barrier_arrive_expecting(full, loads_a * sizeof stage.a[0] + loads_b * sizeof stage.b[0]);
        if (loads_a)
            load_box(address_of(stage.a[warp / 2]), &p.a_map, {k, work.first_row, 0}, full,
                     p.streams_a ? L2_EVICT_FIRST : L2_EVICT_NORMAL);
        if (loads_b)
            load_box(address_of(stage.b[warp]), &p.b_map, {k, 0, 0}, full, L2_EVICT_NORMAL);
    }
};
