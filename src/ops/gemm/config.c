#include "ops/gemm/config.h"

#include "base/arith.h"
#include "dgjit/gemm.h"
#include "ops/gemm/maths.h"
#include "ops/gemm/sizes.h"
#include "ops/tensor.h"

const char *const gemm_config_names[] = {"tile_m",    "tile_n",    "warpgroups", "swapped",         "loop",   "stages",
                                         "cluster_m", "cluster_n", "split",      "partials",        "blocks", "scratch",
                                         "band",      "b_streams", "d_streams",  "prefetch_blocks", NULL};

enum {
    SM_REGISTERS = 65536,
    MAX_CONSUMER_REGISTERS = 232,
    PRODUCER_REGISTERS = 40,
    OTHER_REGISTERS = 28,   /* What a consumer warp needs beside its sums and scales. */
    EPILOGUE_REGISTERS = 8, /* If it does more than round. */
    SWIZZLE_ALIGNMENT = 1024,
    FRAGMENT_BYTES = 16 * 8 * 4
};

/* As many blocks as the registers allow, so that the next kernel can start beside this one. */
static void budget_registers(const gemm_tile *tile, int needed, gemm_kernel *kernel) {
    kernel->blocks_per_sm = gemm_most_resident(tile);
    for (;; kernel->blocks_per_sm--) {
        const int even_share = SM_REGISTERS / (kernel->threads * kernel->blocks_per_sm) / 8 * 8;
        const int uneven_share = (even_share * (tile->warpgroups + 1) - PRODUCER_REGISTERS) / tile->warpgroups / 8 * 8;
        if (needed <= even_share && kernel->blocks_per_sm > 1)
            return;
        /* ptxas wants a single wgmma to fit the even share. */
        if ((needed <= uneven_share && kernel->mma_width / 2 + OTHER_REGISTERS <= even_share) ||
            kernel->blocks_per_sm == 1) {
            kernel->consumer_registers = (int)min64(uneven_share, MAX_CONSUMER_REGISTERS);
            kernel->producer_registers =
                tile->warpgroups == 1 && kernel->blocks_per_sm == 1 ? 2 * PRODUCER_REGISTERS : PRODUCER_REGISTERS;
            return;
        }
    }
}

/* Weights that are decoded in registers come in few widths along N. So the tiles' rows are fitted to the SMs instead,
 * and one kernel serves several heights. */
static bool has_free_height(const gemm_problem *gemm, const gemm_format *format, const gemm_tile *tile) {
    return tile->m > 64 && tile->n > 64 && !gemm_groups_rows(gemm) && format->decoder;
}

bool gemm_can_split(const gemm_problem *gemm, const gemm_format *format, const gemm_tile *tile) {
    return !gemm_groups_rows(gemm) && gemm->kind != GEMM_ALONG_K &&
           (has_free_height(gemm, format, tile) || tile->m * tile->n <= 128 * 192);
}

gemm_kernel gemm_kernel_for(const gemm_problem *gemm, const gemm_tile *tile) {
    gemm_kernel kernel;
    gemm_fill_kernel(gemm, tile, gemm_row_bytes(gemm, GEMM_A), gemm_row_bytes(gemm, GEMM_B), &kernel);
    return kernel;
}

void gemm_fill_kernel(const gemm_problem *gemm, const gemm_tile *given, int a_row, int b_row,
                      gemm_kernel *restrict kernel) {
    const gemm_format *format = gemm_format_of(gemm);
    const gemm_math *math = gemm_math_of(gemm);
    const int out_bytes = dtype_bytes(gemm->out);
    const bool free_height = has_free_height(gemm, format, given);
    gemm_tile compiled = *given;
    compiled.m = free_height ? (int32_t)power_of_two_from(given->m) : given->m;
    const gemm_tile *tile = &compiled;
    const bool is_affine = gemm_is_affine(gemm);
    *kernel = (gemm_kernel){
        .rows = tile->m,
        .x_passes = (tile->swapped ? tile->n : tile->m) * gemm_k_warpgroups(tile) / (64 * tile->warpgroups),
        .y_rows = tile->swapped ? tile->m : tile->n,
        .threads = 128 * (tile->warpgroups + 1),
        .operand_bytes = (int)round_up(tile->m * a_row + tile->n * b_row, SWIZZLE_ALIGNMENT),
        .scale_bytes = math->scale_bytes(gemm, tile),
        .row_table_bytes = gemm->a_loading == A_GATHERED ? (int)(sizeof(int32_t) * round_up(tile->m, 32)) : 0,
        .mailbox_bytes = gemm->claims_tiles ? (int)sizeof(int32_t) * GEMM_MAILBOX_SLOTS : 0,
        .terms_bytes = is_affine ? GEMM_TERMS_SLOTS * (int)sizeof(float) * (tile->m + 2 * tile->n) : 0};
    kernel->mma_width = kernel->y_rows > math->widest_mma ? kernel->y_rows / 2 : kernel->y_rows;
    const bool ragged = gemm_groups_rows(gemm) && tile->swapped && kernel->mma_width >= 32;
    kernel->width_step = free_height                                       ? 16
                         : !ragged                                         ? kernel->mma_width
                         : kernel->mma_width > 96 && !math->has_short_loop ? 32
                                                                           : 16;
    kernel->least_width = kernel->width_step + (free_height ? kernel->mma_width / 2 : 0);
    if (gemm_expects_few_rows(gemm, tile))
        kernel->least_width = GEMM_FEW_ROWS;
    /* Each half then has its own scale of B, and its own subtile. Claimed tiles come in no waves. */
    kernel->has_halves = !tile->swapped && tile->n == 2 * GEMM_SCALE_BLOCK && math->skips_halves && !gemm->claims_tiles;
    if (kernel->has_halves && kernel->mma_width == tile->n)
        kernel->least_width = tile->n / 2;

    const bool only_rounds = !gemm->has_c && !is_affine && gemm->activation == DG_ACTIVATION_IDENTITY;
    const bool scales_along_y = tile->swapped ? scaled_in_loop(&gemm->a_format) : gemm_b_has_row_blocks(gemm);
    int registers = kernel->x_passes * kernel->y_rows / 2 + OTHER_REGISTERS + (only_rounds ? 0 : EPILOGUE_REGISTERS);
    if (math->product_registers)
        registers += math->product_registers(gemm, tile, kernel->mma_width);
    else if (math->promotes)
        registers += kernel->mma_width / 2 * (tile->loop == LOOP_IN_PAIRS ? 2 : 1) +
                     (scales_along_y ? kernel->mma_width / 4 : 0);
    else if (math->b_in_registers)
        registers += math->conversion_registers * (kernel->x_passes - 1) - (tile->m <= 16 ? 12 : 0);
    if (gemm->has_c && gemm->out == DG_FP32 && format->decoder)
        registers += kernel->y_rows / 2; /* C, which such a tile reads straight into registers. */
    budget_registers(tile, registers + math->conversion_registers, kernel);

    /* With fewer rows, stores straight from registers finish sooner. */
    if (tile->m >= 32 && gemm_k_warpgroups(tile) == 1 && (gemm->out != DG_FP32 || !tile->swapped)) {
        const int subtile_y = kernel->y_rows > 192 ? 128 : kernel->y_rows;
        kernel->subtiles = kernel->x_passes * (int)ceil_div(kernel->y_rows, subtile_y);
        kernel->subtile_bytes = 64 * subtile_y * out_bytes;
    }
    /* Shorter tiles have room for a long ring anyway. */
    kernel->may_lend = tile->m > GEMM_SHORT_TILE_ROWS && !gemm_has_unaligned_output(gemm) && kernel->subtiles == 2 &&
                       tile->warpgroups * kernel->subtile_bytes <= kernel->operand_bytes;
    kernel->strip_columns = (int)common_power_of_two(tile->n, GEMM_STRIP_BYTES / out_bytes);
    kernel->can_split = gemm_can_split(gemm, format, tile);
    /* Longer runs make wider stores, but leave warps idle if a narrow tile has many parts. */
    const bool has_wide_stores =
        kernel->can_split && !tile->swapped && gemm->out != DG_FP32 && !gemm_has_unaligned_output(gemm);
    kernel->split_run = !has_wide_stores ? 1 : tile->n > 64 && tile->n % 32 == 0 ? 4 : 2;
}

gemm_shared_layout gemm_lay_out_shared(const gemm_kernel *kernel, const gemm_config *config) {
    const int fragments = kernel->rows * config->tile.n / (16 * 8);
    const int terms_offset = GEMM_CONTROL_BYTES + config->stages * kernel->scale_bytes;
    const int mailbox_offset = terms_offset + kernel->terms_bytes + kernel->row_table_bytes;
    gemm_shared_layout layout = {
        .terms_offset = terms_offset,
        .row_table_offset = terms_offset + kernel->terms_bytes,
        .mailbox_offset = mailbox_offset,
        .ring_offset = (int)round_up(mailbox_offset + kernel->mailbox_bytes, SWIZZLE_ALIGNMENT),
        .staged_subtiles = config->scratch == SCRATCH_ONE_SUBTILE ? (int)min64(kernel->subtiles, 1) : kernel->subtiles};
    const int ring_end = layout.ring_offset + config->stages * kernel->operand_bytes;
    const int scratch_bytes =
        gemm_tile_parts(config) > 1 ? (int)round_up(ceil_div(fragments, config->split), kernel->split_run) *
                                          gemm_tile_parts(config) * FRAGMENT_BYTES
        : kernel->scratch_bytes ? kernel->scratch_bytes
                                : config->tile.warpgroups * layout.staged_subtiles * kernel->subtile_bytes;
    layout.scratch_offset = config->scratch == SCRATCH_IN_RING ? layout.ring_offset : ring_end;
    layout.total_bytes = (int)max64(ring_end, layout.scratch_offset + scratch_bytes);
    return layout;
}

int gemm_resident_blocks(const gemm_kernel *kernel, const gemm_config *config, const device_info *device) {
    const int bytes = gemm_lay_out_shared(kernel, config).total_bytes + RESERVED_SHARED_BYTES;
    return (int)min64(device->shared_bytes_per_sm / bytes, kernel->blocks_per_sm);
}

int gemm_fit_stages(const gemm_kernel *kernel, const gemm_config *config, const device_info *device, int resident,
                    int64_t wanted) {
    const int64_t room = device_shared_room(device, resident);
    gemm_config trial = *config;
    const int turns = gemm_k_warpgroups(&config->tile); /* Each has as many slots. */
    trial.stages =
        (int32_t)min64(min64(round_up(max64(wanted, 1), turns), GEMM_MAX_STAGES), room / kernel->operand_bytes) /
        turns * turns;
    while (trial.stages > 0 && gemm_lay_out_shared(kernel, &trial).total_bytes > room)
        trial.stages -= turns;
    return trial.stages;
}

int gemm_row_bytes(const gemm_problem *gemm, int slot) {
    const operand_format *format = gemm_operand(gemm, slot);
    const int stage_k = gemm_math_of(gemm)->stage_k;
    const bool with_scales = slot == GEMM_B && gemm_format_of(gemm)->in_panels;
    return (int)(row_bytes_of(format, stage_k) +
                 (with_scales
                      ? scale_columns_of(format, stage_k) * (dtype_bytes(format->scale_type) + format->has_zero_point)
                      : 0));
}

int64_t gemm_k_blocks(const gemm_problem *gemm) {
    return ceil_div(max64(gemm->k, gemm->packed_k), gemm_math_of(gemm)->stage_k);
}

int64_t gemm_reduced_blocks(const gemm_problem *gemm) {
    return gemm->batches * gemm_k_blocks(gemm);
}

gemm_problem gemm_main_problem(const gemm_problem *gemm, int partials) {
    gemm_problem main = *gemm;
    if (partials > 1) {
        main.out = DG_FP32;
        main.has_c = 0;
        main.alpha = 1;
        main.bias_type = DG_NONE;
        main.activation = DG_ACTIVATION_IDENTITY;
        main.d = (matrix_strides){gemm->n, gemm->m * gemm->n};
    }
    return main;
}
