/* The packed layout of 4-bit weights that a GEMM decodes in registers. Users store it, so it never changes. Both the C
 * planners and the templates include this file.
 *
 * A panel is 64 rows. A matrix is its panels, one after another, and a panel is one unit for each 128 of K. A unit
 * holds codes, then scales, then any zero points, each in the order in which wgmma's lanes need them. So one bulk copy
 * brings all that a warpgroup needs of B for a stage.
 *
 * Codes. A quad of lanes shares a row, and each lane has one word of each chunk, which is 32 of K. In lane t's word:
 *   INT4     k = 8j + 2t + h of the chunk is at bit 4j + 16h.
 *   E2M1     the same k has its magnitude at bit 16h + panel_magnitude_bit(j), and its sign at 16h + panel_sign_bit(j).
 *   INT4 for E4M3 activations
 *            k = 16h + 4t + i is at bit 8i + 4h, as 2q if its value q is 0 to 7, and as -2q - 1 if that is negative.
 *
 * Scales. A code's bits are placed in a 16-bit float without a bias, which makes it tiny. So scales are stored near the
 * top of their range, and a row's FP32 channel scale, outside the panels, takes back both factors.
 *   Scale s     Is stored as                                          The channel scale is
 *   BF16        BF16 s 2^(127 - E)                                    2^(E + 6)
 *   FP16        FP16 s                                                1
 *   UE8M0       its byte + 254 - B, or 255 for NaN                    2^(B - 128)
 *   E4M3        bits 7 to 14 of FP16 |s| 2^7                          2^7 times the tensor scale
 * E is the exponent of the row's largest finite |s|, from -126 to 121. B is the row's largest byte but 255. An E4M3
 * scale that is negative flips its codes' signs, one that is 0 clears its codes, and NaN is stored as 255.
 *
 * A column that holds no weight has the code of a zero. Its group's scale, if no weight has it, is all zero bits, and
 * so are the codes, scales and channel scales of rows past N. */
#pragma once

enum { PANEL_ROWS = 64, PANEL_UNIT_K = 128, PANEL_CHUNK_K = 32, PANEL_CODE_BYTES = PANEL_ROWS * PANEL_UNIT_K / 2 };

#ifdef __cplusplus
#define PANEL_FUNCTION __forceinline__ constexpr
#else
#define PANEL_FUNCTION static inline
#endif

/* The bytes of a unit's scales or zero points, which have `value_bytes` for each `group_k` of a row. */
PANEL_FUNCTION int panel_values_bytes(int group_k, int value_bytes) {
    return PANEL_ROWS * (PANEL_UNIT_K / group_k) * value_bytes;
}

/* In a unit's codes. A lane's rows are 8 apart, and 16 bytes hold its words of both for two chunks. */
PANEL_FUNCTION int panel_word_offset(int row, int chunk, int lane_in_quad) {
    return row / 16 * 1024 + chunk / 2 * 512 + (row % 8 * 4 + lane_in_quad) * 16 + chunk % 2 * 8 + row / 8 % 2 * 4;
}

/* Among a unit's scales or zero points, of which a row has `groups`. Those of a lane's two rows alternate. */
PANEL_FUNCTION int panel_value_index(int row, int group, int groups) {
    return ((row / 16 * 8 + row % 8) * groups + group) * 2 + row / 8 % 2;
}

/* Two of the four E2M1 codes in 16 bits are one shift from their place in a BF16, and the others two. */
PANEL_FUNCTION int panel_magnitude_bit(int j) {
    return j == 3 ? 9 : 6 - 3 * j;
}

PANEL_FUNCTION int panel_sign_bit(int j) {
    return j == 0 ? 15 : 11 + j;
}
