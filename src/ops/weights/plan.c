/* The launches that pack one part. Types and layouts are parameters, so five kernels serve all calls. */
#include "ops/weights/pack.h"

#include "base/arith.h"
#include "ops/tensor.h"
#include "ops/weights/layout.h"
#include "weights/pack_params.h"
#include "weights/panels.h"

_Static_assert((int)LAYOUT_ROWS == DG_LAYOUT_ROWS && (int)LAYOUT_COMPRESSED_TENSORS == DG_LAYOUT_COMPRESSED_TENSORS &&
                   (int)LAYOUT_AWQ == DG_LAYOUT_AWQ && (int)LAYOUT_GPTQ == DG_LAYOUT_GPTQ &&
                   (int)LAYOUT_GPTQ_V2 == DG_LAYOUT_GPTQ_V2,
               "templates number layouts as the API does");

static pack_input input_with(pack_strides strides) {
    return (pack_input){NULL, strides.expert, strides.row, strides.column};
}

static int side_of(int64_t side) {
    return side > 0 ? (int)side : (int)TENSOR_MAX_EXTENT;
}

static pack_params params_of(const pack_problem *pack, const weights_layout *layout) {
    const dg_weights_format *format = &pack->format;
    const int64_t panel_units = ceil_div(format->n, PANEL_ROWS) * ceil_div(format->packed_k, PANEL_UNIT_K);
    const int64_t row_multiple = layout->in_panels ? PANEL_ROWS : format->scales == DG_UE8M0 ? 4 : 1;
    const int64_t end_row = pack->first_packed_row + pack->rows;
    return (pack_params){.codes = input_with(pack->codes),
                         .scales = input_with(pack->scales),
                         .zero_points = input_with(pack->zero_points),
                         .tensor_scale = input_with(pack->tensor_scale),
                         .group_index = input_with(pack->group_index),
                         .output_stride = pack->output_stride,
                         .pitch = layout->in_panels ? layout->unit_bytes : layout->row_bytes,
                         .codes_end =
                             layout->in_panels ? panel_units * layout->unit_bytes : format->n * layout->row_bytes,
                         .scales_at = layout->in_panels ? layout->channel_scales : layout->scales,
                         .order_at = layout->order,
                         .bytes = layout->bytes,
                         .code_bytes = pack->code_bytes,
                         .scale_row_stride = layout->scale_row_stride,
                         .scale_column_stride = layout->scale_column_stride,
                         .layout = (int)pack->layout,
                         .code_type = format->codes,
                         .element_bytes = dtype_bytes(pack->layout == DG_LAYOUT_ROWS ? format->codes : DG_INT32),
                         .scale_type = (int)pack->scale_type,
                         .packed_scale_type = format->scales,
                         .has_zero_points = (int)pack->has_zero_points,
                         .stores_zero_points = (format->flags & DG_WEIGHTS_ZERO_POINTS) != 0,
                         .is_indexed = (int)pack->is_indexed,
                         .is_ragged = (int)pack->is_ragged,
                         .is_last = (int)pack->is_last,
                         .for_e4m3 = (format->flags & DG_WEIGHTS_FOR_E4M3) != 0,
                         .signed_codes = (pack->flags & DG_PACK_SIGNED_CODES) != 0,
                         .divides = (pack->flags & DG_PACK_TENSOR_SCALE_DIVIDES) != 0,
                         .first_row = (int)pack->first_row,
                         .rows = (int)pack->rows,
                         .first_packed_row = (int)pack->first_packed_row,
                         .end_packed_row = (int)(pack->is_last ? round_up(end_row, row_multiple) : end_row),
                         .first_k = (int)pack->first_k,
                         .k = format->k,
                         .packed_k = format->packed_k,
                         .lead = (int)pack->lead,
                         .block_rows = side_of(pack->block.rows),
                         .block_k = side_of(pack->block.k),
                         .packed_block_rows = side_of(format->block.rows),
                         .packed_block_k = side_of(format->block.k),
                         .groups = (int)pack->groups,
                         .packed_groups = format->block.k > 0 ? (int)ceil_div(format->packed_k, format->block.k) : 1};
}

/* It has a block even with nothing to do, so that every part of a call needs the same kernels. */
static plan_step *add_step(op_plan *plan, const pack_problem *pack, const char *name, const char *path,
                           pack_params params, int64_t row_tiles, int64_t column_tiles) {
    plan_step *step = plan_add_step(plan, "dg_pack_%s", name);
    params.row_tiles = (int)max64(row_tiles, 1);
    params.column_tiles = (int)max64(column_tiles, 1);
    step->grid[0] = (uint32_t)params.row_tiles * (uint32_t)params.column_tiles;
    step->grid[1] = (uint32_t)pack->experts;
    step->threads = PACK_THREADS;
    step_add_template(step, path);
    step_set_params(step, &params, sizeof params);
    const bool has_weights = pack->rows > 0 && pack->k > 0;
    const struct {
        size_t offset;
        bool is_read;
    } inputs[] = {[PACK_CODES] = {offsetof(pack_params, codes), has_weights},
                  [PACK_SCALES] = {offsetof(pack_params, scales), pack->scale_type != DG_NONE},
                  [PACK_ZERO_POINTS] = {offsetof(pack_params, zero_points), has_weights && pack->has_zero_points},
                  [PACK_TENSOR_SCALE] = {offsetof(pack_params, tensor_scale), pack->has_tensor_scale},
                  [PACK_GROUP_INDEX] = {offsetof(pack_params, group_index), pack->is_indexed && pack->k > 0}};
    for (int slot = 0; slot < COUNT_OF(inputs); slot++)
        if (inputs[slot].is_read)
            step_bind_address(step, inputs[slot].offset, slot, 0);
    step_bind_address(step, offsetof(pack_params, output), PACK_OUTPUT, 0);
    return step;
}

void pack_plan(const op_problem *any, const device_info *device, const op_config *config, op_plan *plan) {
    const pack_problem *pack = (const pack_problem *)any;
    const weights_layout layout = weights_layout_of(&pack->format);
    (void)device;
    (void)config;
    if (layout.bytes == 0 || pack->experts == 0)
        return;
    const pack_params params = params_of(pack, &layout);
    const int64_t rows = params.end_packed_row - params.first_packed_row;
    const int64_t row_tiles = ceil_div(params.first_packed_row % PACK_TILE_ROWS + rows, PACK_TILE_ROWS);
    if (!layout.in_panels) {
        add_step(plan, pack, "rows", "weights/pack_rows.cuh", params, row_tiles,
                 ceil_div(layout.row_bytes, PACK_TILE_BYTES));
        if (pack->scale_type != DG_NONE)
            add_step(plan, pack, "row_scales", "weights/pack_row_scales.cuh", params,
                     ceil_div(rows, (int64_t)PACK_SCALE_ROWS * params.packed_block_rows),
                     ceil_div(layout.scale_columns, PACK_THREADS / PACK_SCALE_ROWS));
        return;
    }
    if (pack->format.flags & DG_WEIGHTS_REORDERED) {
        plan_step *step = add_step(plan, pack, "order", "weights/pack_order.cuh", params, 1, 1);
        step->threads = ORDER_THREADS;
        step_bind_address(step, offsetof(pack_params, faults), SLOT_FAULT_BOARD, 0);
    }
    add_step(plan, pack, "channel_scales", "weights/pack_channel_scales.cuh", params, ceil_div(rows, PACK_CHANNEL_ROWS),
             1);
    add_step(plan, pack, "panels", "weights/pack_panels.cuh", params, row_tiles,
             ceil_div(params.packed_k, INT64_C(2) * PACK_TILE_BYTES));
}
