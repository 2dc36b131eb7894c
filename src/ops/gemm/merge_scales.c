#include "ops/gemm/merge_scales.h"

#include "base/arith.h"
#include "ops/gemm/row_groups.h"
#include "ops/tensor.h"

enum { THREADS = 128, BYTES_PER_THREAD = 16, ENOUGH_BLOCKS = 8192 };

static MergeScalesParams merge_params(const gemm_problem *gemm) {
    const int64_t element = dtype_bytes(gemm->a_format.scale_type);
    return (MergeScalesParams){.a_row_stride = gemm->a.outer,
                               .a_batch_stride = gemm->a.batch,
                               .row_stride = gemm->a_scale.row * element,
                               .block_stride = gemm->a_scale.k * 4,
                               .group_stride = gemm->a_format.scale_type == DG_UE8M0 ? gemm->a_scale.k : 1,
                               .batch_stride = gemm->a_scale.batch * element,
                               .m = (int)gemm->m,
                               .k = (int)gemm->k,
                               .batches = (int)gemm_a_batches(gemm),
                               .scale_rows = (int)round_up(gemm->m, 4)};
}

void gemm_add_merge_scales_step(op_plan *plan, gemm_source *source) {
    gemm_problem *gemm = &source->gemm;
    const MergeScalesParams params = merge_params(gemm);
    gemm->a_format = (operand_format){DG_E4M3, DG_FP32, SCALE_1X128};
    if (gemm->k == 0)
        return;
    const int64_t merged_k = round_up(gemm->k, BYTES_PER_THREAD);
    gemm->a = (matrix_strides){merged_k, merged_k * gemm->m};
    gemm->a_scale = (scale_strides){1, params.scale_rows, params.scale_rows * ceil_div(gemm->k, GEMM_SCALE_BLOCK)};
    source->places[GEMM_A] =
        (tensor_place){SLOT_WORKSPACE, plan_reserve_workspace(plan, (uint64_t)(params.batches * gemm->a.batch))};
    source->places[GEMM_A_SCALE] = (tensor_place){
        SLOT_WORKSPACE, plan_reserve_workspace(plan, (uint64_t)(params.batches * gemm->a_scale.batch) * sizeof(float))};

    const int64_t across = ceil_div(gemm->k, (int64_t)THREADS * BYTES_PER_THREAD);
    const int64_t deep = min64(params.batches, ENOUGH_BLOCKS);
    plan_step *step = plan_add_step(plan, "dg_merge_scales");
    step->threads = THREADS;
    step->grid[0] = (uint32_t)across;
    step->grid[1] = (uint32_t)min64(gemm_likely_rows(gemm), ceil_div(ENOUGH_BLOCKS, across * deep));
    step->grid[2] = (uint32_t)deep;
    step_add_template(step, "gemm/merge_row_scales.cuh");
    step_add_constant(step, "THREADS", THREADS);
    step_add_constant(step, "UNALIGNED_ROWS", merged_k != gemm->k);
    step_set_params(step, &params, sizeof params);
    step_bind_address(step, offsetof(MergeScalesParams, a), GEMM_A, 0);
    step_bind_address(step, offsetof(MergeScalesParams, exponents), GEMM_A_SCALE, 0);
    bind_place(step, offsetof(MergeScalesParams, merged), source->places[GEMM_A]);
    bind_place(step, offsetof(MergeScalesParams, scales), source->places[GEMM_A_SCALE]);
    if (gemm->kind == GEMM_MASKED)
        step_bind_address(step, offsetof(MergeScalesParams, counts), GEMM_LAYOUT, 0);
}
