#include "harness/weights/checkpoint.h"

#include "base/arith.h"
#include "harness/token/reference.h"
#include "ops/tensor.h"

#include <math.h>
#include <string.h>

enum { PLAIN_BYTE = 0x38, RARELY = 64 };

size_t tensor_span_bytes(const dg_tensor *tensor) {
    int64_t span = 1;
    for (int dim = 0; dim < tensor->ndim; dim++)
        span += (tensor->shape[dim] - 1) * tensor->stride[dim];
    return tensor_empty(tensor) ? 0 : (size_t)(span * dtype_bytes(tensor->dtype));
}

/* Any bits, NaN included, except that BF16 stays below 2^122 and that few zero points are over 16. */
static uint32_t draw_element(int32_t dtype, uint64_t *random) {
    static const uint32_t bf16_edges[] = {0, 0x8001, 0x7c7f, 0x7f80, 0xffc0};
    const uint32_t bits = (uint32_t)random_next(random);
    if (dtype != DG_BF16 && dtype != DG_UINT8)
        return bits;
    if (random_below(random, RARELY) == 0)
        return dtype == DG_BF16 ? bf16_edges[bits % COUNT_OF(bf16_edges)] : bits;
    return dtype == DG_BF16 ? bits & 0xbfff : bits % 17;
}

static char *element_at(const dg_tensor *tensor, const int64_t *indices) {
    int64_t at = 0;
    for (int dim = 0; dim < tensor->ndim; dim++)
        at += tensor->shape[dim] > 1 ? indices[dim] * tensor->stride[dim] : 0;
    return (char *)tensor->data + at * dtype_bytes(tensor->dtype);
}

/* Shuffles equal groups. Where the scales have more groups than that needs, any of them may come up. */
static void draw_group_index(const dg_pack_weights_args *host, uint64_t *random) {
    const dg_tensor *index = &host->group_index, *scales = &host->parts[0].scales;
    const int last = index->ndim - 1;
    const int64_t k = index->shape[last], group = host->block.k == DG_WHOLE ? k : host->block.k;
    const int64_t groups = scales->shape[scales->ndim - (host->layout >= DG_LAYOUT_AWQ ? 2 : 1)];
    for (int64_t expert = 0; expert < (last ? index->shape[0] : 1); expert++)
        for (int64_t column = 0; column < k; column++) {
            int32_t *own = (int32_t *)element_at(index, (int64_t[]){last ? expert : column, column});
            const int64_t swapped = random_below(random, column + 1);
            int32_t *other = (int32_t *)element_at(index, (int64_t[]){last ? expert : swapped, swapped});
            *own = *other;
            *other = (int32_t)(groups > ceil_div(k, group) ? random_below(random, groups) : column / group);
        }
}

static double add_input(op_trial *trial, dg_tensor *on_gpu, dg_tensor *on_host, int offset, uint64_t *random) {
    pack_state *state = trial->state;
    const size_t bytes = tensor_present(on_gpu) ? tensor_span_bytes(on_gpu) : 0;
    const size_t element = (size_t)dtype_bytes(on_gpu->dtype), skipped = (size_t)offset * element;
    const bool is_index = on_gpu == &state->args.group_index, is_drawn = is_index || !trial->options.timed;
    char *start = bytes ? gpu_alloc(trial->gpu, skipped + bytes) : NULL;
    char *values = bytes && is_drawn ? gpu_alloc_host(trial->gpu, bytes) : NULL;
    if (!start || (is_drawn && !values))
        return 0;
    on_gpu->data = start + skipped;
    on_host->data = values;
    if (!is_drawn) {
        gpu_set_bytes(trial->gpu, on_gpu->data, PLAIN_BYTE, bytes);
        return (double)bytes;
    }
    for (size_t at = 0; at < bytes; at += element)
        memcpy(values + at, &(uint32_t){draw_element(on_gpu->dtype, random)}, element);
    if (is_index)
        draw_group_index(&state->host, random);
    gpu_upload(trial->gpu, on_gpu->data, values, bytes);
    return (double)bytes;
}

double checkpoint_create(op_trial *trial, int offset) {
    pack_state *state = trial->state;
    uint64_t random = trial->options.seed;
    state->host = state->args;
    double bytes = add_input(trial, &state->args.group_index, &state->host.group_index, offset, &random);
    for (int i = 0; i < DG_MAX_WEIGHTS_PARTS; i++) {
        dg_weights_part *on_gpu = &state->args.parts[i], *on_host = &state->host.parts[i];
        bytes += add_input(trial, &on_gpu->codes, &on_host->codes, offset, &random);
        bytes += add_input(trial, &on_gpu->scales, &on_host->scales, offset, &random);
        bytes += add_input(trial, &on_gpu->zero_points, &on_host->zero_points, offset, &random);
        bytes += add_input(trial, &on_gpu->tensor_scale, &on_host->tensor_scale, offset, &random);
    }
    return bytes;
}

checkpoint_row checkpoint_find_row(const dg_pack_weights_args *host, int64_t expert, int64_t packed_row) {
    for (const dg_weights_part *part = host->parts;; part++) {
        const dg_tensor *sized = host->layout >= DG_LAYOUT_AWQ ? &part->scales : &part->codes;
        const int64_t all = sized->shape[sized->ndim - (host->layout >= DG_LAYOUT_AWQ ? 1 : 2)];
        const int64_t rows = part->rows ? part->rows : all - part->first_row;
        if (packed_row < rows)
            return (checkpoint_row){host, part, expert, part->first_row + packed_row};
        packed_row -= rows;
    }
}

/* `along_n` and `along_k` count the tensor's own elements. */
static uint32_t bits_at(const checkpoint_row *row, const dg_tensor *tensor, int64_t along_n, int64_t along_k) {
    const bool transposed = row->args->layout >= DG_LAYOUT_AWQ;
    const int64_t indices[] = {row->expert, transposed ? along_k : along_n, transposed ? along_n : along_k};
    uint32_t bits = 0;
    memcpy(&bits, element_at(tensor, indices + (row->part->codes.ndim == 2)), (size_t)dtype_bytes(tensor->dtype));
    return bits;
}

/* From words that hold eight rows. */
static uint32_t nibble_of_row(const checkpoint_row *row, const dg_tensor *tensor, int64_t along_k) {
    static const int awq_nibbles[] = {0, 4, 1, 5, 2, 6, 3, 7};
    const int64_t nibble = row->args->layout == DG_LAYOUT_AWQ ? awq_nibbles[row->row % 8] : row->row % 8;
    return bits_at(row, tensor, row->row / 8, along_k) >> 4 * nibble & 15;
}

static uint32_t code_bits_at(const checkpoint_row *row, int64_t column) {
    const dg_tensor *codes = &row->part->codes;
    if (row->args->layout == DG_LAYOUT_AWQ)
        return nibble_of_row(row, codes, column);
    const int64_t count = codes->dtype == DG_INT32                                  ? 8
                          : codes->dtype == DG_E2M1X2 || codes->dtype == DG_UINT4X2 ? 2
                                                                                    : 1;
    const uint32_t bits = bits_at(row, codes, row->row, column / count);
    return count == 1 ? bits : bits >> 4 * (column % count) & 15;
}

double e2m1_value(uint32_t code) {
    static const double magnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    return code & 8 ? -magnitudes[code & 7] : magnitudes[code & 7];
}

checkpoint_weight checkpoint_read(const checkpoint_row *row, int64_t column) {
    const dg_pack_weights_args *args = row->args;
    const dg_weights_part *part = row->part;
    column += args->first_k;
    checkpoint_weight weight = {.code_bits = code_bits_at(row, column), .scale = 1};
    if (!tensor_present(&part->scales))
        return weight;
    weight.group = args->block.k == DG_WHOLE ? 0 : column / args->block.k;
    if (tensor_present(&args->group_index))
        weight.group = *(const int32_t *)element_at(
            &args->group_index, (int64_t[]){args->group_index.ndim == 2 ? row->expert : column, column});
    weight.scale_bits =
        bits_at(row, &part->scales, args->block.rows == DG_WHOLE ? 0 : row->row / args->block.rows, weight.group);
    const bool is_nan = part->scales.dtype == DG_UE8M0 && weight.scale_bits == 255;
    weight.scale = is_nan ? NAN : reference_decode(part->scales.dtype, weight.scale_bits);
    if (part->codes.dtype == DG_E2M1X2)
        weight.code = e2m1_value(weight.code_bits);
    else if (args->flags & DG_PACK_SIGNED_CODES)
        weight.code = weight.code_bits < 8 ? weight.code_bits : weight.code_bits - 16.0;
    else if (part->codes.dtype != DG_E4M3) {
        weight.code = weight.code_bits;
        weight.zero_point = 8;
    }
    if (tensor_present(&part->zero_points))
        weight.zero_point = args->layout == DG_LAYOUT_ROWS ? bits_at(row, &part->zero_points, row->row, weight.group)
                                                           : nibble_of_row(row, &part->zero_points, weight.group) +
                                                                 (args->layout == DG_LAYOUT_GPTQ);
    return weight;
}

float checkpoint_tensor_scale(const checkpoint_row *row) {
    const dg_tensor *scale = &row->part->tensor_scale;
    return tensor_present(scale) ? *(const float *)element_at(scale, &row->expert) : 1;
}
