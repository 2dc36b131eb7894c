#include "ops/weights/packing.h"

#include "base/arith.h"
#include "base/error.h"
#include "ops/tensor.h"
#include "ops/weights/layout.h"
#include "weights/panels.h"

#include <inttypes.h>

enum { LEAST_BLOCK = 32, LEAD_BYTES = 16 };

/* Halves `*side` until it divides the cut. */
static dg_status fit_cut(const char *name, int64_t cut, int32_t *side) {
    if (cut % LEAST_BLOCK != 0)
        return FAIL(DG_UNSUPPORTED, "%s = %" PRId64 ": must be a multiple of 32, as it cuts blocks that share a scale",
                    name, cut);
    *side = (int32_t)common_power_of_two(*side, cut);
    return DG_OK;
}

/* A `k` that only drops the filling of the codes' last element is no cut. */
static dg_status fit_cuts_of_k(const weights_source *source, int32_t *side) {
    TRY(fit_cut("first_k", source->first_k, side));
    const bool reaches_end = source->first_k + source->k > source->all_k - source->codes_per_element;
    return reaches_end ? DG_OK : fit_cut("k", source->k, side);
}

static dg_status fit_cuts_of_n(const weights_source *source, int32_t *side) {
    for (int i = 0; i < source->part_count; i++) {
        const source_part *part = &source->parts[i];
        TRY(fit_cut(name_in_part(i, "first_row").text, part->first_row, side));
        if (i + 1 < source->part_count || part->first_row + part->rows < part->all_rows)
            TRY(fit_cut(name_in_part(i, "rows").text, part->rows, side));
    }
    return DG_OK;
}

static dg_status choose_for_e4m3_codes(const weights_source *source, dg_weights_format *format) {
    dg_scale_block block = source->parts[0].block;
    if (block.k == DG_WHOLE) {
        block.rows = 1;
    } else {
        TRY(fit_cuts_of_k(source, &block.k));
        if (block.rows > 1) {
            TRY(fit_cuts_of_n(source, &block.k));
            block.rows = block.k;
        }
    }
    format->block = block;
    format->scales = block.rows == 1 && block.k != DG_WHOLE ? DG_UE8M0 : DG_FP32;
    return DG_OK;
}

static dg_status check_for_e4m3(const weights_source *source, const dg_weights_format *format) {
    if (source->scale_type == DG_E4M3)
        return FAIL(DG_UNSUPPORTED, "activations = E4M3: must be BF16 or FP16 for NVFP4 weights");
    if (source->code_type == DG_E2M1X2 && tensor_present(&source->args->group_index))
        return FAIL(DG_UNSUPPORTED, "activations = E4M3: must be BF16 or FP16 for MXFP4 weights with a group_index");
    if (format->flags & DG_WEIGHTS_ZERO_POINTS)
        return FAIL(DG_UNSUPPORTED, "activations = E4M3: must be BF16 or FP16 for INT4 weights with zero_points");
    if (source->code_type == DG_UINT4X2 && format->block.k != PANEL_UNIT_K)
        return FAIL(DG_UNSUPPORTED,
                    "activations = E4M3: must be BF16 or FP16 for INT4 groups of %d, which is no multiple of 128",
                    source->parts[0].block.k);
    return DG_OK;
}

/* The most that `k` columns need, if each of the groups fills whole blocks. The first column of a group opens a block,
 * and so does every `block`th after it. */
static int64_t ragged_columns(int64_t k, int64_t groups, int64_t block) {
    const int64_t used = min64(groups, k);
    return block * (used + (k - used) / block);
}

/* Returns packed_k. */
static int64_t place_columns(const weights_source *source, weights_packing *packing) {
    dg_weights_format *format = &packing->format;
    const int32_t group = source->parts[0].block.k;
    const bool for_e4m3 = format->flags & DG_WEIGHTS_FOR_E4M3;
    int64_t columns = source->k;
    if (tensor_present(&source->args->group_index)) {
        packing->is_ragged =
            group != DG_WHOLE && (source->first_k > 0 || source->k <= source->all_k - source->codes_per_element ||
                                  source->groups != ceil_div(source->k, group));
        if (packing->is_ragged && !for_e4m3)
            format->block.k = (int32_t)min64(format->block.k, LEAST_BLOCK);
        if (packing->is_ragged)
            columns = ragged_columns(source->k, source->groups, format->block.k);
    } else {
        packing->lead = group == DG_WHOLE || source->k == 0 ? 0 : source->first_k % format->block.k;
        columns += packing->lead;
        if (packing->lead * dtype_bytes(for_e4m3 ? DG_E4M3 : DG_BF16) % LEAD_BYTES == 0) {
            format->k_lead = (int32_t)packing->lead;
            return columns;
        }
    }
    format->flags |= DG_WEIGHTS_REORDERED;
    return round_up(columns, PANEL_CHUNK_K);
}

static dg_status choose_for_4_bit_codes(const weights_source *source, weights_packing *packing) {
    const dg_pack_weights_args *args = source->args;
    dg_weights_format *format = &packing->format;
    const int32_t group = source->parts[0].block.k;
    format->scales = source->scale_type;
    format->block = (dg_scale_block){1, (int32_t)common_power_of_two(group == DG_WHOLE ? 0 : group, PANEL_UNIT_K)};
    for (int i = 0; i < source->part_count; i++)
        format->flags |= tensor_present(&args->parts[i].zero_points) ? DG_WEIGHTS_ZERO_POINTS : 0;
    if (args->activations == DG_E4M3) {
        TRY(check_for_e4m3(source, format));
        format->flags |= DG_WEIGHTS_FOR_E4M3;
        if (source->code_type == DG_E2M1X2)
            return fit_cuts_of_k(source, &format->block.k);
    } else if (args->activations != DG_NONE && args->activations != DG_BF16 && args->activations != DG_FP16) {
        return FAIL(dtype_bytes(args->activations) > 0 ? DG_UNSUPPORTED : DG_INVALID,
                    "activations = %d (%s): must be 0, BF16, FP16 or E4M3", args->activations,
                    dtype_name(args->activations));
    }
    const int64_t packed_k = place_columns(source, packing);
    if (packed_k > TENSOR_MAX_EXTENT)
        return FAIL(DG_UNSUPPORTED, "k = %" PRId64 ": must be at most 2^30 with its padding", source->k);
    format->packed_k = (int32_t)packed_k;
    return DG_OK;
}

dg_status weights_choose_packing(const weights_source *source, weights_packing *packing) {
    int64_t n = 0;
    for (int i = 0; i < source->part_count; i++)
        n += source->parts[i].rows;
    if (n > TENSOR_MAX_EXTENT)
        return FAIL(DG_UNSUPPORTED, "parts have %" PRId64 " rows in all: must have at most 2^30", n);
    *packing = (weights_packing){.format = {.version = DG_WEIGHTS_VERSION,
                                            .n = (int32_t)n,
                                            .k = (int32_t)source->k,
                                            .codes = source->code_type,
                                            .packed_k = (int32_t)source->k}};
    if (source->code_type == DG_E4M3)
        TRY(choose_for_e4m3_codes(source, &packing->format));
    else if (is_4_bit(source->code_type))
        TRY(choose_for_4_bit_codes(source, packing));
    const int64_t bytes = weights_layout_of(&packing->format).bytes;
    const int64_t most = source->has_experts ? TENSOR_MAX_EXTENT : TENSOR_MAX_SPAN;
    if (bytes > most)
        return FAIL(DG_UNSUPPORTED,
                    "N = %" PRId64 " and K = %" PRId64 " take %" PRId64 " bytes: %s must take at most %" PRId64, n,
                    source->k, bytes, source->has_experts ? "an expert" : "a matrix", most);
    return DG_OK;
}
