#include "ops/gemm/menu.h"

#include "base/arith.h"
#include "gemm/params.h"

/* Serves row counts above `after` and up to `through`: powers of two, or 0 for no limit. */
typedef struct {
    gemm_tile tile;
    int after, through;
} menu_entry;

#define NARROW(m, n, warpgroups)                                                                                       \
    { m, n, warpgroups, .swapped = 1 }
#define WIDE(m, n, warpgroups)                                                                                         \
    { m, n, warpgroups, .swapped = 0 }

static const menu_entry menu[] = {
    {NARROW(8, 64, 1), 0, 8},     {NARROW(16, 64, 1), 8, 16},     {NARROW(32, 64, 1), 16, 64},
    {NARROW(64, 64, 1), 32, 512}, {NARROW(128, 128, 2), 64, 256}, {WIDE(64, 64, 1), 32, 512},
    {WIDE(128, 128, 2), 64, 0},   {WIDE(128, 192, 2), 64, 0},     {WIDE(128, 256, 2), 64, 0},
};

int gemm_tiles_for(const gemm_problem *gemm, gemm_tile tiles[GEMM_MAX_TILES]) {
    int64_t rows = gemm_groups_rows(gemm) ? gemm->group_rows : gemm->m;
    if (gemm->a_major == MAJOR_MN)
        rows = max64(rows, 64);
    int count = 0;
    for (int i = 0; i < COUNT_OF(menu); i++) {
        const menu_entry *entry = &menu[i];
        if ((entry->after && rows <= entry->after) || (entry->through && rows > entry->through))
            continue;
        if ((gemm->a_major == MAJOR_MN && entry->tile.m % 64) || (gemm->b_major == MAJOR_MN && entry->tile.n % 64))
            continue;
        if (gemm->b_scale_per_row && entry->tile.n > 192)
            continue;
        tiles[count++] = entry->tile;
    }
    return count;
}
