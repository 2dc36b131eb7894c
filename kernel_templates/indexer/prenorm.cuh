// The pre-norm GEMM. N is so small that it only streams A, so operands go from global memory straight to mma's
// registers: a dot product allows any order of K, and each lane takes eight neighbours of a row in one load.
// K is divided among the splits, then a cluster's blocks, then a block's warps. All sums are taken in a fixed order.
// Constants: COLUMN_TILES (of 8), ROW_TILES (of 16, for each warp), ROW_WARPS, DEPTH (steps in flight), BLOCKS_PER_SM.
#include "indexer/prenorm_output.cuh"
#include "ptx/cluster.cuh"
#include "ptx/global_memory.cuh"
#include "ptx/mma_tf32.cuh"

static_assert(sizeof(PrenormParams) == PARAM_BYTES);

constexpr int K_WARPS = PRENORM_THREADS / 32 / ROW_WARPS, WARP_ROWS = 16 * ROW_TILES, ROWS = ROW_WARPS * WARP_ROWS;
constexpr int COLUMNS = 8 * COLUMN_TILES + 1; // The last is the sum of squares.

struct Scratch {
    float warp_sums[K_WARPS][ROWS * COLUMNS];
    float inbox[ROWS * COLUMNS + 32 * PRENORM_MAX_CLUSTER];
};
static_assert(sizeof(Scratch) == SHARED_BYTES);

// What one block does for one tile of rows and one split.
struct Work {
    int split, first_row, rows, first_k, end_k;

    __forceinline__ Work(const PrenormParams &p, u32 index) {
        const u32 tile = index / p.splits;
        split = index - tile * p.splits;
        first_row = tile * ROWS;
        rows = min(ROWS, p.m - first_row);
        first_k = ((split << p.cluster_shift) + cluster_rank()) * p.block_k;
        end_k = min(first_k + p.block_k, p.k);
    }
};

template <class T>
__forceinline__ void prefetch_rows(const T *first, i64 stride, int rows, int length) {
    for (int row = threadIdx.x / 8; row < rows; row += PRENORM_THREADS / 8)
        for (int k = threadIdx.x % 8 * 128 / sizeof(T); k < length; k += 8 * 128 / sizeof(T))
            prefetch_line(first + row * stride + k);
}

// For data that is read once, by neighbouring warps at about the same time.
__forceinline__ void load_streaming(const void *from, u32 (&to)[4]) {
    asm volatile("ld.global.L1::no_allocate.L2::256B.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "l"(from)
                 : "memory");
}

struct WarpSums {
    float products[ROW_TILES][COLUMN_TILES][4] = {}, squares[2 * ROW_TILES] = {};

    __forceinline__ void add_step(const u32 (&a)[2 * ROW_TILES][4], const u32 (&b)[COLUMN_TILES][8]) {
#pragma unroll
        for (int pair = 0; pair < 4; pair++) {
            float2 values[2 * ROW_TILES];
#pragma unroll
            for (int i = 0; i < 2 * ROW_TILES; i++) {
                values[i] = unpack_bf16(a[i][pair]);
                squares[i] = fmaf(values[i].x, values[i].x, fmaf(values[i].y, values[i].y, squares[i]));
            }
#pragma unroll
            for (int j = 0; j < COLUMN_TILES; j++) {
                const u32 first = round_to_tf32(b[j][2 * pair]), second = round_to_tf32(b[j][2 * pair + 1]);
#pragma unroll
                for (int i = 0; i < ROW_TILES; i++)
                    mma_tf32(products[i][j], values[2 * i], values[2 * i + 1], first, second);
            }
        }
    }

    // Rows past the end of A or B repeat the last one, and their sums are never written.
    __forceinline__ void add_all(const PrenormParams &p, const Work &work, int warp_row, int k_warp) {
        const int lane_row = lane_index() / 4, lane_k = lane_index() % 4 * 8;
        const u16 *a_rows[2 * ROW_TILES];
        const float *b_rows[COLUMN_TILES];
#pragma unroll
        for (int i = 0; i < 2 * ROW_TILES; i++)
            a_rows[i] = p.a + min(work.first_row + warp_row + 8 * i + lane_row, p.m - 1) * p.a_stride;
#pragma unroll
        for (int j = 0; j < COLUMN_TILES; j++)
            b_rows[j] = p.b + min(8 * j + lane_row, p.n - 1) * p.b_stride;

        constexpr int WARP_K = DEPTH * PRENORM_STEP;
#pragma unroll 1
        for (int first_k = work.first_k + k_warp * WARP_K; first_k < work.end_k; first_k += K_WARPS * WARP_K) {
            u32 a[DEPTH][2 * ROW_TILES][4] = {}, b[DEPTH][COLUMN_TILES][8] = {};
#pragma unroll
            for (int step = 0; step < DEPTH; step++) {
                const int k = first_k + step * PRENORM_STEP + lane_k;
                if (k >= work.end_k)
                    continue;
#pragma unroll
                for (int i = 0; i < 2 * ROW_TILES; i++)
                    load_streaming(a_rows[i] + k, a[step][i]);
#pragma unroll
                for (int j = 0; j < 2 * COLUMN_TILES; j++)
                    load_global<16>(b_rows[j / 2] + k + j % 2 * 4, b[step][j / 2] + j % 2 * 4);
            }
#pragma unroll
            for (int step = 0; step < DEPTH; step++)
                add_step(a[step], b[step]);
        }
    }

    __forceinline__ void write(float *rows) const {
#pragma unroll
        for (int i = 0; i < 2 * ROW_TILES; i++) {
            float *const row = rows + (8 * i + lane_index() / 4) * COLUMNS;
#pragma unroll
            for (int j = 0; j < 2 * COLUMN_TILES; j++)
                row[j / 2 * 8 + lane_index() % 4 * 2 + j % 2] = products[i / 2][j / 2][i % 2 * 2 + j % 2];
            float total = squares[i] + __shfl_xor_sync(ALL_LANES, squares[i], 1);
            total += __shfl_xor_sync(ALL_LANES, total, 2);
            if (lane_index() % 4 == 0)
                row[COLUMNS - 1] = total;
        }
    }
};

__forceinline__ void write_element(const PrenormParams &p, const Work &work, int element, float value) {
    const int row = element / COLUMNS, column = element % COLUMNS;
    if (column < p.n || column == COLUMNS - 1)
        write_output(p.output, p.n, work.split, work.first_row + row, column, value);
}

// Runs of 32 elements are dealt to the cluster's blocks in turn. Each block sends its sums to their owners.
__forceinline__ void reduce(const PrenormParams &p, const Work &work, Scratch &scratch) {
    const int blocks = 1 << p.cluster_shift, rank = cluster_rank(), elements = work.rows * COLUMNS;
    if (blocks > 1)
        cluster_wait();
    for (int element = threadIdx.x; element < elements; element += PRENORM_THREADS) {
        float total = 0;
#pragma unroll
        for (int warp = 0; warp < K_WARPS; warp++)
            total += scratch.warp_sums[warp][element];
        const int owner = element / 32 & (blocks - 1);
        if (blocks > 1)
            *peer_pointer(scratch.inbox + element + 32 * (rank - owner), owner) = total;
        else
            write_element(p, work, element, total);
    }
    if (blocks == 1) {
        __syncthreads();
        return;
    }
    cluster_arrive();
    cluster_wait();
    for (int first = threadIdx.x / 32 * 32 * blocks + lane_index(); first + 32 * rank < elements;
         first += PRENORM_THREADS * blocks) {
        float total = 0;
#pragma unroll 4
        for (int block = 0; block < blocks; block++)
            total += scratch.inbox[first + 32 * block];
        write_element(p, work, first + 32 * rank, total);
    }
}

extern "C" __global__ void __launch_bounds__(PRENORM_THREADS, BLOCKS_PER_SM)
    KERNEL_NAME(const __grid_constant__ PrenormParams p) {
    Scratch &scratch = *shared_pointer<Scratch>(0);
    const int warp = threadIdx.x / 32, warp_row = warp / K_WARPS * WARP_ROWS, k_warp = warp % K_WARPS;
    for (u32 index = cluster_index(); index < p.row_tiles * p.splits; index += cluster_count()) {
        const Work work(p, index);
        if (p.cluster_shift > 0)
            cluster_arrive(); // This block runs, and its inbox is free.
        if (index == cluster_index()) {
            const int length = min(work.end_k - work.first_k, p.prefetch_k);
            prefetch_rows(p.a + work.first_row * p.a_stride + work.first_k, p.a_stride, work.rows, length);
            prefetch_rows(p.b + work.first_k, p.b_stride, work.first_row == 0 ? p.n : 0, length);
            wait_for_earlier_kernels();
            let_next_kernel_start();
        }
        if (warp_row < work.rows) {
            WarpSums sums;
            sums.add_all(p, work, warp_row, k_warp);
            sums.write(scratch.warp_sums[k_warp] + warp_row * COLUMNS);
        }
        __syncthreads();
        reduce(p, work, scratch);
    }
}
