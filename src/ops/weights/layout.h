/* Where the parts of one packed matrix lie. Users store these bytes, so a format's layout never changes.
 *
 *   Codes           Scales           Block                         Lie in
 *   BF16, FP16      None             Zeros                         Rows
 *   E4M3            FP32             1 x WHOLE, or squares of      Rows
 *                                    32, 64 or 128
 *   E4M3            UE8M0            1 x 32                        Rows
 *   E2M1, FOR_E4M3  UE8M0            1 x 32                        Rows, in dg_pack_fp4's order
 *   E2M1            UE8M0; or E4M3   1 x 32; or 1 x 16             Panels
 *   INT4            BF16 or FP16     1 x 32, 64 or 128             Panels, with or without zero points
 *   INT4, FOR_E4M3  BF16 or FP16     1 x 128                       Panels
 *
 * Rows are what the GEMMs also take unpacked: FP32 scales lie row by row, and UE8M0 ones as UE8M0X4, column by column.
 * Panels are in kernel_templates/weights/panels.h. Only they have a lead of zero columns, or an order of K. */
#pragma once

#include "dgjit/weights.h"

#include <stdbool.h>

/* Offsets and sizes count bytes. The codes are at offset 0. */
typedef struct {
    bool in_panels;
    int64_t row_bytes;                                                        /* From one row of codes to the next. */
    int64_t unit_bytes;                                                       /* Of a panel. */
    int64_t scales;                                                           /* Of rows. */
    int64_t scale_rows, scale_columns, scale_row_stride, scale_column_stride; /* In words. */
    int64_t channel_scales;                                                   /* Of panels: FP32, for whole panels. */
    int64_t order; /* If reordered: for each packed column, the INT32 column of A, or -1 for none. */
    int64_t bytes;
} weights_layout;

/* The format is in the table above, and its sizes agree. `name` is for the error. */
dg_status weights_check_format(const char *name, const dg_weights_format *format);
weights_layout weights_layout_of(const dg_weights_format *format);
