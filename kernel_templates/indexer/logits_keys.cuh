// The logits' producer: the layout of shared memory, the warp that fills its ring with keys and their scales, and the
// prefetches that run ahead of it.
#pragma once
#include "common/ring.cuh"
#include "indexer/logits_schedule.cuh"
#include "ptx/barrier.cuh"
#include "ptx/copy.cuh"
#include "ptx/global_memory.cuh"
#include "ptx/ordering.cuh"
#include "ptx/report_fault.cuh"
#include "ptx/shared.cuh"

constexpr u32 QUERY_BYTES = QUERIES * HEADS * DIM, KEY_BYTES = STAGE_KEYS * DIM;
constexpr u32 STAGE_BYTES = KEY_BYTES + LOGITS_SCALE_BYTES;

// Where a key's scale lies among a stage's. TMA writes at multiples of 128 bytes, so a box of 16 is followed by a gap.
__forceinline__ constexpr int scale_index(int key) {
    return BOX_KEYS == 16 ? key + (key & -16) : key;
}

using KeyRing = Ring<0, LOGITS_MAX_STAGES>;

enum : u32 {
    QUERIES_FULL = KeyRing::END,
    SHARE_SCRATCH = QUERIES_FULL + WARPGROUPS * BARRIER_BYTES,
    QUERY_BUFFERS = LOGITS_CONTROL_BYTES,
    RING = QUERY_BUFFERS + WARPGROUPS * QUERY_BYTES
};
static_assert(SHARE_SCRATCH + sizeof(ShareScratch) <= QUERY_BUFFERS &&
              4 * scale_index(STAGE_KEYS) <= LOGITS_SCALE_BYTES);
static_assert(RING == RING_OFFSET);

struct KeyLoader {
    const LogitsParams &p;
    KeyRing::Producer ring{u32(p.stages)};

    // Acquires the next stage and returns its slot. The fence orders TMA's writes after the consumers' plain loads of
    // the scales that were there before.
    __forceinline__ u32 begin_stage() {
        const u32 slot = ring.acquire();
        KeyRing::fence_plain_reads();
        if (lane_index() == 0)
            KeyRing::commit_bytes(slot, KEY_BYTES + 4 * STAGE_KEYS);
        __syncwarp();
        return slot;
    }

    // Issues the TMA loads of one box of keys and its scales. What lies outside the tensors arrives as zeros.
    __forceinline__ void load(u32 slot, int key_in_stage, int key, int page, u64 l2_policy) const {
        const u32 stage = shared_address(RING + slot * STAGE_BYTES), full = KeyRing::full(slot);
        load_box(stage + key_in_stage * DIM, &p.key_map, {0, key, page}, full, l2_policy);
        load_box(stage + KEY_BYTES + 4 * scale_index(key_in_stage), &p.scale_map, {key, 0, page}, full, l2_policy);
    }

    __forceinline__ void load_rows(const Segment &segment) {
#pragma unroll 1
        for (int stage = 0; stage < segment.stages(); stage++) {
            const u32 slot = begin_stage();
            if (elect_one())
                load(slot, 0, segment.first_key + stage * STAGE_KEYS, 0, L2_EVICT_NORMAL);
        }
    }

    // Loads a segment's keys box by box: whole pages, or equal parts of them. Each lane looks up one box's page, so one
    // read of the block table serves several stages.
    template <int PAGE>
    __forceinline__ void load_pages(const Segment &segment) {
        constexpr int STAGE_BOXES = STAGE_KEYS / BOX_KEYS, ROUND_STAGES = 32 / STAGE_BOXES;
        constexpr u32 PAGE_BOXES = PAGE / BOX_KEYS;
        const int *const table = p.table + segment.item * p.table_stride;
        const auto look_up = [&](u32 key) { return key < segment.end_key ? table[key / PAGE] : -1; };
        u32 key = segment.first_key + lane_index() * BOX_KEYS;
        int listed = look_up(key);
#pragma unroll 1
        for (int left = segment.stages(); left > 0; left -= ROUND_STAGES) {
            const int entry = listed, own_page = u32(entry) < p.pages ? entry : -1;
            const int own_first = key / BOX_KEYS % PAGE_BOXES * BOX_KEYS;
            key += ROUND_STAGES * STAGE_KEYS;
            listed = look_up(key);
#pragma unroll 1
            for (int stage = 0; stage < min(left, ROUND_STAGES); stage++) {
                const u32 slot = begin_stage();
#pragma unroll
                for (int i = 0; i < STAGE_BOXES; i++) {
                    const int page = __shfl_sync(ALL_LANES, own_page, stage * STAGE_BOXES + i);
                    const int first = PAGE_BOXES > 1 ? __shfl_sync(ALL_LANES, own_first, stage * STAGE_BOXES + i) : 0;
                    if (elect_one())
                        load(slot, i * BOX_KEYS, first, page, L2_EVICT_FIRST);
                }
            }
            report_fault(p.faults, FAULT_PAGE, entry >= p.pages, [&] {
                return Fault{{u64(entry), u64(p.pages), u64(segment.item) << 32 | (key / BOX_KEYS - 32) / PAGE_BOXES}};
            });
        }
    }
};

__forceinline__ void load_keys(const LogitsParams &p, const Share &share) {
    KeyLoader loader{p};
    share.for_each_segment(p, [&](const Segment &segment) {
        if constexpr (PAGED)
            loader.load_pages<PAGED ? PAGE_KEYS : BOX_KEYS>(segment);
        else
            loader.load_rows(segment);
    });
}

// Prefetches a paged call's lengths and block tables into L2 while earlier kernels still run. A block needs both before
// it can load its first key, which takes about a microsecond.
__forceinline__ void prefetch_row_data(const LogitsParams &p) {
    if constexpr (PAGED) {
        const u32 item = blockIdx.x % p.items, index = (blockIdx.x / p.items * blockDim.x + threadIdx.x) * 32;
        // The product could overflow with large pages.
        if (PAGE_KEYS <= 64 ? index * PAGE_KEYS < p.keys : u64{index} * PAGE_KEYS < u32(p.keys))
            prefetch_line(p.table + item * p.table_stride + index);
        if (threadIdx.x == 0)
            prefetch_line(p.ends + item * p.ends_stride);
    }
}

// One of the first pages of all sequences, which a warp prefetches into L2. Warps take one each by position alone,
// whichever block will use it.
struct EarlyPage {
    static constexpr int BYTES = (PAGE_KEYS < 128 ? PAGE_KEYS : 128) * (DIM + 4);
    int item, index;
    bool exists;

    // `warp` counts from the first of the block's `warps` that take part, and may be negative.
    __forceinline__ EarlyPage(const LogitsParams &p, int warp, u32 warps) {
        const u32 position = warp * gridDim.x + blockIdx.x;
        index = uniform(position / p.items);
        item = position - u32(index) * p.items;
        exists = PAGED && u32(warp) < warps && index * PAGE_KEYS < p.keys;
    }

    // For a long call, before the wait: [guess]. The SMs that the last kernel leaves first then keep memory busy. In a
    // short call the same takes up to a quarter longer.
    static constexpr u32 GUESSING_WARPS = PAGE_KEYS <= 64 ? 8 : 4;

    __forceinline__ void guess(const LogitsParams &p) const {
        constexpr int STEP = 64;
        if (!exists)
            return;
        const u32 page = load_settled(p.table + item * p.table_stride + index);
        const int length = load_settled(p.ends + item * p.ends_stride);
        if ((page >= p.pages) | (index * PAGE_KEYS >= length) | (length < p.long_length))
            return;
#pragma unroll
        for (int first = 0; first < BYTES; first += 32 * STEP)
            if (const int offset = first + lane_index() * STEP; offset < BYTES)
                prefetch_line(p.cache + page * p.page_stride + offset);
    }

    // For other calls, in idle warps while the block finds its share. More than about 16 KiB for each block would hold
    // up the loads of the queries.
    static constexpr u32 IDLE_WARPS = PAGE_KEYS <= 32 ? 3 : PAGE_KEYS <= 64 ? 2 : 1;

    __forceinline__ void prefetch(const LogitsParams &p) const {
        if (!exists)
            return;
        const u32 page = load_global(p.table + item * p.table_stride + index);
        const int length = row_range(p, item, 0).end;
        const bool is_wanted = (index * PAGE_KEYS < length) & (p.long_length == 0 || length < p.long_length);
        if (is_wanted & (page < p.pages) && elect_one())
            prefetch_bytes_to_l2(p.cache + page * p.page_stride, BYTES, L2_EVICT_FIRST);
    }
};
