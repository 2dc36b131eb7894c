/* The network's inputs. They are shares and logarithms, and mostly the formulas' own terms: so what it learns of one
 * shape, tile or card carries over to others. A change here needs a new fit. */
#include "ops/gemm/correction.h"

#include "ops/gemm/cost_terms.h"

#include <string.h>

enum { CALL_LOGARITHMS = 1, CONFIG_LOGARITHMS = 12 };

/* To base 2, and linear between its powers, as a float's bits are. */
static void take_logarithms(float *values, int count) {
    for (int i = 0; i < count; i++) {
        int32_t bits = 0;
        memcpy(&bits, &values[i], sizeof bits);
        values[i] = (float)bits * 0x1p-23f - 127;
    }
}

/* From 0 to 1, and a half where the bytes begin to crowd L2. */
static double share_of_l2(const gemm_model *model, double bytes) {
    return bytes / (bytes + 0.3 * model->device->l2_bytes);
}

// NOLINTBEGIN(bugprone-narrowing-conversions): every input becomes a float.

void gemm_correct_model(gemm_model *model, bool is_fused) {
    const gemm_problem *gemm = model->gemm;
    const math_kind math = model->format->math;
    model->is_corrected = model->device->sm_budget == model->device->sm_count && gemm->kind != GEMM_ALONG_K;
    if (!model->is_corrected)
        return;
    float inputs[] = {model->k_blocks + 1,
                      share_of_l2(model, model->a),
                      share_of_l2(model, model->b),
                      share_of_l2(model, model->d),
                      gemm_groups_rows(gemm),
                      gemm->kind == GEMM_MASKED,
                      gemm->kind == GEMM_BATCHED,
                      gemm->kind == GEMM_BATCH_REDUCE,
                      is_fused,
                      math == MATH_16_BIT,
                      math == MATH_FP8_GROUPS,
                      math == MATH_DEQUANTIZE,
                      math == MATH_INT4_FP8,
                      math == MATH_MXFP4,
                      gemm_b_has_row_blocks(gemm),
                      model->format->in_panels};
    _Static_assert(COUNT_OF(inputs) == NETWORK_CALL_INPUTS, "every input has weights");
    take_logarithms(inputs, CALL_LOGARITHMS);
    model->correction = network_start(inputs);
}

network_outputs gemm_correction_for(const gemm_tiling *tiling, const gemm_config *config, const gemm_load *load,
                                    const gemm_estimate *estimate) {
    const gemm_model *model = tiling->model;
    const gemm_problem *gemm = model->gemm;
    const gemm_tile *tile = &config->tile;
    const gemm_limits *limits = &estimate->limits;
    const int cluster_size = gemm_cluster_size(config);
    const double time = gemm_cost_in_one_band(estimate, true), share = 1 / time;
    const double b_in_ring = (double)config->stages * tile->n * model->b_row;
    const double rows = (double)(gemm_groups_rows(gemm) ? gemm->group_rows : gemm->m);
    const double sms = (double)config->blocks / model->device->sm_count;
    float inputs[] = {/* Logarithms. */
                      time, load->waves, load->tile_blocks, config->split, config->partials, config->stages,
                      b_in_ring + config->stages * tiling->loaded_rows * model->a_row, b_in_ring * config->blocks,
                      tile->m, tile->n, tiling->m_tiles, tiling->n_tiles,
                      /* Shares of the time. */
                      limits->multiplying * share, limits->waiting * share, limits->intake * share,
                      limits->refilling * share, limits->l2 * share, estimate->memory[1] * share,
                      (estimate->memory[0] - estimate->memory[1]) * share, estimate->outside_loop * share,
                      estimate->results * share, estimate->prefetch_saving * share, estimate->prefetch_delay * share,
                      /* How blocks fall on the SMs. */
                      load->waves == 1, lesser(sms, 1), sms / estimate->per_sm, estimate->per_sm, load->resident,
                      estimate->leaves_room, estimate->spare_places, estimate->next_starts_late, load->fills_sms,
                      load->cluster_tiles * cluster_size / ((double)load->waves * config->blocks),
                      /* Clusters. */
                      config->split > 1, config->cluster_m, config->cluster_n, cluster_size > 2, cluster_size % 3 == 0,
                      config->partials > 1,
                      /* The tile and its ring. */
                      tile->warpgroups, tile->swapped, gemm_k_warpgroups(tile), config->scratch == SCRATCH_IN_RING,
                      config->scratch == SCRATCH_ONE_SUBTILE,
                      lesser(config->stages / ((double)load->waves * (double)load->tile_blocks), 1),
                      1 / tiling->m_tiles, rows / (tiling->m_tiles * tile->m * config->cluster_m),
                      (double)gemm->n / (tiling->n_tiles * tile->n * config->cluster_n)};
    _Static_assert(COUNT_OF(inputs) == NETWORK_CONFIG_INPUTS, "every input has weights");
    take_logarithms(inputs, CONFIG_LOGARITHMS);
    return network_finish(&model->correction, inputs);
}

// NOLINTEND(bugprone-narrowing-conversions)
