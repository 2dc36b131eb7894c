#include "ops/gemm/tiles.h"

#include "base/arith.h"
#include "ops/gemm/fp8_groups.h"
#include "ops/gemm/maths.h"
#include "ops/gemm/sizes.h"

enum { ROOMY_ROWS = 64, LEAST_LONG_TILES = 768, LEAST_LONG_K = 2048 };
enum { MOST_EXPOSED_ROWS = 16, LEAST_EXPOSED_TILES = 96, LEAST_EXPOSED_K = 512 };

typedef struct {
    const tile_option *entries;
    int count;
} tile_list;

// clang-format off
#define LIST(entries) (tile_list){entries, COUNT_OF(entries)}
#define NARROW(m) {m, 64, .warpgroups = 1, .swapped = 1, .loop = LOOP_IN_PAIRS}
#define SHORT(n) {64, n, .warpgroups = 1, .loop = LOOP_IN_PAIRS}
#define TALL(n) {128, n, .warpgroups = 2, .loop = (n) <= 128 ? LOOP_SCALES_AHEAD : LOOP_PLAIN}

#define DEEP(n) {256, n, .warpgroups = 2}

/* Many widths, so that some tile count comes close to a multiple of the SM count. */
static const tile_option uniform_tiles[] = {
    {NARROW(8), 0, 8}, {NARROW(16), 8, 32}, {NARROW(32), 16, 64},
    {SHORT(32), 16, 1024}, {SHORT(64), 16, 2048}, {SHORT(96), 32, 2048}, {SHORT(128), 32, 2048},
    {TALL(64), 64, 0}, {TALL(96), 64, 0}, {TALL(128), 64, 0}, {TALL(144), 64, 0}, {TALL(160), 64, 0},
    {TALL(176), 64, 0}, {TALL(192), 64, 0}, {TALL(224), 64, 0}, {TALL(256), 64, 0}};

/* A scale for each column takes the registers that a wider tile would. A deep tile reads them once for twice the rows. */
static const tile_option row_scales_tiles[] = {
    {NARROW(8), 0, 8}, {NARROW(16), 8, 32}, {NARROW(32), 16, 64},
    {SHORT(32), 16, 1024}, {SHORT(64), 16, 2048}, {SHORT(96), 32, 2048},
    {TALL(64), 64, 0}, {TALL(96), 64, 0}, {TALL(112), 64, 0}, {DEEP(96), 512, 0}, {DEEP(104), 512, 0}, {DEEP(112), 512, 0}};

/* By expected rows. A group that outgrows its tile reads B twice, so tiles leave room. */
static const tile_option row_groups_tiles[] = {
    {NARROW(8), 0, 4}, {NARROW(16), 2, 16}, {NARROW(32), 8, 32}, {SHORT(128), 16, 64},
    {TALL(128), 32, 0}, {TALL(192), 64, 0}, {TALL(256), 32, 0}};

/* With fine scales, two products run at once wherever the registers allow. */
#define WHOLE_STAGE(m) {m, 64, .warpgroups = 1, .swapped = 1, .loop = LOOP_WHOLE_STAGE}
#define UNSWAPPED(m, n, how) {m, n, .warpgroups = (m) > 64 ? 2 : 1, .loop = LOOP_##how}

static const tile_option fine_uniform_tiles[] = {
    {WHOLE_STAGE(8), 0, 8}, {WHOLE_STAGE(16), 8, 32}, {WHOLE_STAGE(32), 16, 64},
    {SHORT(32), 16, 1024}, {SHORT(64), 16, 2048}, {SHORT(96), 32, 2048}, {SHORT(128), 32, 2048},
    {UNSWAPPED(128, 64, IN_PAIRS), 64, 0}, {UNSWAPPED(128, 96, IN_PAIRS), 64, 0}, {UNSWAPPED(128, 128, IN_PAIRS), 64, 0},
    {UNSWAPPED(128, 160, IN_PAIRS), 64, 0}, {UNSWAPPED(128, 192, PLAIN), 64, 0},
    {UNSWAPPED(128, 224, PLAIN), 64, 0}, {UNSWAPPED(128, 256, PLAIN), 64, 0}};

static const tile_option fine_row_groups_tiles[] = {
    {WHOLE_STAGE(8), 0, 4}, {WHOLE_STAGE(16), 2, 16}, {WHOLE_STAGE(32), 8, 32}, {SHORT(128), 16, 64},
    {UNSWAPPED(128, 128, IN_PAIRS), 32, 0}, {UNSWAPPED(128, 192, PLAIN), 64, 0}, {UNSWAPPED(128, 256, PLAIN), 32, 0}};

static const tile_option mxfp8_uniform_tiles[] = {
    {WHOLE_STAGE(8), 0, 8}, {WHOLE_STAGE(16), 8, 32}, {WHOLE_STAGE(32), 16, 64},
    {SHORT(32), 16, 1024}, {SHORT(64), 16, 2048}, {UNSWAPPED(64, 128, PLAIN), 32, 2048},
    {UNSWAPPED(128, 64, IN_PAIRS), 64, 0}, {UNSWAPPED(128, 96, IN_PAIRS), 64, 0}, {UNSWAPPED(128, 128, PLAIN), 64, 0},
    {UNSWAPPED(256, 64, IN_PAIRS), 256, 0}, {UNSWAPPED(256, 96, PLAIN), 256, 0}};

static const tile_option mxfp8_row_groups_tiles[] = {
    {WHOLE_STAGE(8), 0, 4}, {WHOLE_STAGE(16), 2, 16}, {WHOLE_STAGE(32), 8, 32},
    {SHORT(64), 16, 64}, {UNSWAPPED(64, 128, PLAIN), 16, 64}, {UNSWAPPED(128, 128, PLAIN), 32, 0}};

/* Weights that are converted in registers always take wgmma's 64-row side. Two passes of a warpgroup share
 * the tokens, their scales and the barriers. */
#define B_IN_REGISTERS(m, n) {m, n, .warpgroups = (n) > 64 ? 2 : 1, .swapped = 1}

static const tile_option fp4_uniform_tiles[] = {
    {B_IN_REGISTERS(8, 64), 0, 8}, {B_IN_REGISTERS(16, 64), 8, 16}, {B_IN_REGISTERS(32, 64), 16, 128}, {B_IN_REGISTERS(64, 64), 32, 512},
    {B_IN_REGISTERS(8, 128), 0, 8}, {B_IN_REGISTERS(16, 128), 8, 16}, {B_IN_REGISTERS(32, 128), 16, 128}, {B_IN_REGISTERS(64, 128), 32, 1024},
    {B_IN_REGISTERS(96, 128), 64, 0}, {B_IN_REGISTERS(128, 128), 64, 0}, {B_IN_REGISTERS(192, 128), 128, 0},
    {B_IN_REGISTERS(32, 256), 16, 64}, {B_IN_REGISTERS(64, 256), 32, 256}};

static const tile_option fp4_row_groups_tiles[] = {
    {B_IN_REGISTERS(8, 128), 0, 4}, {B_IN_REGISTERS(16, 128), 2, 16}, {B_IN_REGISTERS(32, 128), 8, 32}, {B_IN_REGISTERS(64, 128), 16, 64},
    {B_IN_REGISTERS(96, 128), 32, 64}, {B_IN_REGISTERS(128, 128), 64, 128}, {B_IN_REGISTERS(192, 128), 64, 0},
    {B_IN_REGISTERS(32, 256), 8, 32}, {B_IN_REGISTERS(64, 256), 16, 64}, {B_IN_REGISTERS(96, 256), 32, 64}};

/* Two warpgroups for 64 columns take turns along K. Decoding ahead pays where few warps hide latency. */
#define AHEAD(m, n, groups) {m, n, .warpgroups = (groups), .swapped = 1, .loop = LOOP_SCALES_AHEAD}
/* These four share a kernel. */
#define HEIGHTS(step, n, after) \
    {B_IN_REGISTERS(5 * (step), n), after, 0}, {B_IN_REGISTERS(6 * (step), n), after, 0}, \
    {B_IN_REGISTERS(7 * (step), n), after, 0}, {B_IN_REGISTERS(8 * (step), n), after, 0}
#define IN_TURNS(m) {m, 64, .warpgroups = 2, .swapped = 1}

static const tile_option dequantize_uniform_tiles[] = {
    {AHEAD(8, 64, 1), 0, 8}, {AHEAD(8, 64, 2), 0, 8}, {AHEAD(8, 128, 2), 0, 8},
    {AHEAD(16, 64, 1), 8, 16}, {AHEAD(16, 64, 2), 8, 16}, {AHEAD(16, 128, 2), 8, 16},
    {AHEAD(32, 64, 1), 16, 128}, {AHEAD(32, 64, 2), 16, 64}, {AHEAD(32, 128, 2), 16, 128},
    {AHEAD(64, 64, 1), 32, 512}, {AHEAD(64, 64, 2), 32, 128}, {AHEAD(64, 128, 2), 32, 0}, {B_IN_REGISTERS(64, 256), 32, 512},
    {AHEAD(128, 64, 1), 64, 512}, HEIGHTS(16, 128, 64), HEIGHTS(16, 256, 64)};

static const tile_option dequantize_row_groups_tiles[] = {
    {AHEAD(8, 64, 1), 0, 4}, {AHEAD(8, 128, 2), 0, 4}, {AHEAD(16, 128, 2), 2, 16}, {B_IN_REGISTERS(32, 128), 8, 32}, {B_IN_REGISTERS(64, 128), 16, 64},
    {B_IN_REGISTERS(16, 256), 1, 16}, {B_IN_REGISTERS(32, 256), 8, 32}, {B_IN_REGISTERS(64, 256), 16, 64},
    {B_IN_REGISTERS(96, 128), 32, 0}, {B_IN_REGISTERS(96, 256), 32, 128}, {B_IN_REGISTERS(128, 256), 64, 0}};

static const tile_option int4_fp8_uniform_tiles[] = {
    {B_IN_REGISTERS(8, 64), 0, 8}, {IN_TURNS(8), 0, 8}, {B_IN_REGISTERS(8, 128), 0, 8},
    {B_IN_REGISTERS(16, 64), 8, 16}, {IN_TURNS(16), 8, 16}, {B_IN_REGISTERS(16, 128), 8, 16},
    {B_IN_REGISTERS(32, 64), 16, 128}, {IN_TURNS(32), 16, 64}, {B_IN_REGISTERS(32, 128), 16, 128},
    {B_IN_REGISTERS(64, 64), 32, 512}, {IN_TURNS(64), 32, 128}, {B_IN_REGISTERS(64, 128), 32, 0},
    {B_IN_REGISTERS(128, 64), 64, 512}, {IN_TURNS(128), 64, 128}, HEIGHTS(16, 128, 64), HEIGHTS(32, 128, 128)};

static const tile_option int4_fp8_row_groups_tiles[] = {
    {B_IN_REGISTERS(8, 64), 0, 4}, {B_IN_REGISTERS(8, 128), 0, 4}, {B_IN_REGISTERS(16, 128), 2, 16}, {B_IN_REGISTERS(32, 128), 8, 32}, {B_IN_REGISTERS(64, 128), 16, 64},
    {B_IN_REGISTERS(96, 128), 32, 128}, {B_IN_REGISTERS(96, 256), 32, 64}, {B_IN_REGISTERS(192, 128), 64, 0}, {B_IN_REGISTERS(256, 128), 128, 0}};
// clang-format on

_Static_assert(sizeof uniform_tiles / sizeof uniform_tiles[0] <= GEMM_MAX_TILES, "one shape needs few kernels");

static bool widens_4_bits(const gemm_problem *gemm, math_kind math) {
    return math == MATH_DEQUANTIZE && gemm_format_of(gemm)->in_panels;
}

static bool suits(const gemm_problem *gemm, math_kind math, const gemm_tile *tile) {
    /* A layer's popular experts outgrow a narrow tile, and are decoded again for each. One that is 16 x 256 is up to a
     * tenth faster for that, and as fast with even routing. The cost model knows neither. */
    const bool has_uneven_groups = gemm->claims_tiles && gemm->group_rows > 1 && widens_4_bits(gemm, math);
    if (tile->m <= 16 && (tile->n == 256) != has_uneven_groups)
        return false;
    /* An MN-major operand comes in blocks of 64. A batch-reduced product fills the SMs by splitting K. */
    if ((gemm->b_major == MAJOR_MN || gemm->kind == GEMM_BATCH_REDUCE) && tile->n % 64 != 0)
        return false;
    if (gemm->a_major == MAJOR_MN && tile->m % 64 != 0)
        return false;
    const int rows = tile->swapped && gemm->has_c ? gemm_kernel_for(gemm, tile).rows : tile->m;
    /* Swapped FP32 results are not staged, and the addresses of many rows of C and D do not fit the registers. */
    if (tile->swapped && rows > 96 && gemm->out == DG_FP32 && gemm->has_c)
        return false;
    /* Nor do the deepest tile's, if C is read one element at a time. */
    if (tile->m == 256 && !tile->swapped && tile->n > 104 && gemm->has_c && gemm_has_unaligned_output(gemm))
        return false;
    /* With fine scales, the widest tile has no registers for four groups, or for FP32 results. */
    if (math == MATH_FP8_GROUPS && tile->n == 256 && (gemm_fp8_group_count(gemm) > 2 || gemm->out == DG_FP32))
        return false;
    /* Nor do those of C beside two passes of sums. */
    if (tile->swapped && rows == 128 && tile->n == 256 && gemm->has_c)
        return false;
    /* Nor do two passes of MXFP4 products that last through a run. */
    if (gemm_sums_in_runs(gemm) && tile->m * tile->n > 64 * 256 && tile->n == 256)
        return false;
    /* 16-bit results are staged 16 columns at a time. */
    return gemm->out == DG_FP32 || tile->n % 16 == 0;
}

static tile_list tiles_of(const gemm_problem *gemm, math_kind math) {
    if (math == MATH_MXFP4)
        return gemm_groups_rows(gemm) ? LIST(fp4_row_groups_tiles) : LIST(fp4_uniform_tiles);
    if (math == MATH_DEQUANTIZE)
        return gemm_groups_rows(gemm) ? LIST(dequantize_row_groups_tiles) : LIST(dequantize_uniform_tiles);
    if (math == MATH_INT4_FP8)
        return gemm_groups_rows(gemm) ? LIST(int4_fp8_row_groups_tiles) : LIST(int4_fp8_uniform_tiles);
    if (math == MATH_FP8_GROUPS && gemm_b_has_row_blocks(gemm))
        return gemm_groups_rows(gemm) ? LIST(mxfp8_row_groups_tiles) : LIST(mxfp8_uniform_tiles);
    if (math == MATH_FP8_GROUPS)
        return gemm_groups_rows(gemm) ? LIST(fine_row_groups_tiles) : LIST(fine_uniform_tiles);
    if (gemm_b_has_row_blocks(gemm))
        return LIST(row_scales_tiles);
    return gemm_groups_rows(gemm) ? LIST(row_groups_tiles) : LIST(uniform_tiles);
}

/* The row count whose tiles a grouped call may take. A group far larger than expected reads B again for each narrow
 * tile, which takes several times as long. So tiles have room for many rows wherever that costs few rows no time: in
 * many waves of long tiles whose loop keeps up with memory. Shorter calls pay about 3% for it, and so do only in place
 * of the narrowest tiles; MXFP4 would pay 15%. Roomy tiles are also wider, and so too few if most groups are empty, as
 * where a single row is expected. */
static int64_t rows_to_allow_for(const gemm_problem *gemm, math_kind math) {
    const int64_t rows = gemm->group_rows;
    const int64_t tiles = gemm->batches * ceil_div(gemm->n, math == MATH_MXFP4 && rows > GEMM_FEW_ROWS ? 256 : 128);
    const bool is_long = tiles >= LEAST_LONG_TILES && gemm->k >= LEAST_LONG_K;
    const bool is_exposed = rows > 1 && rows <= MOST_EXPOSED_ROWS && math != MATH_MXFP4 &&
                            tiles >= LEAST_EXPOSED_TILES && gemm->k >= LEAST_EXPOSED_K;
    const bool decodes = gemm->b_format.type == DG_E2M1X2_PACKED || widens_4_bits(gemm, math);
    const bool keeps_up = math == MATH_16_BIT || math == MATH_FP8 || (decodes && rows > 1);
    return (is_long || is_exposed) && keeps_up && !gemm->trusts_rows ? max64(rows, ROOMY_ROWS) : rows;
}

int gemm_tiles_for(const gemm_problem *gemm, gemm_tile tiles[GEMM_MAX_TILES]) {
    const math_kind math = gemm_format_of(gemm)->math;
    const tile_list offered = tiles_of(gemm, math);
    const int64_t rows =
        max64(gemm_groups_rows(gemm) ? rows_to_allow_for(gemm, math) : gemm->m, gemm->a_major == MAJOR_MN ? 64 : 1);
    int count = 0;
    for (const tile_option *entry = offered.entries; entry < offered.entries + offered.count; entry++) {
        if (!tile_option_serves(entry, rows) || !suits(gemm, math, &entry->tile))
            continue;
        tiles[count] = entry->tile;
        /* Both other loops hide the adding of products, and one of them the reading of scales. */
        const bool has_scales = scaled_in_loop(&gemm->a_format) || scaled_in_loop(&gemm->b_format);
        if (math == MATH_16_BIT || (!has_scales && entry->tile.loop == LOOP_SCALES_AHEAD))
            tiles[count].loop = LOOP_PLAIN;
        /* A run of MXFP4 products takes as many registers as the sums. */
        if (gemm_sums_in_runs(gemm))
            tiles[count].m = (int32_t)min64(entry->tile.m, gemm_math_of(gemm)->widest_mma);
        count++;
    }
    return count;
}
