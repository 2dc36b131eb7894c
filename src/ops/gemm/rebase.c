#include "ops/gemm/rebase.h"

#include "base/arith.h"
#include "gemm/params.h"
#include "ops/tensor.h"

enum { THREADS = 128, BYTES_PER_THREAD = 16, ENOUGH_BLOCKS = 8192 };

static RebaseParams rebase_params(const gemm_problem *gemm) {
    const int64_t element = dtype_bytes(gemm->a_scale_type);
    return (RebaseParams){.a_row_stride = gemm->a.outer,
                          .a_batch_stride = gemm->a.batch,
                          .row_stride = gemm->a_scale.row * element,
                          .block_stride = gemm->a_scale.k * 4,
                          .group_stride = gemm->a_scale_type == DG_UE8M0 ? gemm->a_scale.k : 1,
                          .batch_stride = gemm->a_scale.batch * element,
                          .m = (int)gemm->m,
                          .k = (int)gemm->k,
                          .batches = (int)gemm_a_batches(gemm),
                          .scale_rows = (int)round_up(gemm->m, 4)};
}

gemm_source gemm_add_rebase_step(op_plan *plan, const gemm_problem *gemm) {
    gemm_source source = {*gemm, SLOT_WORKSPACE, SLOT_WORKSPACE};
    if (gemm->k == 0)
        return source;
    const RebaseParams params = rebase_params(gemm);
    source.gemm.a = (matrix_strides){gemm->k, gemm->k * gemm->m};
    source.gemm.a_scale =
        (scale_strides){1, params.scale_rows, params.scale_rows * ceil_div(gemm->k, GEMM_SCALE_BLOCK)};
    source.a_offset = plan_reserve_workspace(plan, (uint64_t)(params.batches * source.gemm.a.batch));
    source.scale_offset =
        plan_reserve_workspace(plan, (uint64_t)(params.batches * source.gemm.a_scale.batch) * sizeof(float));

    const bool masked = gemm->kind == GEMM_MASKED;
    const int64_t across = ceil_div(gemm->k, (int64_t)THREADS * BYTES_PER_THREAD);
    const int64_t deep = min64(params.batches, ENOUGH_BLOCKS);
    const int64_t rows = masked ? max64(gemm->group_rows * 2, 1) : gemm->m;
    plan_step *step = plan_add_step(plan, "dg_rebase_rows");
    step->threads = THREADS;
    step->grid[0] = (uint32_t)across;
    step->grid[1] = (uint32_t)min64(rows, ceil_div(ENOUGH_BLOCKS, across * deep));
    step->grid[2] = (uint32_t)deep;
    step_add_template(step, "gemm/rebase_rows.cuh");
    step_add_constant(step, "THREADS", THREADS);
    step_set_params(step, &params, sizeof params);
    step_bind_address(step, offsetof(RebaseParams, a), GEMM_A, 0);
    step_bind_address(step, offsetof(RebaseParams, exponents), GEMM_A_SCALE, 0);
    step_bind_address(step, offsetof(RebaseParams, rebased), SLOT_WORKSPACE, source.a_offset);
    step_bind_address(step, offsetof(RebaseParams, scales), SLOT_WORKSPACE, source.scale_offset);
    if (masked)
        step_bind_address(step, offsetof(RebaseParams, counts), GEMM_LAYOUT, 0);
    return source;
}
