#include "ops/gemm/describe_weights.h"

#include "base/error.h"
#include "ops/tensor.h"
#include "ops/weights/layout.h"

enum { COPY_ALIGNMENT = 16, WORD_BYTES = 4 };

static const char name[] = "weights.data";

const dg_weights *gemm_given_weights(const dg_weights *weights) {
    return tensor_present(&weights->data) || weights->format.version != 0 ? weights : NULL;
}

/* The types of A that the codes' order serves. */
static uint32_t activation_types(const dg_weights_format *format) {
    if (format->codes == DG_E4M3)
        return HALF_TYPES | DTYPE_BIT(DG_E4M3);
    if (format->scales == DG_NONE)
        return DTYPE_BIT(format->codes);
    return format->flags & DG_WEIGHTS_FOR_E4M3 ? DTYPE_BIT(DG_E4M3) : HALF_TYPES;
}

static operand_format operand_format_of(const dg_weights_format *format, bool in_panels) {
    const int64_t block = SCALE_BLOCK(format->block.rows, format->block.k == DG_WHOLE ? WHOLE : format->block.k);
    if (in_panels)
        return (operand_format){format->codes, format->scales, block, (format->flags & DG_WEIGHTS_ZERO_POINTS) != 0};
    return (operand_format){format->codes == DG_E2M1X2 ? DG_E2M1X2_PACKED : format->codes,
                            format->scales == DG_UE8M0 ? DG_UE8M0X4 : format->scales, block};
}

dg_status gemm_read_weights(gemm_problem *gemm, const dg_weights *weights, const dg_tensor *a) {
    const dg_weights_format *format = &weights->format;
    const dg_tensor *data = &weights->data;
    const bool groups = gemm_groups_rows(gemm);
    if (!groups && gemm->kind != GEMM_DENSE)
        return FAIL(DG_UNSUPPORTED, "weights is given: batches take only plain tensors");
    TRY(weights_check_format("weights.format", format));
    const weights_layout layout = weights_layout_of(format);
    TRY(tensor_expect(name, data, DTYPE_BIT(DG_UINT8), 1 + groups));
    TRY(tensor_expect_extent(name, data, groups, layout.bytes, "the bytes of a matrix of weights.format"));
    TRY(tensor_expect_strides(name, data, groups, COPY_ALIGNMENT));
    TRY(tensor_expect("a", a, HALF_TYPES | DTYPE_BIT(DG_E4M3), 2 + (gemm->kind == GEMM_MASKED)));
    if (!(activation_types(format) & DTYPE_BIT(a->dtype)))
        return FAIL(DG_UNSUPPORTED, "a is %s: these weights were packed for %s activations", dtype_name(a->dtype),
                    format->scales == DG_NONE ? dtype_name(format->codes)
                    : a->dtype == DG_E4M3     ? "16-bit"
                                              : dtype_name(DG_E4M3));

    const int64_t element = dtype_bytes(format->codes),
                  matrix_bytes = groups ? tensor_stride(data, 0, layout.bytes) : layout.bytes;
    gemm->a_format.type = a->dtype;
    gemm->b_format = operand_format_of(format, layout.in_panels);
    gemm->batches = groups ? data->shape[0] : 1;
    gemm->n = format->n;
    gemm->k = format->k;
    gemm->packed_k = format->packed_k;
    gemm->k_lead = format->k_lead;
    gemm->reordered = (format->flags & DG_WEIGHTS_REORDERED) != 0;
    gemm->b = (matrix_strides){layout.row_bytes / element, matrix_bytes / element};
    gemm->b_scale = (scale_strides){layout.scale_row_stride, layout.scale_column_stride, matrix_bytes / WORD_BYTES};
    return DG_OK;
}

dg_status gemm_take_weights(const dg_weights *weights, bool check, op_call *call) {
    if (check)
        TRY(tensor_expect_address(name, &weights->data, COPY_ALIGNMENT));
    char *start = weights->data.data;
    if (!start)
        return DG_OK;
    const weights_layout layout = weights_layout_of(&weights->format);
    call->addresses[GEMM_B] = start;
    call->addresses[GEMM_B_SCALE] = start + layout.scales;
    call->addresses[GEMM_B_CHANNEL_SCALE] = start + layout.channel_scales;
    call->addresses[GEMM_K_ORDER] = start + layout.order;
    return DG_OK;
}
