// How the pre-norm GEMM divides its work, and what lies where in shared memory.
#pragma once
#include "indexer/params.h"
#include "ptx/barrier.cuh"

// A team's warps share their stages, and each has rows of its own. Teams take turns along K.
constexpr int TEAMS = PRENORM_WARPS / ROW_WARPS, THREADS = 32 * PRENORM_WARPS, WARP_ROWS = 16 * ROW_TILES;
constexpr int STAGE_K = PRENORM_STAGE_K, STEPS = STAGE_K / PRENORM_STEP;
// Tall tiles serve long calls, where more blocks on an SM are worth more than what registers could save in latency.
constexpr bool IS_TALL = ROW_WARPS > 1;

// TMA's boxes, with swizzled rows of 128 bytes.
struct Stage {
    char a[ROW_WARPS * WARP_ROWS * 128], b[STEPS][8 * COLUMN_TILES * 128];
};
static_assert(sizeof(Stage) == STAGE_BYTES);

// Shared memory holds the teams' stages, then the cluster's inbox, then a barrier for that and one for each stage.
__forceinline__ u32 stage_offset(u32 slot, int team) {
    return (slot * TEAMS + team) * sizeof(Stage);
}

// Which of eight rows a lane holds. Neighbouring quads are five rows apart, which puts them in other banks.
__forceinline__ int row_of_lane(int lane) {
    return lane / 4 ^ (lane & 4);
}

__forceinline__ void sync_team(int team) {
    if constexpr (ROW_WARPS == 1)
        __syncwarp();
    else
        asm volatile("bar.sync %0, %1;" ::"r"(TEAMS == 1 ? 0 : 1 + team), "n"(32 * ROW_WARPS) : "memory");
    jitter();
}

// What one warp does for one tile of rows and one split.
struct Work {
    int team, warp_row, split;
    int first_row, repeated_rows; // The last tile starts early, since TMA is slow to fill a box past the last row.
    int first_k, end_k;           // The block's.

    __forceinline__ Work(const PrenormParams &p, u32 index, int warp)
        : team(u32(warp) % TEAMS), warp_row(ROW_WARPS == 1 ? 0 : u32(warp) / TEAMS * WARP_ROWS) {
        const int tile = __umul64hi(2 * index, p.splits_reciprocal);
        split = index - tile * p.splits;
        first_row = min(tile * p.tile_rows, p.m - p.tile_rows);
        repeated_rows = tile * p.tile_rows - first_row;
        first_k = ((split << p.cluster_shift) + cluster_rank()) * p.block_k;
        end_k = min(first_k + p.block_k, p.k);
    }
};
