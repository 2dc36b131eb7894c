// The ALoader for an A that this kernel makes. The first linear's rows are dispatched while tiles are multiplied: warps
// pull tokens from their ranks' buffers into this rank's pool. The second's come from the first's epilogue. Both then
// go from the pool to the stages by TMA.
#pragma once
#include "gemm/load_tma.cuh"
#include "gemm/merge_scales.cuh"
#include "moe/experts.cuh"
#include "ptx/copy.cuh"

// A warp's copy of up to 4096 values of one token, and their scales. Between `request` and `store` they are held in
// registers or, if STAGED, in shared memory, for a warp that has few registers.
template <bool STAGED>
struct Segment {
    static constexpr int CHUNK_BYTES = 32 * sizeof(uint4), PER_ROW = ceil_div(HIDDEN, MOE_SEGMENT_BYTES);
    static constexpr int CHUNKS = ceil_div(PER_ROW > 1 ? MOE_SEGMENT_BYTES : HIDDEN, CHUNK_BYTES);
    static constexpr int POOL_ROW_BYTES = 128 * HIDDEN_BLOCKS;
    const MoeCall &call;
    const u32 staging; // This lane's offset in shared memory.
    int row, column;   // The column is HIDDEN if the row is padding.
    u32 scale;         // Of the block with this lane's index.
    uint4 held[STAGED ? 1 : CHUNKS];

    __forceinline__ Segment(const MoeCall &call, u32 staging) : call(call), staging(staging + 16 * lane_index()) {}
    __forceinline__ bool lane_has(int chunk) const { return column + chunk * CHUNK_BYTES + 16 * lane_index() < HIDDEN; }
    __forceinline__ bool lane_has_scale() const { return column + 128 * lane_index() < HIDDEN; }

    // Starts the loads of the `index`-th segment from first_row on. Lane i has the source of row first_row + i.
    __forceinline__ void request(u32 index, int first_row, u32 sources) {
        const Source source{__shfl_sync(ALL_LANES, sources, index / PER_ROW)};
        row = first_row + index / PER_ROW;
        column = source.exists() ? index % PER_ROW * MOE_SEGMENT_BYTES : HIDDEN;
        if (!source.exists())
            return;
        const char *buffer = of_rank<char>(call, source.rank(), 0);
        const i64 first = i64{source.token()} * HIDDEN + column;
        const uint4 *from = (const uint4 *)(buffer + call.layout.x + first) + lane_index();
        const i64 padded_first = first + i64{source.token()} * (POOL_ROW_BYTES - HIDDEN);
        scale = lane_has_scale() ? ((const u32 *)(buffer + call.layout.x_sf))[padded_first / 128 + lane_index()] : 0;
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++)
            if constexpr (!STAGED)
                held[chunk] = lane_has(chunk) ? from[32 * chunk] : uint4{};
            else if (lane_has(chunk))
                copy_quad(shared_address(staging + chunk * CHUNK_BYTES), from + 32 * chunk);
    }

    __forceinline__ void store() const {
        if (column == HIDDEN)
            return;
        uint4 *to = own<uint4>(call, call.layout.l1_acts + i64{row} * POOL_ROW_BYTES + column) + lane_index();
        float true_scale = __uint_as_float(scale);
#pragma unroll(STAGED ? 2 : CHUNKS)
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            uint4 values = STAGED ? *shared_pointer<uint4>(staging + chunk * CHUNK_BYTES) : held[STAGED ? 0 : chunk];
            if constexpr (MX_SCALES) {
                // Old bytes past the token's end would bring their scales into its last block's.
                if (STAGED && HIDDEN % 128 != 0 && !lane_has(chunk))
                    values = {};
                const u32 exponents = __shfl_sync(ALL_LANES, scale, 4 * chunk + lane_index() / 8);
                const float shared = merge_scales(values, exponents >> lane_index() % 8 / 2 * 8 & 0xff);
                const float gathered = __shfl_sync(ALL_LANES, shared, lane_index() % 4 * 8);
                true_scale = lane_index() / 4 == chunk ? gathered : true_scale;
            }
            if (lane_has(chunk))
                to[32 * chunk] = values;
        }
        if (lane_has_scale())
            *pool_scale(call, call.layout.l1_acts_sf, row, column / 128 + lane_index()) = true_scale;
    }
};

// Copies ROWS rows of one block, and counts them as arrived: [barrier] among the lanes, then [flag]. Each lane stages
// only its own bytes, and waits for its own copies.
template <int ROWS, bool STAGED>
__forceinline__ void pull_rows(const PoolLoadParams &p, int first_row) {
    const MoeCall &call = p.call;
    const u32 sources = lane_index() < ROWS ? own<PoolRow>(call, call.layout.sources)[first_row + lane_index()].source
                                            : Source::PADDING;
    constexpr bool ROOM_FOR_TWO = STAGED || BLOCKS_PER_SM == 1;
#pragma unroll 1
    for (int index = 0; index < ROWS * Segment<STAGED>::PER_ROW; index += ROOM_FOR_TWO ? 2 : 1) {
        Segment<STAGED> first(call, p.staging_offset), second(call, p.staging_offset + MOE_SEGMENT_BYTES);
        first.request(index, first_row, sources);
        if constexpr (ROOM_FOR_TWO)
            second.request(index + 1, first_row, sources);
        if constexpr (STAGED)
            wait_for_words();
        first.store();
        if constexpr (ROOM_FOR_TWO)
            second.store();
    }
    __syncwarp();
    if (lane_index() == 0)
        add_release(&counts_at(call, first_row)->pulled, ROWS);
    __syncwarp(); // Reconverge, or the compiler joins that branch to the caller's next claim.
}

struct PoolLoader {
    using Params = PoolLoadParams;
    static constexpr int COMMITS = TmaLoad<OPERAND_A>::COMMITS;
    static constexpr bool USES_STORE_WARP = true;
    static constexpr int CLAIM_ROWS = 4; // One for each warp of a warpgroup.

    static __forceinline__ void set_up(const Params &p) { prefetch_tensor_maps(p.pools[0]); }

    // Claims the next CLAIM_ROWS rows to pull, with an atomic counter, and returns the first.
    static __forceinline__ int claim_rows(const Params &p) {
        return CLAIM_ROWS * take_ticket(&header(p.call)->claimed_rows);
    }

    // Consumer warps pull a row each in every round, as they are idle until the first tiles have their rows. One thread
    // claims for its warpgroup, and passes the result through a word that serves one round only: [barrier].
    static __forceinline__ void start_in_consumer(const Params &p, ConsumerWarp warp) {
        const int end = header(p.call)->pool_rows;
#pragma unroll 1
        for (int round = 0; round < p.eager_rows; round++) {
            int &claimed = shared_pointer<int>(p.claims_offset + warp.warpgroup * WARPGROUP_SCRATCH_BYTES)[round];
            if (threadIdx.x % 128 == 0)
                claimed = claim_rows(p);
            sync_warpgroup(warp.warpgroup);
            const int row = uniform(claimed) + warp.quarter;
            if (row >= uniform(end))
                return;
            pull_rows<1, false>(p, row);
        }
    }

    static __forceinline__ void run_in_store_warp(const Params &p) {
        wait_for_earlier_kernels();
        const int end = uniform(header(p.call)->pool_rows); // This load's latency lets the consumers claim first.
#pragma unroll 1
        for (int row = 0;;) {
            if (lane_index() == 0)
                row = claim_rows(p);
            row = uniform(row);
            if (row >= end)
                break;
            pull_rows<CLAIM_ROWS, true>(p, row);
        }
    }

    // Waits until a tile's rows of A are in the pool, with a lane polling each block of them. After a failure it
    // returns at once, and the tile is multiplied as it is.
    static __forceinline__ void await(const Params &p, const Tile &tile) {
        const MoeCall &call = p.call;
        const int role = uniform(tile.d_batch), rows = uniform(tile.rows);
        if ((role == UP && !JOINED) || rows == 0)
            return;
        wait_for_earlier_kernels();
        const BlockCounts *counts =
            counts_at(call, tile.row + (role == DOWN ? 0 : min(lane_index() * MOE_BLOCK_ROWS, rows - 1)));
        const u32 *count = role == DOWN ? &counts->activated : &counts->pulled;
        const u32 complete = role == DOWN ? INTER * CONSUMER_WARPS : MOE_BLOCK_ROWS;
        wait_until(call, BLOCKS_STALLED, [&] { return load_acquire(count) == complete; });
        // Each lane has acquired one block, [flag], but any lane reads any block, [barrier], and so does TMA, [proxy].
        __syncwarp();
        fence_proxy_async_global();
    }

    static __forceinline__ void load(const Params &p, const ClusterPlace &place, const Tile &tile, StageWriter &stages,
                                     bool) {
        TmaLoad<OPERAND_A> a(p.pools[tile.operands()], place, tile);
        await(p, tile);
        a.load(stages);
    }
};
