// What the policies of the experts' kernel share. It is gemm/pipeline.cuh, run over both linears.
// Constants: those of buffer.cuh and of the GEMMs, INTER and MX_SCALES.
#pragma once
#include "gemm/stages.cuh"
#include "moe/waits.cuh"

// What a tile computes. The schedule passes it to the other policies in Tile.d_batch. The block that multiplies a gate
// tile takes the up tile of the same channels next.
enum Role { GATE, UP, DOWN };

// JOINED: a tile is wide enough to hold gate and up, and counts as an up tile. Its rows of A are then read once, not
// twice: between a gate tile and its up tile the weights push them out of L2.
constexpr bool JOINED = B_HAS_GAP;
constexpr int PAIR_CHANNELS = JOINED ? TILE_N / 2 : TILE_N;
static_assert(!JOINED || (!SWAPPED && PAIR_CHANNELS == 128));

constexpr int HIDDEN_BLOCKS = MOE_SCALE_BLOCKS(HIDDEN), INTER_BLOCKS = MOE_SCALE_BLOCKS(INTER);
// The last tile of the first linear may then have sums that belong to no channel, and hold anything.
constexpr bool SHORT_INTER_BLOCK = INTER % 128 != 0;

// Each consumer warpgroup has this much scratch: its part of a tile, as BF16.
constexpr int WARPGROUP_SCRATCH_BYTES = 2 * TILE_M * TILE_N / WARPGROUPS;

__forceinline__ BlockCounts *counts_at(const MoeCall &call, int row) {
    return own<BlockCounts>(call, call.layout.counts) + u32(row) / MOE_BLOCK_ROWS;
}

// The scale of a row's `block`-th 128 channels, in either linear's activations. Scales are column-major.
__forceinline__ float *pool_scale(const MoeCall &call, i64 scales, int row, int block) {
    return own<float>(call, scales) + (i64{block} * call.layout.pool_tokens + row);
}
