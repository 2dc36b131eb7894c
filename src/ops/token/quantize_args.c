/* Checks the arguments of dg_quantize, dg_swiglu_quantize and dg_rms_norm. */
#include "ops/token/quantize.h"

#include "base/arith.h"
#include "base/error.h"
#include "base/sized_struct.h"

#include <inttypes.h>
#include <math.h>

static const char *const quantize_addresses[] = {"input", "output", "scales", "static_scale", NULL};
static const char *const swiglu_addresses[] = {"input",       "output", "scales", "static_scale",
                                               "row_weights", "layout", NULL};
static const char *const norm_addresses[] = {"input",  "output",   "scales",     "static_scale",
                                             "weight", "residual", "normalized", NULL};

enum { ROUNDING_FLAGS = DG_QUANTIZE_POWER_OF_TWO | DG_QUANTIZE_TIES_TO_EVEN };
enum { OUTPUT_TYPES = DTYPE_BIT(DG_E4M3) | DTYPE_BIT(DG_E2M1X2) };

static dg_status describe_scaling(uint32_t flags, int32_t block, float scale_ub, quantize_problem *problem) {
    if (block < DG_BLOCK_1X128 || block > DG_BLOCK_STATIC)
        return FAIL(DG_INVALID, "block = %d: must be a DG_BLOCK_ constant", block);
    problem->block = block;
    problem->power_of_two = (flags & DG_QUANTIZE_POWER_OF_TWO) != 0;
    problem->ties_to_even = (flags & DG_QUANTIZE_TIES_TO_EVEN) != 0;
    problem->scale_ub = scale_ub;
    return DG_OK;
}

static dg_status expect_block_of_one_row(int32_t block) {
    return block_height(block) == 1 ? DG_OK : FAIL(DG_UNSUPPORTED, "block = %d: must not span 128 rows", block);
}

static void take_strides(const dg_tensor *matrices, int64_t strides[2]) {
    for (int i = 0; i < 2; i++)
        strides[i] = tensor_stride_bytes(matrices, matrices->ndim - 3 + i);
}

/* Needs the problem's swiglu. */
static dg_status describe_input(const dg_tensor *input, uint32_t dtypes, int ndim, quantize_problem *problem) {
    TRY(tensor_expect("input", input, dtypes, ndim));
    TRY(tensor_expect_strides("input", input, ndim - 1, 1));
    problem->tokens = input->shape[ndim - 2];
    problem->columns = problem->swiglu ? input->shape[ndim - 1] / 2 : input->shape[ndim - 1];
    problem->groups = ndim == 3 ? input->shape[0] : 1;
    problem->input_type = input->dtype;
    take_strides(input, problem->input_strides);
    return DG_OK;
}

/* This and the next two need the problem's input and block. */
static dg_status describe_output(const dg_tensor *input, const dg_tensor *output, uint32_t dtypes,
                                 quantize_problem *problem) {
    const int column_dim = input->ndim - 1;
    TRY(tensor_expect("output", output, dtypes, input->ndim));
    const int64_t halves = problem->swiglu ? 2 : 1, byte_values = output->dtype == DG_E2M1X2 ? 2 : 1;
    if (input->shape[column_dim] % (halves * byte_values) != 0)
        return FAIL(DG_INVALID, "input.shape[%d] = %" PRId64 ": must be a multiple of %" PRId64 " (%s)", column_dim,
                    input->shape[column_dim], halves * byte_values,
                    byte_values == 2 ? "two values to an output byte" : "the gate, then up");
    TRY(expect_matrices("output", output, input, problem->tokens, "M, from input", problem->columns / byte_values,
                        "the bytes of a quantized row"));
    TRY(tensor_expect_strides("output", output, column_dim, 1));
    problem->output_type = output->dtype;
    take_strides(output, problem->output_strides);
    return DG_OK;
}

static dg_status describe_static_scale(const dg_tensor *scale, quantize_problem *problem) {
    if (problem->block != DG_BLOCK_STATIC)
        return tensor_present(scale) ? FAIL(DG_INVALID, "static_scale is given: block must be DG_BLOCK_STATIC") : DG_OK;
    TRY(tensor_expect("static_scale", scale, DTYPE_BIT(DG_FP32), matrix_ndim(scale)));
    problem->per_group = scale->ndim == 3;
    if (problem->per_group)
        TRY(tensor_expect_extent("static_scale", scale, 0, problem->groups, "G, the number of groups"));
    for (int dim = scale->ndim - 2; dim < scale->ndim; dim++)
        TRY(tensor_expect_extent("static_scale", scale, dim, 1, "one scale for a whole matrix"));
    problem->static_scale_stride = tensor_stride_bytes(scale, scale->ndim - 3);
    return DG_OK;
}

static dg_status describe_scales(const dg_tensor *input, const dg_tensor *scales, const dg_tensor *static_scale,
                                 quantize_problem *problem) {
    TRY(describe_static_scale(static_scale, problem));
    if (problem->block == DG_BLOCK_STATIC) {
        problem->scale_type = DG_FP32;
        problem->row_scales = tensor_present(scales);
        if (!problem->row_scales)
            return DG_OK;
    }
    TRY(tensor_expect("scales", scales, SCALE_TYPES, input->ndim));
    TRY(expect_matrices("scales", scales, input, ceil_div(problem->tokens, block_height(problem->block)),
                        "the blocks along M", scale_columns(scales->dtype, scales_in_a_row(problem)),
                        "the blocks along a row, four to a UE8M0x4"));
    problem->scale_type = scales->dtype;
    problem->scale_strides = scale_strides_of(scales);
    return DG_OK;
}

static dg_status describe_quantize(const void *any_args, bool check_addresses, op_call *call) {
    const dg_quantize_args *args = any_args;
    quantize_problem *problem = (quantize_problem *)&call->problem;
    TRY(expect_known_options(args->flags, ROUNDING_FLAGS, args->reserved ? args->reserved : args->reserved2));
    call->op = &quantize_op;
    TRY(describe_scaling(args->flags, args->block, args->scale_ub, problem));
    TRY(describe_input(&args->input, FLOAT_TYPES, matrix_ndim(&args->input), problem));
    TRY(describe_output(&args->input, &args->output, OUTPUT_TYPES, problem));
    TRY(describe_scales(&args->input, &args->scales, &args->static_scale, problem));
    const dg_tensor *const tensors[] = {&args->input, &args->output, &args->scales, &args->static_scale};
    return take_addresses(quantize_addresses, tensors, check_addresses && !tensor_empty(&args->input), call);
}

static dg_status describe_row_weights(const dg_swiglu_quantize_args *args, quantize_problem *problem) {
    const dg_tensor *weights = &args->row_weights;
    if (!tensor_present(weights))
        return DG_OK;
    TRY(tensor_expect("row_weights", weights, DTYPE_BIT(DG_FP32), args->input.ndim - 1));
    for (int dim = 0; dim < weights->ndim; dim++)
        TRY(tensor_expect_extent("row_weights", weights, dim, args->input.shape[dim], "from input"));
    problem->weighted = true;
    problem->weight_strides[0] = tensor_stride_bytes(weights, weights->ndim - 2);
    problem->weight_strides[1] = tensor_stride_bytes(weights, weights->ndim - 1);
    return DG_OK;
}

static dg_status describe_layout(const dg_swiglu_quantize_args *args, quantize_problem *problem) {
    problem->rows = args->rows;
    problem->alignment = args->rows == DG_ROWS_PREFIX_SUMS && args->alignment ? args->alignment : DEFAULT_ROW_ALIGNMENT;
    if (args->rows == DG_ROWS_DENSE)
        return tensor_present(&args->layout) ? FAIL(DG_INVALID, "layout is given: must be left out with DG_ROWS_DENSE")
                                             : DG_OK;
    TRY(tensor_expect("layout", &args->layout, DTYPE_BIT(DG_INT32), 1));
    if (args->rows == DG_ROWS_MASKED)
        TRY(tensor_expect_extent("layout", &args->layout, 0, problem->groups, "G, from input"));
    problem->groups = args->layout.shape[0];
    problem->layout_stride = tensor_stride_bytes(&args->layout, 0);
    return DG_OK;
}

static dg_status describe_swiglu(const void *any_args, bool check_addresses, op_call *call) {
    const dg_swiglu_quantize_args *args = any_args;
    quantize_problem *problem = (quantize_problem *)&call->problem;
    TRY(expect_known_options(args->flags, ROUNDING_FLAGS | DG_SWIGLU_CLAMP, args->reserved));
    TRY(describe_scaling(args->flags, args->block, args->scale_ub, problem));
    TRY(expect_block_of_one_row(args->block));
    if (args->rows < DG_ROWS_DENSE || args->rows > DG_ROWS_PREFIX_SUMS)
        return FAIL(DG_INVALID, "rows = %d: must be a DG_ROWS_ constant", args->rows);
    call->op = &swiglu_quantize_op;
    problem->swiglu = true;
    problem->limit = args->flags & DG_SWIGLU_CLAMP ? args->limit : INFINITY;
    const int ndim = args->rows == DG_ROWS_DENSE ? matrix_ndim(&args->input) : args->rows == DG_ROWS_MASKED ? 3 : 2;
    TRY(describe_input(&args->input, FLOAT_TYPES, ndim, problem));
    TRY(describe_output(&args->input, &args->output, OUTPUT_TYPES, problem));
    TRY(describe_row_weights(args, problem));
    TRY(describe_layout(args, problem));
    TRY(describe_scales(&args->input, &args->scales, &args->static_scale, problem));
    const dg_tensor *const tensors[] = {&args->input,        &args->output,      &args->scales,
                                        &args->static_scale, &args->row_weights, &args->layout};
    return take_addresses(swiglu_addresses, tensors, check_addresses && !tensor_empty(&args->input), call);
}

/* For an optional output with the input's type and shape. */
static dg_status describe_like_input(const char *name, const dg_tensor *tensor, const dg_tensor *input,
                                     int64_t *present, int64_t strides[2]) {
    *present = tensor_present(tensor);
    if (!*present)
        return DG_OK;
    const int last = input->ndim - 1;
    TRY(tensor_expect(name, tensor, DTYPE_BIT(input->dtype), input->ndim));
    TRY(expect_matrices(name, tensor, input, input->shape[last - 1], "M, from input", input->shape[last],
                        "K, from input"));
    take_strides(tensor, strides);
    return tensor_expect_strides(name, tensor, last, 1);
}

static dg_status describe_norm_output(const dg_rms_norm_args *args, quantize_problem *problem) {
    if (tensor_present(&args->output)) {
        TRY(describe_output(&args->input, &args->output, DTYPE_BIT(DG_E4M3), problem));
        return describe_scales(&args->input, &args->scales, &args->static_scale, problem);
    }
    if (tensor_present(&args->scales) || tensor_present(&args->static_scale))
        return FAIL(DG_INVALID, "%s is given: needs output", tensor_present(&args->scales) ? "scales" : "static_scale");
    problem->scale_type = DG_FP32;
    return DG_OK;
}

static dg_status describe_norm(const void *any_args, bool check_addresses, op_call *call) {
    const dg_rms_norm_args *args = any_args;
    const dg_tensor *input = &args->input;
    rms_norm_problem *norm = (rms_norm_problem *)&call->problem;
    TRY(expect_known_options(args->flags, DG_QUANTIZE_POWER_OF_TWO | DG_RMS_NORM_GEMMA, args->reserved));
    call->op = &rms_norm_op;
    norm->gemma = (args->flags & DG_RMS_NORM_GEMMA) != 0;
    norm->epsilon = args->epsilon;
    TRY(describe_scaling(args->flags, args->block, args->scale_ub, &norm->quantize));
    TRY(expect_block_of_one_row(args->block));
    TRY(describe_input(input, HALF_TYPES, matrix_ndim(input), &norm->quantize));
    TRY(tensor_expect("weight", &args->weight, DTYPE_BIT(input->dtype), 1));
    TRY(tensor_expect_extent("weight", &args->weight, 0, norm->quantize.columns, "K, from input"));
    TRY(tensor_expect_strides("weight", &args->weight, 0, 1));
    TRY(describe_like_input("residual", &args->residual, input, &norm->residual, norm->residual_strides));
    TRY(describe_like_input("normalized", &args->normalized, input, &norm->normalized, norm->normalized_strides));
    TRY(describe_norm_output(args, &norm->quantize));
    const dg_tensor *const tensors[] = {input,         &args->output,   &args->scales,    &args->static_scale,
                                        &args->weight, &args->residual, &args->normalized};
    return take_addresses(norm_addresses, tensors, check_addresses && !tensor_empty(input), call);
}

const op_function quantize_function = {DG_FN_QUANTIZE,     "dg_quantize",     sizeof(dg_quantize_args),
                                       quantize_addresses, describe_quantize, SIZE_THROUGH(dg_quantize_args, reserved)};
const op_function swiglu_quantize_function = {
    DG_FN_SWIGLU_QUANTIZE, "dg_swiglu_quantize", sizeof(dg_swiglu_quantize_args),
    swiglu_addresses,      describe_swiglu,      SIZE_THROUGH(dg_swiglu_quantize_args, limit)};
const op_function rms_norm_function = {DG_FN_RMS_NORM, "dg_rms_norm", sizeof(dg_rms_norm_args), norm_addresses,
                                       describe_norm};
