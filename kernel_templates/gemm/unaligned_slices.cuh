// Multiplies the E4M3 groups along K that TMA cannot load, because their rows do not start at multiples of 16 bytes.
// A block takes a square tile of D at a time: its lanes fetch a K block byte by byte, and each warp multiplies 32 x 32
// of the tile with mma.sync. Where every group is aligned, the kernel reads the slices and ends.
#include "gemm/elementwise.cuh"
#include "ptx/mma_e4m3.cuh"

constexpr int WARPS = THREADS / 32, WARPS_ACROSS = TILE_SIDE / 32, BLOCK_K = 128;
static_assert(PARAM_BYTES == sizeof(UnalignedSlicesParams) && WARPS == WARPS_ACROSS * WARPS_ACROSS);

// A K block of the tile's rows of A, or of B. Word w of a row holds the values w, w + 32, w + 64 and w + 96: any order
// of K serves if both operands share it. Four spare words put the rows of a fragment in different banks.
struct OperandBlock {
    u32 words[TILE_SIDE][BLOCK_K / 4 + 4];
    float scales[TILE_SIDE];

    // What lies past the operand's rows or the slice's end is zero.
    __forceinline__ void load(const UnalignedSlicesParams &p, const KSlice &slice, int operand, int first_row,
                              int block) {
        const int rows = p.rows[operand] - first_row, k = block * BLOCK_K + lane_index();
        const u8 *from = p.data[operand] + i64{slice.first} * p.rows[operand] + i64{first_row} * slice.length + k;
#pragma unroll 4
        for (int i = 0, row = threadIdx.x / 32; i < TILE_SIDE / WARPS; i++, row += WARPS) {
            u32 word = 0;
#pragma unroll
            for (int byte = 0; byte < 4; byte++)
                if (row < rows && k + 32 * byte < slice.length)
                    word |= u32{from[i64{row} * slice.length + 32 * byte]} << 8 * byte;
            words[row][lane_index()] = word;
        }
        const ScaleView &view = p.scales[operand];
        if (const int row = threadIdx.x; row < TILE_SIDE)
            scales[row] =
                row < rows
                    ? view.data[(first_row + row) * view.row_stride + (slice.first_block + block) * view.k_stride]
                    : 0;
    }

    // The lane's part of 8 rows, for the `step`-th 16 values of K.
    __forceinline__ uint2 fragment(int first_row, int step) const {
        return e4m3_to_fp16(words[first_row + lane_index() / 4][4 * step + lane_index() % 4]);
    }
};

// A warp's 32 x 32 of the tile, as 2 x 4 results of mma.sync.
struct WarpSums {
    const int first_row = threadIdx.x / 32 / WARPS_ACROSS * 32, first_column = threadIdx.x / 32 % WARPS_ACROSS * 32;
    float values[2][4][4] = {};

    __forceinline__ float *pair(int index) { return values[index / 8][index / 2 % 4] + index % 2 * 2; }

    // Calls visit(index, row, column) for each pair of adjacent elements that the lane holds.
    template <class Visit>
    __forceinline__ void for_each_pair(Visit visit) const {
#pragma unroll
        for (int i = 0; i < 16; i++)
            visit(i, first_row + i / 8 * 16 + i % 2 * 8 + lane_index() / 4,
                  first_column + i / 2 % 4 * 8 + lane_index() % 4 * 2);
    }

    __forceinline__ void add_block(const OperandBlock &a, const OperandBlock &b) {
        WarpSums part;
#pragma unroll 2
        for (int step = 0; step < BLOCK_K / 16; step++)
#pragma unroll
            for (int i = 0; i < 8; i++) {
                const int down = i / 4, across = i % 4, row = first_row + 16 * down;
                mma_16_bit<TYPE_FP16>(part.values[down][across], a.fragment(row, step), a.fragment(row + 8, step),
                                      b.fragment(first_column + 8 * across, step));
            }
        for_each_pair([&](int index, int row, int column) {
            pair(index)[0] += part.pair(index)[0] * (a.scales[row] * b.scales[column]);
            pair(index)[1] += part.pair(index)[1] * (a.scales[row] * b.scales[column + 1]);
        });
    }
};

__forceinline__ void multiply_tile(const UnalignedSlicesParams &p, int group, int tile) {
    __shared__ OperandBlock a, b;
    const KSlice slice = p.slices[group];
    const int first_row = tile / p.n_tiles * TILE_SIDE, first_column = tile % p.n_tiles * TILE_SIDE;
    const bool has_scales = slice.route != SLICE_WITHOUT_SCALES;
    WarpSums sums;
#pragma unroll 1
    for (int block = 0; has_scales && block * BLOCK_K < slice.length; block++) {
        a.load(p, slice, 0, first_row, block);
        b.load(p, slice, 1, first_column, block);
        sync_block(); // Both blocks are filled and freed by [barrier].
        sums.add_block(a, b);
        sync_block();
    }
    sums.for_each_pair([&](int index, int row, int column) {
        row += first_row, column += first_column;
        if (row >= p.rows[0] || column >= p.rows[1])
            return;
        const float *pair = sums.pair(index), nan = __uint_as_float(0x7fffffff);
        OutputPair(p.out, group, row, column).store(has_scales ? float2{pair[0], pair[1]} : float2{nan, nan});
    });
}

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL_NAME(const __grid_constant__ UnalignedSlicesParams p) {
    wait_for_earlier_kernels();
    let_next_kernel_start();
    // Blocks take turns at the tiles, and carry their turn on from one group to the next.
    int tile = blockIdx.x;
    for (int base = 0; base < p.groups; base += 32) {
        const bool is_ours = base + lane_index() < p.groups && p.slices[base + lane_index()].route != SLICE_BY_TMA;
        for (u32 left = __ballot_sync(ALL_LANES, is_ours); left != 0; left &= left - 1, tile -= p.tiles)
            for (; tile < p.tiles; tile += gridDim.x)
                multiply_tile(p, base + __ffs(left) - 1, tile);
    }
}
