/* Judges D against a float64 product. docs/benchmarking.md explains the tolerances. */
#include "base/arith.h"
#include "harness/gemm/state.h"
#include "ops/gemm/maths.h"
#include "ops/tensor.h"

#include <math.h>

/* Past either, only a sample of the rows gets a reference. */
#define MAX_REFERENCE_PRODUCTS 6e10
#define MAX_REFERENCE_ELEMENTS 4e7

#define BF16_L2_LIMIT 2.5e-3
#define FINER_L2_LIMIT 1e-3 /* For FP16 and FP32. */
/* A few elements can be unlucky in their rounding, which then sets the limit together with this. */
#define L2_MARGIN_OVER_ROUNDING 8e-4

static int64_t choose_sample_step(const gemm_trial *state) {
    double products = 0, elements = 0;
    for (int64_t i = 0; i < state->part_count; ++i) {
        const double outputs = (double)state->parts[i].rows * (double)state->problem.n;
        products += outputs * (double)state->parts[i].k;
        elements += i == 0 || state->problem.kind != GEMM_BATCH_REDUCE ? outputs : 0;
    }
    /* Odd, so that the sample meets every place in a tile. */
    return (int64_t)ceil(fmax(products / MAX_REFERENCE_PRODUCTS, elements / MAX_REFERENCE_ELEMENTS)) | 1;
}

static int64_t sample_count(int64_t rows, int64_t step) {
    return rows > 0 ? ceil_div(rows - 1, step) + 1 : 0;
}

/* Along one side of a block of scales, which is 0 if there are none. */
static int values_in(int64_t side) {
    return side == WHOLE || side == 0 ? INT32_MAX : (int)side;
}

reference_operand gemm_reference_operand(const gemm_trial *state, int slot, const gemm_part *part) {
    const gemm_problem *problem = &state->problem;
    const bool is_a = slot == GEMM_A;
    const dg_tensor *values = &state->tensors[slot].view;
    const dg_tensor *scales = &state->tensors[is_a ? GEMM_A_SCALE : GEMM_B_SCALE].view;
    const int64_t matrix = is_a ? part->a_matrix : part->b_matrix, row = is_a ? part->first_row : 0;
    const int64_t block = gemm_operand(problem, slot)->scale_block;
    const int rows_per_scale = values_in(block_rows(block));
    reference_operand operand = {.data = tensor_element(values, matrix, row, part->first_k),
                                 .scale = tensor_element(scales, matrix, row / rows_per_scale, part->first_scale),
                                 .row_stride = values->stride[1],
                                 .k_stride = values->stride[2],
                                 .scale_row_stride = scales->stride[1],
                                 .scale_k_stride = scales->stride[2],
                                 .rows_per_scale = rows_per_scale,
                                 .k_per_scale = values_in(block_k(block)),
                                 .type = (int)element_type_of(values->dtype),
                                 .scale_type = (int)element_type_of(scales->dtype)};
    if (!is_a) {
        const dg_tensor *zero_points = &state->tensors[TRIAL_ZERO_POINTS].view;
        operand.zero_point = tensor_element(zero_points, matrix, 0, 0);
        operand.zero_row_stride = zero_points->stride[1];
        operand.zero_k_stride = zero_points->stride[2];
        operand.tensor_scale = tensor_element(&state->tensors[TRIAL_TENSOR_SCALE].view, matrix, 0, 0);
        operand.group_index = tensor_element(&state->tensors[TRIAL_GROUP_INDEX].view, matrix, 0, 0);
        if (gemm_format_of(problem)->math == MATH_DEQUANTIZE && scaled_in_loop(&problem->b_format))
            operand.rounded_to = (int)element_type_of((int)problem->a_format.type);
    }
    if (gemm_has_flat_operands(problem)) {
        operand.data = tensor_element(values, 0, 0, (is_a ? problem->m : problem->n) * part->first_k);
        operand.row_stride = part->k;
    }
    return operand;
}

typedef struct {
    reference_piece *pieces;
    output_span *spans;
    int64_t piece_count, span_count, samples;
} reference_lists;

static void list_parts(const gemm_trial *state, int64_t step, reference_lists *lists) {
    const gemm_problem *problem = &state->problem;
    const bool one_sum = problem->kind == GEMM_BATCH_REDUCE;
    if (one_sum) {
        lists->spans[lists->span_count++] = (output_span){.rows = problem->m, .kind = SPAN_PRODUCT};
        lists->samples = sample_count(problem->m, step);
    }
    for (int64_t matrix = 0; state->undefined && matrix < state->tensors[GEMM_D].view.shape[0]; ++matrix)
        lists->spans[lists->span_count++] = (output_span){.matrix = matrix, .rows = problem->m, .kind = SPAN_ANYTHING};

    for (const gemm_part *part = state->parts; part < state->parts + state->part_count; ++part) {
        if (part->zeroed_rows > 0)
            lists->spans[lists->span_count++] =
                (output_span){part->d_matrix, part->first_row + part->rows, part->zeroed_rows, 0, SPAN_ZEROS};
        if (part->rows == 0)
            continue;
        const int64_t first_sample = one_sum ? 0 : lists->samples;
        lists->pieces[lists->piece_count++] =
            (reference_piece){gemm_reference_operand(state, GEMM_A, part), gemm_reference_operand(state, GEMM_B, part),
                              part->rows, part->k, first_sample};
        if (one_sum)
            continue;
        const int64_t group = problem->kind == GEMM_ALONG_K ? part->d_matrix : part->b_matrix;
        lists->spans[lists->span_count++] =
            (output_span){part->d_matrix, part->first_row, part->rows, first_sample, SPAN_PRODUCT, (int)group};
        lists->samples += sample_count(part->rows, step);
    }
}

static void *alloc_copy_of(gpu_rig *gpu, const void *host, size_t bytes) {
    void *copy = gpu_alloc(gpu, bytes);
    gpu_upload(gpu, copy, host, bytes);
    return copy;
}

static void *alloc_zeroed(gpu_rig *gpu, size_t bytes) {
    void *zeroed = gpu_alloc(gpu, bytes);
    gpu_set_bytes(gpu, zeroed, 0, bytes);
    return zeroed;
}

static void set_tolerances(const gemm_problem *problem, compare_params *params) {
    const bool fp8 = problem->a_format.type == DG_E4M3;
    params->magnitude_share = fp8 ? 0x1p-10 : 0x1p-16;
    params->product_share = fp8 ? 0x1p-8 : 0x1p-11;
    params->result_share = problem->out == DG_BF16 ? 0x1p-8 : problem->out == DG_FP16 ? 0x1p-11 : 0x1p-23;
    params->least_error = problem->out == DG_FP16 ? 0x1p-25 : 0x1p-134;
}

static void compute_reference(gpu_rig *gpu, gemm_trial *state) {
    const gemm_problem *problem = &state->problem;
    const dg_tensor *c = &state->tensors[GEMM_C].view, *d = &state->tensors[GEMM_D].view;
    const dg_tensor *bias = &state->tensors[GEMM_BIAS].view;
    const int64_t step = choose_sample_step(state);
    const size_t max_spans = (size_t)(2 * state->part_count + d->shape[0] + 1);
    reference_lists lists = {.pieces = gpu_alloc_host(gpu, (size_t)state->part_count * sizeof *lists.pieces),
                             .spans = gpu_alloc_host(gpu, max_spans * sizeof *lists.spans)};
    if (!lists.pieces || !lists.spans)
        return;
    list_parts(state, step, &lists);
    int64_t tallest = 0, rows = 0;
    for (int64_t i = 0; i < lists.span_count; ++i) {
        tallest = max64(tallest, lists.spans[i].rows);
        rows += lists.spans[i].rows;
    }

    const size_t elements = (size_t)(lists.samples * problem->n);
    const reference_params product = {
        .pieces = alloc_copy_of(gpu, lists.pieces, (size_t)lists.piece_count * sizeof *lists.pieces),
        .piece_count = lists.piece_count,
        .n = problem->n,
        .sample_step = step,
        .product = alloc_zeroed(gpu, elements * sizeof(double)),
        .magnitude = alloc_zeroed(gpu, elements * sizeof(float))};
    gpu_launch(gpu, KERNEL_GEMM_REFERENCE, ceil_div(problem->n, REFERENCE_TILE),
               ceil_div(sample_count(tallest, step), REFERENCE_TILE), lists.piece_count, &product);

    gemm_reference *reference = &state->reference;
    if (!reference->d_copy)
        reference->d_copy = gpu_alloc(gpu, state->tensors[GEMM_D].buffer.bytes);
    if (!reference->d_copy)
        return;
    reference->params =
        (compare_params){.spans = alloc_copy_of(gpu, lists.spans, (size_t)lists.span_count * sizeof *lists.spans),
                         .span_count = lists.span_count,
                         .n = problem->n,
                         .sample_step = step,
                         .d = reference->d_copy + ((char *)d->data - state->tensors[GEMM_D].buffer.start),
                         .c = c->data,
                         .d_stride = {d->stride[0], d->stride[1]},
                         .c_stride = {c->stride[0], c->stride[1]},
                         .head_left = problem->head_left,
                         .head_mid = problem->head_mid,
                         .head_right = problem->head_right,
                         .product = product.product,
                         .magnitude = product.magnitude,
                         .bias = bias->data,
                         .bias_stride = {tensor_stride(bias, 0, 0), bias->stride[2]},
                         .alpha = (float)problem->alpha,
                         .result = gpu_alloc(gpu, sizeof(comparison)),
                         .type = (int)element_type_of((int)problem->out),
                         .c_was_in_d = state->c_is_d,
                         .bias_type = (int)element_type_of(bias->dtype),
                         .activation = (int)problem->activation};
    set_tolerances(problem, &reference->params);
    reference->tallest_span = tallest;
    reference->elements = rows * problem->n;
    reference->ready = true;
}

static void judge_values(const gemm_trial *state, const comparison *found, trial_verdict *result) {
    const gemm_problem *problem = &state->problem;
    const double norm = sqrt(found->squared_reference);
    result->error = norm > 0 ? sqrt(found->squared_error) / norm : 0;
    if (found->wrong)
        verdict_fail(result,
                     "%llu elements are off, within D[%u..%u][%u..%u][%u..%u]; D[%lld][%lld][%lld] is %.7g, not %.7g "
                     "+- %.2g; relative L2 error %.2e",
                     found->wrong, ~found->min_complement[0], found->max[0], ~found->min_complement[1], found->max[1],
                     ~found->min_complement[2], found->max[2], found->matrix, found->row, found->column, found->value,
                     found->expected, found->bound, result->error);
    const double rounding = norm > 0 ? sqrt(found->squared_rounding) / norm : 0;
    /* Products of one sign all lose bits the same way, for as long as their sum stays in the tensor cores. */
    const bool drifts = state->variation.values == VALUES_POSITIVE && gemm_sums_in_runs(problem);
    const double limit = fmax(problem->out == DG_BF16 ? BF16_L2_LIMIT : FINER_L2_LIMIT,
                              rounding + (drifts ? 4 : 1) * L2_MARGIN_OVER_ROUNDING);
    if (!(result->error <= limit))
        verdict_fail(result, "relative L2 error %.2e is over %.2e", result->error, limit);
}

/* The comparison set every element that it judged back, so whatever still differs was written by mistake. */
static void judge_the_rest(gpu_rig *gpu, const gemm_trial *state, trial_verdict *result) {
    const gemm_tensor *d = &state->tensors[GEMM_D];
    int64_t first_byte = 0;
    gpu_queue_comparison(gpu, state->reference.d_copy, state->c_is_d ? state->tensors[GEMM_C].buffer.start : NULL,
                         d->buffer.bytes);
    const int64_t changed = gpu_take_differences(gpu, &first_byte);
    if (changed == 0)
        return;
    const int64_t first = (first_byte - ((char *)d->view.data - d->buffer.start)) / dtype_bytes(d->view.dtype);
    verdict_fail(result,
                 "%lld bytes that must be left alone were written, the first at element %lld of D, whose strides are "
                 "%lld and %lld",
                 (long long)changed, (long long)first, (long long)d->view.stride[0], (long long)d->view.stride[1]);
}

void gemm_verify(op_trial *trial, trial_verdict *result) {
    gpu_rig *gpu = trial->gpu;
    gemm_trial *state = trial->state;
    const memory_range *d = &state->tensors[GEMM_D].buffer;
    if (!d->start)
        return;
    if (!state->reference.ready)
        compute_reference(gpu, state);
    if (!state->reference.ready)
        return;

    const compare_params *params = &state->reference.params;
    comparison found = {0};
    gpu_copy(gpu, state->reference.d_copy, d->start, d->bytes);
    gpu_set_bytes(gpu, params->result, 0, sizeof found);
    gpu_launch(gpu, KERNEL_GEMM_COMPARE,
               gpu_blocks_for(gpu, state->reference.tallest_span, params->n, params->span_count), params->span_count, 1,
               params);
    gpu_download(gpu, &found, params->result, sizeof found);
    if ((int64_t)found.judged != state->reference.elements)
        verdict_fail(result, "the check itself failed: it saw %.0f of %lld elements", found.judged,
                     (long long)state->reference.elements);
    judge_values(state, &found, result);
    judge_the_rest(gpu, state, result);
}
