// Copies a part's codes into padded rows. MXFP4 codes also take the order of gemm/mxfp4_codes.cuh.
#include "gemm/mxfp4_codes.cuh"
#include "weights/pack_tile.cuh"

// `count` may be negative, or over 32.
__forceinline__ u32 low_bits(u32 word, int count) {
    return count >= 32 ? word : count <= 0 ? 0 : word & ((1u << count) - 1);
}

extern "C" __global__ void __launch_bounds__(PACK_THREADS) KERNEL_NAME(const __grid_constant__ pack_params p) {
    __shared__ CodeTile tile;
    const TilePlace place(p);
    const int code_bits = p.code_type == TYPE_E2M1X2 ? 4 : 8 * p.element_bytes;
    const i64 first_byte = i64(p.first_k) * code_bits / 8, bits = i64(p.k) * code_bits;
    const i64 tile_at = i64(place.column) * PACK_TILE_BYTES;
    wait_for_earlier_kernels();
    load_tile(p, tile, place.first_row, first_byte + tile_at, first_byte + (bits + 7) / 8);
    sync_block(); // [barrier]

    const int index = threadIdx.x % TILE_VECTORS;
    const i64 at = tile_at + 16 * index;
    const int kept = int(min(bits - 8 * at, i64(128)));
    for (int row = threadIdx.x / TILE_VECTORS; row < PACK_TILE_ROWS; row += PACK_THREADS / TILE_VECTORS) {
        uint4 codes = tile.vector(row, index);
        if (kept < 128)
            codes = {low_bits(codes.x, kept), low_bits(codes.y, kept - 32), low_bits(codes.z, kept - 64),
                     low_bits(codes.w, kept - 96)};
        if (p.code_type == TYPE_E2M1X2)
            codes = pack_fp4_group(codes);
        if (has_row(p, place.first_row + row) && at < p.pitch)
            *(uint4 *)(packed_matrix(p) + (place.first_row + row) * p.pitch + at) = codes;
    }
    clear_gap(p, p.codes_end, p.scale_type == TYPE_NONE ? p.bytes : p.scales_at);
}
