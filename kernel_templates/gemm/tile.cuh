// A tile of D: where it lies, and how the consumer warps share it.
//
// wgmma multiplies 64 rows of an operand X by any multiple of 8 rows of an operand Y. X is A, unless SWAPPED: with few
// tokens, or weights that pass through registers, B takes the 64-row side. A warpgroup owns X_PASSES x 64 rows of X and
// all of Y. A warp's results come in fragments of 16 X rows by 8 Y rows, of which lane l holds (l / 4, l % 4 * 2), its
// Y neighbour, and the same 8 X rows on.
#pragma once
#include "gemm/constants.cuh"
#include "gemm/params.h"
#include "ptx/shared.cuh"
#include "ptx/wgmma.cuh"

constexpr int CONSUMER_WARPS = 4 * WARPGROUPS;
constexpr int X_ROWS = SWAPPED ? TILE_N : TILE_M, Y_ROWS = SWAPPED ? TILE_M : TILE_N;
// A tile that is too narrow for its warpgroups has several of them take turns at its stages, which hides latency.
constexpr int K_WARPGROUPS = ceil_div(64 * WARPGROUPS, X_ROWS), X_WARPGROUPS = WARPGROUPS / K_WARPGROUPS;
constexpr int TILE_WARPS = 4 * X_WARPGROUPS; // Those that share a stage.
constexpr int X_PASSES = X_ROWS / (64 * X_WARPGROUPS), Y_FRAGMENTS = Y_ROWS / 8;
constexpr int Y_PASSES = Y_ROWS / MMA_WIDTH;
static_assert(X_PASSES * 64 * X_WARPGROUPS == X_ROWS && Y_ROWS % MMA_WIDTH == 0);

// All that a warp needs before its first wgmma, which one load brings.
struct alignas(16) TileSize {
    int rows, columns; // At the edge of a cluster's tile there may be none.
    int k_count;       // Stages.
    int exists;

    __forceinline__ int x_count() const { return SWAPPED ? columns : rows; }
    __forceinline__ int y_count() const { return SWAPPED ? rows : columns; }
};

struct Tile : TileSize {
    int row;    // In A and D.
    int column; // In D, and so a row of B.
    int a_batch, b_batch, d_batch;
    int padding_rows; // After `rows`, to be set to zero.
    int k_first;      // In stages.
    short linear;     // Which pair of A and B, if there are several.
    short has_own_b;  // Its partner along M has other columns this time, so B is not multicast.

    // The whole warp calls it.
    __forceinline__ int operands() const { return LINEARS > 1 ? uniform(int{linear}) : 0; }
};

// Where this block stands in its cluster.
struct ClusterPlace {
    const PipelineParams &shape;
    int n, m, k;
    int group_size, group_first; // Its multicast group: the ranks that share operands with it.

    __forceinline__ explicit ClusterPlace(const PipelineParams &p) : shape(p) {
        // Both sides of a multicast group are powers of two.
        const int rank = cluster_rank();
        group_size = p.cluster_n * p.cluster_m;
        group_first = rank & -group_size;
        n = rank & (p.cluster_n - 1);
        m = (rank - group_first) >> (__ffs(p.cluster_n) - 1);
        k = rank >> (__ffs(group_size) - 1);
    }

    // The whole warp calls it.
    __forceinline__ bool shares_b(const Tile &tile) const { return uniform(shape.cluster_m > 1 && !tile.has_own_b); }
};

__forceinline__ u32 operator/(u32 dividend, const Divisor &divisor) {
    return u64{dividend} * divisor.multiplier >> divisor.shift;
}

// Sets the rows and columns of this block's part of cluster tile `index`, in the order that TileGrid describes. Each
// block takes `step` rows.
__forceinline__ void place_tile(Tile &tile, const TileGrid &grid, const ClusterPlace &place, u32 index, int step) {
    const u32 top = index / grid.raster_tiles * grid.raster_height.value, in_group = index - top * grid.n_tiles;
    const u32 height = min(grid.raster_height.value, grid.m_tiles - top);
    const u32 across = height == grid.raster_height.value ? in_group / grid.raster_height : in_group / height;
    const u32 down = in_group - across * height;
    tile.row = ((top + down) * place.shape.cluster_m + place.m) * step;
    tile.rows = clamp(grid.m - tile.row, 0, step);
    tile.column = (across * place.shape.cluster_n + place.n) * TILE_N;
    tile.columns = clamp(grid.n - tile.column, 0, TILE_N);
    tile.exists = true;
}

// Whether two clusters share each tile of the wave that starts at tile `first`, by its columns. They do in a last wave
// that would leave half of them idle. Unlike a split of K, that exchanges nothing and changes no sum.
__forceinline__ bool wave_is_shared(u32 first, u32 tiles) {
    return HAS_HALVES && tiles - first <= cluster_count() / 2;
}

// The tile that this cluster shares, in place of tile `index`.
__forceinline__ u32 shared_index(u32 index) {
    return index - (cluster_index() + 1) / 2;
}

__forceinline__ void take_own_half(Tile &tile) {
    const int skipped = cluster_index() % 2 * (TILE_N / 2);
    tile.column += skipped;
    tile.columns = clamp(tile.columns - skipped, 0, TILE_N / 2);
}

struct ConsumerWarp {
    int warpgroup, quarter;
    int turn = 0; // Among the K_WARPGROUPS that have the same `warpgroup`.

    __forceinline__ int index() const { return 4 * warpgroup + quarter; }
    __forceinline__ int warpgroup_x(int pass) const { return (warpgroup * X_PASSES + pass) * 64; }
    __forceinline__ int lane_x(int pass, int lane = lane_index()) const {
        return warpgroup_x(pass) + quarter * 16 + lane / 4;
    }
    __forceinline__ int lane_y(int fragment, int lane = lane_index()) const { return fragment * 8 + lane % 4 * 2; }
};

// A lane's FP32 sums.
struct Accumulator {
    float values[X_PASSES][4 * Y_FRAGMENTS] = {};

    __forceinline__ float4 fragment(int pass, int index) const {
        const float *at = values[pass] + 4 * index;
        return {at[0], at[1], at[2], at[3]};
    }

    __forceinline__ void set_fragment(int pass, int index, float4 value) {
        float *at = values[pass] + 4 * index;
        at[0] = value.x, at[1] = value.y, at[2] = value.z, at[3] = value.w;
    }

    __forceinline__ void add_to_fragment(int pass, int index, float4 addend) {
        set_fragment(pass, index, fragment(pass, index) + addend);
    }

    // The zeros are pinned, or the compiler would put them off until the next tile is waiting.
    __forceinline__ void clear() {
#pragma unroll
        for (int i = 0; i < X_PASSES * 4 * Y_FRAGMENTS; i++)
            values[i / (4 * Y_FRAGMENTS)][i % (4 * Y_FRAGMENTS)] = 0;
#pragma unroll
        for (int pass = 0; pass < X_PASSES; pass++)
            pin_registers<4 * Y_FRAGMENTS>(values[pass]);
    }

    // `half` is 0 for the lane's first X row, and 1 for the one 8 rows on.
    __forceinline__ void scale_row(int pass, int half, float factor) {
#pragma unroll
        for (int i = 2 * half; i < 4 * Y_FRAGMENTS; i += 4)
            values[pass][i] *= factor, values[pass][i + 1] *= factor;
    }
};

template <int VALUE>
struct Width {
    static constexpr int value = VALUE;
};

// Calls `run` with the least width that covers `y_count`, so that a tile with few rows pays for a narrower wgmma. The
// widths are LEAST_WIDTH, the multiples of WIDTH_STEP above it, and MMA_WIDTH.
template <int WIDTH = LEAST_WIDTH, class Run>
__forceinline__ void with_width_for(int y_count, Run run) {
    if constexpr (WIDTH >= MMA_WIDTH)
        run(Width<MMA_WIDTH>{});
    else if (y_count <= WIDTH)
        run(Width<WIDTH>{});
    else
        with_width_for<(WIDTH / WIDTH_STEP + 1) * WIDTH_STEP>(y_count, run);
}
