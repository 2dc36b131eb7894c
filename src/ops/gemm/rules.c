/* The rules on a GEMM's sizes and options, whether it came from arguments or from text. */
#include "base/arith.h"
#include "base/error.h"
#include "ops/gemm/config.h"
#include "ops/gemm/planner.h"
#include "ops/gemm/sizes.h"
#include "ops/tensor.h"

#include <inttypes.h>
#include <math.h>

static dg_status expect_multiple(const char *name, int64_t value, int64_t multiple) {
    if (value % multiple != 0)
        return FAIL(DG_UNSUPPORTED, "%s = %" PRId64 ": must be a multiple of %" PRId64, name, value, multiple);
    return DG_OK;
}

static dg_status check_heads(const gemm_problem *gemm) {
    const int64_t head = gemm->head_left + gemm->head_right;
    TRY(expect_multiple("head_left", gemm->head_left, 8));
    TRY(expect_multiple("head_mid", gemm->head_mid, 8));
    TRY(expect_multiple("head_right", gemm->head_right, 8));
    if (head == 0 && gemm->head_mid != 0)
        return FAIL(DG_INVALID, "head_mid = %" PRId64 ": needs head_left or head_right", gemm->head_mid);
    if (head != 0 && gemm->n % head != 0)
        return FAIL(DG_INVALID, "N = %" PRId64 ": must be a multiple of head_left + head_right, %" PRId64, gemm->n,
                    head);
    if (gemm_output_columns(gemm) > TENSOR_MAX_EXTENT)
        return FAIL(DG_UNSUPPORTED, "head_mid = %" PRId64 ": D may have at most 2^30 columns", gemm->head_mid);
    return DG_OK;
}

/* Kernels count tiles and K blocks in 32 bits. No GPU has the memory to reach these limits. */
static dg_status check_counts(const gemm_problem *gemm) {
    const double row_tiles = (double)ceil_div(gemm->m, 8), batches = (double)gemm->batches;
    const double all_row_tiles = gemm->kind == GEMM_CONTIGUOUS     ? row_tiles + batches
                                 : gemm->kind == GEMM_BATCH_REDUCE ? row_tiles
                                                                   : row_tiles * batches;
    if (all_row_tiles * (double)ceil_div(gemm->n, 16) > (double)TENSOR_MAX_EXTENT)
        return FAIL(DG_UNSUPPORTED, "M = %" PRId64 ", N = %" PRId64 ": D may have at most 2^30 blocks of 8 x 16",
                    gemm->m, gemm->n);
    if (gemm->kind == GEMM_BATCH_REDUCE && gemm_reduced_blocks(gemm) > TENSOR_MAX_EXTENT)
        return FAIL(DG_UNSUPPORTED, "S = %" PRId64 ", K = %" PRId64 ": S x ceil(K / 64) may be at most 2^30",
                    gemm->batches, gemm->k);
    return DG_OK;
}

/* The fields of the quant_ operators can name what no arguments get past `describe`. */
static dg_status check_weights(const gemm_problem *gemm) {
    if (gemm->weights && !gemm_b_scale_option(gemm))
        return FAIL(DG_UNSUPPORTED, "acts = %s: these weights need bf16 or fp16", dtype_name(gemm->a_format.type));
    if (gemm->a_scales &&
        (gemm->a_format.type != DG_E4M3 || !scale_option_for(gemm_format_of(gemm)->a_scales, &gemm->a_format)))
        return FAIL(DG_UNSUPPORTED, "a_scale is given: %s activations take no such scales with these weights",
                    dtype_name(gemm->a_format.type));
    if (gemm->b_format.has_zero_point && !gemm_takes_zero_points(gemm))
        return FAIL(DG_UNSUPPORTED, "zero_point = 1: these weights have no zero points");
    if (gemm->reordered && !gemm_format_of(gemm)->in_panels)
        return FAIL(DG_UNSUPPORTED, "reordered = 1: these weights hold no order of K");
    return DG_OK;
}

/* A checkpoint's MXFP4 codes are never packed weights, and so their rows are not padded. */
static dg_status check_sizes(const gemm_problem *gemm) {
    const gemm_format *format = gemm_format_of(gemm);
    if (gemm_takes_any_size(gemm))
        return gemm->b_format.type == DG_E2M1X2 && !format->in_panels
                   ? expect_multiple("K", gemm->k, format->k_multiple)
                   : DG_OK;
    TRY(expect_multiple("N", gemm->n, GEMM_ALIGNED_N));
    if (gemm->kind != GEMM_ALONG_K && (gemm->a_major == MAJOR_K || gemm->b_major == MAJOR_K))
        TRY(expect_multiple("K", gemm->k, format->k_multiple));
    return DG_OK;
}

dg_status gemm_check(const op_problem *problem, const device_info *device) {
    const gemm_problem *gemm = as_gemm(problem);
    TRY(check_weights(gemm));
    TRY(check_sizes(gemm));
    if (gemm->kind == GEMM_CONTIGUOUS)
        TRY(expect_multiple("alignment", gemm->alignment, 16));
    if (gemm->a_format.type == DG_E4M3 && (gemm->a_major != MAJOR_K || gemm->b_major != MAJOR_K))
        return FAIL(DG_UNSUPPORTED, "%s_major = mn: E4M3 operands must be K-major",
                    gemm->a_major != MAJOR_K ? "a" : "b");
    if (gemm->a_format.scale_type == DG_NONE && gemm->kind == GEMM_BATCHED &&
        (gemm->a_format.scale_block != SCALE_1X128 || gemm->b_format.scale_block != SCALE_128X128) &&
        gemm->a_format.scale_block != 0)
        return FAIL(DG_INVALID, "a_scale or b_scale is given: %s operands have no scales",
                    dtype_name(gemm->a_format.type));
    if (!isfinite((float)gemm->alpha))
        return FAIL(DG_INVALID, "alpha = %g: must be finite in FP32", gemm->alpha);
    TRY(check_heads(gemm));
    TRY(check_counts(gemm));
    if (device->capability != 90)
        return refuse_capability(device, "GEMMs need 9.0");
    if (device->batch_invariant && gemm->kind == GEMM_BATCH_REDUCE)
        return FAIL(DG_UNSUPPORTED, "the call is batch-invariant: a batch-reduced product splits its sums by M");
    return DG_OK;
}
