// The logits' consumers. A warpgroup multiplies tiles of 64 keys by its queries' heads, and reduces over the heads.
//
// wgmma gives each lane of a quad two columns out of every eight. The queries' heads are interleaved to match, so a
// lane sees only one query. With four queries it sees all of that one's heads, and needs no shuffle. If PADS_HEADS,
// the heads from p.heads on are zeros, with weights of zero.
#pragma once
#include "common/elements.cuh"
#include "indexer/logits_keys.cuh"
#include "ptx/copy_5d.cuh"
#include "ptx/global_memory.cuh"
#include "ptx/wgmma.cuh"

constexpr int LOGIT_BYTES = type_bytes(OUTPUT_TYPE);
constexpr int QUERY_LANES = 4 / QUERIES, LANE_HEADS = HEADS / QUERY_LANES;
// Warpgroups either have queries of their own and all take every tile, or have the same ones and divide the tiles.
constexpr bool DIVIDES_TILES = QUERY_SETS == 1;
constexpr int OWN_TILES = DIVIDES_TILES ? STAGE_TILES / WARPGROUPS : STAGE_TILES;
constexpr int TILE_PRODUCTS = QUERIES * HEADS / MMA_WIDTH, PRODUCTS = OWN_TILES * TILE_PRODUCTS;
static_assert(DIVIDES_TILES ? STAGE_TILES % WARPGROUPS == 0 : QUERY_SETS == WARPGROUPS);

// The wgmma descriptor of rows of DIM bytes, swizzled over their whole length.
__forceinline__ u64 rows_descriptor(u32 start) {
    constexpr u64 SWIZZLE_MODE = DIM == 128 ? 1 : DIM == 64 ? 2 : 3;
    return start | u64{8 * DIM >> 4} << 32 | SWIZZLE_MODE << 62;
}

// The query that one lane serves: its heads' weights, and where its logits go.
struct LaneQuery {
    float half_weights[LANE_HEADS];
    char *output; // The logit of the range's first key.
    int start;
    u32 length;

    __forceinline__ LaneQuery(const LogitsParams &p, int item, int first_row) {
        const int own_row = first_row + lane_index() % 4 / QUERY_LANES, part = lane_index() % QUERY_LANES;
        const int row_in_item = min(own_row, rows_in_item(p, item) - 1), row = item * p.item_rows + row_in_item;
        const float *const weights = p.weights + row * p.weights_stride + 2 * part;
#pragma unroll
        for (int i = 0; i < LANE_HEADS; i++) {
            const int head = i / 2 * 2 * QUERY_LANES + i % 2;
            half_weights[i] = !PADS_HEADS || head + 2 * part < p.heads ? 0.5f * weights[head] : 0;
        }
        const Range range = row_range(p, item, row_in_item);
        output = computed_once(p.logits + (row * p.logits_stride + (p.from_start ? 0 : range.start)) * LOGIT_BYTES);
        start = range.start;
        length = own_row == row_in_item && part < 2 ? range.end - range.start : 0;
    }

    // Adds weight * relu(dot) to `sums` for this lane's heads. It computes (weight / 2) * (dot + |dot|), since
    // additions issue at twice the rate of a maximum.
    __forceinline__ void reduce_heads(float (&sums)[4], const float *dots, int product) const {
#pragma unroll
        for (int head = 0; head < MMA_WIDTH / 4; head++) {
            const float weight = half_weights[product * MMA_WIDTH / 4 + head];
#pragma unroll
            for (int lower = 0; lower < 2; lower++) {
                const float dot = dots[head / 2 * 4 + 2 * lower + head % 2], twice = dot + fabsf(dot);
                float &sum = sums[2 * lower + head % 2];
                sum = product == 0 && head < 2 ? twice * weight : fmaf(twice, weight, sum);
            }
        }
        // Otherwise ptxas puts these additions off past the next wgmma, and with so many weights their terms spill.
        if constexpr (LANE_HEADS > 64)
#pragma unroll
            for (float &sum : sums)
                sum = __uint_as_float(computed_once(__float_as_uint(sum)));
    }

    __forceinline__ void store(int key, float logit, u64 l2_policy) const {
        const u32 offset = key - start;
        if (offset < length)
            store_global_with_policy<LOGIT_BYTES>(output + u64{offset} * LOGIT_BYTES,
                                                  float_to_element<OUTPUT_TYPE>(logit), l2_policy);
    }

    // Adds up the sums of the query's lanes, scales them and stores two logits: those of `key` and of `key` + 8.
    __forceinline__ void finish(const float (&sums)[4], int key, float2 scales, u64 l2_policy) const {
        const float upper = sums[0] + sums[1], lower = sums[2] + sums[3];
        if constexpr (QUERY_LANES == 1) {
            store(key, upper * scales.x, l2_policy);
            store(key + 8, lower * scales.y, l2_policy);
        } else {
            const bool odd = lane_index() % 2;
            float sum = (odd ? lower : upper) + __shfl_xor_sync(ALL_LANES, odd ? upper : lower, 1);
            if constexpr (QUERY_LANES == 4)
                sum += __shfl_xor_sync(ALL_LANES, sum, 2);
            store(odd ? key + 8 : key, sum * (odd ? scales.y : scales.x), l2_policy);
        }
    }
};

struct ConsumerWarpgroup {
    const LogitsParams &p;
    const int index, first_key, lane_key; // Keys count from the start of a stage.
    const u32 queries_start, ring_start;  // Start addresses, as wgmma descriptors encode them.
    KeyRing::Consumer ring{u32(p.stages)};
    u32 queries_parity = 0;
    int stages_done = 0;

    __forceinline__ ConsumerWarpgroup(const LogitsParams &p, int warp)
        : p(p), index(warp / 4), first_key(DIVIDES_TILES ? index * OWN_TILES * LOGITS_TILE_KEYS : 0),
          lane_key(computed_once(first_key + warp % 4 * 16 + lane_index() / 4)),
          queries_start(uniform(descriptor_start(shared_address(QUERY_BUFFERS + index * QUERY_BYTES)))),
          ring_start(uniform(descriptor_start(shared_address(RING + first_key * DIM)))) {}

    __forceinline__ void request_queries(int item, int first_row) const {
        sync_warpgroup(index); // Every warp's reads of the old ones are [done]. The new ones come by [bytes].
        if (threadIdx.x % 128 != 0)
            return;
        const u32 full = barrier_at(QUERIES_FULL, index);
        barrier_arrive_expecting(full, QUERY_BYTES);
        // With padding, each eight rows are a box of their own, so that TMA knows where the heads end.
        constexpr int BOX_HEADS = PADS_HEADS ? 8 / QUERIES : HEADS;
#pragma unroll 1
        for (int head = 0; head < HEADS; head += BOX_HEADS)
            load_box_5d(shared_address(QUERY_BUFFERS + index * QUERY_BYTES + head * QUERIES * DIM), &p.q_map,
                        {0, head, PAGED ? first_row : item * ITEM_ROWS + first_row, 0, PAGED ? item : 0}, full);
    }

    __forceinline__ void multiply(float *dots, int product) const {
        const u32 keys =
            ring_start + (ring.at.slot * STAGE_BYTES + product / TILE_PRODUCTS * LOGITS_TILE_KEYS * DIM) / 16;
        const u32 heads = queries_start + product % TILE_PRODUCTS * MMA_WIDTH * DIM / 16;
        wgmma_begin();
#pragma unroll
        for (int step = 0; step < DIM / 32; step++)
            Wgmma<MMA_WIDTH>::issue(dots, rows_descriptor(keys + 2 * step), rows_descriptor(heads + 2 * step),
                                    step > 0);
        wgmma_commit();
    }

    __forceinline__ void begin_stage(float *dots) const {
        ring.wait();
        multiply(dots, 0);
    }

    // Waits for each product of a stage, reduces it, issues the next, and stores each tile's logits. One set of
    // accumulators is enough: while this warpgroup reduces, the other keeps the tensor cores busy. A segment's last
    // stage may have fewer `tiles`.
    template <bool BEGINS_NEXT>
    __forceinline__ void end_stage(const LaneQuery &query, int stage_key, float *dots, int tiles = OWN_TILES) {
        const float *const scales =
            shared_pointer<float>(RING + KEY_BYTES + ring.at.slot * STAGE_BYTES) + scale_index(lane_key);
        const u64 l2_policy = PAGED && stages_done++ < p.resident_stages ? L2_EVICT_LAST : L2_EVICT_NORMAL;
        float sums[4];
#pragma unroll
        for (int product = 0; product < PRODUCTS; product++) {
            const int tile_key = product / TILE_PRODUCTS * LOGITS_TILE_KEYS;
            const bool ends_tile = (product + 1) % TILE_PRODUCTS == 0;
            const bool ends_stage = product + 1 == PRODUCTS || product + 1 == tiles * TILE_PRODUCTS;
            const int first_scale = scale_index(tile_key);
            const float2 tile_scales = ends_tile ? float2{scales[first_scale], scales[first_scale + 8]} : float2{};
            wgmma_wait<0>();
            if (ends_stage)
                KeyRing::release(ring.at.slot);
            pin_registers<MMA_WIDTH / 2>(dots);
            query.reduce_heads(sums, dots, product % TILE_PRODUCTS);
            pin_registers<4>(sums);
            const int key = stage_key + lane_key + tile_key;
            // Returning here shows ptxas that no wgmma is left pending.
            if (ends_stage) {
                ring.advance();
                if (BEGINS_NEXT)
                    begin_stage(dots);
                return query.finish(sums, key, tile_scales, l2_policy);
            }
            multiply(dots, product + 1);
            if (ends_tile)
                query.finish(sums, key, tile_scales, l2_policy);
        }
    }

    __forceinline__ void consume_stages(const LaneQuery &query, const Segment &segment) {
        float dots[MMA_WIDTH / 2];
        // With one product in a stage, issue the next stage's before this one's shuffles and stores, to hide them.
        if constexpr (PRODUCTS == 1) {
            begin_stage(dots);
#pragma unroll 1
            for (int stage = 0; stage < segment.stages() - 1; stage++)
                end_stage<true>(query, segment.first_key + stage * STAGE_KEYS, dots);
            end_stage<false>(query, segment.first_key + (segment.stages() - 1) * STAGE_KEYS, dots);
        } else {
#pragma unroll 1
            for (int stage = 0; stage < segment.units / STAGE_UNITS; stage++) {
                begin_stage(dots);
                end_stage<false>(query, segment.first_key + stage * STAGE_KEYS, dots);
            }
            if (const int tiles = segment.units % STAGE_UNITS; tiles > 0) {
                begin_stage(dots);
                end_stage<false>(query, segment.first_key + (segment.units - tiles) * UNIT_KEYS, dots, tiles);
            }
        }
    }

    __forceinline__ void consume(const Segment &segment) {
        const int first_row = DIVIDES_TILES ? 0 : index * QUERIES;
        request_queries(segment.item, first_row);
        const LaneQuery query(p, segment.item, first_row);
        barrier_wait(barrier_at(QUERIES_FULL, index), queries_parity);
        queries_parity ^= 1;
        consume_stages(query, segment);
    }
};
