// Indexer logits, ragged or paged. A block has two consumer warpgroups (logits_math.cuh), then a producer warp that
// loads keys (logits_keys.cuh), and three warps that write -inf outside the ranges. logits_schedule.cuh divides the
// work. Constants: HEADS (a multiple of 16), PADS_HEADS, DIM, OUTPUT_TYPE, PAGE_KEYS (0 if ragged), BOX_KEYS (of one
// TMA load), QUERIES (of a warpgroup), QUERY_SETS, STAGE_TILES, MMA_WIDTH, RING_OFFSET, BLOCKS_PER_SM.
#include "indexer/logits_math.cuh"

static_assert(sizeof(LogitsParams) == PARAM_BYTES);

constexpr int PRODUCER_WARP = CONSUMER_WARPS, FILL_WARPS = WARPS - PRODUCER_WARP - 1, FILL_COLUMNS = 4096;
// Registers for each thread after setmaxnreg. They average what a block gets at launch: 168 or 80.
constexpr int CONSUMER_REGISTERS = BLOCKS_PER_SM == 1 ? 232 : 104, PRODUCER_REGISTERS = BLOCKS_PER_SM == 1 ? 40 : 32;

// A warp writes -inf to columns [from, to): single elements at the unaligned ends, and 16-byte vectors between.
__forceinline__ void fill_columns(char *row, int from, int to) {
    constexpr u32 WORD = OUTPUT_TYPE == TYPE_FP32 ? 0xff800000 : OUTPUT_TYPE == TYPE_BF16 ? 0xff80ff80 : 0xfc00fc00;
    constexpr u32 VECTOR[] = {WORD, WORD, WORD, WORD};
    if (from >= to)
        return;
    char *const first = row + i64{from} * LOGIT_BYTES;
    const int bytes = (to - from) * LOGIT_BYTES, head = min(int(-u64(first) % 16), bytes);
    const int tail = bytes - (bytes - head) % 16, own = lane_index() * LOGIT_BYTES;
    if (own < head)
        store_global<LOGIT_BYTES>(first + own, WORD);
    if (tail + own < bytes)
        store_global<LOGIT_BYTES>(first + tail + own, WORD);
#pragma unroll 1
    for (int at = head + 16 * lane_index(); at < tail; at += 16 * 32)
        store_global<16>(first + at, VECTOR);
}

// Writes -inf outside every row's range, which the consumers never touch. All blocks' fill warps take chunks of
// FILL_COLUMNS round-robin, whatever their blocks' shares of the logits.
__forceinline__ void fill_outside_ranges(const LogitsParams &p, int fill_warp) {
    const u32 chunks = ceil_div(p.columns, FILL_COLUMNS);
#pragma unroll 1
    for (u32 chunk = fill_warp * gridDim.x + blockIdx.x; chunk < p.rows * chunks; chunk += FILL_WARPS * gridDim.x) {
        const u32 row = chunk / chunks, item = row / p.item_rows;
        const int from = (chunk - row * chunks) * FILL_COLUMNS, to = min(from + FILL_COLUMNS, p.columns);
        const Range range = row_range(p, item, row - item * p.item_rows);
        const int shift = p.from_start ? range.start : 0;
        char *const logits = p.logits + row * p.logits_stride * LOGIT_BYTES;
        fill_columns(logits, from, min(to, range.start - shift));
        fill_columns(logits, max(from, range.end - shift), to);
    }
}

__forceinline__ void init_barriers(const LogitsParams &p) {
    const int lane = lane_index();
    if (lane < p.stages)
        KeyRing::init(lane, 1, 32 * CONSUMER_WARPS);
    if (lane < WARPGROUPS)
        barrier_init(barrier_at(QUERIES_FULL, lane), 1);
    publish_barriers();
}

extern "C" __global__ void __launch_bounds__(LOGITS_THREADS, BLOCKS_PER_SM)
    KERNEL_NAME(const __grid_constant__ LogitsParams p) {
    const int warp = uniform(threadIdx.x / 32);
    if (warp == PRODUCER_WARP)
        init_barriers(p);
    if (warp == PRODUCER_WARP + 1 && lane_index() < 3)
        prefetch_tensor_map(&p.q_map + lane_index());
    prefetch_row_data(p);
    const EarlyPage early_page(p, warp - PRODUCER_WARP - 1, EarlyPage::IDLE_WARPS);
    sync_block();
    if (PAGED && p.long_length > 0)
        EarlyPage(p, warp, EarlyPage::GUESSING_WARPS).guess(p);
    wait_for_earlier_kernels();
    early_page.prefetch(p);
    let_next_kernel_start();
    const Share share = find_share(p, *shared_pointer<ShareScratch>(SHARE_SCRATCH));

    if (warp < CONSUMER_WARPS) {
        grow_registers<CONSUMER_REGISTERS>();
        ConsumerWarpgroup consumer(p, warp);
        share.for_each_segment(p, [&](const Segment &segment) { consumer.consume(segment); });
    } else {
        shrink_registers<PRODUCER_REGISTERS>();
        if (warp == PRODUCER_WARP)
            load_keys(p, share);
        else if (p.clean)
            fill_outside_ranges(p, warp - PRODUCER_WARP - 1);
    }
}
