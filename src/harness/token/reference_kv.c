/* The formats of KV caches, each written out by itself. */
#include "harness/token/reference.h"

#include "dgjit/kv_store.h"

#include <math.h>
#include <string.h>

/* Rounded by itself: a compiler may not fuse it with a sum. */
static float product(float a, float b) {
    const volatile float rounded = a * b;
    return rounded;
}

void reference_rotate(int64_t dtype, const float *angles, float *tail) {
    for (int i = 0; i < 64; i += 2) {
        const float real = product(tail[i], angles[i]) - product(tail[i + 1], angles[i + 1]);
        const float imaginary = product(tail[i], angles[i + 1]) + product(tail[i + 1], angles[i]);
        tail[i] = reference_decode(dtype, reference_encode(dtype, real));
        tail[i + 1] = reference_decode(dtype, reference_encode(dtype, imaginary));
    }
}

static float store_e4m3_block(const float *values, int count, bool power_of_two, float least_scale, uint8_t *to) {
    const float scale = fmaxf(reference_block_scale(DG_E4M3, power_of_two, values, count), least_scale);
    const float inverse = reference_inverse(power_of_two, scale);
    for (int i = 0; i < count; i++)
        to[i] = (uint8_t)reference_encode(DG_E4M3, values[i] * inverse);
    return scale;
}

/* Returns the E4M3 scale of these 16 values. */
static uint8_t store_e2m1_block(const float *values, uint8_t *to) {
    memset(to, 0, 8);
    for (int i = 0; i < 16; i++)
        if (!isfinite(values[i]))
            return 0x7F;
    const uint32_t scale = reference_encode(DG_E4M3, fmaxf(reference_amax(values, 16) / 6, 0x1p-9F));
    for (int i = 0; i < 16; i++) {
        const uint32_t size = reference_encode_e2m1(fabsf(values[i]) / reference_decode(DG_E4M3, scale), true);
        to[i / 2] |= (uint8_t)((size + (signbit(values[i]) ? 8 : 0)) << i % 2 * 4);
    }
    return (uint8_t)scale;
}

static void store_tail(const float *tail, uint8_t *to) {
    for (int64_t i = 0; i < 64; i++) {
        const uint16_t bits = (uint16_t)reference_encode(DG_BF16, tail[i]);
        memcpy(to + 2 * i, &bits, sizeof bits);
    }
}

static void store_v41_row(bool is_fp4, bool is_interleaved, int64_t page_size, const float *row, uint8_t *page,
                          int64_t offset) {
    const int64_t code_bytes = is_fp4 ? 256 : 512, blocks = is_fp4 ? 32 : 16;
    uint8_t *codes = page + (code_bytes + (is_interleaved ? blocks : 0)) * offset;
    uint8_t *scales = is_interleaved ? codes + code_bytes : page + code_bytes * page_size + blocks * offset;
    for (int64_t i = 0; i < blocks; i++)
        scales[i] =
            is_fp4 ? store_e2m1_block(row + 16 * i, codes + 8 * i)
                   : (uint8_t)reference_ceil_ue8m0(store_e4m3_block(row + 32 * i, 32, true, 0x1p-13F, codes + 32 * i));
}

void reference_store_row(int64_t format, int64_t page_size, const float *row, uint8_t *page, int64_t offset) {
    if (format == DG_KV_INDEXER) {
        const float scale = store_e4m3_block(row, 128, false, 0, page + 128 * offset);
        memcpy(page + 128 * page_size + 4 * offset, &scale, sizeof scale);
    } else if (format == DG_KV_FLASHMLA) {
        uint8_t *codes = page + 576 * offset, *scales = page + 576 * page_size + 8 * offset;
        for (int64_t i = 0; i < 7; i++)
            scales[i] = (uint8_t)reference_ceil_ue8m0(store_e4m3_block(row + 64 * i, 64, true, 0, codes + 64 * i));
        store_tail(row + 448, codes + 448);
    } else if (format == DG_KV_V32) {
        uint8_t *slot = page + 656 * offset;
        for (int64_t i = 0; i < 4; i++) {
            const float scale = store_e4m3_block(row + 128 * i, 128, true, 0x1p-13F, slot + 128 * i);
            memcpy(slot + 512 + 4 * i, &scale, sizeof scale);
        }
        store_tail(row + 512, slot + 528);
    } else {
        store_v41_row(format == DG_KV_V41_FP4 || format == DG_KV_V41_FP4_INTERLEAVED,
                      format == DG_KV_V41_INTERLEAVED || format == DG_KV_V41_FP4_INTERLEAVED, page_size, row, page,
                      offset);
    }
}
