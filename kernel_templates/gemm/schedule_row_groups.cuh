// Schedule for groups of rows, each with its own B, whose sizes are in GPU memory.
#pragma once
#include "gemm/claims.cuh"
#include "ptx/global_memory.cuh"
#include "ptx/scan.cuh"

extern const int CLAIMS_TILES; // A cluster claims each tile after its first. Every tile must then have stages.

// The warp holds 32 groups at a time, one in each lane, and moves on as tile indices grow.
struct RowGroupsSchedule {
    using Params = RowGroupsParams;
    static constexpr bool READS_MEMORY = true;
    const Params &p;
    const ClusterPlace &place;
    RowRun run = {};
    int padding = 0;   // Rows after this lane's run, to be set to zero.
    u32 tiles_end = 0; // Tiles up to and including this lane's run.
    int next_run = 0;
    int span_left = 0;   // Tiles.
    int sweep_first = 0; // Its first column.
    Claims claims{p.claims, place};

    // The first tile waits for the layout, which weights that stream through L2 may have pushed out.
    static __forceinline__ void set_up(const Params &p, int warp) {
        if constexpr (CLAIMS_TILES)
            Claims::set_up(p.claims, warp);
        if (warp == 0 && 32 * lane_index() < (p.row_layout == ROWS_BY_RUNS ? 0 : p.grid.batches))
            prefetch_line(p.layout + 32 * lane_index());
    }

    // Many groups take several steps, each of which would wait for its own line of the layout.
    __forceinline__ RowGroupsSchedule(const Params &p, const ClusterPlace &place) : p(p), place(place) {
        if (p.row_layout != ROWS_BY_RUNS && 32 * lane_index() < p.grid.batches)
            asm volatile("prefetch.global.L1 [%0];" ::"l"(p.layout + 32 * lane_index()));
    }

    // The block's first tile, as far as B goes, if every group has rows for just one.
    static __forceinline__ Tile guess(const Params &p, const ClusterPlace &place) {
        Tile tile{};
        tile.b_batch = cluster_index() / u32(p.grid.n_tiles);
        tile.column =
            ((cluster_index() - tile.b_batch * p.grid.n_tiles) * p.span * place.shape.cluster_n + place.n) * TILE_N;
        tile.columns = clamp(p.grid.n - tile.column, 0, TILE_N);
        tile.k_count = tile.b_batch < p.grid.batches ? p.k_blocks : 0;
        return tile;
    }

    __forceinline__ int run_count() const { return p.row_layout == ROWS_BY_RUNS ? p.layout[0] : p.grid.batches; }
    __forceinline__ int read_row(int index) const { return clamp(p.layout[index], 0, p.grid.m); }
    __forceinline__ int aligned(int row) const {
        return p.alignment == 1 ? row : min(ceil_div(row, p.alignment) * p.alignment, p.grid.m);
    }
    __forceinline__ u32 cluster_tiles(int rows) const {
        const int sharers_log2 = place.shape.cluster_m - 1; // There are one or two.
        return (u32(ceil_div(rows, TILE_M)) * p.grid.n_tiles + sharers_log2) >> sharers_log2;
    }

    // Ends never fall, so groups cannot overlap whatever the memory holds.
    __forceinline__ RowRun read_run(int index, bool exists) const {
        if (p.row_layout == ROWS_BY_RUNS)
            return exists ? p.runs[index] : RowRun{};
        const bool offsets = p.row_layout == ROWS_BY_OFFSETS;
        const int stored = exists ? read_row(index + offsets) : 0;
        if (p.row_layout == ROWS_MASKED)
            return {0, stored, index};
        const int floor = next_run > 0 ? __shfl_sync(ALL_LANES, run.end, 31) : offsets ? read_row(0) : 0;
        const int end = running_max(max(stored, floor)), previous = __shfl_up_sync(ALL_LANES, end, 1);
        return {min(aligned(lane_index() == 0 ? floor : previous), end), end, index};
    }

    // Among ids, the next group may start at any row, and its rows are no padding.
    __forceinline__ int padding_after(int index, bool exists) const {
        if (!exists || p.zero_padding == ZERO_NO_PADDING)
            return 0;
        if (p.row_layout != ROWS_BY_RUNS)
            return run.end > run.start ? aligned(run.end) - run.end : 0;
        const int next = p.runs[index + 1].start;
        return (p.zero_padding == ZERO_ALL_PADDING ? next : min(aligned(run.end), next)) - run.end;
    }

    // Short padding is zeroed along with its group's last tile. Any other is blank: it gets tiles that only zero.
    __forceinline__ bool is_blank(int rows, int padding_rows) const { return rows == 0 || padding_rows >= p.alignment; }

    // Moves to the span's next tile, if it has one. Finding a tile takes longer than loading one of few stages.
    __forceinline__ bool follow(const Tile &last, Tile &tile) {
        if (!CLAIMS_TILES || span_left == 0)
            return false;
        __syncwarp(); // [barrier] One lane wrote `last`.
        span_left--;
        tile = last;
        tile.column += place.shape.cluster_n * TILE_N;
        tile.columns = clamp(p.grid.n - tile.column, 0, TILE_N);
        return true;
    }

    __forceinline__ u32 claim(u32 index) {
        if (index >= cluster_count()) {
            if (!p.claims_ahead)
                claims.request();
            claims.take();
            index = cluster_count() + claims.unit;
        }
        if (p.claims_ahead)
            claims.request();
        return index;
    }

    // As place_tile, in a group of `m_tiles`. Two blocks that share B go down two columns of tiles at a time. If the
    // count is odd, the last tiles of both columns make a pair, so that no block idles.
    __forceinline__ void place_in_group(Tile &tile, u32 index, u32 m_tiles, int rows, int step) const {
        const TileGrid &grid = p.grid;
        const u32 paired = place.shape.cluster_m - 1;
        const u32 top = index / grid.raster_tiles * grid.raster_height.value, in_group = index - top * grid.n_tiles;
        const u32 height = min(grid.raster_height.value << paired, m_tiles - (top << paired));
        // The first column has the odd pair, as there may be no second.
        const u32 in_first = (height + paired) >> paired;
        u32 across = in_group, down = 0;
        if (height > 1) {
            // Each column starts further down. Otherwise some blocks would get a group's short last tile every time.
            across = in_group / height;
            down = (in_group - across * height + across) % ((across + 1) << paired > grid.n_tiles ? in_first : height);
        }
        const bool is_odd = paired && 2 * down + 1 == height, in_second = down >= in_first;
        const u32 column = (across << paired) + (is_odd ? place.m : in_second);
        tile.has_own_b = is_odd;
        tile.row = (((top + down - in_second * in_first) << paired) + (is_odd ? 0 : place.m)) * step;
        tile.rows = clamp(rows - tile.row, 0, step);
        tile.column = sweep_first + (column * (CLAIMS_TILES ? p.span : 1) * place.shape.cluster_n + place.n) * TILE_N;
        tile.columns = column < grid.n_tiles ? clamp(grid.n - tile.column, 0, TILE_N) : 0;
        tile.exists = true;
    }

    // Moves on to the groups that hold tile `index`. Returns false if there is no such tile.
    __forceinline__ bool reach(u32 index) {
        for (u32 passed; index >= (passed = __shfl_sync(ALL_LANES, tiles_end, 31)); next_run += 32) {
            const int runs = run_count();
            if (next_run >= runs) {
                next_run = 0, sweep_first += CLAIMS_TILES ? p.sweep_columns : 0;
                if (!CLAIMS_TILES || u32(sweep_first) >= u32(p.grid.n))
                    return false;
            }
            const int own = next_run + lane_index();
            run = read_run(own, own < runs);
            padding = padding_after(own, own < runs);
            const int rows = run.end - run.start;
            tiles_end =
                passed + running_sum(cluster_tiles(rows) + (is_blank(rows, padding) ? cluster_tiles(padding) : 0));
        }
        return true;
    }

    // All clusters decide from the groups that hold the wave's first tile, and so agree.
    __forceinline__ bool shares_wave(u32 first) const {
        return next_run >= run_count() && wave_is_shared(first, __shfl_sync(ALL_LANES, tiles_end, 31));
    }

    __forceinline__ Tile tile(u32 index) {
        bool is_shared = false;
        if constexpr (CLAIMS_TILES) {
            index = claim(index);
        } else if constexpr (HAS_HALVES) {
            if (!reach(index - cluster_index()))
                return {};
            is_shared = shares_wave(index - cluster_index());
        }
        if (is_shared)
            index = shared_index(index);
        if (!reach(index))
            return {};
        Tile tile{};
        const int lane = __popc(__ballot_sync(ALL_LANES, tiles_end <= index));
        int start = __shfl_sync(ALL_LANES, run.start, lane), end = __shfl_sync(ALL_LANES, run.end, lane);
        int padding_rows = __shfl_sync(ALL_LANES, padding, lane);
        u32 last = __shfl_sync(ALL_LANES, tiles_end, lane);
        bool only_zeroes = false;
        if (is_blank(end - start, padding_rows)) {
            const u32 first_blank = last - cluster_tiles(padding_rows);
            only_zeroes = index >= first_blank;
            if (only_zeroes)
                start = end, end += padding_rows;
            else
                last = first_blank;
            padding_rows = 0;
        }
        const u32 height = ceil_div(end - start, TILE_M), first = last - cluster_tiles(end - start);

        // Where narrower tiles cost less, a group's rows are spread evenly and not left as a short tail.
        constexpr int GRAIN = SWAPPED ? WIDTH_STEP * Y_PASSES : TILE_M;
        static_assert(TILE_M % GRAIN == 0, "a step must fit the tile");
        const int step = GRAIN == TILE_M || height == 1 ? TILE_M : ceil_div(end - start, GRAIN * height) * GRAIN;
        place_in_group(tile, index - first, height, end - start, step);
        if (is_shared)
            take_own_half(tile);
        span_left = p.span - 1;
        tile.row += start;
        if (only_zeroes) {
            tile.padding_rows = tile.rows;
            tile.rows = 0;
            return tile;
        }
        if (tile.rows > 0 && tile.row + tile.rows == end)
            tile.padding_rows = padding_rows;
        tile.b_batch = __shfl_sync(ALL_LANES, run.group, lane);
        tile.a_batch = tile.d_batch = p.row_layout == ROWS_MASKED ? tile.b_batch : 0;
        tile.k_count = p.k_blocks;
        return tile;
    }
};
