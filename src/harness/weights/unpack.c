/* Reads packed bytes as ops/weights/layout.h and weights/panels.h define them. Each read marks its bits, so that what
 * is left must be padding. */
#include "harness/weights/checkpoint.h"

#include "base/arith.h"
#include "harness/token/reference.h"
#include "ops/tensor.h"
#include "ops/weights/layout.h"
#include "weights/panels.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    const pack_state *state;
    const dg_weights_format *format;
    weights_layout layout;
    uint8_t *marks;
    int64_t expert;
    trial_verdict *verdict;
} packed_matrix;

/* `count` bits from `bit` of the byte at `offset` on. */
static uint32_t take(const packed_matrix *matrix, int64_t offset, int bit, int count) {
    uint32_t bits = 0;
    for (int i = 0; i < count; i++) {
        const int64_t at = offset + (bit + i) / 8;
        bits |= (uint32_t)(matrix->state->seen[at] >> (bit + i) % 8 & 1) << i;
        matrix->marks[at] |= (uint8_t)(1 << (bit + i) % 8);
    }
    return bits;
}

static void expect_value(const packed_matrix *matrix, const char *what, int64_t row, int64_t column, double seen,
                         double due) {
    if (seen != due && !(isnan(seen) && isnan(due)))
        verdict_fail(matrix->verdict, "the %s at [%" PRId64 ", %" PRId64 ", %" PRId64 "] is %.9g, not %.9g", what,
                     matrix->expert, row, column, seen, due);
}

static uint32_t code_in_row(const packed_matrix *matrix, int64_t row, int64_t column) {
    const int64_t start = row * matrix->layout.row_bytes;
    const int bytes = dtype_bytes(matrix->format->codes), half = (int)(column % 32 / 16), place = (int)(column % 4);
    if (matrix->format->codes != DG_E2M1X2)
        return take(matrix, start + column * bytes, 0, 8 * bytes);
    const int64_t word = start + column / 32 * 16 + column % 16 / 4 * 4;
    /* A sign stands at the top of a nibble, though not of its own. */
    return take(matrix, word, 16 * half + 4 * place, 3) | take(matrix, word, 8 * place + 7 - 4 * half, 1) << 3;
}

static void verify_row(const packed_matrix *matrix, int64_t row) {
    const dg_weights_format *format = matrix->format;
    const weights_layout *layout = &matrix->layout;
    const checkpoint_row source = checkpoint_find_row(&matrix->state->host, matrix->expert, row);
    for (int64_t column = 0; column < format->k; column++) {
        const checkpoint_weight weight = checkpoint_read(&source, column);
        expect_value(matrix, "code", row, column, code_in_row(matrix, row, column), weight.code_bits);
        if (format->scales == DG_NONE)
            continue;
        const int64_t group = format->block.k == DG_WHOLE ? 0 : column / format->block.k;
        const int64_t start = layout->scales + 4 * (row / format->block.rows) * layout->scale_row_stride;
        const int64_t stride = 4 * layout->scale_column_stride;
        if (format->scales == DG_UE8M0)
            expect_value(matrix, "scale", row, column, take(matrix, start + group / 4 * stride + group % 4, 0, 8),
                         weight.scale_bits);
        else
            expect_value(matrix, "scale", row, column,
                         reference_decode(DG_FP32, take(matrix, start + group * stride, 0, 32)), weight.scale);
    }
}

/* A's column, or -1. */
static int64_t column_of(const packed_matrix *matrix, int64_t packed_column) {
    if (packed_column >= matrix->format->packed_k)
        return -1;
    if (matrix->format->flags & DG_WEIGHTS_REORDERED)
        return (int32_t)take(matrix, matrix->layout.order + 4 * packed_column, 0, 32);
    return max64(packed_column - matrix->format->k_lead, -1);
}

/* Groups rise, and so do the columns within each. With the count, that leaves each column one place. */
static void verify_order(const packed_matrix *matrix) {
    const int64_t k = matrix->format->k;
    int64_t count = 0, previous = -1;
    for (int64_t at = 0; at < matrix->format->packed_k; at++) {
        const int64_t column = column_of(matrix, at);
        if (column == -1)
            continue;
        int64_t rank = -1;
        if (column >= 0 && column < k && matrix->format->n > 0) {
            const checkpoint_row source = checkpoint_find_row(&matrix->state->host, matrix->expert, 0);
            rank = checkpoint_read(&source, column).group * k + column;
        }
        if (rank <= previous && matrix->format->n > 0)
            verdict_fail(matrix->verdict, "order[%" PRId64 "] = %" PRId64 " is out of place", at, column);
        previous = rank;
        count++;
    }
    expect_value(matrix, "count of ordered columns", 0, 0, (double)count, (double)k);
}

/* INT4 codes count from 0 to 15. */
static double code_in_unit(const packed_matrix *matrix, int64_t unit, int row, int column) {
    const int chunk = column / PANEL_CHUNK_K, k = column % PANEL_CHUNK_K, j = k / 8, half = 16 * (k % 2);
    if (matrix->format->flags & DG_WEIGHTS_FOR_E4M3) {
        const uint32_t bits = take(matrix, unit + panel_word_offset(row, chunk, k % 16 / 4), k % 4 * 8 + k / 16 * 4, 4);
        return 8 + (bits & 1 ? -(bits + 1.0) : bits) / 2;
    }
    const int64_t word = unit + panel_word_offset(row, chunk, k % 8 / 2);
    if (matrix->format->codes == DG_UINT4X2)
        return take(matrix, word, half + 4 * j, 4);
    return e2m1_value(take(matrix, word, half + panel_magnitude_bit(j), 3) |
                      take(matrix, word, half + panel_sign_bit(j), 1) << 3);
}

static float channel_scale_for(const packed_matrix *matrix, const checkpoint_row *source) {
    const int32_t type = matrix->format->scales;
    const float tensor_scale = checkpoint_tensor_scale(source);
    if (type == DG_E4M3)
        return source->args->flags & DG_PACK_TENSOR_SCALE_DIVIDES ? 128 / tensor_scale : 128 * tensor_scale;
    int exponent = type == DG_BF16 ? -126 : -127;
    for (int64_t column = 0; column < matrix->format->k; column++) {
        const double scale = checkpoint_read(source, column).scale;
        if (isfinite(scale) && scale != 0)
            exponent = (int)max64(exponent, ilogb(scale));
    }
    return type == DG_FP16 ? 1 : ldexpf(1, exponent + (type == DG_BF16 ? 6 : -1));
}

/* The checkpoint's scale that a stored one stands for, but for NVFP4's sign. */
static double scale_from(int32_t type, uint32_t bits, double channel_scale) {
    if (type == DG_BF16 || type == DG_FP16)
        return ldexp(reference_decode(type, bits) * channel_scale, type == DG_BF16 ? -133 : 0);
    if (bits == 255)
        return NAN;
    return type == DG_UE8M0 ? ldexp(channel_scale, (int)bits - 253) : reference_decode(DG_FP16, bits << 7) / 128;
}

static void verify_panel_row(const packed_matrix *matrix, int64_t row) {
    const dg_weights_format *format = matrix->format;
    const checkpoint_row source = checkpoint_find_row(&matrix->state->host, matrix->expert, row);
    const int groups = PANEL_UNIT_K / format->block.k, bytes = dtype_bytes(format->scales);
    const int64_t units = ceil_div(format->packed_k, PANEL_UNIT_K);
    const float channel_scale = reference_decode(DG_FP32, take(matrix, matrix->layout.channel_scales + 4 * row, 0, 32));
    expect_value(matrix, "channel scale", row, 0, channel_scale, channel_scale_for(matrix, &source));
    for (int64_t at = 0; at < units * PANEL_UNIT_K; at++) {
        const int64_t unit = (row / PANEL_ROWS * units + at / PANEL_UNIT_K) * matrix->layout.unit_bytes;
        const int64_t values = unit + PANEL_CODE_BYTES, column = column_of(matrix, at);
        const int64_t index =
            panel_value_index((int)(row % PANEL_ROWS), (int)(at % PANEL_UNIT_K) / format->block.k, groups);
        double zero_point = format->codes == DG_UINT4X2 ? 8 : 0;
        if (format->flags & DG_WEIGHTS_ZERO_POINTS)
            zero_point = take(matrix, values + panel_values_bytes(format->block.k, bytes) + index, 0, 8);
        const double code = code_in_unit(matrix, unit, (int)(row % PANEL_ROWS), (int)(at % PANEL_UNIT_K));
        expect_value(matrix, "zero point", row, at, zero_point, fmin(zero_point, 16));
        if (column < 0) {
            expect_value(matrix, "code of no weight", row, at, code, fmin(zero_point, 15));
            continue;
        }
        const checkpoint_weight weight = checkpoint_read(&source, column);
        const double scale =
            scale_from(format->scales, take(matrix, values + index * bytes, 0, 8 * bytes), channel_scale);
        const double due = weight.zero_point > 16 ? NAN : (weight.code - weight.zero_point) * weight.scale;
        expect_value(matrix, "weight", row, column, (code - zero_point) * scale, due);
        if (format->scales == DG_E4M3 && weight.scale == 0)
            expect_value(matrix, "code with a scale of 0", row, column, code, 0);
    }
}

void verify_packed_matrix(op_trial *trial, int64_t expert, trial_verdict *verdict) {
    const pack_state *state = trial->state;
    const dg_weights_format *format = &state->format;
    const packed_matrix matrix = {state,  format, weights_layout_of(format), calloc((size_t)state->matrix_bytes + 1, 1),
                                  expert, verdict};
    if (!matrix.marks) {
        verdict_fail(verdict, "no host memory to unpack the weights");
        return;
    }
    if (format->flags & DG_WEIGHTS_REORDERED)
        verify_order(&matrix);
    for (int64_t row = 0; row < format->n && !verdict->wrong; row++)
        (matrix.layout.in_panels ? verify_panel_row : verify_row)(&matrix, row);
    for (int64_t at = 0; at < state->output_stride && !verdict->wrong; at++)
        if (at < state->matrix_bytes ? state->seen[at] & ~matrix.marks[at] : state->seen[at] != POISON_BYTE)
            verdict_fail(verdict, "byte %" PRId64 " of matrix %" PRId64 " is 0x%02x, though it is padding or a gap", at,
                         expert, state->seen[at]);
    free(matrix.marks);
}
