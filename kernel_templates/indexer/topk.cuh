// The k best positions of each row, by radix selection, and their slots in a paged cache. A cluster takes one row or
// several, with a team of blocks for each. A row that is much longer than the others waits for the whole cluster.
// Constants: INPUT_TYPE.
#include "indexer/topk_select.cuh"

static_assert(sizeof(TopkParams) == PARAM_BYTES);

// A selection's fixed cost, as the logits that a block could read in that time.
constexpr int SELECTION_COST = 24 << 10;

__forceinline__ void write_row(const TopkParams &p, const Scratch &scratch, int row, Places places) {
    constexpr int LOADS = 4;
    if (p.positions) {
        int *const positions = p.positions + row * p.positions_stride;
#pragma unroll 1
        for (int first = places.first + threadIdx.x; first < places.end; first += LOADS * blockDim.x) {
            u32 own[LOADS];
#pragma unroll
            for (int i = 0; i < LOADS; i++)
                own[i] = first + i * int(blockDim.x) < places.end ? scratch.positions[first + i * blockDim.x] : 0;
#pragma unroll
            for (int i = 0; i < LOADS; i++)
                if (first + i * int(blockDim.x) < places.end)
                    positions[first + i * blockDim.x] = own[i];
        }
    }
    if (!p.slots)
        return;
    const u32 sequence = p.sequences ? load_global(p.sequences + row * p.sequences_stride) : u32(row) / p.sequence_rows;
    const u32 entries = sequence < p.table_rows ? p.table_columns : 0;
    const int *const pages = p.table + sequence * p.table_stride;
#pragma unroll 1
    for (int first = places.first + threadIdx.x; first < places.end; first += LOADS * blockDim.x) {
        u32 page[LOADS], offset[LOADS];
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            const int place = first + i * blockDim.x, position = place < places.end ? scratch.positions[place] : -1;
            const u32 entry = u32(position) / p.page_size;
            offset[i] = position - entry * p.page_size;
            page[i] = position >= 0 && entry < entries ? load_global(pages + entry) : ~0U;
        }
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            const int place = first + i * blockDim.x;
            const u64 slot = u64{page[i]} * p.page_size + offset[i];
            if (place < places.end)
                p.slots[row * p.slots_stride + place] = slot >> 31 ? -1 : int(slot);
        }
    }
}

struct Range {
    int start, length;
};

__forceinline__ Range range_of(const TopkParams &p, int row) {
    if (!p.ranges)
        return {0, p.columns};
    begin_kernel();
    const int end = p.ends ? load_global(p.ends + row * p.ends_stride) : p.columns;
    const int start = p.starts ? clamp(load_global(p.starts + row * p.starts_stride), 0, p.columns) : 0;
    return {start, clamp(end, start, p.columns) - start};
}

// A bit for each of the cluster's rows that its own team should leave to the whole cluster.
__forceinline__ u32 find_long_rows(const TopkParams &p, int first_row, int rows) {
    const int own = range_of(p, first_row + min(lane_index(), rows - 1)).length, length = lane_index() < rows ? own : 0;
    const int share = length >> p.cluster_shift, even_share = __reduce_add_sync(ALL_LANES, share);
    const bool lags = length >> p.team_shift > even_share + share + SELECTION_COST;
    return __ballot_sync(ALL_LANES, lags || length > p.team_logits);
}

// Of the 2^most_shift blocks that the row may have, it takes as many as its length is worth.
__forceinline__ void serve_row(const TopkParams &p, Scratch &scratch, int row, int most_shift, u32 &parities) {
    const auto [start, length] = range_of(p, row);
    const int member = cluster_rank() & ((1 << most_shift) - 1), origin = p.relative ? 0 : start;
    const int shift = min(most_shift, 32 - __clz(u32(max(length - 1, 0)) / TOPK_BLOCK_LOGITS));
    if (member >> shift)
        return;
    Places places = {0, p.k};
    if (length > p.k) {
        const char *const logits = (const char *)p.logits + (row * p.logits_stride + start) * LOGIT_BYTES;
        places = select_best(p, scratch,
                             {shift, int(cluster_rank()) - member, member, int(computed_once(lane_index())), parities},
                             logits, length, origin);
    } else {
#pragma unroll 1
        for (int place = threadIdx.x; place < p.k; place += blockDim.x)
            scratch.positions[place] = place < length ? origin + place : -1;
        begin_kernel();
    }
    write_row(p, scratch, row, places);
}

// The wait for earlier kernels comes as late as it can, before the first load. The blocks that never get there are not
// the first of a cluster.
extern "C" __global__ void __launch_bounds__(TOPK_MAX_THREADS, 2) KERNEL_NAME(const __grid_constant__ TopkParams p) {
    Scratch &scratch = *pointer_to_shared<Scratch>(computed_once(shared_address(0)));
    const int row_shift = p.cluster_shift - p.team_shift, first_row = cluster_index() << row_shift;
    const int rows = min(1 << row_shift, p.rows - first_row);
    scratch.clear();
    if (p.cluster_shift > 0) {
        if (threadIdx.x < 2) {
            barrier_init(address_of(&scratch.barriers[threadIdx.x]), 1);
            publish_barriers();
        }
        __syncwarp();
        sync_cluster();
    }

    u32 waiting = row_shift > 0 ? find_long_rows(p, first_row, rows) : 0;
    u32 parities = 0;
    for (int index = cluster_rank() >> p.team_shift, shift = p.team_shift;; shift = p.cluster_shift) {
        if (index < rows && (waiting >> index & 1) == 0)
            serve_row(p, scratch, first_row + index, shift, parities);
        if (waiting == 0)
            return;
        index = __ffs(waiting) - 1;
        waiting &= waiting - 1;
        sync_block();
        scratch.clear();
        __syncwarp();
        sync_cluster(); // Every block's reads of its inboxes are [done].
    }
}
