/* The layouts and values of a GEMM trial's tensors. */
#include "base/arith.h"
#include "harness/gemm/state.h"
#include "ops/gemm/sizes.h"
#include "ops/tensor.h"

#include <math.h>

enum { ALIGN_BYTES = 16, SEED_STEP = 1 << 24 };
#define TENSOR_SCALE 0.01F

typedef struct {
    bool transposed;  /* Rows have stride 1. */
    bool interleaved; /* As in [b, h, r] seen as [h, b, r]: a row of every matrix comes before the next row. */
    bool unaligned;   /* Lines need not start at multiples of 16 bytes. */
} arrangement;

static void allocate(op_trial *trial, int slot, int64_t dtype, int64_t matrices, int64_t rows, int64_t columns,
                     arrangement how) {
    gemm_trial *state = trial->state;
    const int element_bytes = dtype_bytes(dtype);
    const int64_t unit = how.unaligned ? 1 : ALIGN_BYTES / element_bytes;
    /* Each tensor has its own gap, so that mixing up two strides shows. */
    const int64_t gap = state->variation.strided ? (1 + slot) * unit : 0;
    const int along = how.transposed ? 1 : 2, across = 3 - along;

    dg_tensor view = {.dtype = (int32_t)dtype, .ndim = 3, .shape = {matrices, rows, columns}};
    const int64_t line = round_up(view.shape[along], unit) + gap;
    if ((double)matrices * (double)line * (double)view.shape[across] > (double)TENSOR_MAX_SPAN) {
        gpu_note(trial->gpu, FAIL(DG_OUT_OF_MEMORY, "a tensor of %lld x %lld x %lld elements fits on no GPU",
                                  (long long)matrices, (long long)rows, (long long)columns));
        return;
    }
    view.stride[along] = 1;
    view.stride[across] = how.interleaved ? matrices * line + gap : line;
    view.stride[0] = how.interleaved ? line : view.shape[across] * line + gap;

    gemm_tensor *tensor = &state->tensors[slot];
    *tensor = (gemm_tensor){.view = view};
    if (tensor_empty(&view))
        return;
    const int64_t last = (matrices - 1) * view.stride[0] + (rows - 1) * view.stride[1] + (columns - 1) * view.stride[2];
    const bool starts_anywhere = how.unaligned && (slot == GEMM_A || slot == GEMM_C || slot == GEMM_D);
    const size_t lead_bytes = !state->variation.strided ? 0 : starts_anywhere ? (size_t)element_bytes : ALIGN_BYTES;
    tensor->buffer.bytes = lead_bytes + (size_t)(last + 1) * (size_t)element_bytes;
    tensor->buffer.start = gpu_alloc(trial->gpu, tensor->buffer.bytes);
    if (tensor->buffer.start)
        tensor->view.data = tensor->buffer.start + lead_bytes;
}

static void allocate_operand(op_trial *trial, int slot, int64_t matrices, int64_t rows, arrangement how) {
    const gemm_problem *problem = &((gemm_trial *)trial->state)->problem;
    const int64_t type = gemm_operand(problem, slot)->type;
    if (gemm_has_flat_operands(problem))
        allocate(trial, slot, type, 1, 1, rows * problem->k, (arrangement){0});
    else
        allocate(trial, slot, type, matrices, rows, ceil_div(problem->k, values_per_element(type)), how);
}

/* C's buffer is then the twin of D's, gaps included, so that one copy restores D. */
static void allocate_c_like_d(op_trial *trial) {
    gemm_trial *state = trial->state;
    const gemm_tensor *d = &state->tensors[GEMM_D];
    gemm_tensor *c = &state->tensors[GEMM_C];
    *c = *d;
    c->buffer.start = d->buffer.start ? gpu_alloc(trial->gpu, d->buffer.bytes) : NULL;
    if (c->buffer.start)
        c->view.data = c->buffer.start + ((char *)d->view.data - d->buffer.start);
}

static bool has_exponents(const operand_format *format) {
    return format->scale_type == DG_UE8M0 || format->scale_type == DG_UE8M0X4;
}

static bool has_tensor_scale(const operand_format *format) {
    return format->scale_type == DG_E4M3;
}

/* Scales that give each row whole words usually lie column by column, and the others row by row. */
static void allocate_scales(op_trial *trial, int slot, int64_t matrices, int64_t rows) {
    const gemm_problem *problem = &((gemm_trial *)trial->state)->problem;
    const gemm_variation *vary = &((gemm_trial *)trial->state)->variation;
    const bool is_a = slot == GEMM_A_SCALE;
    operand_format format = *gemm_operand(problem, slot);
    if (format.scale_type == DG_NONE)
        return;
    const bool for_each_row = block_rows(format.scale_block) == 1;
    const bool column_major =
        (for_each_row && dtype_bytes(format.scale_type) == 4) != (is_a ? vary->flip_a_scale : vary->flip_b_scale);
    const int stored_as = is_a ? vary->a_scale_type : vary->b_scale_type;
    if (stored_as && has_exponents(&format))
        format.scale_type = stored_as;
    const int64_t height = scale_rows_of(&format, rows);
    const int64_t width = problem->kind == GEMM_ALONG_K ? problem->scale_blocks : scale_columns_of(&format, problem->k);
    const arrangement how = {.transposed = column_major, .unaligned = !column_major || !for_each_row};
    allocate(trial, slot, format.scale_type, matrices, height, width, how);
    if (format.has_zero_point)
        allocate(trial, TRIAL_ZERO_POINTS, DG_UINT8, matrices, height, width, how);
    if (has_tensor_scale(&format))
        allocate(trial, TRIAL_TENSOR_SCALE, DG_FP32, matrices, 1, 1, (arrangement){.unaligned = true});
}

/* As columns of one element, so that a gap follows each. */
static void allocate_bias(op_trial *trial) {
    const gemm_trial *state = trial->state;
    const gemm_problem *problem = &state->problem;
    if (problem->bias_type != DG_NONE)
        allocate(trial, GEMM_BIAS, problem->bias_type, state->variation.shared_bias ? 1 : problem->batches, 1,
                 problem->n, (arrangement){.transposed = true, .unaligned = true});
}

void gemm_allocate(op_trial *trial) {
    const gemm_trial *state = trial->state;
    const gemm_problem *problem = &state->problem;
    const int64_t kind = problem->kind, m = problem->m, n = problem->n;
    const bool batched = kind == GEMM_BATCHED, along_k = kind == GEMM_ALONG_K;
    const int64_t b_count = kind == GEMM_DENSE || along_k ? 1 : problem->batches;
    const int64_t a_count = kind == GEMM_CONTIGUOUS ? 1 : b_count;
    const int64_t d_count = batched || along_k || kind == GEMM_MASKED ? problem->batches : 1;

    const bool a_transposed = problem->a_major == MAJOR_MN;
    allocate_operand(trial, GEMM_A, a_count, m,
                     (arrangement){.transposed = a_transposed,
                                   .interleaved = batched && !a_transposed,
                                   .unaligned = gemm_copies_a(problem)});
    allocate_operand(trial, GEMM_B, b_count, n, (arrangement){.transposed = problem->b_major == MAJOR_MN});
    allocate_scales(trial, GEMM_A_SCALE, a_count, m);
    allocate_scales(trial, GEMM_B_SCALE, b_count, n);
    allocate_bias(trial);

    const arrangement output = {.interleaved = batched, .unaligned = gemm_has_unaligned_output(problem)};
    allocate(trial, GEMM_D, problem->out, d_count, m, gemm_output_columns(problem), output);
    if (state->c_is_d)
        allocate_c_like_d(trial);
    else if (problem->has_c)
        allocate(trial, GEMM_C, problem->out, d_count, m, gemm_output_columns(problem), output);
    if (gemm_has_layout(problem))
        allocate(trial, GEMM_LAYOUT, DG_INT32, 1, 1, gemm_layout_length(problem), (arrangement){0});
}

void *tensor_element(const dg_tensor *view, int64_t matrix, int64_t row, int64_t column) {
    const int64_t offset = matrix * view->stride[0] + row * view->stride[1] + column * view->stride[2];
    return view->data ? (char *)view->data + offset * dtype_bytes(view->dtype) : NULL;
}

/* At most `count` indices of one dimension. */
static dg_tensor narrow(dg_tensor view, int dim, int64_t first, int64_t count) {
    int64_t corner[3] = {0};
    corner[dim] = max64(first, 0);
    view.shape[dim] = max64(0, min64(count, view.shape[dim] - corner[dim]));
    view.data = tensor_element(&view, corner[0], corner[1], corner[2]);
    return view;
}

/* Elements use most of their type's range. */
static float deviation_of(int64_t type) {
    return type == DG_E4M3 ? 128 : type == DG_UINT4X2 ? 4 : values_per_element(type) == 2 ? 2.5F : 1;
}

/* Scales undo that deviation, so that every format has values of about 1. */
static fill_values scale_values(const operand_format *format, int spread) {
    const float deviation = deviation_of(format->type) * (has_tensor_scale(format) ? TENSOR_SCALE : 1),
                binades = spread ? (float)spread : 2;
    if (has_exponents(format))
        return (fill_values){FILL_POWER_OF_TWO, binades + 1, 1 - floorf(log2f(deviation)) - binades};
    return (fill_values){FILL_UNIFORM, 1 / deviation, 0.5F / deviation};
}

/* C and the bias are about as large as what they are added to, so that neither hides the other. */
static fill_values values_for(const gemm_trial *state, int slot) {
    const gemm_problem *problem = &state->problem;
    const int normal = state->variation.values == VALUES_POSITIVE ? FILL_POSITIVE_NORMAL : FILL_NORMAL;
    if (slot == GEMM_C || slot == GEMM_BIAS)
        return (fill_values){normal,
                             (float)(sqrt((double)max64(problem->k, 1)) * (problem->alpha ? fabs(problem->alpha) : 1))};
    if (slot == GEMM_A || slot == GEMM_B)
        return (fill_values){normal, deviation_of(gemm_operand(problem, slot)->type)};
    if (slot == TRIAL_ZERO_POINTS)
        return (fill_values){FILL_UNIFORM, 16};
    if (slot == TRIAL_TENSOR_SCALE)
        return (fill_values){FILL_UNIFORM, TENSOR_SCALE, TENSOR_SCALE / 2};
    return scale_values(gemm_operand(problem, slot), slot == GEMM_B_SCALE ? state->variation.b_scale_spread : 0);
}

static void fill_input(op_trial *trial, int slot, dg_tensor view, int64_t part) {
    if (!view.data)
        return;
    const gemm_trial *state = trial->state;
    fill_values values = values_for(state, slot);
    values.seed = (trial->options.seed * GEMM_ARGUMENTS + (uint64_t)slot) * SEED_STEP + (uint64_t)part;
    gpu_fill(trial->gpu, &view, values);
    if (state->variation.values != VALUES_WITH_ZEROS || slot > GEMM_B_SCALE)
        return;

    const dg_tensor zeroed = slot == GEMM_A         ? narrow(view, 1, 0, 1)
                             : slot == GEMM_A_SCALE ? narrow(view, 1, view.shape[1] - 1, 1)
                             : slot == GEMM_B       ? narrow(view, 2, 0, GEMM_SCALE_BLOCK)
                                                    : narrow(view, 2, view.shape[2] - 1, 1);
    if (slot == GEMM_A_SCALE && has_exponents(&state->problem.a_format))
        return; /* The least scale would leave only subnormal results. */
    gpu_fill(trial->gpu, &zeroed, (fill_values){.kind = FILL_UNIFORM});
}

void gemm_fill_fixed_inputs(op_trial *trial) {
    const gemm_trial *state = trial->state;
    for (int slot = 0; slot < TRIAL_GROUP_INDEX; ++slot)
        if (slot != GEMM_D && slot != GEMM_LAYOUT)
            fill_input(trial, slot, state->tensors[slot].view, 0);
}

static void refill_used(op_trial *trial, int slot) {
    const gemm_trial *state = trial->state;
    const gemm_tensor *tensor = &state->tensors[slot];
    if (!tensor->view.data)
        return;
    if (state->variation.finite_padding || state->undefined)
        fill_input(trial, slot, tensor->view, 0);
    else
        gpu_set_bytes(trial->gpu, tensor->buffer.start, POISON_BYTE, tensor->buffer.bytes);
    for (int64_t i = 0; i < state->part_count; ++i) {
        const gemm_part *part = &state->parts[i];
        dg_tensor used = narrow(tensor->view, 0, part->a_matrix, 1);
        if (state->problem.kind != GEMM_ALONG_K) {
            if (slot == GEMM_A || block_rows(state->problem.a_format.scale_block) != WHOLE)
                used = narrow(used, 1, part->first_row, part->rows);
        } else if (slot == GEMM_A_SCALE || slot == GEMM_B_SCALE) {
            used = narrow(used, 2, part->first_scale, ceil_div(part->k, GEMM_SCALE_BLOCK));
        } else {
            /* A column is one k, or a byte of a flat array. */
            const int64_t columns_per_k = used.shape[2] / state->problem.k;
            used = narrow(used, 2, part->first_k * columns_per_k, part->k * columns_per_k);
        }
        fill_input(trial, slot, used, i + 1);
    }
}

void gemm_fill_grouped_inputs(op_trial *trial) {
    const gemm_trial *state = trial->state;
    const int last = state->problem.kind == GEMM_ALONG_K ? GEMM_B_SCALE : GEMM_A_SCALE;
    for (int slot = GEMM_A; slot <= last; ++slot)
        refill_used(trial, slot);
}
