#include "ops/gemm/kernels.h"

#include "ops/tensor.h"

static void add_mmas(plan_step *step, const gemm_problem *gemm, const gemm_tile *tile, const gemm_kernel *kernel) {
    const bool a_transposed = gemm->a_major == MAJOR_MN, b_transposed = gemm->b_major == MAJOR_MN;
    kernel_mma mma = {.dtype = (int16_t)gemm->type,
                      .a_in_registers = gemm->fp4_type != 0,
                      .a_transposed = tile->swapped ? b_transposed : a_transposed,
                      .b_transposed = tile->swapped ? a_transposed : b_transposed};
    for (int width = kernel->width_step; mma.width < kernel->mma_width; width += kernel->width_step) {
        mma.width = (int16_t)(width < kernel->mma_width ? width : kernel->mma_width);
        step_add_mma(step, mma);
    }
}

plan_step *gemm_add_step_with(op_plan *plan, const gemm_policies *policies, const gemm_problem *gemm,
                              const gemm_tile *tile, const gemm_kernel *kernel) {
    const bool fp4 = gemm->fp4_type != 0, fp8 = gemm->type == DG_E4M3;
    const char *type = fp4 ? "fp4" : fp8 ? "fp8" : "bf16";
    plan_step *step = plan_add_step(plan, "dg_%s_%s_%dx%d%s", type, policies->name, tile->m, tile->n,
                                    tile->swapped ? "_swapped" : "");
    step->threads = (uint32_t)kernel->threads;
    step_add_template(step, policies->schedule);
    step_add_template(step, policies->feed);
    step_add_template(step, fp4 ? "gemm/math_fp4.cuh" : fp8 ? "gemm/math_fp8.cuh" : "gemm/math_bf16.cuh");
    step_add_template(step, policies->epilogue);
    step_add_template(step, "gemm/pipeline.cuh");
    add_mmas(step, gemm, tile, kernel);

    step_add_constant(step, "ELEMENT_BYTES", dtype_bytes(gemm->type));
    step_add_constant(step, "OUTPUT_BYTES", dtype_bytes(gemm->out));
    step_add_constant(step, "A_MN_MAJOR", gemm->a_major == MAJOR_MN);
    step_add_constant(step, "B_MN_MAJOR", gemm->b_major == MAJOR_MN);
    step_add_constant(step, "B_ROW_BYTES", gemm_b_row_bytes(gemm));
    if (fp4)
        step_add_constant(step, "B_PACKED", gemm->fp4_type == DG_E2M1X2_PACKED);
    else
        step_add_constant(step, "B_SCALE_ROWS", gemm->b_scale_per_row ? 1 : GEMM_SCALE_BLOCK);
    step_add_constant(step, "B_HAS_GAP", kernel->b_has_gap);
    step_add_constant(step, "HAS_C", gemm->has_c);
    step_add_constant(step, "HEAD_GAPS", gemm->head_mid != 0);
    step_add_constant(step, "TILE_M", tile->m);
    step_add_constant(step, "TILE_N", tile->n);
    step_add_constant(step, "WARPGROUPS", tile->warpgroups);
    step_add_constant(step, "SWAPPED", tile->swapped);
    step_add_constant(step, "MATH_LOOP", tile->loop);
    step_add_constant(step, "MMA_WIDTH", kernel->mma_width);
    step_add_constant(step, "WIDTH_STEP", kernel->width_step);
    step_add_constant(step, "CAN_SPLIT", kernel->can_split);
    step_add_constant(step, "STAGED", kernel->pieces > 0);
    step_add_constant(step, "STRIP_COLUMNS", kernel->strip_columns);
    step_add_constant(step, "BLOCKS_PER_SM", kernel->blocks_per_sm);
    step_add_constant(step, "MATH_REGISTERS", kernel->math_registers);
    step_add_constant(step, "SERVICE_REGISTERS", kernel->service_registers);
    step_add_constant(step, "OPERAND_BYTES", kernel->operand_bytes);
    step_add_constant(step, "SCALE_BYTES", kernel->scale_bytes);
    step_add_constant(step, "STAGING_PIECE_BYTES", kernel->piece_bytes);
    return step;
}

plan_step *gemm_add_pipeline_step(op_plan *plan, const gemm_problem *gemm, const gemm_tile *tile,
                                  const gemm_kernel *kernel) {
    gemm_policies policies = {"gemm", "gemm/schedule_uniform.cuh", "gemm/feed_ready.cuh", "gemm/epilogue_store.cuh"};
    if (gemm_groups_rows(gemm))
        policies.name = "grouped", policies.schedule = "gemm/schedule_row_groups.cuh";
    else if (gemm->kind == GEMM_ALONG_K)
        policies.name = "k_grouped", policies.schedule = "gemm/schedule_k_groups.cuh";
    return gemm_add_step_with(plan, &policies, gemm, tile, kernel);
}
