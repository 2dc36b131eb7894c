// The Epilogue of a plain GEMM: finishes each sum as elementwise.cuh says, rounds once and stores D. Small tiles go
// straight from registers. Others are staged in shared memory, and the store warp sends them on during the next tile.
#pragma once
#include "gemm/elementwise.cuh"
#include "gemm/progress.cuh"
#include "gemm/stages.cuh"
#include "gemm/store_unaligned.cuh"
#include "gemm/subtile.cuh"
#include "gemm/tile_terms.cuh"
#include "ptx/global_memory.cuh"

extern const int UNALIGNED_OUTPUT; // Rows of C and D start at any element.

constexpr bool STAGED = SUBTILE_BYTES > 0;
// A tile may end before D does, and short of its size.
constexpr bool CLIPS_ROWS = HAS_PADDING || WIDTH_STEP < MMA_WIDTH;
constexpr int CHUNK_COLUMNS = CHUNK_BYTES / OUTPUT_BYTES;
static_assert(!STAGED || (SUBTILE_BYTES == Subtile::BYTES && (OUTPUT_BYTES == 2 || !SWAPPED)));
static_assert(!(UNALIGNED_OUTPUT && HEAD_GAPS));
static_assert(SPLIT_RUN == 1 || (OUTPUT_BYTES == 2 && !SWAPPED && !UNALIGNED_OUTPUT));

enum : u32 { STAGING_FREE = TermsRing::END, STAGING_FULL = STAGING_FREE + BARRIER_BYTES /* For each warpgroup. */ };
static_assert(STAGING_FULL + WARPGROUPS * BARRIER_BYTES <= TILES);

// Only groups of rows do. The store warp then stores every tile, even a block's last.
__forceinline__ bool reports_progress(const StoreParams &p) {
    return HAS_PADDING && STAGED && p.progress;
}

// The column of D for a column of the product.
__forceinline__ int output_column(const StoreParams &p, int column) {
    if constexpr (HEAD_GAPS)
        return column + u32(column + p.head_width - p.head_left) / p.head_width * p.head_mid;
    return column;
}

// A tile's part of C or D in global memory. Rows and columns count from the tile's corner.
struct TileOutput {
    const StoreParams &p;
    const i64 row_bytes;
    char *const corner;
    const int first_column, rows, columns;

    __forceinline__ TileOutput(const StoreParams &p, const OutputView &view, const Tile &tile)
        : p(p), row_bytes(view.row_stride * OUTPUT_BYTES),
          corner(element_at(view, tile.d_batch, tile.row, HEAD_GAPS ? 0 : tile.column)), first_column(tile.column),
          rows(tile.rows), columns(tile.columns) {}

    __forceinline__ bool holds(int row, int column) const { return row < rows && column < columns; }

    __forceinline__ char *at(int row, int column) const {
        return corner + row * row_bytes +
               i64{HEAD_GAPS ? output_column(p, first_column + column) : column} * OUTPUT_BYTES;
    }

    __forceinline__ float load(int row, int column) const {
        return holds(row, column) ? load_element<OUTPUT_TYPE>(at(row, column)) : 0;
    }

    __forceinline__ void store(int row, int column, float value) const {
        if (holds(row, column))
            store_element<OUTPUT_TYPE>(at(row, column), value);
    }

    // The two values at one X row: neighbours in memory, unless SWAPPED.
    __forceinline__ float2 load_along_y(int x, int y) const {
        if constexpr (SWAPPED)
            return {load(y, x), load(y + 1, x)};
        else if constexpr (UNALIGNED_OUTPUT)
            return {load(x, y), load(x, y + 1)};
        else
            return holds(x, y) ? load_pair<OUTPUT_TYPE>(at(x, y)) : float2{};
    }

    __forceinline__ void store_along_y(int x, int y, float2 values) const {
        if constexpr (SWAPPED)
            store(y, x, values.x), store(y + 1, x, values.y);
        else if constexpr (UNALIGNED_OUTPUT)
            store(x, y, values.x), store(x, y + 1, values.y);
        else if (holds(x, y))
            store_pair<OUTPUT_TYPE>(at(x, y), values);
    }

    __forceinline__ float4 load_fragment(int x, int y) const {
        const float2 upper = load_along_y(x, y), lower = load_along_y(x + 8, y);
        return {upper.x, upper.y, lower.x, lower.y};
    }

    __forceinline__ void store_fragment(int x, int y, float4 values) const {
        store_along_y(x, y, {values.x, values.y});
        store_along_y(x + 8, y, {values.z, values.w});
    }

    // Pieces of fragments that are neighbours along Y, with one store for each row.
    __forceinline__ void store_run(int x, int y, const float4 (&values)[SPLIT_RUN]) const {
        if constexpr (SPLIT_RUN == 1) {
            store_fragment(x, y, values[0]);
        } else {
            struct alignas(4 * SPLIT_RUN) Words {
                u32 pairs[SPLIT_RUN];
            } upper, lower;
#pragma unroll
            for (int i = 0; i < SPLIT_RUN; i++) {
                upper.pairs[i] = pack_pair<OUTPUT_TYPE>(values[i].x, values[i].y);
                lower.pairs[i] = pack_pair<OUTPUT_TYPE>(values[i].z, values[i].w);
            }
            if (holds(x, y))
                *(Words *)at(x, y) = upper;
            if (holds(x + 8, y))
                *(Words *)at(x + 8, y) = lower;
        }
    }
};

// There is room for all of a warpgroup's subtiles, or for one at a time, or for the second while the ring lends a stage
// for the first. They go to the warp that stores them by [barrier], and on to TMA by [proxy]. The room comes back once
// TMA's reads are [done], or by [barrier] where lanes copy.
struct Staging {
    const StoreParams &p;
    const PipelineParams &pipeline;
    u32 lent_slot;

    __forceinline__ bool holds_all() const { return Subtile::COUNT == 1 || at_once() > 1; }
    __forceinline__ int at_once() const { return p.staged_subtiles + lends_stage(pipeline); }

    __forceinline__ u32 offset_of(int warpgroup, int index) const {
        if (lends_stage(pipeline) && index == 0)
            return pipeline.ring_offset + lent_slot * OPERAND_BYTES + warpgroup * Subtile::BYTES;
        const bool has_several = Subtile::COUNT > 1 && p.staged_subtiles > 1;
        return p.staging_offset + (warpgroup * p.staged_subtiles + (has_several ? index : 0)) * Subtile::BYTES;
    }

    // What a block stages last is not handed over: nothing hides its stores, and four warps are quicker than one.
    __forceinline__ void write(u32 tiles_before, bool is_last, ConsumerWarp warp, const Accumulator &sum) const {
        u32 parity = tiles_before * (holds_all() ? 1 : Subtile::COUNT) % 2;
#pragma unroll
        for (int index = 0; index < Subtile::COUNT; index++) {
            const int y = index % Subtile::IN_A_PASS * Subtile::Y;
            if (index > 0 && !holds_all())
                barrier_arrive(barrier_at(STAGING_FULL, warp.warpgroup));
            if (index == 0 || !holds_all())
                barrier_wait(barrier_at(STAGING_FREE), parity ^= 1);
            Subtile::write(offset_of(warp.warpgroup, index), warp, sum.values[index / Subtile::IN_A_PASS] + y / 2,
                           Y_ROWS - y < Subtile::Y ? Y_ROWS - y : Subtile::Y);
        }
        if (!is_last)
            barrier_arrive(barrier_at(STAGING_FULL, warp.warpgroup));
    }
};

// Takes a tile's staged subtiles to D.
struct StagedStore {
    static constexpr int ROW_CHUNKS = Subtile::COLUMNS / CHUNK_COLUMNS;
    const Staging staging;
    const Tile &tile;
    const StoreParams &p = staging.p;

    // TMA can add to an FP32 D that is also C. Each element gets one sum, so the order cannot vary.
    static __forceinline__ bool adds_in_place(const StoreParams &p) {
        const OutputView &c = p.out.c, &d = p.out.d;
        return HAS_C && STAGED && !UNALIGNED_OUTPUT && OUTPUT_BYTES == 4 && p.store_by_tma && c.data == d.data &&
               c.row_stride == d.row_stride && c.batch_stride == d.batch_stride;
    }

    // Lanes copy what TMA cannot: rows that are not aligned, or strips that a head gap would cut.
    template <int STORING_WARPS>
    __forceinline__ void store_subtile(int warp, u32 start, int first_row, int first_column, bool paced) const {
        const int rows = min(uniform(tile.rows) - first_row, Subtile::ROWS);
        const int columns = min(uniform(tile.columns) - first_column, Subtile::COLUMNS);
        const Coordinates corner = {uniform(tile.column) + first_column, uniform(tile.row) + first_row,
                                    uniform(tile.d_batch)};
        if constexpr (UNALIGNED_OUTPUT) {
            const TileOutput d(p, p.out.d, tile);
            const UnalignedStore<STORING_WARPS> store{start, d.at(first_row, first_column), d.row_bytes, rows, columns};
            store.store_chunks(warp, p.d_streams ? L2_EVICT_FIRST : L2_EVICT_NORMAL);
            store.store_ends(warp);
        } else if (p.store_by_tma && rows > 0) {
#pragma unroll 1
            for (int column = warp * STRIP_COLUMNS; column < columns; column += STORING_WARPS * STRIP_COLUMNS) {
                const Coordinates at = {output_column(p, corner.inner + column), corner.outer, corner.batch};
                const u32 from = shared_address(start + column * Subtile::ROWS * OUTPUT_BYTES);
                if (elect_one()) {
                    const u64 policy = p.d_streams ? L2_EVICT_FIRST : L2_EVICT_NORMAL;
                    if constexpr (CLIPS_ROWS)
                        store_box_top(&p.d_map, at, rows, Subtile::ROWS, from, policy);
                    else if (adds_in_place(p))
                        add_box(&p.d_map, at, from);
                    else
                        store_box(&p.d_map, at, from, policy);
                }
                if (paced)
                    wait_for_box_stores();
            }
        } else {
            const TileOutput d(p, p.out.d, tile);
#pragma unroll 2
            for (int chunk = 32 * warp + lane_index(); chunk < rows * ROW_CHUNKS; chunk += 32 * STORING_WARPS) {
                const int row = u32(chunk) / ROW_CHUNKS, column = u32(chunk) % ROW_CHUNKS * CHUNK_COLUMNS;
                if (column < columns)
                    *(uint4 *)d.at(first_row + row, first_column + column) =
                        *shared_pointer<uint4>(start + Subtile::offset_of(row, column));
            }
        }
    }

    // Starts storing `count` of a warpgroup's subtiles, from `first` on. The caller is `warp` of STORING_WARPS.
    template <int STORING_WARPS>
    __forceinline__ void start(int warp, int warpgroup, int first, int count, bool paced) const {
        fence_proxy_async();
#pragma unroll 1
        for (int index = first; index < first + count; index++) {
            const int x = ConsumerWarp{warpgroup, 0}.warpgroup_x(index / Subtile::IN_A_PASS);
            const int y = index % Subtile::IN_A_PASS * Subtile::Y;
            store_subtile<STORING_WARPS>(warp, staging.offset_of(warpgroup, index), SWAPPED ? y : x, SWAPPED ? x : y,
                                         paced);
        }
    }

    // For the store warp. The next tile's loads would queue behind a burst of stores until the ring ran dry, so boxes
    // go one at a time, unless the consumers are waiting for the room, or soon will be.
    __forceinline__ void drain(const ClusterPlace &place, u32 &parity, bool is_last) const {
#pragma unroll 1
        for (int first = 0; first < Subtile::COUNT - (is_last ? staging.at_once() : 0); first += p.staged_subtiles) {
            const bool is_lent = lends_stage(staging.pipeline) && first == 0;
#pragma unroll 1
            for (int warpgroup = 0; warpgroup < WARPGROUPS; warpgroup++) {
                barrier_wait(barrier_at(STAGING_FULL, warpgroup), parity);
                start<1>(0, warpgroup, first, p.staged_subtiles,
                         p.paces_stores && first + p.staged_subtiles == Subtile::COUNT);
            }
            wait_for_box_stores();
            if (is_lent) {
                fence_proxy_async(); // Lanes may have read it: [proxy].
                release_for_consumers(place, staging.lent_slot);
            } else {
                barrier_arrive(barrier_at(STAGING_FREE));
                parity ^= 1;
            }
        }
    }

    // For the consumers, with what they have kept. Shared memory must outlive the stores that read it.
    __forceinline__ void store_last(ConsumerWarp warp) const {
        sync_warpgroup(warp.warpgroup);
        start<4>(warp.quarter, warp.warpgroup, Subtile::COUNT - staging.at_once(), staging.at_once(), false);
        wait_for_box_stores();
    }
};

struct StoreTile {
    using Params = StoreParams;
    static constexpr bool USES_STORE_WARP = STAGED || AFFINE || HAS_C || HAS_PADDING;
    u32 lent_slot = 0;

    static __forceinline__ TileTerms &terms(const Params &p, u32 slot) {
        return shared_pointer<TileTerms>(p.terms_offset)[slot];
    }

    // Those of the next tile and, at first, of this one. One copy of the code keeps the warp within its registers.
    static __forceinline__ void request_terms(const Params &p, TermsRing::Producer &ring, TileReader tiles,
                                              bool is_first) {
#pragma unroll 1
        for (int ahead = 0; AFFINE && ahead < 2 && tiles.wait().exists; ahead++, tiles.ring.advance()) {
            if (is_first || ahead > 0) {
                const u32 slot = ring.acquire();
                terms(p, slot).request(p.out, tiles.tile(), slot);
            }
        }
    }

    static __forceinline__ void set_up(const Params &p) {
#pragma unroll
        for (int slot = 0; slot < AFFINE * GEMM_TERMS_SLOTS; slot++)
            TermsRing::init(slot, TileTerms::COMMITS, 32 * CONSUMER_WARPS);
        if constexpr (STAGED) {
            if constexpr (!UNALIGNED_OUTPUT)
                prefetch_tensor_map(&p.d_map);
            barrier_init(barrier_at(STAGING_FREE), 32);
#pragma unroll
            for (int warpgroup = 0; warpgroup < WARPGROUPS; warpgroup++)
                barrier_init(barrier_at(STAGING_FULL, warpgroup), 128);
        }
    }

    static __forceinline__ void zero_padding_and_prefetch_c(const Params &p, const Tile &tile) {
        constexpr int CHUNKS = TILE_N / CHUNK_COLUMNS;
        const TileOutput d(p, p.out.d, tile);
        if constexpr (UNALIGNED_OUTPUT) {
#pragma unroll 1
            for (int row = d.rows, end = row + (HAS_PADDING ? tile.padding_rows : 0); row < end; row++)
#pragma unroll
                for (int first = 0; first < TILE_N; first += 32)
                    if (first + lane_index() < d.columns)
                        store_element<OUTPUT_TYPE>(d.at(row, first + lane_index()), 0);
        } else {
            for (u32 chunk = lane_index(), chunks = HAS_PADDING ? tile.padding_rows * CHUNKS : 0; chunk < chunks;
                 chunk += 32)
                if (const int column = chunk % CHUNKS * CHUNK_COLUMNS; column < d.columns)
                    *(uint4 *)d.at(d.rows + chunk / CHUNKS, column) = {};
        }
        if constexpr (HAS_C) {
            const TileOutput c(p, p.out.c, tile);
            for (int row = lane_index(); row < c.rows; row += 32) {
                for (int column = 0; column < c.columns; column += 128 / OUTPUT_BYTES)
                    prefetch_line(c.at(row, column));
                if (UNALIGNED_OUTPUT && c.columns > 0)
                    prefetch_line(c.at(row, c.columns - 1));
            }
        }
    }

    static __forceinline__ void run_in_store_warp(const Params &p, const ClusterPlace &place) {
#pragma unroll 1
        for (int slot = 0; slot < AFFINE * GEMM_TERMS_SLOTS; slot++)
            terms(p, slot).set_defaults(p.out);
        wait_for_earlier_kernels();
        TermsRing::Producer ring;
        u32 parity = 0, lent_slot = place.shape.stages - 1;
        bool is_first = true;
        ProgressReport report;
        for (TileReader tiles; tiles.wait().exists; tiles.release()) {
            zero_padding_and_prefetch_c(p, tiles.tile());
            request_terms(p, ring, tiles, is_first);
            is_first = false;
            if (reports_progress(p))
                report.move_to(p, tiles.tile());
            if (lends_stage(place.shape))
                lent_slot = (lent_slot + 1 + uniform(tiles.tile().k_count)) % place.shape.stages;
            if (STAGED && (!CAN_SPLIT || p.staged_subtiles > 0))
                StagedStore{{p, place.shape, lent_slot}, tiles.tile()}.drain(
                    place, parity, !reports_progress(p) && !tiles.next().wait().exists);
        }
        if (reports_progress(p))
            report.send(p.progress);
        // The warp outlives its copies.
        if constexpr (AFFINE)
            wait_for_words();
    }

    struct FragmentWriter {
        const Params &p;
        const TileOutput c, d;

        __forceinline__ FragmentWriter(const Params &p, const Tile &tile)
            : p(p), c(p, p.out.c, tile), d(p, p.out.d, tile) {
            if constexpr (AFFINE)
                TermsRing::Consumer{}.wait();
        }

        __forceinline__ void operator()(int x, int y, float4 (&sums)[SPLIT_RUN]) const {
#pragma unroll
            for (int i = 0; i < SPLIT_RUN; i++) {
                const float4 values = terms(p, 0).finish(p.out, x, y + 2 * i, sums[i]);
                sums[i] = HAS_C ? add_rounded(values, c.load_fragment(x, y + 2 * i)) : values;
            }
            d.store_run(x, y, sums);
        }
    };

    // Calls visit(pass, index, x, y) for each of the lane's fragments.
    template <class Visit>
    static __forceinline__ void for_each_fragment(ConsumerWarp warp, Visit visit) {
#pragma unroll
        for (int pass = 0; pass < X_PASSES; pass++)
#pragma unroll
            for (int index = 0; index < Y_FRAGMENTS; index++)
                visit(pass, index, warp.lane_x(pass), warp.lane_y(index));
    }

    // Counts from the lane's own corner. Every other offset is then a constant, which leaves registers for twice the
    // loads.
    static __forceinline__ void add_unaligned_c(const Params &p, Tile part, ConsumerWarp warp, Accumulator &sum) {
        part.row += warp.lane_x(0), part.rows -= warp.lane_x(0);
        part.column += warp.lane_y(0), part.columns -= warp.lane_y(0);
        const TileOutput c(p, p.out.c, part);
        for_each_fragment(warp, [&](int pass, int index, int, int) {
            sum.set_fragment(pass, index,
                             add_rounded(sum.fragment(pass, index), c.load_fragment(64 * pass, 8 * index)));
        });
    }

    // All of C is read before any of D is written: they may be the same memory, so mixing would serialize the loads.
    __forceinline__ void write_tile(const Params &p, const TileReader &tiles, bool is_last, ConsumerWarp warp,
                                    Accumulator &sum, StageReader &stages) {
        static_assert(GEMM_TERMS_SLOTS == 2);
        const Tile &tile = tiles.tile();
        const TermsRing::Consumer terms_ring{.at = {tiles.count() % 2, tiles.count() / 2}};
        if constexpr (AFFINE)
            terms_ring.wait();
        // Dead code costs compile time, as it is unrolled and inlined before it is dropped.
        if constexpr (AFFINE || &ACTIVATION != &identity)
            for_each_fragment(warp, [&](int pass, int index, int x, int y) {
                sum.set_fragment(pass, index,
                                 terms(p, terms_ring.at.slot).finish(p.out, x, y, sum.fragment(pass, index)));
            });
        if constexpr (AFFINE)
            TermsRing::release(terms_ring.at.slot);
        if constexpr (HAS_C && UNALIGNED_OUTPUT && !SWAPPED)
            add_unaligned_c(p, tile, warp, sum);
        else if constexpr (HAS_C)
            if (!StagedStore::adds_in_place(p)) {
                const TileOutput c(p, p.out.c, tile);
                for_each_fragment(warp, [&](int pass, int index, int x, int y) {
                    sum.set_fragment(pass, index, add_rounded(sum.fragment(pass, index), c.load_fragment(x, y)));
                });
            }
        if constexpr (STAGED) {
            lent_slot = lends_stage(stages.shape) ? stages.take().slot : 0;
            Staging{p, stages.shape, lent_slot}.write(tiles.count(), is_last && !reports_progress(p), warp, sum);
        } else {
            const TileOutput d(p, p.out.d, tile);
            for_each_fragment(
                warp, [&](int pass, int index, int x, int y) { d.store_fragment(x, y, sum.fragment(pass, index)); });
        }
    }

    __forceinline__ void finish_last_tile(const Params &p, const Tile &tile, ConsumerWarp warp,
                                          StageReader &stages) const {
        if constexpr (STAGED) {
            if (reports_progress(p))
                return;
            StagedStore{{p, stages.shape, lent_slot}, tile}.store_last(warp);
            if (lends_stage(stages.shape))
                stages.release(stages.addresses.of(lent_slot));
        }
    }
};
