#include "ops/gemm/menu.h"

#include "base/arith.h"
#include "gemm/params.h"

/* Serves row counts above `after` and up to `through`: powers of two, or 0 for no limit. */
typedef struct {
    gemm_tile tile;
    int after, through;
} menu_entry;

// clang-format off
#define MENU(entries) {entries, COUNT_OF(entries)}
#define NARROW(m) {m, 64, .warpgroups = 1, .swapped = 1, .loop = LOOP_IN_PAIRS}
#define SHORT(n) {64, n, .warpgroups = 1, .loop = LOOP_IN_PAIRS}
#define TALL(n) {128, n, .warpgroups = 2, .loop = (n) <= 128 ? LOOP_SCALES_AHEAD : LOOP_PLAIN}

/* Many widths, so that some tile count comes close to a multiple of the SM count. */
static const menu_entry uniform_menu[] = {
    {NARROW(8), 0, 8}, {NARROW(16), 8, 32}, {NARROW(32), 16, 64},
    {SHORT(32), 16, 1024}, {SHORT(64), 16, 2048}, {SHORT(128), 32, 2048},
    {TALL(64), 64, 0}, {TALL(96), 64, 0}, {TALL(128), 64, 0}, {TALL(144), 64, 0}, {TALL(160), 64, 0},
    {TALL(176), 64, 0}, {TALL(192), 64, 0}, {TALL(224), 64, 0}, {TALL(256), 64, 0}};

/* By expected rows. A group that outgrows its tile reads B twice, so tiles leave room. */
static const menu_entry row_groups_menu[] = {
    {NARROW(8), 0, 4}, {NARROW(16), 2, 16}, {NARROW(32), 8, 32}, {SHORT(128), 16, 64},
    {TALL(128), 32, 0}, {TALL(192), 64, 0}, {TALL(256), 32, 0}};

/* MXFP4 weights are widened in registers, so they always take wgmma's 64-row side. */
#define WIDENING(m, n) {m, n, .warpgroups = (n) / 64, .swapped = 1, .loop = LOOP_IN_PAIRS}

static const menu_entry fp4_uniform_menu[] = {
    {WIDENING(8, 64), 0, 8}, {WIDENING(16, 64), 8, 16}, {WIDENING(32, 64), 16, 128}, {WIDENING(64, 64), 32, 512},
    {WIDENING(8, 128), 0, 8}, {WIDENING(16, 128), 8, 16}, {WIDENING(32, 128), 16, 128}, {WIDENING(64, 128), 32, 1024},
    {WIDENING(96, 128), 64, 0}, {WIDENING(128, 128), 64, 0}, {WIDENING(192, 128), 128, 0}};

static const menu_entry fp4_row_groups_menu[] = {
    {WIDENING(8, 128), 0, 4}, {WIDENING(16, 128), 2, 16}, {WIDENING(32, 128), 8, 32}, {WIDENING(64, 128), 16, 64},
    {WIDENING(96, 128), 32, 64}, {WIDENING(128, 128), 64, 128}, {WIDENING(192, 128), 64, 0}};
// clang-format on

_Static_assert(sizeof uniform_menu / sizeof uniform_menu[0] <= GEMM_MAX_TILES, "one shape needs few kernels");

static bool suits(const gemm_problem *gemm, const gemm_tile *tile) {
    /* An MN-major operand comes in blocks of 64. A batch-reduced product fills the SMs by splitting K. */
    if ((gemm->b_major == MAJOR_MN || gemm->kind == GEMM_BATCH_REDUCE) && tile->n % 64 != 0)
        return false;
    if (gemm->a_major == MAJOR_MN && tile->m % 64 != 0)
        return false;
    /* A scale for each column takes the registers that a wider tile would. */
    return !gemm->b_scale_per_row || tile->n <= 128;
}

int gemm_tiles_for(const gemm_problem *gemm, gemm_tile tiles[GEMM_MAX_TILES]) {
    const bool groups = gemm_groups_rows(gemm);
    const struct {
        const menu_entry *entries;
        int count;
    } menus[2][2] = {{MENU(uniform_menu), MENU(row_groups_menu)}, {MENU(fp4_uniform_menu), MENU(fp4_row_groups_menu)}};
    const menu_entry *menu = menus[gemm->fp4_type != 0][groups].entries;
    const int64_t rows = max64(groups ? gemm->group_rows : gemm->m, gemm->a_major == MAJOR_MN ? 64 : 1);
    int count = 0;
    for (int i = 0; i < menus[gemm->fp4_type != 0][groups].count; i++) {
        if (rows <= menu[i].after || (menu[i].through && rows > menu[i].through) || !suits(gemm, &menu[i].tile))
            continue;
        tiles[count] = menu[i].tile;
        if (gemm->type == DG_BF16)
            tiles[count].loop = LOOP_PLAIN;
        count++;
    }
    return count;
}
