#include "harness/moe/layer.h"

#include "base/arith.h"
#include "harness/gpu_internal.h"
#include "ops/tensor.h"

#include <math.h>

/* The spread of values before they are scaled. */
static const float E4M3_DEVIATION = 128, FP4_DEVIATION = 2.5F;

static dg_tensor allocate(gpu_rig *gpu, int dtype, int64_t experts, int64_t rows, int64_t columns) {
    void *data = gpu_alloc(gpu, (size_t)(experts * rows * columns * dtype_bytes(dtype)));
    return PACKED_TENSOR(data, dtype, experts, rows, columns);
}

/* Scales for rows of `k` values differ by up to a factor of 4, around `typical`. The rest of a row's last word is not
 * written. */
static void fill_scales(moe_layer *layer, const dg_tensor *scales, int64_t k, float typical) {
    const uint64_t seed = random_next(&layer->random);
    const dg_tensor bytes = {scales->data,
                             DG_UE8M0,
                             3,
                             {scales->shape[0], scales->shape[1], ceil_div(k, 32)},
                             {4 * scales->stride[0], 4 * scales->stride[1], 1}};
    gpu_fill(layer->gpu, scales->dtype == DG_UE8M0X4 && k % 128 != 0 ? &bytes : scales,
             scales->dtype == DG_FP32 ? (fill_values){FILL_UNIFORM, 1.2F * typical, 0.4F * typical, seed}
                                      : (fill_values){FILL_POWER_OF_TWO, 3, roundf(log2f(typical)) - 1, seed});
}

/* Draws one linear's weights, scaled so that products come out near 1 for inputs near 1, where SiLU is not linear. */
static dg_status make_linear(moe_layer *layer, int linear, bool timed) {
    gpu_rig *gpu = layer->gpu;
    const moe_shape *shape = &layer->problem.shape;
    const int64_t n = moe_linear_n(shape, linear), k = moe_linear_k(shape, linear);
    const float deviation = shape->mx ? FP4_DEVIATION : E4M3_DEVIATION;
    dg_tensor *weights = &layer->plain_weights[linear], *scales = &layer->plain_scales[linear];
    /* Rows are as far apart as TMA needs, with poison between them. */
    const int32_t type = shape->mx ? DG_E2M1X2 : DG_E4M3;
    const int64_t row_bytes = moe_weight_row_bytes(shape, linear, type), blocks = MOE_SCALE_BLOCKS(k);
    const dg_tensor whole_rows = *weights = allocate(gpu, type, shape->experts, n, round_up(row_bytes, 16));
    weights->shape[2] = row_bytes;
    *scales = allocate(gpu, shape->mx ? DG_UE8M0X4 : DG_FP32, shape->experts, moe_scale_rows(shape, linear), blocks);
    if (timed) /* As dg_transform_scales leaves the rest of a word. */
        gpu_set_bytes(gpu, scales->data, 0, (size_t)(4 * shape->experts * scales->stride[0]));
    gpu_fill(gpu, weights, (fill_values){FILL_NORMAL, deviation, 0, random_next(&layer->random)});
    fill_scales(layer, scales, k, 1 / (deviation * sqrtf((float)k)));
    layer->weights[linear] = *weights;
    layer->scales[linear] = *scales;
    if (layer->problem.weight_type != DG_E2M1X2_PACKED)
        return gpu_finish(gpu);

    layer->weights[linear] = timed ? whole_rows : allocate(gpu, DG_E2M1X2, shape->experts, n, whole_rows.shape[2]);
    layer->weights[linear].dtype = DG_E2M1X2_PACKED;
    layer->scales[linear] = allocate(gpu, DG_UE8M0X4, shape->experts, n, blocks);
    layer->scales[linear].stride[1] = 1;
    layer->scales[linear].stride[2] = n;
    TRY(gpu_finish(gpu));
    const dg_moe_transform_weights_args args = {sizeof args,          0, whole_rows, *scales, layer->weights[linear],
                                                layer->scales[linear]};
    return dg_moe_transform_weights(gpu_context(gpu), &args,
                                    &(dg_queue){.size = sizeof(dg_queue), .stream = gpu_stream(gpu)});
}

/* Where DeepGEMM's order has a row of weights. */
static int64_t interleaved_row(const moe_shape *shape, int linear, int64_t row) {
    const int64_t channel = row % shape->inter;
    return linear == 1 ? row : channel / 8 * 16 + row / shape->inter * 8 + channel % 8;
}

static void interleave_weights(moe_layer *layer) {
    const moe_shape *shape = &layer->problem.shape;
    dg_tensor *weights = &layer->weights[0];
    const int64_t n = weights->shape[1], row_bytes = weights->stride[1];
    const char *from = weights->data;
    char *to = weights->data = gpu_alloc(layer->gpu, (size_t)(shape->experts * weights->stride[0]));
    for (int64_t row = 0; to && row < shape->experts * n; row += 8)
        gpu_copy(layer->gpu, to + (row / n * n + interleaved_row(shape, 0, row % n)) * row_bytes,
                 from + row * row_bytes, (size_t)(8 * row_bytes));
}

/* The result is column-major, as the engines have it. */
static void transpose_scale_rows(moe_layer *layer, int linear) {
    const dg_tensor *plain = &layer->plain_scales[linear];
    const int64_t experts = plain->shape[0], n = plain->shape[1], words = plain->shape[2];
    const size_t bytes = (size_t)(4 * experts * n * words);
    uint32_t *from = gpu_alloc_host(layer->gpu, bytes), *to = gpu_alloc_host(layer->gpu, bytes);
    if (!from || !to)
        return;
    gpu_download(layer->gpu, from, plain->data, bytes);
    for (int64_t row = 0; row < experts * n; row++) {
        const int64_t at = interleaved_row(&layer->problem.shape, linear, row % n);
        for (int64_t word = 0; word < words; word++)
            to[(row / n * words + word) * n + at / 128 * 128 + at % 32 * 4 + at % 128 / 32] = from[row * words + word];
    }
    dg_tensor *scales = &layer->scales[linear];
    *scales = allocate(layer->gpu, DG_UE8M0X4, experts, n, words);
    scales->stride[1] = 1;
    scales->stride[2] = n;
    gpu_upload(layer->gpu, scales->data, to, bytes);
}

dg_status moe_layer_create(gpu_rig *gpu, const moe_problem *problem, int64_t tokens, const trial_options *options,
                           moe_layer *layer) {
    const moe_shape *shape = &problem->shape;
    const size_t pairs = (size_t)(tokens * shape->topk);
    *layer = (moe_layer){.gpu = gpu, .problem = *problem, .tokens = tokens, .random = options->seed};
    TRY(make_linear(layer, 0, options->timed));
    TRY(make_linear(layer, 1, options->timed));
    if (problem->deep_gemm_order)
        interleave_weights(layer);
    for (int linear = 0; problem->deep_gemm_order && shape->mx && linear < 2; linear++)
        transpose_scale_rows(layer, linear);
    const dg_tensor x = allocate(gpu, DG_E4M3, 1, tokens, shape->hidden);
    const dg_tensor x_sf =
        allocate(gpu, moe_has_mx_tokens(problem) ? DG_UE8M0X4 : DG_FP32, 1, tokens, MOE_SCALE_BLOCKS(shape->hidden));
    layer->x = x.data;
    layer->x_sf = x_sf.data;
    layer->ids = gpu_alloc(gpu, pairs * sizeof(int64_t));
    layer->slot_weights = gpu_alloc(gpu, pairs * sizeof(float));
    layer->host_ids = gpu_alloc_host(gpu, pairs * sizeof(int64_t));
    layer->host_slot_weights = gpu_alloc_host(gpu, pairs * sizeof(float));
    TRY(gpu_finish(gpu));
    gpu_fill(gpu, &x, (fill_values){FILL_NORMAL, E4M3_DEVIATION, 0, random_next(&layer->random)});
    fill_scales(layer, &x_sf, shape->hidden, 1 / E4M3_DEVIATION);
    gpu_fill_uniform(gpu, layer->slot_weights, DG_FP32, (int64_t)pairs, 0.05F, 1, random_next(&layer->random));
    gpu_download(gpu, layer->host_slot_weights, layer->slot_weights, pairs * sizeof(float));
    moe_layer_reroute(layer, options->timed ? ROUTING_DISTINCT : ROUTING_ROUGH);
    return gpu_finish(gpu);
}

static void draw_distinct(moe_layer *layer, int64_t *ids) {
    const moe_shape *shape = &layer->problem.shape;
    for (int64_t slot = 0; slot < shape->topk;) {
        ids[slot] = random_below(&layer->random, shape->experts);
        bool taken = false;
        for (int64_t earlier = slot - slot % shape->experts; earlier < slot; earlier++)
            taken |= ids[earlier] == ids[slot];
        slot += !taken;
    }
}

static void roughen(moe_layer *layer, int64_t *ids) {
    const moe_shape *shape = &layer->problem.shape;
    const int64_t invalid[] = {-1, -1, shape->experts, INT64_C(1) << 32, INT64_MIN, INT64_MAX};
    enum { ALL_EQUAL, NONE_VALID, KINDS_OF_TOKEN = 16 };
    const int64_t kind = random_below(&layer->random, KINDS_OF_TOKEN);
    for (int64_t slot = 0; slot < shape->topk; slot++)
        if (kind == ALL_EQUAL)
            ids[slot] = ids[0];
        else if (kind == NONE_VALID || random_below(&layer->random, 8) == 0)
            ids[slot] = invalid[random_below(&layer->random, COUNT_OF(invalid))];
}

void moe_layer_draw_ids(moe_layer *layer, moe_routing routing, int64_t count, int64_t *ids) {
    const int64_t topk = layer->problem.shape.topk, only = random_below(&layer->random, layer->problem.shape.experts);
    for (int64_t token = 0; token < count; token++, ids += topk) {
        draw_distinct(layer, ids);
        if (routing == ROUTING_ROUGH && token > 0)
            roughen(layer, ids);
        for (int64_t slot = 0; routing == ROUTING_ONE_EXPERT && slot < topk; slot++)
            ids[slot] = only;
    }
}

void moe_layer_reroute(moe_layer *layer, moe_routing routing) {
    moe_layer_draw_ids(layer, routing, layer->tokens, layer->host_ids);
    gpu_upload(layer->gpu, layer->ids, layer->host_ids,
               (size_t)(layer->tokens * layer->problem.shape.topk) * sizeof(int64_t));
    layer->expected = NULL;
}

void *moe_alloc_buffer(gpu_rig *gpu, const moe_shape *shape) {
    void *buffer = gpu_alloc(gpu, (size_t)moe_lay_out(shape).end);
    gpu_set_bytes(gpu, buffer, 0, sizeof(MoeHeader));
    return buffer;
}

void moe_layer_load(const moe_layer *layer, const moe_shape *shape, void *buffer, int64_t first, int64_t count) {
    const MoeLayout layout = moe_lay_out(shape);
    const struct {
        const void *from;
        int64_t offset, row_bytes;
    } inputs[] = {{layer->x, layout.x, shape->hidden},
                  {layer->x_sf, layout.x_sf, 4 * MOE_SCALE_BLOCKS(shape->hidden)},
                  {layer->ids, layout.topk_idx, 8 * shape->topk},
                  {layer->slot_weights, layout.topk_weights, 4 * shape->topk}};
    for (int i = 0; count > 0 && i < COUNT_OF(inputs); i++)
        gpu_copy(layer->gpu, (char *)buffer + inputs[i].offset,
                 (const char *)inputs[i].from + first * inputs[i].row_bytes, (size_t)(count * inputs[i].row_bytes));
}

static dg_tensor some_experts(dg_tensor tensor, int64_t first, int64_t count) {
    tensor.data = (char *)tensor.data + first * tensor.stride[0] * dtype_bytes(tensor.dtype);
    tensor.shape[0] = count;
    return tensor;
}

dg_mega_moe_args moe_layer_arguments(const moe_layer *layer, const moe_shape *shape, int64_t first_expert, int rank) {
    const int64_t count = shape->experts / shape->ranks, first = first_expert + rank * count;
    const bool clamps = isfinite(layer->problem.limit);
    const bool reordered = layer->problem.deep_gemm_order;
    moe_shape of_buffer = *shape;
    of_buffer.mx = moe_has_mx_tokens(&layer->problem);
    return (dg_mega_moe_args){.size = sizeof(dg_mega_moe_args),
                              .flags = (clamps ? DG_MOE_CLAMP : 0) | (layer->problem.fast_math ? DG_MOE_FAST_MATH : 0) |
                                       (reordered ? DG_MOE_DEEP_GEMM_ORDER : 0),
                              .shape = moe_shape_for_api(&of_buffer),
                              .rank = rank,
                              .first_expert = (int32_t)first_expert,
                              .l1_weights = some_experts(layer->weights[0], first, count),
                              .l1_scales = some_experts(layer->scales[0], first, count),
                              .l2_weights = some_experts(layer->weights[1], first, count),
                              .l2_scales = some_experts(layer->scales[1], first, count),
                              .limit = clamps ? (float)layer->problem.limit : 0};
}
