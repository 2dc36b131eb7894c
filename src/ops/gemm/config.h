/* One way to run a GEMM, and the resources that follow from it. */
#pragma once

#include "gemm/params.h"
#include "ops/gemm/problem.h"

enum { GEMM_STRIP_BYTES = 128 /* The widest row that TMA swizzles. */, GEMM_MAX_RESIDENT = 3 /* Blocks on an SM. */ };
enum { GEMM_FEW_ROWS = 8 };
enum { GEMM_SHORT_TILE_ROWS = 64 }; /* Such a tile has room both for many rows and for a long ring. */

enum { GEMM_LEAST_DEALT = 100 }; /* Batches for each part. */

/* The part of a config that is compiled in. kernel_templates/gemm/tile.cuh explains the terms. */
typedef struct {
    int32_t m, n;
    int32_t warpgroups;
    int32_t swapped;
    int32_t loop; /* A LOOP_ value. */
} gemm_tile;

/* The warpgroups that take turns at a tile's stages. Their sums meet as those of a split do. */
static inline int gemm_k_warpgroups(const gemm_tile *tile) {
    return tile->swapped && tile->n < 64 * tile->warpgroups ? 64 * tile->warpgroups / tile->n : 1;
}

/* Blocks on an SM, if they need few registers. */
static inline int gemm_most_resident(const gemm_tile *tile) {
    return tile->warpgroups == 1 ? GEMM_MAX_RESIDENT : 2;
}

/* Whether several may each take several tiles. Narrow tiles wait for latencies, which more blocks on each SM hide. */
static inline bool gemm_may_fill_sms(const gemm_tile *tile) {
    return tile->m <= 32;
}

typedef enum {
    SCRATCH_IN_RING,     /* Only if no block gets a second tile. */
    SCRATCH_ONE_SUBTILE, /* For each warpgroup. The others wait for it, or borrow a stage. */
    SCRATCH_WHOLE_TILE
} gemm_scratch;

typedef struct {
    gemm_tile tile;
    int32_t stages;
    int32_t cluster_m, cluster_n; /* Blocks that share B and A by multicast. Powers of two. */
    int32_t split;                /* Blocks of a cluster that share a tile's K. */
    int32_t partials;             /* Batch-reduced only: sums that go through the workspace, if more than 1. */
    int32_t blocks;               /* In the grid. */
    int32_t scratch;              /* gemm_scratch: where results are staged, or split sums meet. */
    int32_t raster_height;        /* As in TileGrid. Its name in a config is `band`. */
    int32_t b_streams, d_streams; /* Each is read or written once, and so should leave L2 first. */
    int32_t prefetch_blocks;      /* As in TmaParams. */
} gemm_config;

_Static_assert(sizeof(gemm_config) <= sizeof(op_config), "a GEMM's config fits");

extern const char *const gemm_config_names[];

/* What a tile's kernel needs. */
typedef struct {
    int rows; /* That it has room for. */
    int x_passes, y_rows, mma_width, width_step, least_width;
    int threads, blocks_per_sm;
    int consumer_registers, producer_registers; /* 0: warps keep what they were launched with. */
    int operand_bytes, scale_bytes;             /* In a stage. */
    int subtiles, subtile_bytes, strip_columns; /* Of a warpgroup's results. No subtiles: they are not staged. */
    int terms_bytes;                            /* For the epilogue's scales and bias. */
    int row_table_bytes, mailbox_bytes;         /* For a gathered A, and for claims. */
    int scratch_bytes;                          /* Not 0: what an epilogue that stages no subtiles needs. */
    int b_tile_grain; /* Not 0: a tile's rows of B may start at any multiple of this power of two. */
    int b_up_row;     /* Not 0: B is stored as gemm/interleaved_rows.cuh says. */
    int split_run;    /* The fragments of a split's sums that travel together. */
    bool can_split;
    bool has_halves;        /* Two blocks may share a tile by its columns. */
    bool may_lend;          /* A stage has room for half of the results. */
    bool b_scales_in_words; /* Whatever the call. */
    bool b_has_gap;         /* The two halves of a tile's rows of B may lie apart. */
} gemm_kernel;

typedef struct {
    int terms_offset, row_table_offset, mailbox_offset, ring_offset, scratch_offset, staged_subtiles, total_bytes;
} gemm_shared_layout;

/* A tile of converted weights that has room for many rows, but whose groups should have no more than one wgmma of the
 * least width takes. It loads and multiplies just so many where it can. */
static inline bool gemm_expects_few_rows(const gemm_problem *gemm, const gemm_tile *tile) {
    return gemm_groups_rows(gemm) && !gemm->trusts_rows && gemm->group_rows <= GEMM_FEW_ROWS && tile->swapped &&
           tile->m >= GEMM_SHORT_TILE_ROWS;
}

gemm_kernel gemm_kernel_for(const gemm_problem *gemm, const gemm_tile *tile);
/* The same for a search: in place, and from the operands' gemm_row_bytes, which it has at hand. */
void gemm_fill_kernel(const gemm_problem *gemm, const gemm_tile *given, int a_row, int b_row, gemm_kernel *kernel);
/* The kernel's `can_split`. `format` is the problem's. */
bool gemm_can_split(const gemm_problem *gemm, const gemm_format *format, const gemm_tile *tile);
gemm_shared_layout gemm_lay_out_shared(const gemm_kernel *kernel, const gemm_config *config);
/* The blocks that fit an SM together. */
int gemm_resident_blocks(const gemm_kernel *kernel, const gemm_config *config, const device_info *device);
/* The most stages, up to `wanted`, with which `resident` blocks share an SM. 0 if none fit. */
int gemm_fit_stages(const gemm_kernel *kernel, const gemm_config *config, const device_info *device, int resident,
                    int64_t wanted);

/* A K block is what one stage holds of K. This is its size in a row of GEMM_A or GEMM_B. */
int gemm_row_bytes(const gemm_problem *gemm, int slot);
int64_t gemm_k_blocks(const gemm_problem *gemm);

/* Then tiles end often, and their results push through L2 all the time. */
static inline bool gemm_has_short_rows(const gemm_problem *gemm) {
    return gemm_k_blocks(gemm) <= 16;
}

/* The K blocks of all batches of a batch-reduced product. */
int64_t gemm_reduced_blocks(const gemm_problem *gemm);

/* Whether its parts take the batches in turn. The GPU then reads one stretch of memory at a time, which is a hundredth
 * faster. No part may get that much more than its share. */
static inline bool gemm_deals_batches(const gemm_problem *gemm, const gemm_config *config) {
    return gemm->kind == GEMM_BATCH_REDUCE &&
           gemm->batches >= (int64_t)GEMM_LEAST_DEALT * config->partials * config->split;
}

/* Tiles of a whole cluster along M, in one batch or the largest possible group, and along N. */
static inline int64_t gemm_m_tiles(const gemm_problem *gemm, const gemm_config *config) {
    return ceil_div(gemm->m, (int64_t)config->tile.m * config->cluster_m);
}

static inline int64_t gemm_n_tiles(const gemm_problem *gemm, const gemm_config *config) {
    return ceil_div(gemm->n, (int64_t)config->tile.n * config->cluster_n);
}

static inline int gemm_cluster_size(const gemm_config *config) {
    return config->cluster_m * config->cluster_n * config->split;
}

/* As in PipelineParams. A block whose ring holds its whole tile requests all of B at once anyway. */
static inline bool gemm_starts_next_late(const gemm_problem *gemm, int64_t k_blocks, const gemm_config *config) {
    return gemm->kind != GEMM_BATCH_REDUCE && k_blocks > (int64_t)config->split * config->stages;
}

static inline bool gemm_next_starts_late(const gemm_problem *gemm, const gemm_config *config) {
    return gemm_starts_next_late(gemm, gemm_k_blocks(gemm), config);
}

static inline bool gemm_lends_stage(const gemm_kernel *kernel, const gemm_config *config) {
    return kernel->may_lend && config->scratch == SCRATCH_ONE_SUBTILE && config->split == 1 && config->stages >= 4;
}

/* The sums that meet for each element of a tile. */
static inline int gemm_tile_parts(const gemm_config *config) {
    return config->split * gemm_k_warpgroups(&config->tile);
}

/* Under `partials`, the main kernel writes FP32 sums to the workspace and a second one finishes D. */
gemm_problem gemm_main_problem(const gemm_problem *gemm, int partials);
