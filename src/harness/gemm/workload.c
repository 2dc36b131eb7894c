/* One workload for every GEMM operator. */
#include "base/arith.h"
#include "harness/gemm/state.h"
#include "ops/gemm/describe_scales.h"
#include "ops/tensor.h"

static const char *const operators[] = {"fp8_dense",
                                        "fp8_wgrad",
                                        "bf16_dense",
                                        "bmk_bnk_mn",
                                        "bhr_hdr_bhd",
                                        "bhd_hdr_bhr",
                                        "fp8_contiguous",
                                        "bf16_contiguous",
                                        "fp8_masked",
                                        "bf16_masked",
                                        "fp8_k_grouped",
                                        "bf16_k_grouped",
                                        "fp4_dense",
                                        "fp4_contiguous",
                                        "fp4_masked",
                                        "quant_dense",
                                        "quant_contiguous",
                                        "quant_masked",
                                        NULL};

/* Of one matrix, with its scales. */
static double operand_bytes(const operand_format *format, int64_t rows, int64_t k) {
    const double scales =
        format->scale_type == DG_NONE ? 0 : (double)(scale_rows_of(format, rows) * scale_columns_of(format, k));
    return (double)rows * (double)row_bytes_of(format, k) +
           scales * (double)(dtype_bytes(format->scale_type) + format->has_zero_point);
}

static void count_work(op_trial *trial) {
    const gemm_trial *state = trial->state;
    const gemm_problem *problem = &state->problem;
    const double n = (double)problem->n;
    const double output_bytes = dtype_bytes(problem->out) * (problem->has_c ? 2 : 1);
    trial->bytes = trial->flops = 0;
    trial->computes_in_fp8 = problem->a_format.type == DG_E4M3;
    for (int64_t i = 0; i < state->part_count; ++i) {
        const gemm_part *part = &state->parts[i];
        const double rows = (double)part->rows;
        trial->flops += 2 * rows * n * (double)part->k;
        if (part->rows > 0)
            trial->bytes += operand_bytes(&problem->a_format, part->rows, part->k) +
                            operand_bytes(&problem->b_format, problem->n, part->k);
        trial->bytes += i == 0 || problem->kind != GEMM_BATCH_REDUCE ? rows * n * output_bytes : 0;
    }
}

static void find_parts(op_trial *trial, const int32_t *layout) {
    gemm_trial *state = trial->state;
    const int64_t count = gemm_find_parts(&state->problem, layout, state->parts);
    state->undefined = count < 0;
    state->part_count = max64(count, 0);
    state->reference.ready = false;
    count_work(trial);
}

void gemm_set_layout(op_trial *trial, const int32_t *layout) {
    const gemm_trial *state = trial->state;
    gpu_upload(trial->gpu, state->tensors[GEMM_LAYOUT].view.data, layout,
               (size_t)gemm_layout_length(&state->problem) * sizeof *layout);
    find_parts(trial, layout);
    gemm_fill_grouped_inputs(trial);
}

void gemm_set_group_sizes(op_trial *trial, const int32_t *sizes) {
    const gemm_problem *problem = &((gemm_trial *)trial->state)->problem;
    int32_t *layout = gpu_alloc_host(trial->gpu, (size_t)gemm_layout_length(problem) * sizeof *layout);
    if (!layout)
        return;
    gemm_write_layout(problem, sizes, layout);
    gemm_set_layout(trial, layout);
}

memory_range gemm_buffer_of(const op_trial *trial, int slot) {
    return ((const gemm_trial *)trial->state)->tensors[slot].buffer;
}

static dg_tensor without_first_dimension(dg_tensor view) {
    for (int dim = 0; dim < view.ndim; ++dim) {
        view.shape[dim] = view.shape[dim + 1];
        view.stride[dim] = view.stride[dim + 1];
    }
    --view.ndim;
    return view;
}

/* The tensor with the dimensions that the public function takes. */
static dg_tensor as_passed(const gemm_trial *state, int slot) {
    const int64_t kind = state->problem.kind;
    const dg_tensor view = state->tensors[slot == GEMM_C && state->c_is_d ? GEMM_D : slot].view;
    const bool is_b = slot == GEMM_B || slot == GEMM_B_SCALE, is_output = slot == GEMM_C || slot == GEMM_D;
    if (view.ndim == 0 || (is_b && gemm_packs_weights(&state->problem)))
        return (dg_tensor){0};
    const dg_tensor matrix = without_first_dimension(view);
    const bool is_operand = slot == GEMM_A || slot == GEMM_B;
    if (slot == GEMM_LAYOUT || (slot == GEMM_BIAS && state->variation.shared_bias) ||
        (is_operand && gemm_has_flat_operands(&state->problem)))
        return without_first_dimension(matrix);
    if (slot == GEMM_BIAS)
        return (dg_tensor){view.data, view.dtype, 2, {view.shape[0], view.shape[2]}, {view.stride[0], view.stride[2]}};
    if (kind == GEMM_ALONG_K && is_operand)
        return (dg_tensor){
            view.data, view.dtype, 2, {matrix.shape[1], matrix.shape[0]}, {matrix.stride[1], matrix.stride[0]}};
    const bool is_stack = kind == GEMM_BATCHED || kind == GEMM_MASKED || (kind == GEMM_BATCH_REDUCE && !is_output) ||
                          (kind == GEMM_CONTIGUOUS && is_b) || (kind == GEMM_ALONG_K && is_output);
    return is_stack ? view : matrix;
}

/* Stated, because the shapes of small scales fit several blocks, and the call's own kernel must run. */
static dg_scale_block block_of(const operand_format *format) {
    return format->scale_type == DG_NONE ? (dg_scale_block){0} : gemm_public_block(format->scale_block);
}

static void write_arguments(op_trial *trial) {
    gemm_trial *state = trial->state;
    const gemm_problem *problem = &state->problem;
    const bool has_alpha = problem->alpha != 1;
    const dg_epilogue epilogue = {as_passed(state, GEMM_BIAS), has_alpha ? (float)problem->alpha : 0,
                                  (int32_t)problem->activation};
    const dg_scale_block b_block = gemm_packs_weights(problem) ? (dg_scale_block){0} : block_of(&problem->b_format);
    if (gemm_has_layout(problem)) {
        const bool contiguous = problem->kind == GEMM_CONTIGUOUS;
        const int32_t other_grouping = problem->kind == GEMM_MASKED ? DG_GROUP_MASKED : DG_GROUP_ALONG_K;
        trial->function = DG_FN_GROUPED_GEMM;
        state->args.grouped = (dg_grouped_gemm_args){
            .size = sizeof(dg_grouped_gemm_args),
            .flags = (problem->keep_padding ? DG_GROUPED_KEEP_PADDING : 0U) |
                     (problem->zero_all_padding ? DG_GROUPED_ZERO_ALL_PADDING : 0U),
            .layout = as_passed(state, GEMM_LAYOUT),
            .grouping = contiguous ? (int32_t)problem->layout : other_grouping,
            .alignment = contiguous && problem->layout != DG_GROUP_BY_OFFSETS ? (int32_t)problem->alignment : 0,
            .expected_m = state->variation.no_expected_m ? 0 : (int32_t)problem->group_rows,
            .a_block = block_of(&problem->a_format),
            .b_block = b_block,
            .epilogue = epilogue,
            .weights = state->weights};
    } else {
        const dg_function stacked = problem->kind == GEMM_BATCHED ? DG_FN_BATCHED_GEMM : DG_FN_BATCH_REDUCE_GEMM;
        trial->function = problem->kind == GEMM_DENSE ? DG_FN_GEMM : stacked;
        state->args.plain = (dg_gemm_args){.size = sizeof(dg_gemm_args),
                                           .head_left = (int32_t)problem->head_left,
                                           .head_mid = (int32_t)problem->head_mid,
                                           .head_right = (int32_t)problem->head_right,
                                           .a_block = block_of(&problem->a_format),
                                           .b_block = b_block,
                                           .epilogue = epilogue,
                                           .weights = state->weights};
    }
    /* Both structs begin with these members. */
    dg_gemm_args *args = &state->args.plain;
    args->flags |= has_alpha ? DG_GEMM_ALPHA : 0U;
    args->a = as_passed(state, GEMM_A);
    args->a_scale = as_passed(state, GEMM_A_SCALE);
    args->b = as_passed(state, GEMM_B);
    args->b_scale = as_passed(state, GEMM_B_SCALE);
    args->c = as_passed(state, GEMM_C);
    args->d = as_passed(state, GEMM_D);
}

static void rotate(op_trial *trial, int slot, dg_tensor *argument) {
    gemm_trial *state = trial->state;
    const gemm_tensor *tensor = &state->tensors[slot];
    if (!tensor->view.data)
        return;
    const size_t bytes = tensor->buffer.bytes - (size_t)((char *)tensor->view.data - tensor->buffer.start);
    const int index = state->rotating_count++;
    state->rotating[index].address = &argument->data;
    (index == 0 ? trial_rotate : trial_rotate_along)(trial, tensor->view.data, bytes, state->rotating[index].copies);
}

static void reset(op_trial *trial) {
    const gemm_trial *state = trial->state;
    const memory_range *d = &state->tensors[GEMM_D].buffer;
    if (state->c_is_d)
        gpu_copy(trial->gpu, d->start, state->tensors[GEMM_C].buffer.start, d->bytes);
    else
        gpu_set_bytes(trial->gpu, d->start, POISON_BYTE, d->bytes);
}

static dg_status create(op_trial *trial) {
    gemm_trial *state = trial->state = gpu_alloc_host(trial->gpu, sizeof *state);
    if (!state)
        return gpu_finish(trial->gpu);
    const gemm_problem *problem = &state->problem;
    state->problem = *as_gemm(&trial->call.problem);
    gemm_fit_default_rows(&state->problem);
    if (trial->options.variation)
        state->variation = *(const gemm_variation *)trial->options.variation;
    state->variation.finite_padding |= trial->options.timed;
    state->variation.shared_bias |= problem->kind == GEMM_DENSE || problem->kind == GEMM_BATCH_REDUCE;
    state->problem.zero_all_padding = state->variation.zero_all_padding;
    state->c_is_d =
        problem->has_c && (state->variation.c == C_USUAL ? problem->out == DG_FP32 : state->variation.c == C_IS_D);

    /* No plain tensor of MXFP4 has such a K. */
    if (problem->b_format.type == DG_E2M1X2_PACKED && problem->k % gemm_format_of(problem)->k_multiple != 0)
        state->problem.weights = gemm_weights_value(&(operand_format){DG_E2M1X2, DG_UE8M0, SCALE_1X32});
    if (gemm_packs_weights(problem)) {
        state->problem.b_format = gemm_weights_format(problem->weights);
        state->problem.b_format.has_zero_point = as_gemm(&trial->call.problem)->b_format.has_zero_point;
    }

    gemm_allocate(trial);
    TRY(gpu_finish(trial->gpu));
    state->parts = gpu_alloc_host(trial->gpu, (size_t)gemm_max_parts(problem) * sizeof *state->parts);
    int32_t *sizes = gpu_alloc_host(trial->gpu, (size_t)problem->batches * sizeof *sizes);
    if (!state->parts || !sizes)
        return gpu_finish(trial->gpu);
    gemm_fill_fixed_inputs(trial);
    if (gemm_packs_weights(problem))
        gemm_pack_weights(trial);
    if (gemm_has_layout(problem)) {
        gemm_default_sizes(problem, sizes);
        gemm_set_group_sizes(trial, sizes);
    } else {
        find_parts(trial, NULL);
    }
    reset(trial);

    write_arguments(trial);
    if (gemm_packs_weights(problem)) {
        dg_weights *passed = gemm_has_layout(problem) ? &state->args.grouped.weights : &state->args.plain.weights;
        rotate(trial, TRIAL_PACKED, &passed->data);
        return DG_OK;
    }
    rotate(trial, GEMM_B, &state->args.plain.b);
    if (problem->kind == GEMM_BATCH_REDUCE)
        rotate(trial, GEMM_A, &state->args.plain.a);
    rotate(trial, GEMM_B_SCALE, &state->args.plain.b_scale);
    return DG_OK;
}

static const void *arguments(op_trial *trial, int copy) {
    gemm_trial *state = trial->state;
    for (int i = 0; i < state->rotating_count; ++i)
        *state->rotating[i].address = state->rotating[i].copies[copy];
    return &state->args;
}

const workload gemm_workload = {.operators = operators,
                                .bench_cases = gemm_bench_cases,
                                .check_cases = gemm_check_cases,
                                .create = create,
                                .arguments = arguments,
                                .reset = reset,
                                .verify = gemm_verify,
                                .peers = gemm_cublas_peers};
