// The k best positions of a row, by radix selection. A cluster takes a row, and each of its warps a consecutive slice.
// Histograms narrow down the k-th best rank; then every warp writes its winners where a running count puts them.
// Constants: INPUT_BYTES.
#include "indexer/params.h"
#include "ptx/cluster.cuh"
#include "ptx/global_memory.cuh"
#include "ptx/scan.cuh"

static_assert(sizeof(TopkParams) == PARAM_BYTES);

constexpr int WARPS = TOPK_THREADS / 32, DIGIT_BITS = 11, BINS = 1 << DIGIT_BITS, LOADS = 8;
constexpr int DIGITS = ceil_div(8 * INPUT_BYTES, DIGIT_BITS);
static_assert(BINS == 2 * TOPK_THREADS && WARPS == 32);

// Peers read `histograms` and `counts`, so nothing there is used twice.
struct Scratch {
    alignas(8) int histograms[DIGITS][BINS];
    int2 counts[WARPS];
    int warp_totals[WARPS];
    int digit, above, equal;
};

// Orders as the logits do, with both zeros equal and NaN below -inf.
__forceinline__ u32 rank_of(u32 loaded) {
    const float logit = __uint_as_float(loaded << (32 - 8 * INPUT_BYTES)) + 0.0f;
    const u32 bits = __float_as_uint(logit);
    return logit != logit ? 0 : bits ^ (int(bits) >> 31 | 0x80000000);
}

struct Slice {
    const char *row;
    int start, end;

    // The whole warp calls visit(position, inside, rank) for 32 positions at a time, in rising order.
    template <class Visit>
    __forceinline__ void for_each(Visit visit) const {
        for (int first = start + lane_index(); first - lane_index() < end; first += 32 * LOADS) {
            const char *const from = row + i64{first} * INPUT_BYTES;
            u32 loaded[LOADS];
#pragma unroll
            for (int i = 0; i < LOADS; i++)
                loaded[i] = first + 32 * i < end ? load_global<INPUT_BYTES>(from + 32 * i * INPUT_BYTES) : 0;
#pragma unroll
            for (int i = 0; i < LOADS; i++)
                visit(first + 32 * i, first + 32 * i < end, rank_of(loaded[i]));
        }
    }
};

// Under `mask`, every rank above `prefix` wins, and so do the first `ties` that equal it.
struct Threshold {
    u32 prefix, mask;
    int ties;
};

__forceinline__ void sync_blocks() {
    cluster_arrive();
    cluster_wait();
}

// Finds the bin that holds the `wanted`-th best of the cluster. Threads take two bins each, from the top.
__forceinline__ void find_digit(Scratch &scratch, int *histogram, int blocks, int wanted) {
    const int warp = threadIdx.x / 32, low_bin = BINS - 2 - 2 * threadIdx.x;
    int low = 0, high = 0;
#pragma unroll 4
    for (int block = 0; block < blocks; block++) {
        const int2 pair = *peer_pointer((int2 *)(histogram + low_bin), block);
        low += pair.x, high += pair.y;
    }
    const int through_own = running_sum(low + high);
    if (lane_index() == 31)
        scratch.warp_totals[warp] = through_own;
    __syncthreads();
    const int earlier_warps = __reduce_add_sync(ALL_LANES, lane_index() < warp ? scratch.warp_totals[lane_index()] : 0);
    const int above = earlier_warps + through_own - low - high;
    if (above < wanted && wanted <= above + low + high) {
        const bool in_high = wanted <= above + high;
        scratch.digit = low_bin + in_high;
        scratch.above = in_high ? above : above + high;
        scratch.equal = in_high ? high : low;
    }
    __syncthreads();
}

__forceinline__ Threshold find_threshold(Scratch &scratch, const Slice &slice, int blocks, int k) {
    Threshold threshold = {0, 0, k};
#pragma unroll 1
    for (int digit = 0; digit < DIGITS; digit++) {
        const int shift = max(32 - DIGIT_BITS * (digit + 1), 0); // The last digit may repeat a known bit.
        int *const histogram = scratch.histograms[digit];
        slice.for_each([&](int, bool inside, u32 rank) {
            if (inside && (rank & threshold.mask) == threshold.prefix)
                atomicAdd(histogram + (rank >> shift) % BINS, 1);
        });
        sync_blocks();
        find_digit(scratch, histogram, blocks, threshold.ties);
        threshold.prefix |= u32(scratch.digit) << shift;
        threshold.mask |= u32{BINS - 1} << shift;
        threshold.ties -= scratch.above;
        if (threshold.ties == scratch.equal)
            break;
    }
    return threshold;
}

// How many ranks in the slices before this warp's are above the threshold (x), and equal to it (y).
__forceinline__ int2 count_earlier(Scratch &scratch, const Slice &slice, Threshold threshold) {
    const int warp = threadIdx.x / 32, own_block = cluster_rank();
    int above = 0, equal = 0;
    slice.for_each([&](int, bool inside, u32 rank) {
        above += inside && (rank & threshold.mask) > threshold.prefix;
        equal += inside && (rank & threshold.mask) == threshold.prefix;
    });
    const int2 own = {__reduce_add_sync(ALL_LANES, above), __reduce_add_sync(ALL_LANES, equal)};
    if (lane_index() == 0)
        scratch.counts[warp] = own;
    sync_blocks();
    above = equal = 0;
#pragma unroll 4
    for (int block = 0; block < own_block + (lane_index() < warp); block++) {
        const int2 counts = *peer_pointer(scratch.counts + lane_index(), block);
        above += counts.x, equal += counts.y;
    }
    return {__reduce_add_sync(ALL_LANES, above), __reduce_add_sync(ALL_LANES, equal)};
}

__forceinline__ void write_winners(const Slice &slice, Threshold threshold, int2 earlier, int origin, int *positions) {
    const u32 lower_lanes = (1U << lane_index()) - 1;
    int written = earlier.x + min(earlier.y, threshold.ties), ties_left = threshold.ties - earlier.y;
    slice.for_each([&](int position, bool inside, u32 rank) {
        const bool ties = inside && (rank & threshold.mask) == threshold.prefix;
        const u32 tied = __ballot_sync(ALL_LANES, ties);
        const bool wins =
            ties ? __popc(tied & lower_lanes) < ties_left : inside && (rank & threshold.mask) > threshold.prefix;
        const u32 winners = __ballot_sync(ALL_LANES, wins);
        if (wins)
            positions[written + __popc(winners & lower_lanes)] = position - origin;
        written += __popc(winners);
        ties_left -= __popc(tied);
    });
}

extern "C" __global__ void __launch_bounds__(TOPK_THREADS) KERNEL_NAME(const __grid_constant__ TopkParams p) {
    __shared__ Scratch scratch;
    for (int digit = 0; digit < DIGITS; digit++)
        ((int2 *)scratch.histograms[digit])[threadIdx.x] = {0, 0};
    __syncthreads();
    wait_for_earlier_kernels();
    let_next_kernel_start();

    const int row = cluster_index(), blocks = 1 << p.cluster_shift;
    const int thread = cluster_rank() * TOPK_THREADS + threadIdx.x;
    const int start = p.starts ? clamp(p.starts[row * p.starts_stride], 0, p.columns) : 0;
    const int end = p.ends ? clamp(p.ends[row * p.ends_stride], start, p.columns) : p.columns;
    const int length = end - start, origin = p.relative ? start : 0;
    int *const positions = p.positions + row * p.positions_stride;
    if (length <= p.k) {
        for (int i = thread; i < p.k; i += blocks * TOPK_THREADS)
            positions[i] = i < length ? start + i - origin : -1;
        return;
    }

    const int slice_length = 32 * (((length - 1) / TOPK_THREADS >> p.cluster_shift) + 1);
    const int slice_start = start + thread / 32 * slice_length;
    const Slice slice = {(const char *)p.logits + row * p.logits_stride * INPUT_BYTES, slice_start,
                         min(slice_start + slice_length, end)};
    const Threshold threshold = find_threshold(scratch, slice, blocks, p.k);
    const int2 earlier = count_earlier(scratch, slice, threshold);
    cluster_arrive(); // A block must outlive its peers' reads of its counts.
    write_winners(slice, threshold, earlier, origin, positions);
    cluster_wait();
}
