/* Packs a trial's weights, which it has made as a checkpoint would hold them. */
#include "harness/gemm/state.h"
#include "ops/gemm/describe_scales.h"

/* Shuffles the columns of each matrix among its groups. */
static void draw_group_index(op_trial *trial) {
    gemm_trial *state = trial->state;
    const int64_t matrices = state->tensors[GEMM_B].view.shape[0], k = state->problem.k;
    const size_t bytes = (size_t)(matrices * k) * sizeof(int32_t);
    int32_t *all = gpu_alloc_host(trial->gpu, bytes);
    if (!all)
        return;
    uint64_t random = trial->options.seed;
    for (int32_t *groups = all; groups < all + matrices * k; groups += k)
        for (int64_t column = 0; column < k; column++) {
            const int64_t other = random_below(&random, column + 1);
            groups[column] = groups[other];
            groups[other] = (int32_t)(column / block_k(state->problem.b_format.scale_block));
        }
    state->tensors[TRIAL_GROUP_INDEX].view = PACKED_TENSOR(gpu_alloc(trial->gpu, bytes), DG_INT32, matrices, 1, k);
    gpu_upload(trial->gpu, state->tensors[TRIAL_GROUP_INDEX].view.data, all, bytes);
}

/* Keeps the dimensions whose bits are set in `dims`. */
static dg_tensor with_dimensions(const gemm_trial *state, int slot, unsigned dims) {
    const dg_tensor *view = &state->tensors[slot].view;
    dg_tensor kept = {view->data, view->dtype};
    for (int dim = 0; dim < view->ndim; dim++)
        if (dims >> dim & 1) {
            kept.shape[kept.ndim] = view->shape[dim];
            kept.stride[kept.ndim++] = view->stride[dim];
        }
    return kept;
}

void gemm_pack_weights(op_trial *trial) {
    enum { MATRICES = 1, ROWS = 2, COLUMNS = 4 };
    gemm_trial *state = trial->state;
    const gemm_problem *problem = &state->problem;
    const unsigned groups = gemm_groups_rows(problem) ? MATRICES : 0;
    if (problem->reordered)
        draw_group_index(trial);
    dg_pack_weights_args args = {.size = sizeof args,
                                 .parts = {{with_dimensions(state, GEMM_B, groups | ROWS | COLUMNS),
                                            with_dimensions(state, GEMM_B_SCALE, groups | ROWS | COLUMNS),
                                            with_dimensions(state, TRIAL_ZERO_POINTS, groups | ROWS | COLUMNS),
                                            with_dimensions(state, TRIAL_TENSOR_SCALE, MATRICES)}},
                                 .group_index = with_dimensions(state, TRIAL_GROUP_INDEX, groups | COLUMNS),
                                 .k = problem->k,
                                 .block = gemm_public_block(problem->b_format.scale_block),
                                 .activations = (int32_t)problem->a_format.type};
    uint64_t bytes = 0;
    if (!gpu_note(trial->gpu, dg_packed_format(&args, &state->weights.format, &bytes)))
        return;
    const int64_t matrices = state->tensors[GEMM_B].view.shape[0];
    gemm_tensor *packed = &state->tensors[TRIAL_PACKED];
    packed->buffer.bytes = (size_t)matrices * bytes;
    if (!packed->buffer.start)
        packed->buffer.start = gpu_alloc(trial->gpu, packed->buffer.bytes);
    packed->view = PACKED_TENSOR(packed->buffer.start, DG_UINT8, matrices, 1, (int64_t)bytes);
    state->weights.data = args.output = with_dimensions(state, TRIAL_PACKED, groups | COLUMNS);
    if (trial->gpu->status == DG_OK)
        gpu_note(trial->gpu, dg_pack_weights(trial->context, &args, &trial->queue));
}
