// Scales that the main loop applies: how the scale warp brings them into a stage, and how a consumer applies them.
#pragma once
#include "gemm/stages.cuh"

// COUNT words of a tile's rows, one for each GRAIN rows, for one stage after another. Copies by lanes serve any strides
// and alignment, which TMA does not. SWAP_PAIRS exchanges the places of rows 2i and 2i + 1. A stage may have several
// COLUMNS, which lie one after another, each in whole quads.
template <int COUNT, int GRAIN = 1, int ROWS_PER_SCALE = 1, bool SWAP_PAIRS = false, int COLUMNS = 1>
struct ScaleColumn {
    // Neighbouring lanes take the columns of one row.
    static constexpr int LANE_WORDS = 32 / COLUMNS, COLUMN_BYTES = ceil_div(COUNT, 4) * 16;
    static_assert(COUNT <= LANE_WORDS || ROWS_PER_SCALE == 1);
    static constexpr bool MAY_GO_IN_QUADS = !SWAP_PAIRS && ROWS_PER_SCALE == 1 && COUNT > 32;
    const ScaleView &view;
    const float *next;
    // Adjacent, aligned scales go four at a time. A bulk copy would be slower: it needs a proxy fence, and takes TMA's
    // time from the operands.
    bool in_quads = false;
    int lane_rows;
    u32 lane_offset; // Of its first copy, in a stage.

    __forceinline__ ScaleColumn(const ScaleView &view, int first_row, int rows, int batch, int k_block)
        : view(view), next(view.data + batch * view.batch_stride + k_block * COLUMNS * view.k_stride) {
        if constexpr (MAY_GO_IN_QUADS)
            in_quads = uniform(view.row_stride == 1 && (u64(next + first_row) | 4 * view.k_stride) % 16 == 0);
        const int lane_word = lane_index() / COLUMNS, lane_row = in_quads ? 4 * lane_index() : lane_word * GRAIN;
        lane_offset =
            in_quads ? 16 * lane_index() : 4 * (lane_word ^ SWAP_PAIRS) + lane_index() % COLUMNS * COLUMN_BYTES;
        next += u32(first_row + lane_row) / ROWS_PER_SCALE * view.row_stride;
        lane_rows = rows - lane_row;
    }

    // Copies to `offset` in the stage's scales. The caller then calls commit_scales. Columns after `last` do not exist,
    // and get that one's values.
    __forceinline__ void load_next(const Stage &stage, u32 offset, int last = 0) {
        const u32 to = shared_address(stage.scales_offset() + offset) + lane_offset;
        const auto column = [&](int index) { return COLUMNS == 1 ? next : next + min(index, last) * view.k_stride; };
        jitter();
        if (MAY_GO_IN_QUADS && in_quads) {
#pragma unroll
            for (int row = 0; row < COUNT; row += 4 * 32)
#pragma unroll
                for (int i = 0; i < COLUMNS; i++)
                    if (row < lane_rows)
                        copy_part_of_quad(to + i * COLUMN_BYTES + 4 * row, column(i) + row,
                                          4 * min(lane_rows - row, 4));
        } else {
#pragma unroll
            for (int i = 0; i < COUNT; i += LANE_WORDS)
                if (i * GRAIN < lane_rows)
                    copy_word(to + 4 * i, column(lane_index() % COLUMNS) + i * view.row_stride);
        }
        next += COLUMNS * view.k_stride;
    }
};

constexpr int SCALE_COMMITS = 32;

// Each lane commits its copies. If it also `has_stored` scales itself, it must wait for those copies and commit both.
__forceinline__ void commit_scales(const Stage &stage, bool has_stored = false) {
    if (has_stored) {
        wait_for_words();
        StageRing::commit(stage.slot);
    } else {
        StageRing::commit_words(stage.slot);
    }
}

// A lane's scales for one product of 64 x WIDTH: those of its two rows of X, and of its two of Y in each fragment.
template <int WIDTH>
struct ProductScales {
    static constexpr int FRAGMENTS = WIDTH / 8;
    float2 x, y[FRAGMENTS];

    // From a column with a scale for each GRAIN rows of Y. A GRAIN of 0: there are none.
    template <int GRAIN>
    __forceinline__ void read_y(const float *column, ConsumerWarp warp, int y_pass) {
#pragma unroll
        for (int i = 0, fragment = y_pass * FRAGMENTS; i < FRAGMENTS; i++, fragment++)
            if constexpr (GRAIN == 0)
                y[i] = {1, 1};
            else if constexpr (GRAIN == 1)
                y[i] = *(const float2 *)(column + warp.lane_y(fragment));
            else
                y[i].x = y[i].y = column[fragment * 8 / GRAIN];
    }

    // Products are numbered along Y, then along X. The compiler sees which scales are the same, and multiplies each
    // pair once.
    __forceinline__ void add_scaled(Accumulator &sum, int product, const float *part) const {
        float *to = sum.values[product / Y_PASSES] + product % Y_PASSES * 4 * FRAGMENTS;
#pragma unroll
        for (int i = 0; i < 4 * FRAGMENTS; i++)
            to[i] += part[i] * ((i % 4 < 2 ? x.x : x.y) * (i % 2 == 0 ? y[i / 4].x : y[i / 4].y));
    }
};

// Starts one product of E4M3 operands, from zero, over STEPS x 32 of the stage's K from `first_step` on.
template <int WIDTH, int STEPS>
__forceinline__ void issue_e4m3(float *part, const Stage &stage, ConsumerWarp warp, int product, int first_step = 0) {
#pragma unroll
    for (int step = first_step; step < first_step + STEPS; step++)
        Wgmma<WIDTH>::issue(part, stage.descriptor(X_OFFSET + step * 32, warp.warpgroup_x(product / Y_PASSES)),
                            stage.descriptor(Y_OFFSET + step * 32, product % Y_PASSES * WIDTH), step > first_step);
}

// If `more` stages follow. Here the wait overlaps the additions, which it would not at the loop's head.
__forceinline__ void release_and_await_next(StageReader &stages, const Stage &stage, bool more) {
    stages.release(stage);
    if (__builtin_expect(more && !stages.next_is_full, false))
        stages.peek();
}

// Waits for a product, with PENDING later ones still running, and has `add` scale it into the FP32 sums. `read` loads
// its scales: while the wgmma runs if READ_EARLY, or afterwards where they would not fit beside the sums. After a
// stage's `last` product, `release` is called as soon as the scales have been requested.
template <int PENDING, bool READ_EARLY, int VALUES, class Read, class Add, class Release>
__forceinline__ void promote(StageReader &stages, float *product, bool last, Read read, Add add, Release release) {
    // This comes first. It stops ptxas from making the last wgmma wait for the scales, which costs 15%.
    if (last)
        stages.look_ahead();
    if (READ_EARLY)
        read();
    wgmma_wait<PENDING>();
    pin_registers<VALUES>(product);
    if (!READ_EARLY)
        read();
    if (READ_EARLY && last)
        release();
    add();
    if (!READ_EARLY && last)
        release();
}
