// Copies A to the workspace with its columns in the order of its weights' K. A block takes a row at a time, and stages
// it in shared memory, where scattered reads are cheap. The grid strides over the chunks of the copy's row along x,
// over rows along y and over matrices along z.
// Constants: ELEMENT_BYTES, 1 or 2.
#include "gemm/chunks.cuh"
#include "gemm/params.h"
#include "ptx/copy.cuh"
#include "ptx/shared.cuh"

static_assert(PARAM_BYTES == sizeof(GatherColumnsParams) && THREADS >= 2 * CHUNK_BYTES);

constexpr int CHUNK = CHUNK_BYTES / ELEMENT_BYTES;
constexpr int NO_GROUP = -1;

// Finds the groups of rising rows of one matrix, by the rules of schedule_row_groups.cuh. Whole warps call it.
struct GroupFinder {
    static constexpr int DEPTH = 8, PASS_GROUPS = 32 * DEPTH;
    const GatherColumnsParams &p;
    const bool offsets = p.row_layout == ROWS_BY_OFFSETS;
    int first_group = 0;                        // All before it have ended,
    int passed_end = offsets ? p.layout[0] : 0; // the last of them here.

    __forceinline__ int group_of(int row) {
        if (p.row_layout == ROWS_BY_RUNS)
            return u32(p.layout[row]) < u32(p.groups) ? p.layout[row] : NO_GROUP;
        // An end that falls counts as the one before it. So the row's group is the first that ends after it.
        for (; first_group < p.groups; first_group += PASS_GROUPS) {
            int ends[DEPTH], group = p.groups, previous_end = passed_end;
#pragma unroll
            for (int i = 0; i < DEPTH; i++) {
                const int own = first_group + 32 * i + lane_index();
                ends[i] = own < p.groups ? p.layout[own + offsets] : 0;
            }
#pragma unroll
            for (int i = DEPTH - 1; i >= 0; i--)
                group = ends[i] > row ? first_group + 32 * i + lane_index() : group;
            group = __reduce_min_sync(ALL_LANES, group);
#pragma unroll
            for (int i = 0; i < DEPTH; i++)
                previous_end = max(previous_end, first_group + 32 * i + lane_index() < group ? ends[i] : 0);
            previous_end = __reduce_max_sync(ALL_LANES, previous_end);
            if (group < p.groups)
                return previous_end <= row / p.alignment * p.alignment ? group : NO_GROUP;
            passed_end = previous_end;
        }
        return NO_GROUP;
    }
};

__forceinline__ u32 element_of(const char *row, i64 column) {
    return ELEMENT_BYTES == 1 ? ((const u8 *)row)[column] : ((const u16 *)row)[column];
}

// Starts to copy a row to shared memory, where it keeps its alignment, and returns its place there.
__forceinline__ const char *stage_row(const char *row, int k) {
    const int skipped = u64(row) % CHUNK_BYTES, lead = min(bytes_to_alignment(row) / ELEMENT_BYTES, k);
    const int tail = lead + (k - lead) / CHUNK * CHUNK;
    for (int column = lead + threadIdx.x * CHUNK; column < tail; column += THREADS * CHUNK)
        copy_quad(shared_address(skipped + column * ELEMENT_BYTES), row + column * ELEMENT_BYTES);
    // The last threads take the ends, as they have the fewest chunks.
    const int index = THREADS - 1 - threadIdx.x,
              byte = index < CHUNK_BYTES ? index : tail * ELEMENT_BYTES + index - CHUNK_BYTES;
    if (byte < (index < CHUNK_BYTES ? lead : k) * ELEMENT_BYTES)
        shared_memory[skipped + byte] = row[byte];
    return shared_memory + skipped;
}

// The columns of A for one chunk of the copy.
struct ChunkOrder {
    u32 columns[CHUNK];

    __forceinline__ void load(const char *order, int chunk) {
#pragma unroll
        for (int i = 0; i < CHUNK; i += 4)
            load_global<16>((const u32 *)order + i64{chunk} * CHUNK + i, columns + i);
    }
};

// The staged row changes hands by [barrier], once each thread has waited for its own copies.
__forceinline__ void gather_row(const GatherColumnsParams &p, const char *row, const char *order, uint4 *copy) {
    const int k = p.rows.k, chunks = p.rows.chunks;
    int chunk = blockIdx.x * THREADS + threadIdx.x;
    ChunkOrder from;
    if (chunk < chunks)
        from.load(order, chunk);
    if (p.stages_rows) {
        sync_block();
        row = stage_row(row, k);
        wait_for_words();
        sync_block();
    }
    while (chunk < chunks) {
        copy[chunk] = chunk_of<ELEMENT_BYTES>(
            [&](int i) { return from.columns[i] < u32(k) ? element_of(row, from.columns[i]) : 0; });
        if ((chunk += gridDim.x * THREADS) < chunks)
            from.load(order, chunk);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL_NAME(const __grid_constant__ GatherColumnsParams p) {
    const CopyRowsParams &a = p.rows;
    // The GEMM fetches its weights meanwhile, as it would with no copy before it. The order lies with them in memory.
    let_next_kernel_start();
    if (const int chunk = blockIdx.x * THREADS + threadIdx.x; p.groups == 1 && blockIdx.y == 0 && chunk < a.chunks)
        prefetch_line((const u32 *)p.order + i64{chunk} * CHUNK);
    wait_for_earlier_kernels();
    for (int batch = blockIdx.z; batch < a.batches; batch += gridDim.z) {
        const int rows = a.counts ? min(a.counts[batch], a.m) : a.m;
        GroupFinder finder{p};
        for (int row = blockIdx.y; row < rows; row += gridDim.y)
            if (const int group = p.layout ? finder.group_of(row) : batch; group != NO_GROUP)
                gather_row(p, a.a + batch * a.a_batch_stride + row * a.a_row_stride, p.order + group * p.order_stride,
                           (uint4 *)(a.copy + (i64{batch} * a.m + row) * a.copy_row_stride));
    }
}
