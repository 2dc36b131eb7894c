#include "ops/gemm/config.h"

#include "base/arith.h"
#include "gemm/params.h"
#include "ops/tensor.h"

const char *const gemm_config_names[] = {"tile_m",    "tile_n",    "warpgroups", "swapped",         "loop",   "stages",
                                         "cluster_m", "cluster_n", "split",      "partials",        "blocks", "scratch",
                                         "band",      "b_streams", "d_streams",  "prefetch_blocks", NULL};

enum {
    SM_REGISTERS = 65536,
    MAX_MATH_REGISTERS = 232,
    SERVICE_REGISTERS = 40,
    OTHER_REGISTERS = 28, /* What a math warp needs beside its sums and scales. */
    WIDENING_REGISTERS = 20,
    C_REGISTERS = 8,
    RESERVED_SHARED = 1024, /* What the driver keeps for each resident block. */
    SWIZZLE_ALIGNMENT = 1024,
    UNIT_BYTES = 16 * 8 * 4
};

static int common_power_of_two(int a, int b) {
    return (a | b) & -(a | b);
}

/* As many blocks as the registers allow, so that the next kernel can start beside this one. */
static void budget_registers(const gemm_tile *tile, int needed, gemm_kernel *kernel) {
    kernel->blocks_per_sm = tile->warpgroups == 1 ? 3 : 2;
    for (;; kernel->blocks_per_sm--) {
        const int even_share = SM_REGISTERS / (kernel->threads * kernel->blocks_per_sm) / 8 * 8;
        const int uneven_share = (even_share * (tile->warpgroups + 1) - SERVICE_REGISTERS) / tile->warpgroups / 8 * 8;
        if (needed <= even_share && kernel->blocks_per_sm > 1)
            return;
        /* ptxas wants a single wgmma to fit the even share. */
        if ((needed <= uneven_share && kernel->mma_width / 2 + OTHER_REGISTERS <= even_share) ||
            kernel->blocks_per_sm == 1) {
            kernel->math_registers = (int)min64(uneven_share, MAX_MATH_REGISTERS);
            kernel->service_registers = SERVICE_REGISTERS;
            return;
        }
    }
}

gemm_kernel gemm_kernel_for(const gemm_problem *gemm, const gemm_tile *tile) {
    const bool scaled = gemm->type == DG_E4M3;
    gemm_kernel kernel = {.x_passes = (tile->swapped ? tile->n : tile->m) / (64 * tile->warpgroups),
                          .y_rows = tile->swapped ? tile->m : tile->n,
                          .threads = 128 * (tile->warpgroups + 1),
                          .operand_bytes = tile->m * GEMM_ROW_BYTES + tile->n * gemm_b_row_bytes(gemm)};
    /* Scaled sums need a second set of registers, so wide tiles take two wgmmas. */
    kernel.mma_width = scaled && kernel.y_rows > (gemm->fp4_type ? 128 : 192) ? kernel.y_rows / 2 : kernel.y_rows;
    const bool ragged = gemm_groups_rows(gemm) && tile->swapped && kernel.mma_width >= 32;
    kernel.width_step = !ragged ? kernel.mma_width : kernel.mma_width > 96 ? 32 : 16;

    int registers = kernel.x_passes * kernel.y_rows / 2 + OTHER_REGISTERS + (gemm->has_c ? C_REGISTERS : 0);
    if (scaled) {
        const int b_grain =
            gemm->b_scale_per_row || gemm->fp4_type ? 1 : common_power_of_two(tile->n, GEMM_SCALE_BLOCK);
        kernel.scale_bytes = (int)round_up(tile->m + tile->n / b_grain, 4) * 4;
        registers += kernel.mma_width / 2 * (tile->loop == LOOP_IN_PAIRS ? 2 : 1) +
                     (tile->swapped || b_grain == 1 ? kernel.mma_width / 4 : 0);
    }
    budget_registers(tile, registers + (gemm->fp4_type ? WIDENING_REGISTERS : 0), &kernel);

    /* With fewer rows, stores straight from registers finish sooner. */
    if (tile->m >= 32 && (gemm->out == DG_BF16 || !tile->swapped)) {
        const int piece_y = kernel.y_rows > 192 ? 128 : kernel.y_rows;
        kernel.pieces = kernel.x_passes * (int)ceil_div(kernel.y_rows, piece_y);
        kernel.piece_bytes = 64 * piece_y * dtype_bytes(gemm->out);
    }
    kernel.strip_columns = common_power_of_two(tile->n, GEMM_ROW_BYTES / dtype_bytes(gemm->out));
    kernel.can_split = !gemm_groups_rows(gemm) && gemm->kind != GEMM_ALONG_K && tile->m * tile->n <= 128 * 192;
    return kernel;
}

gemm_shared_layout gemm_lay_out_shared(const gemm_kernel *kernel, const gemm_config *config) {
    const int units = config->tile.m * config->tile.n / (16 * 8);
    gemm_shared_layout layout = {
        .ring_offset = (int)round_up(GEMM_CONTROL_BYTES + config->stages * kernel->scale_bytes, SWIZZLE_ALIGNMENT),
        .staging_pieces = config->scratch == SCRATCH_ONE_PIECE ? (int)min64(kernel->pieces, 1) : kernel->pieces};
    const int ring_end = layout.ring_offset + config->stages * kernel->operand_bytes;
    const int scratch_bytes = config->split > 1 ? (int)round_up(units, config->split) * UNIT_BYTES
                                                : config->tile.warpgroups * layout.staging_pieces * kernel->piece_bytes;
    layout.scratch_offset = config->scratch == SCRATCH_IN_RING ? layout.ring_offset : ring_end;
    layout.total_bytes = (int)max64(ring_end, layout.scratch_offset + scratch_bytes);
    return layout;
}

int gemm_fit_stages(const gemm_kernel *kernel, const gemm_config *config, const device_info *device, int resident,
                    int64_t wanted) {
    const int64_t room =
        min64(device->shared_bytes_per_block, device->shared_bytes_per_sm / resident - RESERVED_SHARED);
    gemm_config trial = *config;
    trial.stages = (int32_t)min64(min64(max64(wanted, 1), GEMM_MAX_STAGES), room / kernel->operand_bytes);
    while (trial.stages > 0 && gemm_lay_out_shared(kernel, &trial).total_bytes > room)
        trial.stages--;
    return trial.stages;
}

int64_t gemm_k_blocks(const gemm_problem *gemm) {
    return ceil_div(gemm->k * dtype_bytes(gemm->type), GEMM_ROW_BYTES);
}

int64_t gemm_reduced_blocks(const gemm_problem *gemm) {
    return gemm->batches * gemm_k_blocks(gemm);
}

int64_t gemm_m_tiles(const gemm_problem *gemm, const gemm_config *config) {
    return ceil_div(gemm->m, (int64_t)config->tile.m * config->cluster_m);
}

int64_t gemm_n_tiles(const gemm_problem *gemm, const gemm_config *config) {
    return ceil_div(gemm->n, (int64_t)config->tile.n * config->cluster_n);
}

gemm_problem gemm_main_problem(const gemm_problem *gemm, int partials) {
    gemm_problem main = *gemm;
    if (partials > 1) {
        main.out = DG_FP32;
        main.has_c = 0;
        main.d = (matrix_strides){gemm->n, gemm->m * gemm->n};
    }
    return main;
}
