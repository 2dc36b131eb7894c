// Packs a part's 4-bit codes, scales and zero points into the units of weights/panels.h. A block has four units of a
// panel: it loads them in the order of K, converts them in shared memory, and stores them whole.
#include "weights/pack_groups.cuh"
#include "weights/pack_nibbles.cuh"
#include "weights/pack_tile.cuh"

constexpr int TILE_K = 2 * PACK_TILE_BYTES, TILE_WORDS = TILE_K / 8, TILE_UNITS = TILE_K / PANEL_UNIT_K;
constexpr int UNIT_CHUNKS = PANEL_UNIT_K / PANEL_CHUNK_K, MAX_VALUE_BYTES = panel_values_bytes(32, 3);
constexpr u32 HALF_NAN = 0x7fff, BYTE_NAN = 255, SYMMETRIC_ZERO = 8, MAX_ZERO_POINT = 16;

static_assert(int(PACK_TILE_ROWS) == PANEL_ROWS && PACK_THREADS == PANEL_ROWS * TILE_UNITS &&
              PACK_THREADS * 16 == PANEL_CODE_BYTES);

struct Shared {
    CodeTile tile;
    uint4 values[TILE_UNITS][MAX_VALUE_BYTES / 16]; // Scales, then zero points.
    alignas(16) int columns[TILE_K];                // As source_column gives them.
    u32 present[TILE_VECTORS];                      // For each chunk, a bit for each column that holds a weight.
    int groups[TILE_K / 16];                        // As source_group gives them.
};

__forceinline__ int awq_nibble(int row) {
    return row % 8 / 2 + row % 2 * 4;
}

// A word has eight rows of one column, so a thread turns eight words around. A shard may start inside a word.
__forceinline__ void load_awq(const pack_params &p, Shared &shared, int first_row) {
    const int start = source_row(p, first_row), skipped = start & 7, words = skipped ? 9 : 8;
    for (int item = threadIdx.x; item < words * TILE_WORDS; item += PACK_THREADS) {
        const int word = item < 8 * TILE_WORDS ? item % 8 : 8;
        const int index = item < 8 * TILE_WORDS ? item / 8 : item % TILE_WORDS;
        const int row = 8 * word - skipped;
        const bool is_used = start + row + 8 > p.first_row && start + row < p.first_row + p.rows;
        const char *from = element_of(p.codes, (start + row) >> 3, 0);
        u32 codes[8];
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int column = shared.columns[8 * index + i];
            codes[i] = is_used && column != NONE ? *(const u32 *)(from + column * p.codes.column_stride) : 0;
        }
        transpose_nibbles(codes);
#pragma unroll
        for (int i = 0; i < 8; i++)
            if (u32(row + i) < PANEL_ROWS)
                shared.tile.word(row + i, index) = codes[awq_nibble(i)];
    }
}

// For columns in any order. A thread finds the eight codes of a word once, and fetches them from several rows. Where a
// row is contiguous, the block has few rows at a time, so that L1 serves most of these scattered loads.
__forceinline__ void gather_codes(const pack_params &p, Shared &shared, int first_row) {
    const bool rows_first = is_transposed(p.codes);
    const int row_threads = rows_first ? 16 : PACK_THREADS / TILE_WORDS, word_threads = PACK_THREADS / row_threads;
    const int own_row = rows_first ? threadIdx.x % row_threads : threadIdx.x / word_threads;
    const int own_word = rows_first ? threadIdx.x / row_threads : threadIdx.x % word_threads;
    for (int index = own_word; index < TILE_WORDS && p.k > 0; index += word_threads) {
        const char *in_row_0[8];
        u32 high_nibbles = 0;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int column = max(shared.columns[8 * index + i], p.first_k),
                      byte = column >> 1; // Any serves for NONE.
            in_row_0[i] =
                p.element_bytes == 4 ? element_of(p.codes, 0, byte >> 2) + (byte & 3) : element_of(p.codes, 0, byte);
            high_nibbles |= (column & 1) * 15u << 4 * i;
        }
#pragma unroll 2
        for (int row = own_row; row < PANEL_ROWS; row += row_threads) {
            if (!has_row(p, first_row + row))
                continue;
            u32 even = 0, odd = 0;
#pragma unroll
            for (int i = 0; i < 8; i++)
                (i % 2 ? odd : even) |=
                    u32(*(const u8 *)(in_row_0[i] + source_row(p, first_row + row) * p.codes.row_stride)) << i / 2 * 8;
            shared.tile.word(row, index) =
                (even_nibbles(even, odd) & ~high_nibbles) | (odd_nibbles(even, odd) & high_nibbles);
        }
    }
}

__forceinline__ u32 zero_point_of(const pack_params &p, int row, int group) {
    if (p.layout == LAYOUT_ROWS)
        return *(const u8 *)element_of(p.zero_points, row, group);
    const u32 word = *(const u32 *)element_of(p.zero_points, row >> 3, group);
    return (word >> 4 * (p.layout == LAYOUT_AWQ ? awq_nibble(row) : row & 7) & 15) + (p.layout == LAYOUT_GPTQ);
}

// `exponent` is that of the row's channel scale.
__forceinline__ u32 stored_scale(int type, u32 bits, int exponent) {
    if (type == TYPE_BF16) {
        const int shift = 127 - (exponent - BF16_CHANNEL_SHIFT); // Up to 253, which one factor cannot hold.
        return __float_as_uint(__uint_as_float(bits << 16) * power_of_two(shift / 2) *
                               power_of_two(shift - shift / 2)) >>
               16;
    }
    if (type == TYPE_UE8M0)
        return bits == BYTE_NAN ? BYTE_NAN : bits + 254 - (exponent - UE8M0_CHANNEL_SHIFT);
    if (type == TYPE_FP16)
        return bits;
    // E4M3 times 2^7 is FP16 with an exponent field 15 higher, and its subnormals become normal there.
    const u32 magnitude = bits & 0x7f;
    if (magnitude >= 8)
        return magnitude == 0x7f ? BYTE_NAN : magnitude + (15 << 3);
    return magnitude == 0 ? 0 : (__float_as_uint(float(magnitude)) >> 20) - (114 << 3);
}

// One row of one unit, which a thread converts.
struct UnitRow {
    const pack_params &p;
    Shared &shared;
    char *values; // Where the unit's scales go.
    int row, packed_row, unit, exponent;
    bool failed;

    struct Group {
        u32 scale = 0, zero_point = SYMMETRIC_ZERO; // As the checkpoint has them.
    };

    // Stores the scale and zero point of one of the unit's groups.
    __forceinline__ Group convert_group(int index, int groups) const {
        const bool has_weights = has_row(p, packed_row);
        const int group = has_weights ? shared.groups[unit * groups + index] : NONE;
        Group found;
        u32 scale = 0;
        if (group != NONE) {
            found.scale = scale_bits(p, source_row(p, packed_row), group);
            scale = stored_scale(p.scale_type, found.scale, exponent);
            if (p.has_zero_points)
                found.zero_point = zero_point_of(p, source_row(p, packed_row), group);
        }
        const bool in_bytes = p.code_type == TYPE_E2M1X2;
        if (found.zero_point > MAX_ZERO_POINT || (failed && has_weights)) {
            scale = in_bytes ? BYTE_NAN : HALF_NAN;
            found.zero_point = SYMMETRIC_ZERO;
        }
        const int at = panel_value_index(row, index, groups);
        if (in_bytes)
            ((u8 *)values)[at] = scale;
        else
            ((u16 *)values)[at] = scale;
        if (p.stores_zero_points)
            ((u8 *)values)[2 * PANEL_ROWS * groups + at] = has_weights ? found.zero_point : 0;
        return found;
    }

    // Moves an E4M3 scale's sign, or its being 0, into its codes.
    static __forceinline__ u32 with_sign_of(u32 scale, u32 codes) {
        return (scale & 0x7f) == 0 ? 0 : scale > 0x80 && scale != 0xff ? codes ^ NIBBLE_SIGNS : codes;
    }

    __forceinline__ void convert() const {
        const int groups = PANEL_UNIT_K / p.packed_block_k;
        Group group;
#pragma unroll 1
        for (int chunk = 0; chunk < UNIT_CHUNKS; chunk++) {
            uint4 &place = shared.tile.vector(row, unit * UNIT_CHUNKS + chunk);
            uint4 codes = place;
            if (chunk * groups % UNIT_CHUNKS == 0)
                group = convert_group(chunk * groups / UNIT_CHUNKS, groups);
            if (p.scale_type == TYPE_E4M3) {
                const u32 second = convert_group(2 * chunk + 1, groups).scale;
                codes = {with_sign_of(group.scale, codes.x), with_sign_of(group.scale, codes.y),
                         with_sign_of(second, codes.z), with_sign_of(second, codes.w)};
            } else if (p.signed_codes) {
                codes = {codes.x ^ NIBBLE_SIGNS, codes.y ^ NIBBLE_SIGNS, codes.z ^ NIBBLE_SIGNS,
                         codes.w ^ NIBBLE_SIGNS};
            }
            if (const u32 present = shared.present[unit * UNIT_CHUNKS + chunk]; present != ALL_LANES) {
                // No code equals a zero point of 16, so the nearest stands in. A is zero in such columns.
                const u32 zeros = p.code_type == TYPE_E2M1X2 ? 0 : min(group.zero_point, 15u) * EACH_NIBBLE;
                const auto fill = [&](u32 word, int i) {
                    return zeros ^ ((word ^ zeros) & nibble_mask(present >> 8 * i));
                };
                codes = {fill(codes.x, 0), fill(codes.y, 1), fill(codes.z, 2), fill(codes.w, 3)};
            }
            if (!has_row(p, packed_row))
                place = {};
            else if (p.code_type == TYPE_E2M1X2)
                place = e2m1_lane_words(codes);
            else
                place = p.for_e4m3 ? int4_for_e4m3_lane_words(codes) : int4_lane_words(codes);
        }
    }
};

// A thread's 16 bytes hold two rows, of which another part may have one.
__forceinline__ void store_codes(const pack_params &p, CodeTile &tile, int first_row, int unit, char *to) {
    const int row = threadIdx.x / 64 * 16 + lane_index() / 4, chunk = threadIdx.x / 32 % 2 * 2, lane = threadIdx.x % 4;
    const int index = (unit * UNIT_CHUNKS + chunk) * 4 + lane;
    const uint4 words = {tile.word(row, index), tile.word(row + 8, index), tile.word(row, index + 4),
                         tile.word(row + 8, index + 4)};
    const bool upper = writes_row(p, first_row + row), lower = writes_row(p, first_row + row + 8);
    u32 *const place = (u32 *)(to + panel_word_offset(row, chunk, lane));
    if (upper && lower) {
        *(uint4 *)place = words;
    } else if (upper || lower) {
        place[lower] = lower ? words.y : words.x;
        place[2 + lower] = lower ? words.w : words.z;
    }
}

constexpr int BLOCKS_PER_SM = __CUDA_ARCH__ >= 900 ? 4 : 3; // Older targets need a few more registers.

extern "C" __global__ void __launch_bounds__(PACK_THREADS, BLOCKS_PER_SM)
    KERNEL_NAME(const __grid_constant__ pack_params p) {
    __shared__ Shared shared;
    const TilePlace place(p);
    const int first_row = place.first_row, first_column = place.column * TILE_K, origin = p.first_k - p.lead;
    const int row_units = ceil_div(p.packed_k, PANEL_UNIT_K), first_unit = place.column * TILE_UNITS;
    const int units = min(row_units - first_unit, TILE_UNITS), tile_groups = TILE_K / p.packed_block_k;
    char *const output = packed_matrix(p) + (i64(first_row / PANEL_ROWS) * row_units + first_unit) * p.pitch;
    wait_for_earlier_kernels();

    for (int i = threadIdx.x; i < TILE_K; i += PACK_THREADS) {
        const int column = shared.columns[i] = source_column(p, first_column + i);
        const u32 present = __ballot_sync(ALL_LANES, column != NONE);
        if (lane_index() == 0)
            shared.present[i / PANEL_CHUNK_K] = present;
    }
    if (threadIdx.x < tile_groups)
        shared.groups[threadIdx.x] = source_group(p, place.column * tile_groups + threadIdx.x);
    sync_block(); // [barrier]

    if (p.layout == LAYOUT_AWQ)
        load_awq(p, shared, first_row);
    else if (p.is_indexed || origin % (2 * p.element_bytes) != 0)
        gather_codes(p, shared, first_row);
    else
        load_tile(p, shared.tile, first_row, (origin + first_column) / 2, (p.first_k + p.k + 1) / 2);
    const int row = threadIdx.x / TILE_UNITS, unit = threadIdx.x % TILE_UNITS;
    const bool converts = writes_row(p, first_row + row) && unit < units;
    const int exponent = converts ? exponent_of(channel_scales_of(p)[first_row + row]) : 0;
    sync_block(); // [barrier]

    // In a panel that parts share, each value goes straight to its place.
    const bool is_whole = writes_row(p, first_row) && writes_row(p, first_row + PANEL_ROWS - 1);
    char *const values = is_whole ? (char *)shared.values[unit] : output + unit * p.pitch + PANEL_CODE_BYTES;
    if (converts)
        UnitRow{p, shared, values, row, first_row + row, unit, exponent, order_failed(p)}.convert();
    sync_block(); // [barrier]

    for (int i = 0; i < units; i++) {
        char *const to = output + i * p.pitch;
        store_codes(p, shared.tile, first_row, i, to);
        if (is_whole && PANEL_CODE_BYTES + 16 * threadIdx.x < p.pitch)
            ((uint4 *)(to + PANEL_CODE_BYTES))[threadIdx.x] = shared.values[i][threadIdx.x];
    }
}
