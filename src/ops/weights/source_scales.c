/* The scales, zero points and tensor scales of a checkpoint, and the blocks that their shapes imply. */
#include "ops/weights/source.h"

#include "base/arith.h"
#include "base/error.h"
#include "ops/tensor.h"

#include <inttypes.h>

enum { INT4_LEAST_GROUP = 32, INT4_USUAL_GROUP = 128, MX_GROUP = 32, NVFP4_GROUP = 16 };

static bool is_stated(dg_scale_block block) {
    return block.rows != 0 || block.k != 0;
}

static bool same_block(dg_scale_block a, dg_scale_block b) {
    return a.rows == b.rows && a.k == b.k;
}

static int64_t blocks_in(int64_t size, int32_t side) {
    return side == DG_WHOLE ? 1 : ceil_div(size, side);
}

static dg_status refuse_block(dg_scale_block block, const char *rule) {
    const bool is_block = block.rows >= DG_WHOLE && block.k >= DG_WHOLE && block.rows != 0 && block.k != 0;
    return FAIL(is_block ? DG_UNSUPPORTED : DG_INVALID, "block = {%d, %d}: must be zeros%s", block.rows, block.k, rule);
}

/* One value that serves all experts. */
static bool is_single(const dg_tensor *tensor) {
    return tensor->ndim == 0 || (tensor->ndim == 1 && tensor->shape[0] == 1);
}

/* E4M3 codes' scales may lack their last dimensions, if those have the size 1. */
static int64_t scales_along(const dg_tensor *scales, int dim) {
    return dim < scales->ndim ? scales->shape[dim] : 1;
}

static bool has_block(const weights_source *source, int part, dg_scale_block block) {
    const dg_tensor *scales = &source->args->parts[part].scales;
    return scales_along(scales, row_dim(source)) == blocks_in(source->parts[part].all_rows, block.rows) &&
           scales_along(scales, column_dim(source)) == blocks_in(source->all_k, block.k);
}

/* Returns how many parts, from the first, have this block. Those with channel scales may be fused with those that have
 * one scale. */
static int take_block(weights_source *source, dg_scale_block block) {
    const dg_scale_block tensor = {DG_WHOLE, DG_WHOLE};
    for (int i = 0; i < source->part_count; i++) {
        source->parts[i].block = block.k == DG_WHOLE && has_block(source, i, tensor) ? tensor : block;
        if (!has_block(source, i, source->parts[i].block))
            return i;
    }
    return source->part_count;
}

static dg_status refuse_e4m3_shape(const weights_source *source, int part, const dg_scale_block *fitted) {
    const dg_tensor *scales = &source->args->parts[part].scales;
    const int64_t n = source->parts[part].all_rows, k = source->all_k;
    error_set("parts[%d].scales has [%" PRId64 ", %" PRId64 "] for N = %" PRId64 " and K = %" PRId64, part,
              scales_along(scales, row_dim(source)), scales_along(scales, column_dim(source)), n, k);
    if (fitted)
        return FAIL(DG_INVALID, "%s: must have [%" PRId64 ", %" PRId64 "], for the blocks of {%d, %d} that %s",
                    error_text(), blocks_in(n, fitted->rows), blocks_in(k, fitted->k), fitted->rows, fitted->k,
                    is_stated(source->args->block) ? "`block` states" : "parts[0] has");
    return FAIL(DG_INVALID,
                "%s: must have one scale for the tensor, for each row, for each square of 128, 64 or 32 or, as UE8M0, "
                "for each 1 x 32",
                error_text());
}

static dg_status read_e4m3_scales(weights_source *source) {
    static const dg_scale_block blocks[] = {{1, MX_GROUP}, {1, DG_WHOLE}, {128, 128},
                                            {64, 64},      {32, 32},      {DG_WHOLE, DG_WHOLE}};
    const dg_pack_weights_args *args = source->args;
    for (int i = 0; i < source->part_count; i++) {
        const dg_tensor *scales = &args->parts[i].scales;
        const uint32_t types = i == 0 ? FLOAT_TYPES | DTYPE_BIT(DG_UE8M0) : DTYPE_BIT(source->scale_type);
        const int ndim = (int)min64(max64((int64_t)scales->ndim - source->has_experts, 0), 2);
        if (is_single(scales))
            TRY(tensor_expect(name_in_part(i, "scales").text, scales, types, scales->ndim));
        else
            TRY(expect_per_expert(source, name_in_part(i, "scales").text, scales, types, ndim));
    }
    const dg_scale_block *best = NULL;
    int most = -1;
    for (int i = source->scale_type == DG_UE8M0 ? 0 : 1; i < COUNT_OF(blocks); i++) {
        const bool is_allowed = !is_stated(args->block) || same_block(args->block, blocks[i]);
        const int fitting = is_allowed ? take_block(source, blocks[i]) : -1;
        if (fitting == source->part_count)
            return DG_OK;
        if (fitting > most) {
            most = fitting;
            best = &blocks[i];
        }
    }
    if (!best)
        return refuse_block(args->block, ", {1, DG_WHOLE}, {DG_WHOLE, DG_WHOLE}, a square of 128, 64 or 32 or, with "
                                         "UE8M0 scales, {1, 32}, for E4M3 codes");
    return refuse_e4m3_shape(source, most, most > 0 || is_stated(args->block) ? best : NULL);
}

/* The group that gives `groups` scales, or 0. The usual sizes come first, even if K ends inside one. */
static int32_t int4_group_for(int64_t k, int64_t groups) {
    if (groups == 1)
        return DG_WHOLE;
    for (int32_t group = INT4_USUAL_GROUP; group >= INT4_LEAST_GROUP; group /= 2)
        if (ceil_div(k, group) == groups)
            return group;
    if (groups == 0 || k == 0)
        return 0;
    if (k % groups == 0)
        return k / groups % INT4_LEAST_GROUP == 0 ? (int32_t)(k / groups) : 0;
    const int64_t group = power_of_two_from(ceil_div(k, groups));
    return group > INT4_USUAL_GROUP && ceil_div(k, group) == groups ? (int32_t)group : 0;
}

static dg_status find_group(const weights_source *source, int32_t *group) {
    const dg_scale_block stated = source->args->block;
    if (source->code_type == DG_E2M1X2) {
        *group = source->scale_type == DG_E4M3 ? NVFP4_GROUP : MX_GROUP;
        if (is_stated(stated) && !same_block(stated, (dg_scale_block){1, *group}))
            return refuse_block(stated, ", or {1, 32} with UE8M0 scales and {1, 16} with E4M3 ones, for E2M1 codes");
    } else if (is_stated(stated)) {
        *group = stated.k;
        if (stated.rows != 1 ||
            (stated.k != DG_WHOLE && (stated.k <= 0 || stated.k > TENSOR_MAX_EXTENT || stated.k % INT4_LEAST_GROUP)))
            return refuse_block(stated, ", {1, DG_WHOLE} or {1, a multiple of 32}, for INT4 codes");
    } else {
        *group = int4_group_for(source->all_k, source->groups);
        if (*group == 0)
            return FAIL(source->groups > 0 && source->all_k % source->groups == 0 ? DG_UNSUPPORTED : DG_INVALID,
                        "parts[0].scales.shape[%d] = %" PRId64 ": must be 1, or K = %" PRId64
                        " over a group that is a multiple of 32",
                        column_dim(source), source->groups, source->all_k);
    }
    return DG_OK;
}

static dg_status read_group_scales(weights_source *source) {
    const dg_pack_weights_args *args = source->args;
    const uint32_t types = source->code_type == DG_E2M1X2 ? DTYPE_BIT(DG_UE8M0) | DTYPE_BIT(DG_E4M3) : HALF_TYPES;
    TRY(expect_per_expert(source, "parts[0].scales", &args->parts[0].scales, types, 2));
    source->groups = args->parts[0].scales.shape[column_dim(source)];
    int32_t group = 0;
    TRY(find_group(source, &group));
    /* Codes that the caller has already cut along K keep, in activation order, the scales of the whole layer. */
    const int64_t needed = blocks_in(source->all_k, group);
    if (!tensor_present(&args->group_index) || !is_stated(args->block) || source->groups < needed)
        source->groups = needed;
    for (int i = 0; i < source->part_count; i++) {
        const dg_tensor *scales = &args->parts[i].scales;
        const part_name name = name_in_part(i, "scales");
        TRY(expect_per_expert(source, name.text, scales, DTYPE_BIT(source->scale_type), 2));
        TRY(tensor_expect_extent(name.text, scales, row_dim(source), source->parts[i].all_rows, "N, from its codes"));
        TRY(tensor_expect_extent(name.text, scales, column_dim(source), source->groups, "the groups along K"));
        source->parts[i].block = (dg_scale_block){1, group};
    }
    return DG_OK;
}

static dg_status read_zero_points(weights_source *source, int part) {
    const dg_pack_weights_args *args = source->args;
    const dg_tensor *points = &args->parts[part].zero_points;
    const part_name name = name_in_part(part, "zero_points");
    if (source->code_type != DG_UINT4X2)
        return expect_absent(name.text, points, "only INT4 codes have zero points");
    if (args->flags & DG_PACK_SIGNED_CODES)
        return expect_absent(name.text, points, "signed codes are symmetric");
    if (!tensor_present(points))
        return DG_OK;
    const bool in_words = args->layout != DG_LAYOUT_ROWS;
    TRY(expect_per_expert(source, name.text, points, DTYPE_BIT(in_words ? DG_INT32 : DG_UINT8), 2));
    TRY(tensor_expect_extent(name.text, points, row_dim(source),
                             ceil_div(source->parts[part].all_rows, in_words ? 8 : 1),
                             in_words ? "N / 8, from its codes" : "N, from its codes"));
    TRY(tensor_expect_extent(name.text, points, column_dim(source), source->groups, "the groups along K"));
    source->parts[part].zero_points = strides_in_layout(source, points);
    return DG_OK;
}

static dg_status read_tensor_scale(weights_source *source, int part) {
    const dg_tensor *scale = &source->args->parts[part].tensor_scale;
    const part_name name = name_in_part(part, "tensor_scale");
    if (source->code_type != DG_E2M1X2 || source->scale_type != DG_E4M3)
        return expect_absent(name.text, scale, "only NVFP4 has one");
    if (!tensor_present(scale))
        return DG_OK;
    TRY(tensor_expect(name.text, scale, DTYPE_BIT(DG_FP32), scale->ndim == 0 ? 0 : 1));
    if (is_single(scale))
        return DG_OK;
    TRY(tensor_expect_extent(name.text, scale, 0, source->experts, "one for each matrix; or 1 for all"));
    source->parts[part].tensor_scale.expert = tensor_stride_bytes(scale, 0);
    return DG_OK;
}

dg_status read_source_scales(weights_source *source) {
    const dg_pack_weights_args *args = source->args;
    const bool is_scaled = source->code_type == DG_E4M3 || is_4_bit(source->code_type);
    source->scale_type = args->parts[0].scales.dtype;
    if (is_scaled)
        TRY(source->code_type == DG_E4M3 ? read_e4m3_scales(source) : read_group_scales(source));
    else if (is_stated(args->block))
        return FAIL(DG_INVALID, "block = {%d, %d}: must be zeros, as 16-bit weights have no scales", args->block.rows,
                    args->block.k);
    for (int i = 0; i < source->part_count; i++) {
        if (!is_scaled)
            TRY(expect_absent(name_in_part(i, "scales").text, &args->parts[i].scales, "16-bit weights have none"));
        source->parts[i].scales = strides_in_layout(source, &args->parts[i].scales);
        TRY(read_zero_points(source, i));
        TRY(read_tensor_scale(source, i));
    }
    return DG_OK;
}
