// Writes the scales of a part whose codes lie in rows, as FP32 or as UE8M0X4. A thread has one word.
#include "weights/pack_common.cuh"

__forceinline__ u32 widened(int type, u32 bits) {
    if (type == TYPE_UE8M0)
        return bits == 255 ? FP32_NAN : __float_as_uint(ue8m0_to_float(bits));
    return type == TYPE_FP16 ? __float_as_uint(fp16_to_float(bits)) : type == TYPE_BF16 ? bits << 16 : bits;
}

extern "C" __global__ void __launch_bounds__(PACK_THREADS) KERNEL_NAME(const __grid_constant__ pack_params p) {
    // A block has several rows and several words of each, so both sides use whole sectors, whichever way they lie.
    constexpr int COLUMNS = PACK_THREADS / PACK_SCALE_ROWS;
    const bool in_bytes = p.packed_scale_type == TYPE_UE8M0;
    const int columns = in_bytes ? ceil_div(p.packed_groups, 4) : p.packed_groups;
    const int row = p.first_packed_row / p.packed_block_rows + blockIdx.x / p.column_tiles * PACK_SCALE_ROWS +
                    threadIdx.x / COLUMNS;
    const int column = blockIdx.x % p.column_tiles * COLUMNS + threadIdx.x % COLUMNS;
    const int packed_row = row * p.packed_block_rows;
    const auto scale = [&](int group) {
        return scale_bits(p, source_row(p, packed_row) / p.block_rows,
                          (p.first_k + group * p.packed_block_k) / p.block_k);
    };
    u32 *const words = (u32 *)(packed_matrix(p) + p.scales_at);
    wait_for_earlier_kernels();

    if (writes_row(p, packed_row) && column < columns) {
        u32 word = 0;
        if (!in_bytes)
            word = widened(p.scale_type, scale(column));
        else if (has_row(p, packed_row))
            for (int i = 0; i < 4; i++)
                word |= 4 * column + i < p.packed_groups ? scale(4 * column + i) << 8 * i : 0;
        words[row * p.scale_row_stride + column * p.scale_column_stride] = word;
    }
    const i64 rows = ceil_div(p.end_packed_row, p.packed_block_rows);
    clear_gap(p, p.scales_at + 4 * rows * columns, p.bytes);
}
