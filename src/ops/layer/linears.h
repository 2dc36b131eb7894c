/* A layer's linears, as GEMMs on tensors in the workspace. */
#pragma once

#include "ops/config.h"
#include "ops/gemm/maths.h"
#include "ops/gemm/planner.h"
#include "ops/gemm/tiles.h"
#include "ops/layer/workspace.h"

/* The GEMM for a pass of so many tokens. It fails only for a layer that `check` refuses. */
dg_status layer_gemm(const layer_problem *layer, int linear, int64_t tokens, op_call *call);

typedef struct {
    op_call call;
    gemm_problem costed; /* Only the experts that likely get a row. */
    gemm_model model;    /* Of that, so a search is never copied. */
    /* Those of the GEMM's rows, then the others of the layer's size class: so its kernels are the same throughout. */
    gemm_tile tiles[3 * GEMM_MAX_TILES];
    gemm_floors floors[3 * GEMM_MAX_TILES];
    int usual_count, count;
} layer_gemm_search;

static inline layer_tile layer_tile_name(const gemm_tile *tile) {
    return (layer_tile){tile->m, tile->n, tile->warpgroups};
}

void layer_begin_search(const layer_problem *layer, int linear, layer_chunks chunks, const device_info *device,
                        layer_gemm_search *search);
/* The GEMM's config with one of `tiles`. Its cost is infinite if that does not fit the GPU, or is at least `bound`. */
config_candidate layer_cheapest_with(const layer_gemm_search *search, int tile, layer_links links, double bound);
/* Spares layer_gemm_with its search, if it is asked for the tile and links of this result of layer_cheapest_with. */
void layer_note_config(const layer_problem *layer, int linear, const device_info *device, layer_links links,
                       const op_config *config);

typedef struct {
    gemm_problem problem;
    gemm_config config;
    gemm_links links;
    tensor_place a;
} linked_gemm;

/* With that config, and no links or A yet. */
linked_gemm layer_gemm_with(const layer_problem *layer, int linear, layer_chunks chunks, const device_info *device,
                            layer_tile name, layer_links links);
void layer_add_gemm_steps(op_plan *plan, const layer_problem *layer, int linear, const device_info *device,
                          const linked_gemm *gemm, const linear_places *at);
