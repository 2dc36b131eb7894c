#include "ops/gemm/copy_rows.h"

#include "base/arith.h"
#include "ops/gemm/row_groups.h"
#include "ops/tensor.h"

enum { THREADS = 256, BLOCKS_PER_SM = 8, CHUNK_BYTES = 16, SECTOR_BYTES = 32, LINE_BYTES = 128 };

/* Whole sectors are written, as L2 would fetch the rest of one from memory. Long rows start at lines, as TMA's boxes
 * then do. */
static CopyRowsParams copy_params(const gemm_problem *gemm, int64_t columns) {
    const int64_t element = dtype_bytes(gemm->a_format.type), written = round_up(columns * element, SECTOR_BYTES);
    return (CopyRowsParams){.a_row_stride = gemm->a.outer * element,
                            .a_batch_stride = gemm->a.batch * element,
                            .copy_row_stride = written < LINE_BYTES ? written : round_up(written, LINE_BYTES),
                            .m = (int)gemm->m,
                            .k = (int)gemm->k,
                            .batches = (int)gemm_a_batches(gemm),
                            .chunks = (int)(written / CHUNK_BYTES)};
}

/* The rows that a matrix likely has at most, and the blocks that it gets if all are to run at once. */
typedef struct {
    int64_t rows, blocks;
} matrix_share;

static plan_step *add_pad_step(op_plan *plan, const CopyRowsParams *params, matrix_share share) {
    plan_step *step = plan_add_step(plan, "dg_pad_rows");
    step->grid[0] = (uint32_t)min64(ceil_div(share.rows * params->chunks, THREADS), share.blocks);
    step_add_template(step, "gemm/pad_rows.cuh");
    step_set_params(step, params, sizeof *params);
    return step;
}

static plan_step *add_gather_step(op_plan *plan, const gemm_problem *gemm, const device_info *device,
                                  const CopyRowsParams *rows, matrix_share share) {
    const int64_t staged_bytes = row_bytes_of(&gemm->a_format, gemm->k) + CHUNK_BYTES;
    const GatherColumnsParams params = {.rows = *rows,
                                        .order_stride = gemm->b.batch,
                                        .groups = (int)gemm->batches,
                                        .row_layout = gemm_row_layout(gemm),
                                        .alignment = gemm_row_alignment(gemm),
                                        .stages_rows = staged_bytes <= device->shared_bytes_per_block};
    plan_step *step = plan_add_step(plan, "dg_gather_columns");
    /* Each block that shares a row stages all of it, so only few rows are shared. */
    step->grid[0] =
        (uint32_t)min64(ceil_div(rows->chunks, THREADS), ceil_div(share.blocks, share.rows * BLOCKS_PER_SM));
    step->grid[1] = (uint32_t)min64(share.rows, share.blocks);
    step->shared_bytes = params.stages_rows ? (uint32_t)staged_bytes : 0;
    step_add_template(step, "gemm/gather_columns.cuh");
    step_set_params(step, &params, sizeof params);
    step_bind_address(step, offsetof(GatherColumnsParams, order), GEMM_K_ORDER, 0);
    if (gemm->kind == GEMM_CONTIGUOUS)
        step_bind_address(step, offsetof(GatherColumnsParams, layout), GEMM_LAYOUT, 0);
    return step;
}

void gemm_add_copy_rows_step(op_plan *plan, const device_info *device, gemm_source *source) {
    _Static_assert(offsetof(GatherColumnsParams, rows) == 0, "both kernels have these addresses at the same offsets");
    gemm_problem *gemm = &source->gemm;
    const int64_t columns = gemm->reordered ? gemm->packed_k : gemm->k, element = dtype_bytes(gemm->a_format.type);
    if (columns == 0)
        return;
    const CopyRowsParams params = copy_params(gemm, columns);
    const tensor_place copy = {
        SLOT_WORKSPACE, plan_reserve_workspace(plan, (uint64_t)(params.batches * gemm->m * params.copy_row_stride))};

    const int64_t blocks = (int64_t)device->sm_count * BLOCKS_PER_SM, deep = min64(params.batches, blocks);
    const matrix_share share = {gemm_likely_rows(gemm), blocks / deep};
    plan_step *step =
        gemm->reordered ? add_gather_step(plan, gemm, device, &params, share) : add_pad_step(plan, &params, share);
    step->threads = THREADS;
    step->grid[2] = (uint32_t)deep;
    step_add_constant(step, "THREADS", THREADS);
    step_add_constant(step, "ELEMENT_BYTES", element);
    step_bind_address(step, offsetof(CopyRowsParams, a), GEMM_A, 0);
    bind_place(step, offsetof(CopyRowsParams, copy), copy);
    if (gemm->kind == GEMM_MASKED)
        step_bind_address(step, offsetof(CopyRowsParams, counts), GEMM_LAYOUT, 0);

    source->places[GEMM_A] = copy;
    gemm->a = (matrix_strides){params.copy_row_stride / element, params.copy_row_stride / element * gemm->m};
    gemm->k = columns;
}
