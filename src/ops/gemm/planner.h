/* The steps of op_definition that all GEMM operators share. */
#pragma once

#include "ops/gemm/cost.h"

enum { GEMM_MAX_GROUPS = 1 << 16, GEMM_DEFAULT_ALIGNMENT = 128, GEMM_MAX_ALIGNMENT = 256 };

dg_status gemm_check(const op_problem *problem, const device_info *device);
void gemm_candidates(const op_problem *problem, const device_info *device, config_sink *sink);
/* Sorts tiles by their floors, which it also returns. A search that starts with the most promising can skip more. */
void gemm_rank_tiles(const gemm_model *model, int count, gemm_tile *tiles, gemm_floors *floors);
/* The candidates with one tile, for a problem that is not empty. Floors of 0 are always true. */
void gemm_tile_candidates(const gemm_model *model, const gemm_tile *tile, gemm_floors floors, config_sink *sink);
void gemm_plan(const op_problem *problem, const device_info *device, const op_config *untyped, op_plan *plan);

/* How a GEMM works with the kernels around it in a larger plan. Offsets are in the workspace. */
typedef struct {
    /* As in PipelineParams. */
    bool b_is_settled, b_is_constant, next_starts_at_once;
    int b_delay;
    bool next_starts_early; /* Whatever the config. */
    /* For A_CONVERTED alone: the ALoader, and what appends its parameters and constants, and adds its shared memory. */
    const char *a_loader, *a_loader_path;
    void (*append_a)(plan_step *step, const void *user);
    const void *user;
    /* The rest is for groups of rows. */
    uint64_t a_rows, claims; /* If A is gathered, and if tiles are claimed. */
    bool reports_progress;   /* See gemm/progress.cuh. The tile must be staged. */
    uint64_t counters;
    int64_t sweep_columns; /* Not 0: as in RowGroupsParams, and reported so. Its tiles divide those of a row. */
} gemm_links;

/* For a B that is constant: has it loaded while the kernel before runs. That changes no sum. */
void gemm_load_ahead(const gemm_problem *gemm, const device_info *device, gemm_config *config, gemm_links *links);
void gemm_plan_linked(const gemm_problem *gemm, const device_info *device, const gemm_config *config,
                      const gemm_links *links, op_plan *plan);
