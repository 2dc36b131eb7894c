// A block of a paged call needs its share, and then a page number, before it can load a key. That takes about a
// microsecond, which these prefetches shorten and fill.
#pragma once
#include "indexer/logits_schedule.cuh"
#include "ptx/barrier.cuh"
#include "ptx/copy.cuh"
#include "ptx/global_memory.cuh"

// Lengths and block tables should be in L2 by the time they may be read.
__forceinline__ void prefetch_row_data(const LogitsParams &p) {
    if constexpr (PAGED) {
        const u32 item = blockIdx.x % p.items, index = (blockIdx.x / p.items * blockDim.x + threadIdx.x) * 32;
        if (index * PAGE_KEYS < p.keys)
            prefetch_line(p.table + item * p.table_stride + index);
        if (threadIdx.x == 0)
            prefetch_line(p.ends + item * p.ends_stride);
    }
}

// The first pages of all sequences are dealt to idle warps by position alone, whichever block will use them. More than
// about 16 KiB for each block would hold up the loads of the queries.
struct EarlyPage {
    static constexpr u32 BLOCK_PAGES = PAGE_KEYS == 32 ? 3 : 2;
    int item, index;
    bool exists;

    // `idle_warp` is negative in the others.
    __forceinline__ EarlyPage(const LogitsParams &p, int idle_warp) {
        const u32 position = idle_warp * gridDim.x + blockIdx.x;
        index = uniform(position / p.items);
        item = position - u32(index) * p.items;
        exists = PAGED && u32(idle_warp) < BLOCK_PAGES && index * PAGE_KEYS < p.keys;
    }

    // Reads the block table, so earlier kernels must have finished.
    __forceinline__ void prefetch(const LogitsParams &p) const {
        if (!exists)
            return;
        const u32 page = load_global(p.table + item * p.table_stride + index);
        const bool is_used = index * PAGE_KEYS < row_range(p, item, 0).end;
        if (is_used & (page < p.pages) && elect_one())
            prefetch_bytes_to_l2(p.cache + page * p.page_stride, PAGE_KEYS * (DIM + 4), L2_EVICT_FIRST);
    }
};
