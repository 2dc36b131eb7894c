/* From the GEMM functions' argument structs to problems. */
#include "base/arith.h"
#include "base/error.h"
#include "base/sized_struct.h"
#include "dgjit/gemm.h"
#include "ops/gemm/activations.h"
#include "ops/gemm/describe_scales.h"
#include "ops/gemm/describe_weights.h"
#include "ops/gemm/planner.h"
#include "ops/gemm/sizes.h"
#include "ops/tensor.h"

#include <inttypes.h>

enum { TMA_ALIGNMENT = 16 };

static const char *const names[] = {
    "a", "a_scale", "b", "b_scale", "c", "d", "layout", "epilogue.bias", "weights.data", "weights.data", NULL};

/* The arguments by address slot, and which of them have a leading dimension of `batches`. */
typedef struct {
    const dg_tensor *tensors[GEMM_ARGUMENTS];
    const dg_weights *weights; /* Null if B is plain. */
    dg_scale_block a_block, b_block;
    bool a_batched, b_batched, d_batched;
    gemm_problem *gemm;
} operands;

static dg_status expect_batches(const operands *in, int slot) {
    return tensor_expect_extent(names[slot], in->tensors[slot], 0, in->gemm->batches, "b.shape[0], or the groups in d");
}

/* The tensor's last two dimensions are `rows` and `columns`, after one of `batches` if it is batched. */
static dg_status expect_shape(const operands *in, int slot, bool batched, int64_t rows, const char *rows_meaning,
                              int64_t columns, const char *columns_meaning) {
    const dg_tensor *tensor = in->tensors[slot];
    if (batched)
        TRY(expect_batches(in, slot));
    TRY(tensor_expect_extent(names[slot], tensor, batched, rows, rows_meaning));
    return tensor_expect_extent(names[slot], tensor, batched + 1, columns, columns_meaning);
}

static dg_status expect_absent(const operands *in, int slot, dg_status refusal, const char *reason) {
    const dg_tensor *tensor = in->tensors[slot];
    if (tensor_present(tensor))
        return FAIL(refusal, "%s is given (%s): must be left out, as %s", names[slot], dtype_name(tensor->dtype),
                    reason);
    return DG_OK;
}

/* Of the tensor's address, and of a matrix's rows. */
static int alignment_of(const operands *in, int slot) {
    const bool is_output = slot == GEMM_C || slot == GEMM_D;
    if (slot == GEMM_BIAS || (slot == GEMM_A && gemm_copies_a(in->gemm)) ||
        (is_output && gemm_has_unaligned_output(in->gemm)))
        return dtype_bytes(in->tensors[slot]->dtype);
    return slot == GEMM_A || slot == GEMM_B || is_output ? TMA_ALIGNMENT : 4;
}

static dg_status read_strides(const operands *in, int slot, bool batched, int unit_dim, matrix_strides *strides) {
    const dg_tensor *tensor = in->tensors[slot];
    const dg_status status = tensor_expect_strides(names[slot], tensor, batched + unit_dim, alignment_of(in, slot));
    if (status != DG_OK)
        return slot == GEMM_B && gemm_takes_any_size(in->gemm)
                   ? FAIL(status, "%s, unless the weights are packed with dg_pack_weights", error_text())
                   : status;
    strides->outer = tensor_stride(tensor, batched + 1 - unit_dim, TMA_ALIGNMENT);
    strides->batch = batched ? tensor_stride(tensor, 0, TMA_ALIGNMENT) : TMA_ALIGNMENT;
    return DG_OK;
}

static dg_status read_operand(const operands *in, int slot, bool batched, bool may_be_mn_major, int64_t *major,
                              matrix_strides *strides) {
    const dg_tensor *tensor = in->tensors[slot];
    /* A single column is MN-major if its rows are adjacent, and a single row if its columns are not. */
    const bool k_is_unit = tensor_stride(tensor, batched + 1, 1) == 1 && tensor->shape[batched + 1] != 1;
    const bool mn_major = !k_is_unit && tensor_stride(tensor, batched, 1) == 1;
    *major = mn_major && may_be_mn_major && gemm_format_of(in->gemm)->math == MATH_16_BIT ? MAJOR_MN : MAJOR_K;
    return read_strides(in, slot, batched, *major == MAJOR_K, strides);
}

static dg_status read_scale(const operands *in, int slot) {
    const bool is_a = slot == GEMM_A_SCALE, batched = is_a ? in->a_batched : in->b_batched;
    TRY(gemm_read_scales(in->gemm, slot, names[slot], in->tensors[slot], is_a ? in->a_block : in->b_block, batched));
    return batched && tensor_present(in->tensors[slot]) ? expect_batches(in, slot) : DG_OK;
}

static dg_status read_scales(const operands *in) {
    gemm_problem *gemm = in->gemm;
    TRY(read_scale(in, GEMM_A_SCALE));
    if (!in->weights)
        TRY(read_scale(in, GEMM_B_SCALE));
    if (gemm_format_of(gemm)->dense == &quant_dense_op) {
        gemm->weights = gemm_weights_value(&gemm->b_format);
        gemm->a_scales = gemm_a_scales_value(&gemm->a_format, &gemm->b_format);
    }
    return DG_OK;
}

/* Finds the operands' format. Each tensor must have one of the types that this kind of call serves. */
static dg_status read_types(const operands *in, int a_ndim, int b_ndim) {
    const dg_tensor *a = in->tensors[GEMM_A], *b = in->tensors[GEMM_B];
    uint32_t a_types = 0, b_types = 0;
    for (const gemm_format *format = gemm_formats; format->name; format++)
        a_types |= format->kinds >> in->gemm->kind & 1 ? format->a_types : 0;
    TRY(tensor_expect("a", a, a_types, a_ndim));
    for (const gemm_format *format = gemm_formats; format->name; format++)
        b_types |= format->kinds >> in->gemm->kind & format->a_types >> a->dtype & 1 ? format->b_types : 0;
    TRY(tensor_expect("b", b, b_types, b_ndim));
    in->gemm->a_format.type = a->dtype;
    in->gemm->b_format.type = b->dtype;
    if (gemm_format_of(in->gemm)->in_panels)
        return FAIL(DG_UNSUPPORTED, "a is %s and b is %s: such weights must first be packed, with dg_pack_weights",
                    dtype_name(a->dtype), dtype_name(b->dtype));
    return DG_OK;
}

/* A bias has one row for all, or one for each batch or group that has results of its own. */
static dg_status read_epilogue(const operands *in, const dg_epilogue *epilogue, uint32_t flags) {
    gemm_problem *gemm = in->gemm;
    if (!(flags & DG_GEMM_ALPHA) && epilogue->alpha != 0)
        return FAIL(DG_INVALID, "epilogue.alpha = %g: needs DG_GEMM_ALPHA in flags", (double)epilogue->alpha);
    if (!gemm_activation_name(epilogue->activation))
        return FAIL(DG_UNSUPPORTED, "epilogue.activation = %d: must be one of the DG_ACTIVATION_ values",
                    epilogue->activation);
    gemm->alpha = flags & DG_GEMM_ALPHA ? epilogue->alpha : 1;
    gemm->activation = epilogue->activation;
    const dg_tensor *bias = &epilogue->bias;
    if (!tensor_present(bias))
        return DG_OK;
    const bool batched = bias->ndim == 2 && gemm->kind != GEMM_DENSE && gemm->kind != GEMM_BATCH_REDUCE;
    TRY(tensor_expect(names[GEMM_BIAS], bias, FLOAT_TYPES, 1 + batched));
    if (batched)
        TRY(expect_batches(in, GEMM_BIAS));
    TRY(tensor_expect_extent(names[GEMM_BIAS], bias, batched, gemm->n, "N"));
    gemm->bias_type = bias->dtype;
    gemm->bias = (matrix_strides){tensor_stride(bias, batched, 0), batched ? tensor_stride(bias, 0, 0) : 0};
    return DG_OK;
}

static dg_status read_output(const operands *in, int slot, uint32_t dtypes, matrix_strides *strides) {
    const gemm_problem *gemm = in->gemm;
    TRY(tensor_expect(names[slot], in->tensors[slot], dtypes, in->d_batched + 2));
    TRY(expect_shape(in, slot, in->d_batched, gemm->m, "M", gemm_output_columns(gemm),
                     gemm->head_mid ? "N and the head gaps" : "N"));
    return read_strides(in, slot, in->d_batched, 1, strides);
}

static dg_status read_outputs(const operands *in, uint32_t dtypes) {
    gemm_problem *gemm = in->gemm;
    /* Before D's strides, which a bad N also spoils. */
    if (gemm->n % GEMM_ALIGNED_N != 0 && !gemm_takes_any_size(gemm))
        return FAIL(DG_UNSUPPORTED, "N = %" PRId64 ": must be a multiple of 8", gemm->n);
    TRY(read_output(in, GEMM_D, dtypes, &gemm->d));
    TRY(tensor_expect_no_overlap("d", in->tensors[GEMM_D]));
    gemm->out = in->tensors[GEMM_D]->dtype;
    gemm->has_c = tensor_present(in->tensors[GEMM_C]);
    return gemm->has_c ? read_output(in, GEMM_C, DTYPE_BIT(gemm->out), &gemm->c) : DG_OK;
}

/* Sets the types, N, K, the batches and B's strides. */
static dg_status read_plain_b(const operands *in) {
    gemm_problem *gemm = in->gemm;
    const dg_tensor *b = in->tensors[GEMM_B];
    TRY(read_types(in, in->a_batched + 2, in->b_batched + 2));
    gemm->batches = in->b_batched ? b->shape[0] : 1;
    gemm->k = gemm->packed_k = in->tensors[GEMM_A]->shape[in->a_batched + 1];
    gemm->n = b->shape[in->b_batched];
    /* Before B's shape, which cannot hold half a byte. */
    const int codes = values_per_element(b->dtype), k_multiple = gemm_format_of(gemm)->k_multiple;
    if (codes > 1 && gemm->k % k_multiple != 0)
        return FAIL(DG_UNSUPPORTED,
                    "K = %" PRId64 ": must be a multiple of %d, unless the weights are packed with dg_pack_weights",
                    gemm->k, k_multiple);
    TRY(expect_shape(in, GEMM_B, in->b_batched, gemm->n, "N", gemm->k / codes,
                     codes > 1 ? "K / 2, from a" : "K, from a"));
    return read_operand(in, GEMM_B, in->b_batched, gemm->kind != GEMM_BATCH_REDUCE, &gemm->b_major, &gemm->b);
}

static dg_status read_packed_b(const operands *in) {
    TRY(expect_absent(in, GEMM_B, DG_INVALID, "weights is given"));
    TRY(expect_absent(in, GEMM_B_SCALE, DG_INVALID, "weights is given"));
    if (in->b_block.rows != 0 || in->b_block.k != 0)
        return FAIL(DG_INVALID, "b_block = {%d, %d}: must be zeros, as weights is given", in->b_block.rows,
                    in->b_block.k);
    return gemm_read_weights(in->gemm, in->weights, in->tensors[GEMM_A]);
}

/* A [M, K] and B [N, K], their scales, C and D. */
static dg_status read_matrices(const operands *in) {
    gemm_problem *gemm = in->gemm;
    TRY(in->weights ? read_packed_b(in) : read_plain_b(in));
    gemm->m = in->tensors[GEMM_A]->shape[in->a_batched];
    TRY(expect_shape(in, GEMM_A, in->a_batched, gemm->m, "M", gemm->k, "K, from weights"));
    const bool may_be_m_major = gemm->kind != GEMM_BATCH_REDUCE && !gemm_groups_rows(gemm);
    TRY(read_operand(in, GEMM_A, in->a_batched, may_be_m_major, &gemm->a_major, &gemm->a));
    TRY(read_scales(in));
    return read_outputs(in, FLOAT_TYPES);
}

static dg_status read_addresses(const operands *in, bool check, op_call *call) {
    if (tensor_empty(in->tensors[GEMM_D]))
        return DG_OK;
    for (int slot = 0; slot < GEMM_ARGUMENTS; slot++) {
        const dg_tensor *tensor = in->tensors[slot];
        if (!tensor || tensor->dtype == DG_NONE || tensor_empty(tensor))
            continue;
        if (check)
            TRY(tensor_expect_address(names[slot], tensor, alignment_of(in, slot)));
        call->addresses[slot] = tensor->data;
    }
    return in->weights ? gemm_take_weights(in->weights, check, call) : DG_OK;
}

static dg_status describe_product(const dg_gemm_args *args, gemm_kind kind, bool check_addresses, op_call *call) {
    gemm_problem *gemm = (gemm_problem *)&call->problem;
    const operands in = {
        {&args->a, &args->a_scale, &args->b, &args->b_scale, &args->c, &args->d, NULL, &args->epilogue.bias},
        gemm_given_weights(&args->weights),
        args->a_block,
        args->b_block,
        .a_batched = kind != GEMM_DENSE,
        .b_batched = kind != GEMM_DENSE,
        .d_batched = kind == GEMM_BATCHED,
        .gemm = gemm};
    TRY(expect_known_options(args->flags, DG_GEMM_ALPHA | (kind == GEMM_DENSE ? DG_GEMM_CONSTANT_WEIGHTS : 0),
                             args->reserved));
    gemm->b_is_constant = (args->flags & DG_GEMM_CONSTANT_WEIGHTS) != 0;
    const int32_t any_head = args->head_left | args->head_mid | args->head_right;
    if (any_head < 0 || (any_head && kind != GEMM_DENSE))
        return FAIL(any_head < 0 ? DG_INVALID : DG_UNSUPPORTED, "head_left, head_mid, head_right = %d, %d, %d: %s",
                    args->head_left, args->head_mid, args->head_right,
                    any_head < 0 ? "must not be negative" : "only dg_gemm writes head gaps");
    gemm->kind = kind;
    gemm->head_left = args->head_left;
    gemm->head_mid = args->head_mid;
    gemm->head_right = args->head_right;
    TRY(read_matrices(&in));
    TRY(read_epilogue(&in, &args->epilogue, args->flags));
    return read_addresses(&in, check_addresses, call);
}

static dg_status describe_dense(const void *args, bool check_addresses, op_call *call) {
    TRY(describe_product(args, GEMM_DENSE, check_addresses, call));
    call->op = gemm_format_of(as_gemm(&call->problem))->dense;
    return DG_OK;
}

static dg_status describe_batch_reduce(const void *args, bool check_addresses, op_call *call) {
    call->op = &bmk_bnk_mn_op;
    return describe_product(args, GEMM_BATCH_REDUCE, check_addresses, call);
}

static dg_status describe_batched(const void *args, bool check_addresses, op_call *call) {
    TRY(describe_product(args, GEMM_BATCHED, check_addresses, call));
    gemm_problem *gemm = (gemm_problem *)&call->problem;
    call->op = gemm->a_major == MAJOR_K && gemm->b_major == MAJOR_MN ? &bhd_hdr_bhr_op : &bhr_hdr_bhd_op;
    /* That operator has fields for the blocks whatever its type, and they keep their defaults. */
    if (call->op == &bhr_hdr_bhd_op && gemm->a_format.scale_type == DG_NONE)
        gemm->a_format.scale_block = SCALE_1X128, gemm->b_format.scale_block = SCALE_128X128;
    return DG_OK;
}

static dg_status read_row_groups(const operands *in, const dg_grouped_gemm_args *args) {
    gemm_problem *gemm = in->gemm;
    TRY(expect_absent(in, GEMM_C, DG_UNSUPPORTED, "only groups along K add C"));
    TRY(read_matrices(in));
    if (args->expected_m < 0)
        return FAIL(DG_INVALID, "expected_m = %d: must not be negative", args->expected_m);
    const bool masked = gemm->kind == GEMM_MASKED;
    const int64_t guess = masked ? gemm->m : ceil_div(gemm->m, max64(gemm->batches, 1));
    gemm->group_rows = args->expected_m ? min64(args->expected_m, gemm->m) : guess;
    if (!masked) {
        gemm->layout = args->grouping;
        gemm->alignment = args->alignment ? args->alignment : GEMM_DEFAULT_ALIGNMENT;
        gemm->keep_padding = (args->flags & DG_GROUPED_KEEP_PADDING) != 0;
        gemm->zero_all_padding = (args->flags & DG_GROUPED_ZERO_ALL_PADDING) != 0;
    }
    return DG_OK;
}

/* E4M3 operands of groups along K. Only the GPU knows how many columns of scales their sizes need. */
static dg_status read_flat_operands(const operands *in) {
    gemm_problem *gemm = in->gemm;
    const dg_tensor *a = in->tensors[GEMM_A], *b = in->tensors[GEMM_B], *a_scale = in->tensors[GEMM_A_SCALE];
    gemm->k = gemm->m > 0 ? a->shape[0] / gemm->m : b->shape[0] / max64(gemm->n, 1);
    if (a->shape[0] != gemm->m * gemm->k)
        return FAIL(DG_INVALID, "a.shape[0] = %" PRId64 ": must be a multiple of %" PRId64 " (M, from d)", a->shape[0],
                    gemm->m);
    if (gemm->k > TENSOR_MAX_EXTENT)
        return FAIL(DG_UNSUPPORTED, "K = %" PRId64 ": may be at most 2^30", gemm->k);
    TRY(tensor_expect_extent("b", b, 0, gemm->n * gemm->k, "N, from d, times K, from a"));
    TRY(tensor_expect_strides("a", a, 0, 1));
    TRY(tensor_expect_strides("b", b, 0, 1));
    gemm->a = gemm->b = (matrix_strides){round_up(gemm->k, TMA_ALIGNMENT), TMA_ALIGNMENT};

    TRY(tensor_expect("a_scale", a_scale, DTYPE_BIT(DG_FP32), 2));
    gemm->scale_blocks = a_scale->shape[1];
    if (gemm->scale_blocks < ceil_div(gemm->k, GEMM_SCALE_BLOCK))
        return FAIL(DG_INVALID,
                    "a_scale.shape[1] = %" PRId64 ": must be at least %" PRId64 " (ceil(size / 128) for each group)",
                    gemm->scale_blocks, ceil_div(gemm->k, GEMM_SCALE_BLOCK));
    return DG_OK;
}

static dg_status read_k_groups(const operands *in) {
    gemm_problem *gemm = in->gemm;
    const dg_tensor *a = in->tensors[GEMM_A], *d = in->tensors[GEMM_D];
    const bool flat = a->dtype == DG_E4M3;
    if (in->weights)
        return FAIL(DG_UNSUPPORTED, "weights is given: groups along K take only plain tensors");
    TRY(read_types(in, flat ? 1 : 2, flat ? 1 : 2));
    TRY(tensor_expect("d", d, DTYPE_BIT(DG_FP32), 3));
    gemm->batches = d->shape[0];
    gemm->m = d->shape[1];
    gemm->n = d->shape[2];
    if (flat) {
        TRY(read_flat_operands(in));
    } else {
        gemm->k = a->shape[0];
        gemm->a_major = gemm->b_major = MAJOR_MN;
        TRY(expect_shape(in, GEMM_A, false, gemm->k, "K", gemm->m, "M, from d"));
        TRY(expect_shape(in, GEMM_B, false, gemm->k, "K, from a", gemm->n, "N, from d"));
        TRY(read_strides(in, GEMM_A, false, 1, &gemm->a));
        TRY(read_strides(in, GEMM_B, false, 1, &gemm->b));
    }
    gemm->packed_k = gemm->k;
    TRY(read_scales(in));
    return read_outputs(in, DTYPE_BIT(DG_FP32));
}

/* With no groups every row is padding. A product of no K writes those zeros, whatever the ids, and reads no operand. */
static void keep_only_zeroing(op_call *call) {
    gemm_problem *gemm = (gemm_problem *)&call->problem;
    const operand_format plain = {.type = gemm->out == DG_FP16 ? DG_FP16 : DG_BF16};
    *gemm = (gemm_problem){.kind = GEMM_CONTIGUOUS,
                           .m = gemm->m,
                           .n = gemm->n,
                           .batches = 1,
                           .group_rows = gemm->m,
                           .a_format = plain,
                           .b_format = plain,
                           .out = gemm->out,
                           .alpha = 1,
                           .layout = gemm->layout,
                           .alignment = gemm->alignment,
                           .zero_all_padding = true,
                           .d = gemm->d};
    call->op = gemm_format_of(gemm)->contiguous;
}

static dg_status describe_grouped(const void *untyped, bool check_addresses, op_call *call) {
    const dg_grouped_gemm_args *args = untyped;
    const int32_t grouping = args->grouping;
    const bool masked = grouping == DG_GROUP_MASKED, along_k = grouping == DG_GROUP_ALONG_K;
    gemm_problem *gemm = (gemm_problem *)&call->problem;
    const operands in = {
        {&args->a, &args->a_scale, &args->b, &args->b_scale, &args->c, &args->d, &args->layout, &args->epilogue.bias},
        gemm_given_weights(&args->weights),
        args->a_block,
        args->b_block,
        .a_batched = masked,
        .b_batched = !along_k,
        .d_batched = masked || along_k,
        .gemm = gemm};
    TRY(expect_known_options(args->flags, DG_GEMM_ALPHA | DG_GROUPED_KEEP_PADDING | DG_GROUPED_ZERO_ALL_PADDING,
                             args->reserved));
    if (grouping < DG_GROUP_BY_IDS || grouping > DG_GROUP_ALONG_K)
        return FAIL(DG_INVALID, "grouping = %d: must be one of the DG_GROUP_ values, 0 to 4", grouping);
    if (args->flags & DG_GROUPED_ZERO_ALL_PADDING &&
        (grouping != DG_GROUP_BY_IDS || args->flags & DG_GROUPED_KEEP_PADDING))
        return FAIL(DG_INVALID,
                    "flags = 0x%x, grouping = %d: all padding is zeroed only with ids, and if it is not kept",
                    args->flags, grouping);
    gemm->kind = along_k ? GEMM_ALONG_K : masked ? GEMM_MASKED : GEMM_CONTIGUOUS;
    TRY(along_k ? read_k_groups(&in) : read_row_groups(&in, args));
    TRY(read_epilogue(&in, &args->epilogue, args->flags));

    TRY(tensor_expect("layout", &args->layout, DTYPE_BIT(DG_INT32), 1));
    if (grouping == DG_GROUP_BY_IDS)
        TRY(tensor_expect_extent("layout", &args->layout, 0, gemm->m, "M"));
    else if (grouping == DG_GROUP_BY_OFFSETS)
        TRY(tensor_expect_extent("layout", &args->layout, 0, gemm->batches + 1, "G + 1"));
    else
        TRY(tensor_expect_extent("layout", &args->layout, 0, gemm->batches, "G"));
    TRY(tensor_expect_strides("layout", &args->layout, 0, 1));

    const gemm_format *format = gemm_format_of(gemm);
    if (along_k)
        call->op = format->math == MATH_FP8 ? &fp8_k_grouped_op : &bf16_k_grouped_op;
    else
        call->op = masked ? format->masked : format->contiguous;
    TRY(read_addresses(&in, check_addresses, call));
    if (gemm->zero_all_padding && gemm->batches == 0)
        keep_only_zeroing(call);
    return DG_OK;
}

const op_function gemm_function = {DG_FN_GEMM, "dg_gemm",      sizeof(dg_gemm_args),
                                   names,      describe_dense, SIZE_THROUGH(dg_gemm_args, reserved)};
const op_function batch_reduce_gemm_function = {DG_FN_BATCH_REDUCE_GEMM, "dg_batch_reduce_gemm",
                                                sizeof(dg_gemm_args),    names,
                                                describe_batch_reduce,   SIZE_THROUGH(dg_gemm_args, reserved)};
const op_function batched_gemm_function = {DG_FN_BATCHED_GEMM,   "dg_batched_gemm",
                                           sizeof(dg_gemm_args), names,
                                           describe_batched,     SIZE_THROUGH(dg_gemm_args, reserved)};
const op_function grouped_gemm_function = {DG_FN_GROUPED_GEMM,
                                           "dg_grouped_gemm",
                                           sizeof(dg_grouped_gemm_args),
                                           names,
                                           describe_grouped,
                                           SIZE_THROUGH(dg_grouped_gemm_args, reserved)};
