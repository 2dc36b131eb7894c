/* The chain's launches. kernel_templates/layer/ has its small kernels. */
#include "ops/layer/chain.h"

#include "base/arith.h"
#include "ops/layer/linears.h"
#include "ops/layer/steps.h"
#include "ops/tensor.h"

_Static_assert((int)LAYER_MAX_EXPERTS == DG_LAYER_MAX_EXPERTS && (int)LAYER_MAX_TOPK == DG_LAYER_MAX_TOPK &&
                   (int)EXPERT_SILU == DG_EXPERT_SILU && (int)EXPERT_GELU == DG_EXPERT_GELU &&
                   (int)EXPERT_GELU_TANH == DG_EXPERT_GELU_TANH && (int)EXPERT_RELU2 == DG_EXPERT_RELU2 &&
                   (int)EXPERT_SWIGLU_OAI == DG_EXPERT_SWIGLU_OAI && (int)EXPERT_SWIGLUSTEP == DG_EXPERT_SWIGLUSTEP &&
                   (int)EXPERT_SITU == DG_EXPERT_SITU,
               "templates number these as the API does");

enum {
    FEW_SLOTS = 3072, /* Each block of the gather counts so many sooner than two more launches would. */
    LEAST_GATHER_THREADS = 128,
    LEAST_TEAM = 128 / LAYER_RUN_VALUES, /* It holds a block that shares a scale. */
    ACTIVATE_THREADS = 256,
    ACTIVATE_BLOCKS_PER_SM = 32
};

_Static_assert((int)LEAST_GATHER_THREADS >= (int)LAYER_MAX_TOPK, "a thread for each slot");

typedef struct {
    op_plan *plan;
    const layer_problem *layer;
    const device_info *device;
    layer_chunks chunks;
    layer_places at;
} chain;

static bool has_few_slots(const chain *in) {
    return in->chunks.class_tokens * in->layer->topk <= FEW_SLOTS;
}

static void bind_workspace(plan_step *step, size_t param_offset, uint64_t offset) {
    step_bind_address(step, param_offset, SLOT_WORKSPACE, offset);
}

static plan_step *add_step(const chain *in, const char *name, const char *template_path, int64_t threads) {
    plan_step *step = plan_add_step(in->plan, "dg_layer_%s", name);
    step_add_template(step, template_path);
    step->threads = (uint32_t)threads;
    return step;
}

/* ---- What several kernels take ---- */

/* For parameters that begin with routing_params. */
static void bind_routing(const chain *in, plan_step *step) {
    layer_bind_ids(step, in->layer);
    bind_workspace(step, offsetof(routing_params, offsets), in->at.offsets);
    bind_workspace(step, offsetof(routing_params, slot_rows), in->at.slot_rows);
    bind_workspace(step, offsetof(routing_params, counts), in->at.counts);
}

static linear_input input_of(const chain *in, int linear) {
    return (linear_input){.row_stride = layer_input_stride(in->layer, linear),
                          .scale_stride = layer_scale_stride(layer_rows(in->layer, linear, in->chunks.tokens))};
}

static void bind_input(const chain *in, plan_step *step, size_t param_offset, int linear) {
    bind_workspace(step, param_offset + offsetof(linear_input, values), in->at.linears[linear].input);
    bind_workspace(step, param_offset + offsetof(linear_input, scales), in->at.linears[linear].scales);
}

/* The whole warps that take so many runs in the fewest pieces, all alike. */
static int64_t threads_for(int64_t runs) {
    return round_up(ceil_div(runs, ceil_div(runs, ROW_MAX_THREADS)), 32);
}

/* ---- The steps ---- */

static void add_route_step(const chain *in, bool places) {
    const routing_params params = layer_routing_params(in->layer, in->chunks.tokens);
    plan_step *step = add_step(in, places ? "place" : "count", "layer/route.cuh", SEGMENT_SLOTS);
    step->grid[0] = (uint32_t)ceil_div(in->chunks.tokens * in->layer->topk, SEGMENT_SLOTS);
    step_add_constant(step, "PLACES", places);
    step_set_params(step, &params, sizeof params);
    bind_routing(in, step);
}

static void add_gather_step(const chain *in) {
    const layer_problem *layer = in->layer;
    const bool has_shared = layer_mlp_count(layer) > 1;
    const gather_params params = {.routing = layer_routing_params(in->layer, in->chunks.tokens),
                                  .routed = input_of(in, LINEAR_1),
                                  .shared = has_shared ? input_of(in, LINEAR_SHARED_1) : (linear_input){0},
                                  .x_stride = layer->x_stride * dtype_bytes(layer->type),
                                  .hidden = (unsigned)layer->hidden};
    plan_step *step = add_step(in, "gather", "layer/gather.cuh",
                               max64(threads_for(ceil_div(layer->hidden, GATHER_VALUES)), LEAST_GATHER_THREADS));
    step->grid[0] = (uint32_t)in->chunks.tokens;
    step->grid[1] = (uint32_t)min64(max64(in->device->sm_count / in->chunks.tokens, 1), layer->topk + has_shared);
    step_add_constant(step, "ROUTES", has_few_slots(in));
    step_add_constant(step, "SHARED_SCALE_K", has_shared ? layer_scale_k(layer, LINEAR_SHARED_1) : NO_SCALES);
    layer_add_input_constants(step, in->layer, LINEAR_1);
    layer_add_slot_constants(step, layer);
    step_set_params(step, &params, sizeof params);
    bind_routing(in, step);
    step_bind_address(step, offsetof(gather_params, x), LAYER_X, 0);
    step_bind_address(step, offsetof(gather_params, shared_gate), LAYER_SHARED_GATE, 0);
    bind_workspace(step, offsetof(gather_params, gates), in->at.gates);
    bind_input(in, step, offsetof(gather_params, routed), LINEAR_1);
    bind_input(in, step, offsetof(gather_params, shared), LINEAR_SHARED_1);
}

static activate_params activate_params_of(const chain *in, int mlp) {
    const layer_problem *layer = in->layer;
    const int64_t runs = ceil_div(layer->mlps[mlp].inter, LAYER_RUN_VALUES);
    const int64_t team = runs <= LEAST_TEAM ? LEAST_TEAM : threads_for(runs);
    return (activate_params){.output = input_of(in, 2 * mlp + 1),
                             .sums_stride = layer_output_stride(layer, 2 * mlp),
                             .rows = (unsigned)layer_rows(layer, 2 * mlp, in->chunks.tokens),
                             .inter = (unsigned)layer->mlps[mlp].inter,
                             .team_size = (unsigned)team,
                             .pieces = (unsigned)ceil_div(runs, team),
                             .activation = layer_activation_params(layer)};
}

static void add_activate_step(const chain *in, int mlp) {
    const int first = 2 * mlp, second = first + 1;
    const activate_params params = activate_params_of(in, mlp);
    const int64_t sms = in->device->sm_count;
    /* Small teams share a block once every SM has one. */
    const int64_t teams = max64(min64(ACTIVATE_THREADS / params.team_size, params.rows / sms), 1);
    plan_step *step = add_step(in, "activate", "layer/activate.cuh", round_up(teams * params.team_size, 32));
    step->grid[0] =
        (uint32_t)min64(ceil_div(params.rows, step->threads / params.team_size), sms * ACTIVATE_BLOCKS_PER_SM);
    step_add_constant(step, "ACTIVATION", in->layer->activation);
    step_add_constant(step, "GATING", in->layer->gating);
    layer_add_input_constants(step, in->layer, second);
    step_set_params(step, &params, sizeof params);
    bind_workspace(step, offsetof(activate_params, sums), in->at.linears[first].output);
    bind_input(in, step, offsetof(activate_params, output), second);
    /* With few rows, reading their count takes longer than computing the unused ones. */
    if (mlp == MLP_ROUTED && !has_few_slots(in))
        bind_workspace(step, offsetof(activate_params, rows_in_use),
                       in->at.offsets + (uint64_t)in->layer->experts * sizeof(int32_t));
}

static void add_combine_step(const chain *in) {
    const layer_problem *layer = in->layer;
    const combine_params params = {.routing = layer_routing_params(in->layer, in->chunks.tokens),
                                   .results_stride = layer_output_stride(layer, LINEAR_2),
                                   .y_stride = layer->y_stride * dtype_bytes(layer->type),
                                   .hidden = (unsigned)layer->hidden};
    plan_step *step = add_step(in, "combine", "layer/combine.cuh", COMBINE_THREADS);
    step->grid[0] = (uint32_t)in->chunks.tokens;
    step->grid[1] = (uint32_t)ceil_div(layer->hidden, (int64_t)COMBINE_THREADS * LAYER_RUN_VALUES);
    step_add_constant(step, "TYPE", layer->type);
    layer_add_slot_constants(step, layer);
    step_set_params(step, &params, sizeof params);
    bind_routing(in, step);
    bind_workspace(step, offsetof(combine_params, results), in->at.linears[LINEAR_2].output);
    bind_workspace(step, offsetof(combine_params, shared_results), in->at.linears[LINEAR_SHARED_2].output);
    bind_workspace(step, offsetof(combine_params, gates), in->at.gates);
    step_bind_address(step, offsetof(combine_params, y), LAYER_Y, 0);
}

static void add_mlp_steps(const chain *in, int mlp, const layer_choices *config) {
    const int first = 2 * mlp, second = first + 1;
    layer_add_gemm_steps(in->plan, in->layer, first, in->device, config->tiles[first], &in->at.linears[first]);
    add_activate_step(in, mlp);
    layer_add_gemm_steps(in->plan, in->layer, second, in->device, config->tiles[second], &in->at.linears[second]);
}

void layer_chain_plan(const layer_problem *layer, const device_info *device, const layer_choices *config,
                      op_plan *plan) {
    const layer_chunks chunks = layer_chunks_of(layer);
    const chain in = {plan, layer, device, chunks, layer_reserve_workspace(plan, layer, chunks.tokens)};
    plan->passes = (int)chunks.passes;
    if (!has_few_slots(&in)) {
        add_route_step(&in, false);
        add_route_step(&in, true);
    }
    add_gather_step(&in);
    for (int mlp = 0; mlp < layer_mlp_count(layer); mlp++)
        add_mlp_steps(&in, mlp, config);
    add_combine_step(&in);
}
