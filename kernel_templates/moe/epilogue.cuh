// The epilogue of both linears. The first's applies SwiGLU and writes h to the pool. The second's sends its results
// straight to the slots of their tokens' ranks.
#pragma once
#include "common/activation.cuh"
#include "gemm/subtile.cuh"
#include "moe/experts.cuh"
#include "token/scale.cuh"

// A warpgroup's part of a tile, and the shared memory that holds it as BF16. Only plain accesses touch that, and
// every use has a sync before it writes, and another before it reads what other threads wrote: [barrier].
struct WarpgroupPart {
    static constexpr int ROWS = SWAPPED ? TILE_M : 64, COLUMNS = SWAPPED ? 64 * X_PASSES : TILE_N;
    static_assert((SWAPPED || X_PASSES == 1) && TILE_N % 128 == 0 && TILE_M % MOE_BLOCK_ROWS == 0);
    const ExpertsEpilogueParams &p;
    const MoeCall &call = p.call;
    const ConsumerWarp warp;
    const int thread = threadIdx.x % 128;
    const u32 scratch = p.scratch_offset + warp.warpgroup * WARPGROUP_SCRATCH_BYTES;
    int row, column;   // Of its first element.
    int rows, columns; // How many are in use.

    __forceinline__ WarpgroupPart(const ExpertsEpilogueParams &p, const Tile &tile, ConsumerWarp warp)
        : p(p), warp(warp) {
        const int x = warp.warpgroup_x(0), down = SWAPPED ? 0 : x, across = SWAPPED ? x : 0;
        row = uniform(tile.row) + down;
        column = uniform(tile.column) + across;
        rows = min(uniform(tile.rows) - down, ROWS);
        columns = min(uniform(tile.columns) - across, COLUMNS);
    }

    __forceinline__ bool in_use() const { return rows > 0 && columns > 0; }
    __forceinline__ const PoolRow *pool_rows() const { return own<PoolRow>(call, call.layout.sources) + row; }
};

// The first linear's results. Unless JOINED, each thread keeps its gate values in shared memory until it has the same
// elements of up. Then h is quantized, with a power of two for each token and 128 channels, and written to the pool.
struct SwiGlu : WarpgroupPart {
    using WarpgroupPart::WarpgroupPart;
    using Scale = BlockScale<TYPE_E4M3, true>;
    static constexpr int CHANNELS = JOINED ? PAIR_CHANNELS : COLUMNS, VALUES = ROWS * CHANNELS / 128;
    static constexpr int PITCH =
        CHANNELS + 16; // Bytes from one staged E4M3 row to the next, padded against bank conflicts.
    static constexpr bool IN_PAIRS = CHANNELS < 128;
    static_assert(!SWAPPED || TILE_N / 128 * TILE_M * sizeof(float) <= MOE_TABLE_BYTES);

    __forceinline__ int first_channel() const { return JOINED ? column : column - INTER; }

    // How many channels exist from there on. If the last block is short, that may be none.
    __forceinline__ int channels_left() const { return SHORT_INTER_BLOCK ? INTER - first_channel() : columns; }

    // A team is the warps that hold a block of 128 channels: a warpgroup, or a pair of them.
    __forceinline__ int team_thread() const { return threadIdx.x % (IN_PAIRS ? 256 : 128); }

    // A warpgroup with no channels still meets its partner, and stores its share of the scales.
    __forceinline__ bool helps_partner(const Tile &tile, int role) const {
        return SHORT_INTER_BLOCK && IN_PAIRS && role != DOWN && rows > 0 && uniform(tile.columns) > 0;
    }

    __forceinline__ void sync_team() const {
        if constexpr (IN_PAIRS)
            sync_warpgroup_pair(warp.warpgroup / 2);
        else
            sync_warpgroup(warp.warpgroup);
    }

    // The inverse of each token's scale.
    __forceinline__ float *inverses() const {
        return shared_pointer<float>(p.table_offset) + warp.warpgroup_x(0) / 128 * TILE_M;
    }

    __forceinline__ uint4 &kept(int first_value) const {
        return shared_pointer<uint4>(scratch)[first_value / 8 * 128 + thread];
    }

    static __forceinline__ uint4 round_eight(const float *gate) {
        return {pack_bf16(gate[0], gate[1]), pack_bf16(gate[2], gate[3]), pack_bf16(gate[4], gate[5]),
                pack_bf16(gate[6], gate[7])};
    }

    __forceinline__ void keep_gate(const float *gate) const {
        if (SWAPPED && team_thread() < TILE_M)
            inverses()[team_thread()] = Scale(AMAX_FLOOR).inverse;
        sync_team();
#pragma unroll
        for (int i = 0; i < VALUES; i += 8)
            kept(i) = round_eight(gate + i);
    }

    template <bool FAST>
    __forceinline__ void activate_all(float *values) const {
#pragma unroll
        for (int i = 0; i < VALUES; i += 8) {
            const uint4 packed = JOINED ? round_eight(values + i - VALUES) : kept(i);
            const u32 gates[] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
            for (int pair = 0; pair < 4; pair++) {
                float *h = values + i + 2 * pair;
                const float2 gate = unpack_bf16(gates[pair]), up = unpack_bf16(pack_bf16(h[0], h[1]));
                h[0] = swiglu<FAST>(gate.x, up.x, p.limit);
                h[1] = swiglu<FAST>(gate.y, up.y, p.limit);
            }
        }
    }

    // The row of this lane's first value, if it is not SWAPPED, and otherwise its column.
    __forceinline__ int lane_x() const {
        return warp.quarter * 16 + lane_index() / 4;
    }

    __forceinline__ void apply_weights_and_activation(float *values) const {
        // Load the rows' routing weights unchecked. Rows past the tile's get garbage, but lie within the buffer.
        float weights[SWAPPED ? 2 * Y_FRAGMENTS : 2];
#pragma unroll
        for (int i = 0; i < (SWAPPED ? 2 * Y_FRAGMENTS : 2); i++)
            weights[i] = pool_rows()[SWAPPED ? warp.lane_y(i / 2) + i % 2 : lane_x() + 8 * i].weight;
        if (p.fast_math)
            activate_all<true>(values);
        else
            activate_all<false>(values);
#pragma unroll
        for (int i = 0; i < VALUES; i++)
            values[i] *= weights[SWAPPED ? i / 4 % Y_FRAGMENTS * 2 + i % 2 : i % 4 / 2];
    }

    // Sums past the last channel come from other rows of the weights, or from old bytes. They must not set a scale.
    __forceinline__ void clear_missing_channels(float *h) const {
        const int lane_left = channels_left() - (SWAPPED ? lane_x() : warp.lane_y(0));
#pragma unroll
        for (int i = 0; i < VALUES; i++) {
            const int channel = SWAPPED ? i / (4 * Y_FRAGMENTS) * 64 + i % 4 / 2 * 8 : i / 4 * 8 + i % 2;
            h[i] = channel < lane_left ? h[i] : 0;
        }
    }

    __forceinline__ void store_scale(int token, int block, float scale) const {
        *pool_scale(call, call.layout.l2_acts_sf, row + token, first_channel() / 128 + block) = scale;
    }

    // Quantizes h into scratch where tokens are the accumulator's rows: a quad of lanes holds all channels of two.
    __forceinline__ void quantize_rows(const float *h) const {
        sync_team();
#pragma unroll
        for (int block = 0; block < CHANNELS / 128; block++)
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const int token = lane_x() + 8 * half;
                float values[32];
#pragma unroll
                for (int i = 0; i < 32; i++)
                    values[i] = h[64 * block + i / 2 * 4 + 2 * half + i % 2];
                const Scale scale = scale_block<TYPE_E4M3, true, 4>(values);
#pragma unroll
                for (int fragment = 0; fragment < 16; fragment++)
                    *shared_pointer<u16>(scratch + token * PITCH + 128 * block + warp.lane_y(fragment)) =
                        pack_e4m3(values[2 * fragment], values[2 * fragment + 1]);
                if (lane_index() % 4 == 0 && token < rows && 128 * block < columns)
                    store_scale(token, block, scale.value);
            }
    }

    // Lowers the inverses of the 32 tokens from `first_fragment` on to what this warp's channels allow. Eight lanes
    // hold the same eight tokens. In each exchange a lane keeps half of them, until it has the warp's amax of one.
    __forceinline__ void bound_inverses(const float *h, int first_fragment) const {
        float amax[8];
#pragma unroll
        for (int i = 0; i < 8; i++) {
            amax[i] = AMAX_FLOOR;
#pragma unroll
            for (int pass = 0; pass < X_PASSES && first_fragment + i / 2 < Y_FRAGMENTS; pass++) {
                const float *at = h + 4 * (pass * Y_FRAGMENTS + first_fragment + i / 2) + i % 2;
                amax[i] = fmaxf(amax[i], fmaxf(fabsf(at[0]), fabsf(at[2])));
            }
        }
#pragma unroll
        for (int count = 4; count > 0; count /= 2) {
            const bool upper = lane_index() & 4 * count;
#pragma unroll
            for (int i = 0; i < count; i++) {
                const float low = amax[i], high = amax[i + count];
                amax[i] = fmaxf(upper ? high : low, __shfl_xor_sync(ALL_LANES, upper ? low : high, 4 * count));
            }
        }
        const int token = warp.lane_y(first_fragment + lane_index() / 8) + lane_index() / 4 % 2;
        if (first_fragment + 4 <= Y_FRAGMENTS || token < TILE_M)
            atomicMin((int *)inverses() + token, __float_as_int(Scale(amax[0]).inverse));
    }

    // Quantizes h where tokens are the accumulator's columns (SWAPPED). Every warp of the team holds 16 channels of
    // each token in each pass, so they agree on its scale with atomics in shared memory.
    __forceinline__ void quantize_columns(const float *h) const {
#pragma unroll
        for (int fragment = 0; fragment < Y_FRAGMENTS; fragment += 4)
            bound_inverses(h, fragment);
        sync_team();
        if (team_thread() < rows)
            store_scale(team_thread(), 0, __frcp_rn(inverses()[team_thread()]));
#pragma unroll
        for (int fragment = 0; fragment < Y_FRAGMENTS; fragment++) {
            const float2 pair_inverses = *(const float2 *)(inverses() + warp.lane_y(fragment));
#pragma unroll
            for (int token = 0; token < 2; token++) {
                const float inverse = token == 0 ? pair_inverses.x : pair_inverses.y;
                u8 *to = shared_pointer<u8>(scratch + (warp.lane_y(fragment) + token) * PITCH + lane_x());
#pragma unroll
                for (int pass = 0; pass < X_PASSES; pass++) {
                    const float *at = h + 4 * (pass * Y_FRAGMENTS + fragment) + token;
                    const u32 pair = pack_e4m3(at[0] * inverse, at[2] * inverse);
                    to[64 * pass] = pair, to[64 * pass + 8] = pair >> 8;
                }
            }
        }
    }

    __forceinline__ void write_h(float *sums) const {
        float *up = sums + (JOINED ? VALUES : 0);
        apply_weights_and_activation(up);
        if constexpr (SHORT_INTER_BLOCK)
            clear_missing_channels(up);
        if constexpr (SWAPPED)
            quantize_columns(up);
        else
            quantize_rows(up);
        sync_team();
        constexpr int CHUNKS = CHANNELS / 16, ROW_BYTES = 128 * INTER_BLOCKS;
        const int byte = thread % CHUNKS * 16;
        char *corner = own<char>(call, call.layout.l2_acts + i64{row} * ROW_BYTES + (first_channel() + byte));
        if (byte < channels_left())
#pragma unroll 4
            for (int token = thread / CHUNKS; token < rows; token += 128 / CHUNKS)
                *(uint4 *)(corner + token * ROW_BYTES) = *shared_pointer<uint4>(scratch + token * PITCH + byte);
    }
};

// With no branch, so that the loads and addresses of several such stores overlap.
__forceinline__ void store_quad_if(bool stores, void *to, uint4 value) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }"
                 :
                 : "r"(int(stores)), "l"(to), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w));
}

struct ExpertsEpilogue {
    using Params = ExpertsEpilogueParams;
    static constexpr bool USES_STORE_WARP = false;

    static __forceinline__ void set_up(const Params &) {}
    static __forceinline__ void run_in_store_warp(const Params &, const ClusterPlace &) {}

    // K is never split, so a row's bits do not depend on the tile.
    static_assert(!CAN_SPLIT && STRIP_COLUMNS == 64);

    // Stages the second linear's results as BF16, then copies each row to its token's slot, eight lanes to 128 bytes.
    // Leaving that to the store warp is slower: its instructions hold up one consumer warp of each warpgroup, and so
    // all of them.
    static __forceinline__ void send_results(const WarpgroupPart &part, const Accumulator &sum) {
        constexpr int ROWS_AT_ONCE = 16, PASSES = WarpgroupPart::ROWS / ROWS_AT_ONCE;
        const int first_row = part.thread / 8, first_column = part.thread % 8 * 8;
        Source sources[PASSES];
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++)
            sources[pass] = {part.pool_rows()[first_row + pass * ROWS_AT_ONCE].source};
        sync_warpgroup(part.warp.warpgroup);
#pragma unroll
        for (int strip = 0; strip < X_PASSES; strip++)
            Subtile::write(part.scratch + Subtile::offset_of(0, strip * STRIP_COLUMNS), part.warp, sum.values[strip],
                           Y_ROWS);
        sync_warpgroup(part.warp.warpgroup);
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            const int row = first_row + pass * ROWS_AT_ONCE;
            const Source source = sources[pass];
            u16 *to = of_rank<u16>(part.call, source.rank(), slot_offset(part.call, source.token(), source.slot())) +
                      (part.column + first_column);
#pragma unroll
            for (int column = 0; column < WarpgroupPart::COLUMNS; column += STRIP_COLUMNS)
                store_quad_if(row < part.rows && column + (HIDDEN % STRIP_COLUMNS ? first_column : 0) < part.columns,
                              to + column,
                              *shared_pointer<uint4>(part.scratch + Subtile::offset_of(row, column + first_column)));
        }
    }

    // The channels of h that an up tile yields.
    static __forceinline__ int channels_of(const Tile &tile) {
        if constexpr (JOINED && SHORT_INTER_BLOCK)
            return max(tile.columns - PAIR_CHANNELS, 0);
        else
            return tile.columns / (TILE_N / PAIR_CHANNELS);
    }

    static __forceinline__ void write_tile(const Params &p, const TileReader &tiles, bool, ConsumerWarp warp,
                                           Accumulator &sum, StageReader &) {
        const Tile &tile = tiles.tile();
        const SwiGlu part(p, tile, warp);
        const int role = uniform(tile.d_batch);
        if (part.in_use() || part.helps_partner(tile, role)) {
            if (role == GATE && !JOINED)
                part.keep_gate(sum.values[0]);
            else if (role == UP)
                part.write_h(sum.values[0]);
            else
                send_results(part, sum);
        }
        __syncwarp(); // One lane releases the warp's part of h: [barrier], then [flag].
        if (role == UP && lane_index() == 0 && tile.rows > 0)
            add_release(&counts_at(part.call, tile.row)->activated, channels_of(tile));
        // Reconverge, or ptxas takes the main loop to be divergent, and keeps its state out of uniform registers.
        __syncwarp();
    }

    // Fences this thread's stores to other GPUs. They reach those ranks' last kernels by [grid], then this rank's
    // barrier.
    static __forceinline__ void finish_last_tile(const Params &, const Tile &, ConsumerWarp, StageReader &) {
        if constexpr (RANKS > 1)
            fence_across_gpus();
    }
};
