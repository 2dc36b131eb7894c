/* The time of one K block in each main loop. */
#include "ops/gemm/cost.h"

#include "ops/gemm/cost_terms.h"
#include "ops/gemm/fp8_groups.h"

/* The tensor cores and the FP32 units work side by side, and part of the quicker one's time shows. A tile whose
 * warpgroups have one product at a time also waits for each. */
static gemm_step fp8_groups_step(const gemm_problem *gemm, const gemm_tile *tile, double area) {
    const int groups = gemm_fp8_group_count(gemm);
    const bool scales_each_sum = gemm_b_has_row_blocks(gemm) && scaled_in_loop(&gemm->a_format);
    const double multiplying = FP8_PER_AREA * area;
    const double adding =
        groups * ((scales_each_sum ? GROUP_ROW_SCALES_PER_AREA : GROUP_PER_AREA) * area + GROUP * tile->m / 64);
    const double exposed = tile->loop == LOOP_PLAIN ? GROUP_EXPOSED_ALONE : GROUP_EXPOSED;
    const double waits = tile->loop == LOOP_PLAIN ? groups : 1;
    return (gemm_step){greater(multiplying, adding) + exposed * lesser(multiplying, adding),
                       waits * GROUP_WAIT + adding / tile->warpgroups};
}

/* For weights that are decoded in registers. A second pass shares some of the first's work. Warpgroups that take turns
 * share the latency. */
static gemm_step decoding_step(const gemm_problem *gemm, const gemm_tile *tile, double area) {
    const double panels = tile->n / 64.0 * (tile->n > 64 * tile->warpgroups ? SECOND_PASS : 1);
    const int turns = gemm_k_warpgroups(tile);
    if (gemm->a_format.type == DG_E4M3)
        return (gemm_step){INT4_FP8_PER_AREA * area + INT4_FP8_PER_PANEL * panels,
                           (INT4_FP8_LATENCY + INT4_FP8_LATENCY_PER_AREA * area * 64 / tile->n) / turns,
                           INT4_FP8_DECODING * panels};
    const double decoding = panels * (gemm->b_format.type == DG_E4M3     ? E4M3_DECODING
                                      : gemm->b_format.type == DG_E2M1X2 ? E2M1_DECODING
                                                                         : INT4_DECODING);
    return (gemm_step){DEQUANTIZE_PER_AREA * area + EXPOSED_DECODING * decoding,
                       (DEQUANTIZE_LATENCY + DEQUANTIZE_LATENCY_PER_AREA * area * 64 / tile->n) / turns, decoding};
}

gemm_step gemm_step_for(const gemm_model *model, const gemm_tile *tile, double area) {
    const gemm_problem *gemm = model->gemm;
    switch (model->format->math) {
    case MATH_16_BIT:
        return (gemm_step){BF16_PER_AREA * area, LEAST_16_BIT_STEP};
    case MATH_FP8: {
        const double least = LEAST_STEP + FP8_LATENCY_PER_AREA * area / tile->warpgroups;
        if (gemm_b_has_row_blocks(gemm))
            return (gemm_step){
                (FP8_PER_AREA + (tile->m > 128 ? SHARED_ROW_SCALES_PER_AREA : ROW_SCALES_PER_AREA)) * area, least};
        const double share = tile->n > 128 ? WIDE_FP8_SHARE : 1;
        return (gemm_step){share * FP8_PER_AREA * area + (tile->n % 32 ? FINE_B_GRAIN : 0), least};
    }
    case MATH_FP8_GROUPS:
        return fp8_groups_step(gemm, tile, area);
    case MATH_DEQUANTIZE:
    case MATH_INT4_FP8:
        return decoding_step(gemm, tile, area);
    case MATH_MXFP4: {
        const bool unpacked = gemm->b_format.type == DG_E2M1X2 || gemm->b_scale.row > 1;
        const double passes = tile->n <= 128 ? 1 : unpacked ? TWO_UNPACKED_PASSES : TWO_PASSES;
        const double share = scaled_in_loop(&gemm->a_format) || area <= 1 ? 1 : FP4_RUN_SHARE;
        return (gemm_step){share * (FP4_PER_AREA * area + CONVERSION_PER_WARPGROUP * tile->warpgroups * passes),
                           LEAST_FP4_STEP};
    }
    }
    return (gemm_step){0};
}
