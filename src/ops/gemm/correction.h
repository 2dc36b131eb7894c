/* A learned correction of the cost model: a small network that raises a config's cost by what the formulas miss. It
 * never lowers one, so their lower bounds hold, and a search asks it only about the few configs that could win. */
#pragma once

#include "ops/gemm/cost.h"

/* Makes the model's costs corrected ones, but not on only some of the SMs or for groups along K, which have no
 * times. `is_fused`: the costs are those of Mega MoE, and the model is that of its first linear. */
void gemm_correct_model(gemm_model *model, bool is_fused);

/* For a corrected model. It holds for every setting of the config's hints to L2, as the estimate does. */
network_outputs gemm_correction_for(const gemm_tiling *tiling, const gemm_config *config, const gemm_load *load,
                                    const gemm_estimate *estimate);

/* What multiplies the cost of the config, with its hints: at least 1. */
static inline double gemm_correction_factor(const network_outputs *correction, const gemm_tiling *tiling,
                                            const gemm_config *config) {
    const int depth = config->prefetch_blocks;
    const network_outputs blend = {{1, (float)config->b_streams - 0.5f, (float)(depth == 0), (float)(depth == 1),
                                    (float)(depth >= 4), (float)(depth >= 8),
                                    (float)(config->raster_height < tiling->m_tiles)}};
    return network_factor(correction, &blend);
}
