/* The layer from its definition, in float64, rounded where the definition rounds. Its products are the GEMMs'
 * reference, on the checkpoint's weights.
 *
 * The kernel's first linear differs from the exact one in the last bits. An h that lies near a tie may then round to
 * the other E4M3 neighbour, up to an eighth away, and one large h can move a whole token by several percent. So the
 * reference also finds which h may do that, and each token is allowed what those would add. */
#include "harness/token/reference.h"
#include "base/arith.h"
#include "base/parallel.h"
#include "harness/gpu_internal.h"
#include "harness/moe/layer.h"
#include "ops/tensor.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

enum { MOST_REFERENCE_VALUES = 4 << 20, H_BLOCK = 128, OUTLYING_TOKENS = 8 };

/* These limits are for the layer's own normal data. docs/accuracy.md has the bounds that hold on any.
 * How far a right kernel's gate and up may be off, relative to their root mean square, and its SiLU, relatively. */
static const double LINEAR_TOLERANCE = 0x1p-9, SILU_TOLERANCE = 1e-5;
/* A token may be off by this share of its norm, for the roundings to BF16, plus this many times the norm of its doubt.
 * The margin is for columns of the weights that are not quite orthogonal. */
static const double ROUNDING_TOLERANCE = 0x1p-7, DOUBT_MARGIN = 1.25;
/* Few of the h in doubt do round the other way, so all tokens but the outlying ones keep this relative L2 error. */
static const double LAYER_TOLERANCE = 1.5e-2;

/* The sampled (token, slot) pairs that have an expert, ordered by it. */
typedef struct {
    int64_t count;
    int64_t *pairs, *starts; /* [count] and [E + 1] */
} pair_list;

static double round_to(int64_t dtype, double value) {
    return reference_decode(dtype, reference_encode(dtype, (float)value));
}

static int64_t sample_count(const moe_layer *layer) {
    return ceil_div(layer->tokens, layer->sample_step);
}

static bool list_pairs(const moe_layer *layer, pair_list *list) {
    const moe_shape *shape = &layer->problem.shape;
    *list = (pair_list){0, gpu_alloc_host(layer->gpu, (size_t)(sample_count(layer) * shape->topk) * sizeof(int64_t)),
                        gpu_alloc_host(layer->gpu, (size_t)(shape->experts + 1) * sizeof(int64_t))};
    if (!list->pairs || !list->starts)
        return false;
    for (int64_t expert = 0; expert < shape->experts; expert++) {
        for (int64_t token = 0; token < layer->tokens; token += layer->sample_step)
            for (int64_t pair = token * shape->topk; pair < (token + 1) * shape->topk; pair++)
                if (layer->host_ids[pair] == expert)
                    list->pairs[list->count++] = pair;
        list->starts[expert + 1] = list->count;
    }
    return true;
}

static reference_operand weights_of(const moe_layer *layer, int linear, int64_t expert) {
    const dg_tensor *weights = &layer->plain_weights[linear], *scales = &layer->plain_scales[linear];
    const bool mx = layer->problem.shape.mx;
    return (reference_operand){.data = (const char *)weights->data + expert * weights->stride[0],
                               .scale = (const uint32_t *)scales->data + expert * scales->stride[0],
                               .row_stride = weights->stride[1],
                               .k_stride = 1,
                               .scale_row_stride = scales->stride[1],
                               .scale_k_stride = 1,
                               .rows_per_scale = mx ? 1 : 128,
                               .k_per_scale = mx ? 32 : 128,
                               .type = (int)element_type_of(weights->dtype),
                               .scale_type = (int)element_type_of(scales->dtype)};
}

/* Each pair's row of `inputs` times its expert's weights. Null after a failure. */
static double *multiply(const moe_layer *layer, int linear, const pair_list *list, const float *inputs) {
    gpu_rig *gpu = layer->gpu;
    const moe_shape *shape = &layer->problem.shape;
    const int64_t n = moe_linear_n(shape, linear), k = moe_linear_k(shape, linear);
    const size_t outputs = (size_t)(list->count * n), input_bytes = (size_t)(list->count * k) * sizeof(float);
    const size_t piece_bytes = (size_t)shape->experts * sizeof(reference_piece);
    float *rows = gpu_alloc(gpu, input_bytes);
    reference_piece *pieces = gpu_alloc_host(gpu, piece_bytes), *uploaded = gpu_alloc(gpu, piece_bytes);
    double *products = gpu_alloc_host(gpu, outputs * sizeof(double));
    reference_params params = {
        uploaded, 0, n, 1, gpu_alloc(gpu, outputs * sizeof(double)), gpu_alloc(gpu, outputs * sizeof(float))};
    if (gpu_finish(gpu) != DG_OK)
        return NULL;
    for (int64_t expert = 0; expert < shape->experts; expert++) {
        const int64_t first = list->starts[expert], count = list->starts[expert + 1] - first;
        const reference_operand a = {.data = rows + first * k, .row_stride = k, .k_stride = 1, .type = ELEMENT_FP32};
        if (count > 0)
            pieces[params.piece_count++] = (reference_piece){a, weights_of(layer, linear, expert), count, k, first};
    }
    gpu_upload(gpu, rows, inputs, input_bytes);
    gpu_upload(gpu, uploaded, pieces, piece_bytes);
    gpu_set_bytes(gpu, params.product, 0, outputs * sizeof(double));
    gpu_launch(gpu, KERNEL_GEMM_REFERENCE, ceil_div(n, REFERENCE_TILE), 4, params.piece_count, &params);
    gpu_download(gpu, products, params.product, outputs * sizeof(double));
    return gpu_finish(gpu) == DG_OK ? products : NULL;
}

static float *gather_tokens(const moe_layer *layer, const pair_list *list) {
    gpu_rig *gpu = layer->gpu;
    const moe_shape *shape = &layer->problem.shape;
    const size_t values = (size_t)(layer->tokens * shape->hidden);
    const int64_t blocks = MOE_SCALE_BLOCKS(shape->hidden);
    const size_t scale_bytes = (size_t)(4 * layer->tokens * blocks);
    uint8_t *x = gpu_alloc_host(gpu, values), *x_sf = gpu_alloc_host(gpu, scale_bytes);
    float *rows = gpu_alloc_host(gpu, (size_t)(list->count * shape->hidden) * sizeof(float));
    gpu_download(gpu, x, layer->x, values);
    gpu_download(gpu, x_sf, layer->x_sf, scale_bytes);
    if (gpu_finish(gpu) != DG_OK)
        return NULL;
    for (int64_t i = 0; i < list->count * shape->hidden; i++) {
        const int64_t token = list->pairs[i / shape->hidden] / shape->topk, column = i % shape->hidden;
        const int64_t at = token * 128 * blocks + column;
        rows[i] = reference_decode(DG_E4M3, x[token * shape->hidden + column]) *
                  (moe_has_mx_tokens(&layer->problem) ? reference_decode(DG_UE8M0, x_sf[at / 32])
                                                      : ((float *)x_sf)[at / 128]);
    }
    return rows;
}

static void round_to_e4m3(float *block, int count) {
    const float scale = reference_scale(DG_E4M3, true, reference_amax(block, count));
    for (int i = 0; i < count; i++)
        block[i] = reference_decode(DG_E4M3, reference_encode(DG_E4M3, block[i] / scale)) * scale;
}

typedef struct {
    const moe_layer *layer;
    const pair_list *list;
    const double *first; /* [pairs, 2 I] */
    float *h, *doubts;   /* [pairs, I]. A doubt is how far a right kernel's h may be from this one. */
} activation;

static void activate(void *context, int index) {
    /* Which way the gate moves, and which way the magnitudes of up and SiLU do. The first is the reference itself. */
    static const int moves[][2] = {{0, 0}, {-1, -1}, {-1, 1}, {1, -1}, {1, 1}};
    const activation *of = context;
    const int64_t inter = of->layer->problem.shape.inter;
    const double *gate = of->first + 2 * inter * index, *up = gate + inter;
    const float weight = of->layer->host_slot_weights[of->list->pairs[index]], limit = (float)of->layer->problem.limit;
    float *h = of->h + inter * index, *doubts = of->doubts + inter * index;
    double squares = 0;
    for (int64_t i = 0; i < 2 * inter; i++)
        squares += gate[i] * gate[i];
    const double slack = LINEAR_TOLERANCE * sqrt(squares / (double)(2 * inter));
    for (int64_t start = 0; start < inter; start += H_BLOCK)
        for (int move = 0; move < COUNT_OF(moves); move++) {
            const int count = (int)min64(inter - start, H_BLOCK);
            float block[H_BLOCK];
            for (int64_t i = start; i < start + count; i++)
                block[i - start] =
                    reference_swiglu((float)round_to(DG_BF16, gate[i] + moves[move][0] * slack),
                                     (float)round_to(DG_BF16, up[i] + moves[move][1] * copysign(slack, up[i])), limit,
                                     weight, moves[move][1] * SILU_TOLERANCE);
            round_to_e4m3(block, count);
            for (int64_t i = start; i < start + count; i++)
                if (move == 0)
                    h[i] = block[i - start];
                else
                    doubts[i] = fmaxf(doubts[i], fabsf(block[i - start] - h[i]));
        }
}

/* Applies the second linear to each pair's row, and adds up each sampled token's slots in `sums`, which are zero. */
static bool combine(const moe_layer *layer, const pair_list *list, const float *rows, double *sums) {
    const moe_shape *shape = &layer->problem.shape;
    const int64_t hidden = shape->hidden;
    const double *slots = multiply(layer, 1, list, rows);
    if (!slots)
        return false;
    for (int64_t i = 0; i < list->count * hidden; i++)
        sums[list->pairs[i / hidden] / shape->topk / layer->sample_step * hidden + i % hidden] +=
            round_to(DG_BF16, slots[i]);
    for (int64_t i = 0; i < sample_count(layer) * hidden; i++)
        sums[i] = round_to(layer->problem.output_type, sums[i]);
    return true;
}

/* Fills `expected` with y [samples, H], followed by the same for the doubts. */
static void compute_expected(moe_layer *layer) {
    const moe_shape *shape = &layer->problem.shape;
    const int64_t hidden = shape->hidden, inter = shape->inter;
    layer->sample_step =
        max64(ceil_div(layer->tokens * shape->topk * max64(hidden, 2 * inter), MOST_REFERENCE_VALUES), 1);
    pair_list list;
    const float *x = list_pairs(layer, &list) ? gather_tokens(layer, &list) : NULL;
    const double *first = x ? multiply(layer, 0, &list, x) : NULL;
    const int64_t h_values = list.count * inter, y_values = sample_count(layer) * hidden;
    float *h = gpu_alloc_host(layer->gpu, (size_t)(2 * h_values) * sizeof(float));
    double *sums = gpu_alloc_host(layer->gpu, (size_t)(2 * y_values) * sizeof(double));
    if (!first || !h || !sums)
        return;
    parallel_for((int)list.count, 0, activate, &(activation){layer, &list, first, h, h + h_values});
    if (combine(layer, &list, h, sums) && combine(layer, &list, h + h_values, sums + y_values))
        layer->expected = sums;
}

/* Keeps the largest values so far in `kept`, and returns the one that is left over. */
static double keep_largest(double kept[OUTLYING_TOKENS], double value) {
    for (int i = 0; i < OUTLYING_TOKENS; i++) {
        const double smaller = fmin(kept[i], value);
        kept[i] = fmax(kept[i], value);
        value = smaller;
    }
    return value;
}

void moe_layer_judge_values(moe_layer *layer, const float *y, trial_verdict *verdict) {
    const int64_t hidden = layer->problem.shape.hidden;
    if (layer->tokens == 0)
        return;
    if (!layer->expected)
        compute_expected(layer);
    if (!layer->expected) {
        verdict_fail(verdict, "there is no reference");
        return;
    }
    for (int64_t i = 0; i < layer->tokens * hidden && !verdict->wrong; i++)
        if (!isfinite(y[i]))
            verdict_fail(verdict, "y[%" PRId64 ", %" PRId64 "] = %g", i / hidden, i % hidden, y[i]);
    const double *doubts = layer->expected + sample_count(layer) * hidden;
    double all_errors = 0, all_sizes = 0, excess = 0, outlying[OUTLYING_TOKENS] = {0};
    for (int64_t sample = 0; sample < sample_count(layer); sample++) {
        const int64_t token = sample * layer->sample_step;
        double errors = 0, sizes = 0, doubt = 0;
        for (int64_t column = 0; column < hidden; column++) {
            const double expected = layer->expected[sample * hidden + column];
            errors += (y[token * hidden + column] - expected) * (y[token * hidden + column] - expected);
            sizes += expected * expected;
            doubt += doubts[sample * hidden + column] * doubts[sample * hidden + column];
        }
        const double allowed = ROUNDING_TOLERANCE * sqrt(sizes) + DOUBT_MARGIN * sqrt(doubt);
        if (sqrt(errors) > allowed)
            verdict_fail(verdict, "token %" PRId64 " is off by %.3g, over %.3g, where its norm is %.3g", token,
                         sqrt(errors), allowed, sqrt(sizes));
        excess += keep_largest(outlying, errors - LAYER_TOLERANCE * LAYER_TOLERANCE * sizes);
        all_errors += errors;
        all_sizes += sizes;
    }
    verdict->error = all_sizes > 0 ? sqrt(all_errors / all_sizes) : 0;
    if (excess > 0)
        verdict_fail(verdict, "the relative L2 error is %.3g, and over %.3g even without the %d worst tokens",
                     verdict->error, LAYER_TOLERANCE, OUTLYING_TOKENS);
}

void moe_layer_judge(moe_layer *layer, const void *y, trial_verdict *verdict) {
    const size_t count = (size_t)(layer->tokens * layer->problem.shape.hidden);
    float *values = malloc(count * sizeof(float) + 1);
    if (!values) {
        verdict_fail(verdict, "there is no host memory for y");
        return;
    }
    /* Converted in place, from the end. */
    gpu_download(layer->gpu, values, y, count * sizeof(uint16_t));
    if (gpu_finish(layer->gpu) == DG_OK) {
        for (size_t i = count; i-- > 0;)
            values[i] = reference_decode(layer->problem.output_type, ((const uint16_t *)values)[i]);
        moe_layer_judge_values(layer, values, verdict);
    }
    free(values);
}

void moe_layer_judge_counts(const moe_layer *layer, const void *received, int calls, trial_verdict *verdict) {
    const moe_shape *shape = &layer->problem.shape;
    int32_t seen[MOE_MAX_EXPERTS] = {0}, sent[MOE_MAX_EXPERTS] = {0};
    gpu_download(layer->gpu, seen, received, (size_t)shape->experts * sizeof(int32_t));
    for (int64_t pair = 0; pair < layer->tokens * shape->topk; pair++)
        if (moe_id_is_valid(layer, layer->host_ids[pair]))
            sent[layer->host_ids[pair]] += calls;
    for (int64_t expert = 0; expert < shape->experts; expert++)
        if (seen[expert] != sent[expert])
            verdict_fail(verdict, "received[%" PRId64 "] = %d, not %d", expert, seen[expert], sent[expert]);
}
