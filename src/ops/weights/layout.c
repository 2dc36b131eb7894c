#include "ops/weights/layout.h"

#include "base/arith.h"
#include "base/error.h"
#include "ops/tensor.h"
#include "weights/panels.h"

enum { ROW_ALIGNMENT = 128, PART_ALIGNMENT = 256, LEAD_MULTIPLE = 8 };
enum { ZERO_POINTS_OR_ORDER = DG_WEIGHTS_ZERO_POINTS | DG_WEIGHTS_REORDERED };

static const struct {
    int32_t codes;
    uint32_t scale_types;
    dg_scale_block block;
    int32_t needed_flags, optional_flags;
} formats[] = {
    {DG_BF16, DTYPE_BIT(DG_NONE)},
    {DG_FP16, DTYPE_BIT(DG_NONE)},
    {DG_E4M3, DTYPE_BIT(DG_FP32), {1, DG_WHOLE}},
    {DG_E4M3, DTYPE_BIT(DG_FP32), {128, 128}},
    {DG_E4M3, DTYPE_BIT(DG_FP32), {64, 64}},
    {DG_E4M3, DTYPE_BIT(DG_FP32), {32, 32}},
    {DG_E4M3, DTYPE_BIT(DG_UE8M0), {1, 32}},
    {DG_E2M1X2, DTYPE_BIT(DG_UE8M0), {1, 32}, DG_WEIGHTS_FOR_E4M3},
    {DG_E2M1X2, DTYPE_BIT(DG_UE8M0), {1, 32}, 0, DG_WEIGHTS_REORDERED},
    {DG_E2M1X2, DTYPE_BIT(DG_E4M3), {1, 16}, 0, DG_WEIGHTS_REORDERED},
    {DG_UINT4X2, HALF_TYPES, {1, 128}, 0, ZERO_POINTS_OR_ORDER},
    {DG_UINT4X2, HALF_TYPES, {1, 64}, 0, ZERO_POINTS_OR_ORDER},
    {DG_UINT4X2, HALF_TYPES, {1, 32}, 0, ZERO_POINTS_OR_ORDER},
    {DG_UINT4X2, HALF_TYPES, {1, 128}, DG_WEIGHTS_FOR_E4M3, DG_WEIGHTS_REORDERED},
};

static bool is_listed(const dg_weights_format *format) {
    if (format->scales < 0 || format->scales > DG_UINT4X2)
        return false;
    for (int i = 0; i < COUNT_OF(formats); i++)
        if (format->codes == formats[i].codes && DTYPE_BIT(format->scales) & formats[i].scale_types &&
            format->block.rows == formats[i].block.rows && format->block.k == formats[i].block.k &&
            (format->flags & ~formats[i].optional_flags) == formats[i].needed_flags)
            return true;
    return false;
}

static bool in_panels(const dg_weights_format *format) {
    return format->codes == DG_UINT4X2 || (format->codes == DG_E2M1X2 && !(format->flags & DG_WEIGHTS_FOR_E4M3));
}

/* A lead keeps A's first column at a multiple of 16 bytes in a stage, as TMA needs. */
static bool sizes_agree(const dg_weights_format *format) {
    if (format->n < 0 || format->k < 0 || max64(format->n, format->packed_k) > TENSOR_MAX_EXTENT)
        return false;
    if (format->flags & DG_WEIGHTS_REORDERED)
        return format->k_lead == 0 && format->packed_k >= format->k && format->packed_k % PANEL_CHUNK_K == 0;
    const int multiple = format->flags & DG_WEIGHTS_FOR_E4M3 ? 2 * LEAD_MULTIPLE : LEAD_MULTIPLE;
    return format->k_lead >= 0 && format->k_lead < (in_panels(format) ? PANEL_UNIT_K : 1) &&
           format->k_lead % multiple == 0 && format->packed_k == (int64_t)format->k_lead + format->k;
}

dg_status weights_check_format(const char *name, const dg_weights_format *format) {
    if (format->version != DG_WEIGHTS_VERSION)
        return FAIL(format->version > 0 ? DG_UNSUPPORTED : DG_INVALID,
                    "%s.version = %d: this library reads packed weights of version %d", name, format->version,
                    DG_WEIGHTS_VERSION);
    if (!is_listed(format))
        return FAIL(DG_INVALID,
                    "%s has %s codes, %s scales for blocks of {%d, %d} and flags 0x%x: must be as dg_packed_format "
                    "gave it",
                    name, dtype_name(format->codes), dtype_name(format->scales), format->block.rows, format->block.k,
                    (unsigned)format->flags);
    if (!sizes_agree(format))
        return FAIL(DG_INVALID,
                    "%s has n = %d, k = %d, k_lead = %d, packed_k = %d: must be as dg_packed_format gave it", name,
                    format->n, format->k, format->k_lead, format->packed_k);
    return DG_OK;
}

/* Returns the offset of so many more bytes. */
static int64_t append(weights_layout *layout, int64_t bytes) {
    const int64_t offset = layout->bytes;
    layout->bytes += round_up(bytes, PART_ALIGNMENT);
    return offset;
}

static weights_layout lay_out_panels(const dg_weights_format *format) {
    const int value_bytes = dtype_bytes(format->scales) + (format->flags & DG_WEIGHTS_ZERO_POINTS ? 1 : 0);
    const int64_t panels = ceil_div(format->n, PANEL_ROWS);
    weights_layout layout = {.in_panels = true,
                             .unit_bytes = PANEL_CODE_BYTES + panel_values_bytes(format->block.k, value_bytes)};
    append(&layout, panels * ceil_div(format->packed_k, PANEL_UNIT_K) * layout.unit_bytes);
    layout.channel_scales = append(&layout, panels * PANEL_ROWS * (int64_t)sizeof(float));
    if (format->flags & DG_WEIGHTS_REORDERED)
        layout.order = append(&layout, format->packed_k * (int64_t)sizeof(int32_t));
    return layout;
}

static weights_layout lay_out_rows(const dg_weights_format *format) {
    const int64_t used_bytes =
        format->codes == DG_E2M1X2 ? round_up(format->k, 32) / 2 : (int64_t)format->k * dtype_bytes(format->codes);
    weights_layout layout = {.row_bytes = round_up(used_bytes, used_bytes < ROW_ALIGNMENT ? 16 : ROW_ALIGNMENT)};
    append(&layout, format->n * layout.row_bytes);
    if (format->scales == DG_NONE)
        return layout;
    const bool in_columns = format->scales == DG_UE8M0;
    layout.scale_rows = ceil_div(format->n, format->block.rows);
    layout.scale_columns =
        format->block.k == DG_WHOLE ? 1 : ceil_div(format->k, (int64_t)format->block.k * (in_columns ? 4 : 1));
    layout.scale_row_stride = in_columns ? 1 : layout.scale_columns;
    layout.scale_column_stride = in_columns ? round_up(layout.scale_rows, 4) : 1;
    layout.scales =
        append(&layout, 4 * layout.scale_columns * (in_columns ? layout.scale_column_stride : layout.scale_rows));
    return layout;
}

weights_layout weights_layout_of(const dg_weights_format *format) {
    return in_panels(format) ? lay_out_panels(format) : lay_out_rows(format);
}
