#include "ops/weights/source.h"

#include "base/arith.h"
#include "base/error.h"
#include "ops/tensor.h"
#include "weights/pack_params.h"

#include <inttypes.h>
#include <stdio.h>

part_name name_in_part(int part, const char *member) {
    part_name name;
    snprintf(name.text, sizeof name.text, "parts[%d].%s", part, member);
    return name;
}

dg_status expect_per_expert(const weights_source *source, const char *name, const dg_tensor *tensor, uint32_t dtypes,
                            int ndim) {
    TRY(tensor_expect(name, tensor, dtypes, source->has_experts + ndim));
    return source->has_experts ? tensor_expect_extent(name, tensor, 0, source->experts, "G, from parts[0].codes")
                               : DG_OK;
}

static int64_t stride_along(const dg_tensor *tensor, int dim) {
    return dim < tensor->ndim ? tensor_stride_bytes(tensor, dim) : 0;
}

pack_strides strides_in_layout(const weights_source *source, const dg_tensor *tensor) {
    return (pack_strides){stride_along(tensor, source->has_experts - 1), stride_along(tensor, row_dim(source)),
                          stride_along(tensor, column_dim(source))};
}

dg_status expect_absent(const char *name, const dg_tensor *tensor, const char *reason) {
    if (tensor_present(tensor))
        return FAIL(DG_INVALID, "%s is given (%s): must be left out, as %s", name, dtype_name(tensor->dtype), reason);
    return DG_OK;
}

/* A `count` of 0 becomes all that follow `first`. */
static dg_status read_shard(const char *first_name, int64_t first, const char *count_name, int64_t *count,
                            const char *size_name, int64_t size) {
    if (size > TENSOR_MAX_EXTENT)
        return FAIL(DG_UNSUPPORTED, "%s = %" PRId64 ", from the codes: must be at most 2^30", size_name, size);
    if (first < 0 || first > size)
        return FAIL(DG_INVALID, "%s = %" PRId64 ": must be from 0 to %s = %" PRId64, first_name, first, size_name,
                    size);
    if (*count < 0 || *count > size - first)
        return FAIL(DG_INVALID, "%s = %" PRId64 ": must be from 0 to %" PRId64 ", which is %s less %s", count_name,
                    *count, size - first, size_name, first_name);
    if (*count == 0)
        *count = size - first;
    return DG_OK;
}

/* AWQ's words hold eight rows, so only the scales can say that the last word has fewer. */
static int64_t rows_of(const weights_source *source, const dg_weights_part *part) {
    const int dim = row_dim(source);
    if (source->args->layout != DG_LAYOUT_AWQ)
        return part->codes.shape[dim];
    const int64_t most = 8 * part->codes.shape[dim], scaled = part->scales.shape[dim];
    return scaled > 0 && scaled > most - 8 && scaled < most ? scaled : most;
}

static dg_status read_codes(weights_source *source, int index) {
    const dg_pack_weights_args *args = source->args;
    const dg_weights_part *given = &args->parts[index];
    const dg_tensor *first = &args->parts[0].codes;
    const part_name name = name_in_part(index, "codes");
    TRY(expect_per_expert(source, name.text, &given->codes, DTYPE_BIT(first->dtype), 2));
    TRY(tensor_expect_extent(name.text, &given->codes, column_dim(source), first->shape[column_dim(source)],
                             "the size along K of parts[0].codes"));
    source_part *part = &source->parts[index];
    *part = (source_part){.all_rows = rows_of(source, given),
                          .first_row = given->first_row,
                          .rows = given->rows,
                          .codes = strides_in_layout(source, &given->codes)};
    return read_shard(name_in_part(index, "first_row").text, part->first_row, name_in_part(index, "rows").text,
                      &part->rows, "N", part->all_rows);
}

static dg_status read_group_index(weights_source *source) {
    const dg_tensor *index = &source->args->group_index;
    if (!is_4_bit(source->code_type))
        return expect_absent("group_index", index, "only 4-bit codes have an activation order");
    if (!tensor_present(index))
        return DG_OK;
    if (index->ndim == 1) /* Experts may share one. */
        TRY(tensor_expect("group_index", index, DTYPE_BIT(DG_INT32), 1));
    else
        TRY(expect_per_expert(source, "group_index", index, DTYPE_BIT(DG_INT32), 1));
    const int last = index->ndim - 1;
    /* It may lack the columns that only fill the codes' last element. */
    const int64_t columns = index->shape[last];
    if (columns < source->first_k + source->k || columns <= source->all_k - source->codes_per_element ||
        columns > source->all_k)
        TRY(tensor_expect_extent("group_index", index, last, source->all_k, "K, from parts[0].codes"));
    if (source->groups > ORDER_MAX_GROUPS)
        return FAIL(DG_UNSUPPORTED, "parts[0].scales has %" PRId64 " groups along K: with group_index, at most %d",
                    source->groups, ORDER_MAX_GROUPS);
    source->group_index =
        (pack_strides){.expert = tensor_stride_bytes(index, last - 1), .column = tensor_stride_bytes(index, last)};
    return DG_OK;
}

static dg_status check_options(const dg_pack_weights_args *args) {
    TRY(expect_known_options(args->flags, DG_PACK_SIGNED_CODES | DG_PACK_TENSOR_SCALE_DIVIDES, args->reserved));
    if (args->part_count < 0 || args->part_count > DG_MAX_WEIGHTS_PARTS)
        return FAIL(DG_INVALID, "part_count = %d: must be from 0 to %d", args->part_count, DG_MAX_WEIGHTS_PARTS);
    for (int i = (int)max64(args->part_count, 1); i < DG_MAX_WEIGHTS_PARTS; i++)
        if (tensor_present(&args->parts[i].codes))
            return FAIL(DG_INVALID, "part_count = %d: must include parts[%d], whose codes are given", args->part_count,
                        i);
    if (args->layout < DG_LAYOUT_ROWS || args->layout > DG_LAYOUT_GPTQ_V2)
        return FAIL(size_refusal(args->layout), "layout = %d: must be a DG_LAYOUT_ constant of this version",
                    args->layout);
    return DG_OK;
}

dg_status weights_read_source(const dg_pack_weights_args *args, weights_source *source) {
    TRY(check_options(args));
    const dg_tensor *codes = &args->parts[0].codes;
    const bool in_words = args->layout != DG_LAYOUT_ROWS, has_experts = codes->ndim == 3;
    const uint32_t row_types = HALF_TYPES | DTYPE_BIT(DG_E4M3) | DTYPE_BIT(DG_E2M1X2) | DTYPE_BIT(DG_UINT4X2);
    TRY(tensor_expect("parts[0].codes", codes, in_words ? DTYPE_BIT(DG_INT32) : row_types, 2 + has_experts));
    *source = (weights_source){.args = args,
                               .part_count = (int)max64(args->part_count, 1),
                               .has_experts = has_experts,
                               .experts = has_experts ? codes->shape[0] : 1,
                               .code_type = in_words ? DG_UINT4X2 : codes->dtype,
                               .codes_per_element = 1,
                               .first_k = args->first_k,
                               .k = args->k};
    if (source->experts > PACK_MAX_EXPERTS)
        return FAIL(DG_UNSUPPORTED, "parts[0].codes.shape[0] = %" PRId64 ": must be at most %d (G)", source->experts,
                    PACK_MAX_EXPERTS);
    if (args->flags & DG_PACK_SIGNED_CODES && source->code_type != DG_UINT4X2)
        return FAIL(DG_INVALID, "parts[0].codes has %s: must have INT4 codes for DG_PACK_SIGNED_CODES",
                    dtype_name(codes->dtype));
    if (is_4_bit(source->code_type) && args->layout != DG_LAYOUT_AWQ)
        source->codes_per_element = INT64_C(2) * dtype_bytes(codes->dtype);
    source->all_k = codes->shape[column_dim(source)] * source->codes_per_element;
    TRY(read_shard("first_k", source->first_k, "k", &source->k, "K", source->all_k));
    for (int i = 0; i < source->part_count; i++)
        TRY(read_codes(source, i));
    TRY(read_source_scales(source));
    return read_group_index(source);
}
