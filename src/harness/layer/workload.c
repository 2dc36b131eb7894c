/* The workload of moe_layer and linear. */
#include "base/arith.h"
#include "harness/layer/state.h"
#include "manifest/call.h"

#include <inttypes.h>
#include <math.h>

static const char *const operators[] = {"moe_layer", "linear", NULL};

static void bench_cases(text *lines) {
    /* MXFP4 is timed at each precision, and then once more as the case that takes their best: see bench.c. */
    static const char *const formats[][2] = {{"mxfp4", " acts=16_bit"},
                                             {"mxfp4", " acts=e4m3_block"},
                                             {"mxfp4", " acts=e4m3_token"},
                                             {"mxfp4", ""},
                                             {"fp8", ""}};
    static const int shapes[][3] = {{256, 7168, 256}, {128, 2048, 768}, {32, 7168, 2048}},
                     tokens[] = {1, 16, 128, 4096};
    for (int shape = 0; shape < COUNT_OF(shapes); shape++)
        for (int i = 0; i < COUNT_OF(tokens); i++)
            for (int format = 0; format < COUNT_OF(formats); format++)
                text_printf(lines, "moe_layer weights=%s tokens=%d experts=%d topk=8 hidden=%d inter=%d%s\n",
                            formats[format][0], tokens[i], shapes[shape][0], shapes[shape][1], shapes[shape][2],
                            formats[format][1]);
    for (int m = 1; m <= 4096; m *= 16)
        text_printf(lines,
                    "linear weights=fp8 m=%d n=7168 k=2048 constant=1\n"
                    "linear weights=fp8 m=%d n=2304 k=7168 linears=2 activation=silu gating=halves constant=1\n",
                    m, m);
}

static void check_cases(text *lines) {
    static const char *const cases[] = {
        "weights=fp8 tokens=5 experts=40 topk=8 hidden=768 inter=256 shared_inter=384 shared_gate=1 limit=1.5",
        "weights=mxfp4 tokens=1 experts=64 topk=8 hidden=2048 inter=256",
        "weights=nvfp4 tokens=2 experts=64 topk=6 hidden=1024 inter=384 shared_inter=256 shared_gate=1",
        "weights=mxfp4 tokens=700 experts=12 topk=6 hidden=512 inter=384 mapped_experts=24 ids=int64 skew=1",
        "weights=mxfp4 tokens=37 experts=8 topk=4 hidden=360 inter=360 acts=16_bit activation=swiglu_oai "
        "gating=interleaved limit=2 bias=bf16",
        "weights=e4m3_channel tokens=133 experts=16 topk=1 hidden=640 inter=1100 type=fp16 weights_on_input=1 "
        "shared_inter=200 shared_weights=16_bit"};
    for (int i = 0; i < COUNT_OF(cases); i++)
        text_printf(lines, "moe_layer %s\n", cases[i]);
    text_printf(lines, "linear weights=fp8 m=2 n=2112 k=7168 constant=1\n"
                       "linear weights=mxfp4 m=1 n=1096 k=1160 linears=2 activation=silu gating=halves\n"
                       "linear weights=int4 packing=both m=3 n=584 k=1152 linears=2 activation=gelu bias=bf16\n"
                       "linear weights=e4m3_channel m=133 n=333 k=1152 activation=silu gating=halves y_scale=block\n");
}

/* A GEMM whose trial has such weights. */
static void write_gemm(const layer_problem *layer, int linear, text *call) {
    const layer_linear own = layer_linear_of(layer, linear);
    const bool is_routed = layer_is_routed(layer, linear);
    const char *type = layer->type == DG_BF16 ? "bf16" : "fp16", *kind = is_routed ? "masked" : "dense";
    const field_choice *format = gemm_weights;
    while (format->name && format->value != own.weights)
        format++;
    if (format->name)
        text_printf(call, "quant_%s weights=%s acts=%s zero_point=%d reordered=%d", kind, format->name,
                    layer_scale_k(layer, linear) == NO_SCALES ? type : "e4m3",
                    (own.packing & DG_WEIGHTS_ZERO_POINTS) != 0, (own.packing & DG_WEIGHTS_REORDERED) != 0);
    else
        text_printf(call, "bf16_%s type=%s", kind, type);
    if (is_routed)
        text_printf(call, " groups=%" PRId64 " rows=1 max_m=1", layer->experts);
    else
        text_printf(call, " m=1");
    text_printf(call, " n=%" PRId64 " k=%" PRId64, layer_n(layer, linear), layer_k(layer, linear));
}

/* Their values are about 1. */
static dg_status create_weights(op_trial *trial, int linear) {
    layer_trial *state = trial->state;
    text call = {0};
    call_range range;
    write_gemm(&state->problem, linear, &call);
    const dg_status parsed = call_parse(text_string(&call), &range);
    text_free(&call);
    TRY(parsed);
    op_trial gemm = *trial;
    gemm.call = range.call;
    gemm.options = (trial_options){.seed = trial->options.seed * LAYER_LINEARS + (uint64_t)linear};
    TRY(workload_find(range.call.op->name)->create(&gemm));
    state->linears[linear] = gemm.state;
    if (!gemm_packs_weights(&state->linears[linear]->problem))
        gemm_pack_weights(&gemm);
    *layer_weights(&state->args, linear) = state->linears[linear]->weights;
    return gpu_finish(trial->gpu);
}

static dg_tensor create_rows(op_trial *trial, int64_t dtype, int64_t rows, int64_t columns, int64_t gap) {
    dg_tensor tensor = {NULL, (int32_t)dtype, 2, {rows, columns}, {columns + gap, 1}};
    tensor.data = gpu_alloc(trial->gpu, layer_span_bytes(&tensor));
    return tensor;
}

static void fill(op_trial *trial, const dg_tensor *tensor, double deviation) {
    const uint64_t seed = random_next(&((layer_trial *)trial->state)->random);
    gpu_fill(trial->gpu, tensor, (fill_values){FILL_NORMAL, (float)deviation, 0, seed});
}

static dg_tensor create_vector(op_trial *trial, int64_t dtype, int64_t length) {
    return PACKED_TENSOR(create_rows(trial, dtype, 1, length, 0).data, (int)dtype, length);
}

/* About as large as what it is added to. */
static void create_bias(op_trial *trial, int linear) {
    layer_trial *state = trial->state;
    const layer_problem *layer = &state->problem;
    const int64_t type = layer_linear_of(layer, linear).bias_type, n = layer_n(layer, linear);
    if (type == DG_NONE)
        return;
    dg_tensor *bias = layer_bias(&state->args, linear);
    *bias =
        layer_is_routed(layer, linear) ? create_rows(trial, type, layer->experts, n, 0) : create_vector(trial, type, n);
    fill(trial, bias, linear % 2 ? sqrt((double)layer_k(layer, linear)) / 2 : 1);
}

/* The first linear's sums are about 1, where the activations bend. */
static void create_tokens(op_trial *trial) {
    layer_trial *state = trial->state;
    const layer_problem *layer = &state->problem;
    dg_moe_layer_args *args = &state->args;
    const int64_t gap = (int64_t)state->variation.strided * (layer_is_dense(layer) ? 8 : 1),
                  columns = layer_y_columns(layer);
    const int64_t y_type = layer->y_scale_k == NO_SCALES ? layer->type : DG_E4M3;
    args->x = create_rows(trial, layer->type, layer->tokens, layer->hidden, gap);
    args->y = state->variation.in_place ? args->x : create_rows(trial, y_type, layer->tokens, columns, 3 * gap);
    if (layer->y_scale_k != NO_SCALES)
        state->dense.y_scale = create_rows(trial, DG_FP32, layer->tokens,
                                           layer->y_scale_k > 0 ? ceil_div(columns, layer->y_scale_k) : 1, gap);
    args->topk_idx = create_rows(trial, layer->id_type, layer->tokens, layer->topk, 5 * gap);
    args->topk_weights = create_rows(trial, DG_FP32, layer->tokens, layer->topk, 7 * gap);
    dg_tensor first_x = args->x;
    if (state->variation.in_place)
        first_x = create_rows(trial, layer->type, layer->tokens, layer->hidden, gap);
    state->first_x = first_x.data;
    fill(trial, &first_x, 1 / sqrt((double)layer->hidden));
    if (layer->has_shared_gate) {
        args->shared_gate = create_vector(trial, layer->type, layer->hidden);
        fill(trial, &args->shared_gate, 1);
    }
}

static dg_moe_layer_args options_of(const layer_problem *layer) {
    return (dg_moe_layer_args){.size = sizeof(dg_moe_layer_args),
                               .flags = (layer->gating == GATING_INTERLEAVED ? DG_LAYER_INTERLEAVED : 0U) |
                                        (layer->gating == GATING_NONE ? DG_LAYER_UNGATED : 0U) |
                                        (layer->weights_on_input ? DG_LAYER_WEIGHTS_ON_INPUT : 0U) |
                                        (layer->power_of_two ? DG_LAYER_POWER_OF_TWO_SCALES : 0U),
                               .routed.precision = (int32_t)layer->mlps[MLP_ROUTED].precision,
                               .shared.precision = (int32_t)layer->mlps[MLP_SHARED].precision,
                               .activation = (int32_t)layer->activation,
                               .limit = (float)layer->limit,
                               .alpha = (float)layer->alpha,
                               .beta = (float)layer->beta,
                               .linear_beta = (float)layer->linear_beta};
}

/* Only the experts that get a token are read. */
static void count_work_and_rotate(op_trial *trial) {
    layer_trial *state = trial->state;
    const layer_problem *layer = &state->problem;
    bool is_touched[DG_LAYER_MAX_EXPERTS] = {0};
    int64_t touched = 0, rows = 0, weight_bytes = 0;
    for (const int32_t *expert = state->experts; expert < state->experts + layer->tokens * layer->topk; expert++)
        if (*expert >= 0) {
            touched += !is_touched[*expert];
            is_touched[*expert] = true;
            rows++;
        }
    for (int linear = 0; linear < layer_linear_count(layer); linear++) {
        const dg_tensor *data = &layer_weights(&state->args, linear)->data;
        const bool is_routed = layer_is_routed(layer, linear);
        weight_bytes += is_routed ? touched * data->shape[1] : data->shape[0];
        trial->flops += 2.0 * (double)(is_routed ? rows : layer->tokens) *
                        (double)(layer_n(layer, linear) * layer_k(layer, linear));
    }
    trial->bytes = (double)weight_bytes + 2.0 * (double)(layer->tokens * (layer->hidden + layer_y_columns(layer)));
    trial->computes_in_fp8 = layer_precision_of(layer, MLP_ROUTED) != DG_PRECISION_16_BIT;
    trial_count_copies(trial, (size_t)weight_bytes);
    for (int linear = 0; linear < layer_linear_count(layer); linear++) {
        const dg_tensor *data = &layer_weights(&state->args, linear)->data;
        trial_rotate_along(trial, data->data, layer_span_bytes(data), state->copies[linear]);
    }
    trial->rotating_bytes = (size_t)weight_bytes;
}

static void reset(op_trial *trial) {
    const layer_trial *state = trial->state;
    if (state->variation.in_place)
        gpu_copy(trial->gpu, state->args.x.data, state->first_x, layer_span_bytes(&state->args.x));
    else
        gpu_set_bytes(trial->gpu, state->args.y.data, POISON_BYTE, layer_span_bytes(&state->args.y));
}

static dg_status create(op_trial *trial) {
    const layer_problem *layer = as_layer(&trial->call.problem);
    layer_trial *state = trial->state = gpu_alloc_host(trial->gpu, sizeof *state);
    if (!state)
        return gpu_finish(trial->gpu);
    const size_t slots = (size_t)(layer->tokens * layer->topk);
    *state = (layer_trial){.problem = *layer,
                           .random = trial->options.seed,
                           .args = options_of(layer),
                           .experts = gpu_alloc_host(trial->gpu, slots * sizeof(int32_t)),
                           .slot_weights = gpu_alloc_host(trial->gpu, slots * sizeof(float))};
    if (trial->options.variation)
        state->variation = *(const layer_variation *)trial->options.variation;
    trial->function = layer_is_dense(layer) ? DG_FN_LINEAR : DG_FN_MOE_LAYER;
    for (int linear = 0; linear < layer_linear_count(layer); linear++) {
        TRY(create_weights(trial, linear));
        create_bias(trial, linear);
    }
    if (layer->has_constant_weights) {
        trial->constants[0] = state->args.routed.l1.data.data;
        trial->constants[1] = state->args.routed.l2.data.data;
    }
    create_tokens(trial);
    if (layer->mapped_experts)
        layer_draw_expert_map(trial);
    TRY(gpu_finish(trial->gpu));
    if (!layer_is_dense(layer))
        layer_reroute(trial, state->variation.ids);
    count_work_and_rotate(trial);
    reset(trial);
    return DG_OK;
}

static const void *dense_arguments(layer_trial *state) {
    const dg_moe_layer_args *args = &state->args;
    const bool is_activated = state->problem.activation != EXPERT_IDENTITY;
    const uint32_t flags = is_activated ? args->flags | DG_LINEAR_ACTIVATED : args->flags & ~(uint32_t)DG_LAYER_UNGATED;
    state->dense = (dg_linear_args){sizeof state->dense,
                                    flags | (state->problem.has_constant_weights ? DG_LINEAR_CONSTANT_WEIGHTS : 0U),
                                    args->x,
                                    args->routed,
                                    args->y,
                                    state->dense.y_scale,
                                    is_activated ? args->activation : 0,
                                    args->limit,
                                    args->alpha,
                                    args->beta,
                                    args->linear_beta};
    return &state->dense;
}

static const void *arguments(op_trial *trial, int copy) {
    layer_trial *state = trial->state;
    for (int linear = 0; linear < layer_linear_count(&state->problem); linear++)
        layer_weights(&state->args, linear)->data.data = state->copies[linear][copy];
    return layer_is_dense(&state->problem) ? dense_arguments(state) : &state->args;
}

const workload layer_workload = {.operators = operators,
                                 .bench_cases = bench_cases,
                                 .check_cases = check_cases,
                                 .create = create,
                                 .arguments = arguments,
                                 .reset = reset,
                                 .verify = layer_verify};
