// Which keys each row of logits covers, and an even share of all that work for each block.
#pragma once
#include "indexer/params.h"
#include "ptx/scan.cuh"

constexpr bool PAGED = PAGE_KEYS != 0;
constexpr int ITEM_ROWS = QUERIES * QUERY_SETS, STAGE_KEYS = STAGE_TILES * LOGITS_TILE_KEYS;
constexpr int WARPGROUPS = LOGITS_WARPGROUPS, CONSUMER_WARPS = 4 * WARPGROUPS, WARPS = LOGITS_THREADS / 32;

// Work is shared out in units of keys. A ragged call's stage takes microseconds, so there the unit is a tile. Loading
// an item's queries counts as QUERY_UNITS, which also spreads empty items over the blocks.
constexpr int STAGE_UNITS = PAGED ? 1 : STAGE_TILES, UNIT_KEYS = STAGE_KEYS / STAGE_UNITS;
constexpr int QUERY_UNITS = ceil_div(STAGE_UNITS, 2);

struct Range {
    int start, end;
};

__forceinline__ int rows_in_item(const LogitsParams &p, int item) {
    if constexpr (PAGED) // A parameter above 2 tokens, since those counts share kernels.
        return QUERIES <= 2 ? QUERIES : p.item_rows;
    else
        return min(ITEM_ROWS, p.rows - item * ITEM_ROWS);
}

__forceinline__ Range row_range(const LogitsParams &p, int item, int row_in_item) {
    if constexpr (PAGED) {
        const int length = max(p.ends[item * p.ends_stride + row_in_item * p.ends_token_stride], 0);
        return {0, clamp(length - p.length_step * (rows_in_item(p, item) - 1 - row_in_item), 0, p.keys)};
    } else {
        const int row = item * ITEM_ROWS + row_in_item;
        const int start = clamp(p.starts[row * p.starts_stride], 0, p.keys);
        return {start, start + min(clamp(p.ends[row * p.ends_stride], start, p.keys) - start, p.columns)};
    }
}

// Units of consecutive keys for one item. No row of it needs a key from `end_key` on.
struct Segment {
    int item, first_key, end_key, units;

    __forceinline__ int cost() const { return QUERY_UNITS + units; }
    __forceinline__ int stages() const { return ceil_div(units, STAGE_UNITS); }
};

__forceinline__ Segment whole_item(const LogitsParams &p, int item) {
    const int last_row = rows_in_item(p, item) - 1;
    int first = PAGED ? 0 : p.keys, end = 0;
#pragma unroll 4
    for (int row = 0; row < ITEM_ROWS; row++) {
        const Range range = row_range(p, item, min(row, last_row));
        if (PAGED || range.start < range.end)
            first = min(first, range.start), end = max(end, range.end);
    }
    first &= -32; // Round down: TMA needs aligned scales, and stores are fastest in whole sectors.
    // Round the units up with an unsigned division, which is one shift, since a block's first load waits for it.
    return {item, first, end, int((max(end - first, 0) + UNIT_KEYS - 1u) / UNIT_KEYS)};
}

// Broadcasts one lane's segment. Like `uniform`, that also tells the compiler that the whole warp holds the result.
__forceinline__ Segment segment_of_lane(const Segment &own, int lane) {
    const auto take = [&](int value) { return __shfl_sync(ALL_LANES, value, lane); };
    return {take(own.item), PAGED ? 0 : take(own.first_key), take(own.end_key), take(own.units)};
}

// With all items' costs laid end to end, a block takes `cost` of them, from `skip` into the item `first`.
struct Share {
    Segment first;
    int skip, cost;

    template <class Visit>
    __forceinline__ void for_each_segment(const LogitsParams &p, Visit visit) const {
        Segment whole = first;
        for (int from = skip, left = cost; left > 0; from = 0) {
            const int taken = min(whole.cost() - from, left), first_unit = max(from - QUERY_UNITS, 0);
            const int units = from + taken - QUERY_UNITS - first_unit;
            if (units > 0)
                visit(Segment{whole.item, whole.first_key + first_unit * UNIT_KEYS, whole.end_key, units});
            left -= taken;
            if (left > 0)
                whole = segment_of_lane(whole_item(p, whole.item + 1), 0);
        }
    }
};

struct ShareScratch {
    int warp_costs[WARPS], skip;
    Segment first;
};

// Finds the block's share of at most 32 items. Each lane takes one, so every warp gets there with no barrier.
__forceinline__ Share find_share_of_few(const LogitsParams &p) {
    const Segment item = whole_item(p, min(lane_index(), p.items - 1));
    const int own = lane_index() < p.items ? item.cost() : 0, total = __reduce_add_sync(ALL_LANES, own);
    const int each = (total + gridDim.x - 1) / gridDim.x, begin = blockIdx.x * each, through_own = running_sum(own);
    const int first = __popc(__ballot_sync(ALL_LANES, through_own <= begin));
    return {segment_of_lane(item, first), __shfl_sync(ALL_LANES, begin - through_own + own, first),
            min(each, total - begin)};
}

// Finds the block's share by a prefix sum of the items' costs; all its threads call it. Every block repeats that sum,
// which is quicker than a kernel that does it once.
// Each member of `scratch` is written once, and read after the next sync: [barrier].
__forceinline__ Share find_share(const LogitsParams &p, ShareScratch &scratch) {
    if (p.items <= 32)
        return find_share_of_few(p);
    const int warp = threadIdx.x / 32, lane = lane_index(), thread_items = ceil_div(p.items, 32 * WARPS);
    const int first = threadIdx.x * thread_items, end = min(first + thread_items, p.items);
    Segment item = whole_item(p, min(first, p.items - 1));
    int own = first < end ? item.cost() : 0;
#pragma unroll 2
    for (int next = first + 1; next < end; next++)
        own += whole_item(p, next).cost();
    const int through_own = running_sum(own);
    if (lane == 31)
        scratch.warp_costs[warp] = through_own;
    sync_block();

    const int warp_cost = lane < WARPS ? scratch.warp_costs[lane] : 0, total = __reduce_add_sync(ALL_LANES, warp_cost);
    const int each = (total + gridDim.x - 1) / gridDim.x, begin = blockIdx.x * each;
    int skip = begin - (__reduce_add_sync(ALL_LANES, lane < warp ? warp_cost : 0) + through_own - own);
    if (skip >= 0 && skip < own) {
        for (; skip >= item.cost() && item.item < end - 1; item = whole_item(p, item.item + 1))
            skip -= item.cost();
        scratch.first = item;
        scratch.skip = skip;
    }
    sync_block();
    return {segment_of_lane(scratch.first, 0), uniform(scratch.skip), uniform(min(each, total - begin))};
}
