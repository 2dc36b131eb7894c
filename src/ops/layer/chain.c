/* The chain's launches. kernel_templates/layer/ has its small kernels. */
#include "ops/layer/chain.h"

#include "base/arith.h"
#include "ops/layer/activate_step.h"
#include "ops/layer/linears.h"
#include "ops/layer/steps.h"
#include "ops/tensor.h"
#include "ops/weights/layout.h"

_Static_assert((int)LAYER_MAX_EXPERTS == DG_LAYER_MAX_EXPERTS && (int)LAYER_MAX_TOPK == DG_LAYER_MAX_TOPK &&
                   (int)EXPERT_SILU == DG_EXPERT_SILU && (int)EXPERT_GELU == DG_EXPERT_GELU &&
                   (int)EXPERT_GELU_TANH == DG_EXPERT_GELU_TANH && (int)EXPERT_RELU2 == DG_EXPERT_RELU2 &&
                   (int)EXPERT_SWIGLU_OAI == DG_EXPERT_SWIGLU_OAI && (int)EXPERT_SWIGLUSTEP == DG_EXPERT_SWIGLUSTEP &&
                   (int)EXPERT_SITU == DG_EXPERT_SITU,
               "templates number these as the API does");

enum {
    FEW_SLOTS = 3072, /* Each block of the gather counts so many sooner than two more launches would. */
    LEAST_GATHER_THREADS = 128,
    PREFETCHED_BYTES = 16 << 20,
    LEAST_SHORTENED_STAGES = 5,
    COMBINE_TURNS = 4 /* Of many tokens, a team takes so many. */
};

_Static_assert((int)LEAST_GATHER_THREADS >= (int)LAYER_MAX_TOPK, "a thread for each slot");

typedef struct {
    op_plan *plan;
    const layer_problem *layer;
    const device_info *device;
    const layer_choices *config;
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

static void bind_input(const chain *in, plan_step *step, size_t param_offset, int linear) {
    bind_workspace(step, param_offset + offsetof(linear_input, values), in->at.linears[linear].input);
    bind_workspace(step, param_offset + offsetof(linear_input, scales), in->at.linears[linear].scales);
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
    const layer_links links = in->config->links;
    const int64_t threads = max64(layer_threads_for(ceil_div(layer->hidden, GATHER_VALUES)), LEAST_GATHER_THREADS);
    const int64_t copies = (links.gathers ? 1 : layer->topk) + has_shared;
    const int64_t sharers = min64(max64(in->device->sm_count / in->chunks.tokens, 1), copies);
    const dg_weights_format format = layer_format_of(layer, LINEAR_1);
    const int64_t matrix_bytes = weights_layout_of(&format).bytes;
    const int64_t part_bytes = min64(round_up(PREFETCHED_BYTES / (in->chunks.tokens * sharers), 128), matrix_bytes);
    const gather_params params = {
        .routing = layer_routing_params(in->layer, in->chunks.tokens),
        .routed = layer_input_of(layer, LINEAR_1, in->chunks.tokens),
        .shared = has_shared ? layer_input_of(layer, LINEAR_SHARED_1, in->chunks.tokens) : (linear_input){0},
        .x_stride = layer->x_stride * dtype_bytes(layer->type),
        .expert_bytes = matrix_bytes + layer->linears[LINEAR_1].expert_gap,
        .hidden = (unsigned)layer->hidden,
        .progress_count =
            links.spare_sms || in->config->combine_sms ? (unsigned)layer_progress_count(layer, in->chunks.tokens) : 0,
        .part_bytes = (unsigned)part_bytes,
        .parts = (unsigned)(part_bytes > 0 ? matrix_bytes / part_bytes : 0),
        .prefetch = layer_shared_prefetch(layer, in->chunks.tokens * sharers)};
    plan_step *step = add_step(in, "gather", "layer/gather.cuh", threads);
    step->grid[0] = (uint32_t)in->chunks.tokens;
    step->grid[1] = (uint32_t)sharers;
    step_add_constant(step, "ROUTES", has_few_slots(in));
    step_add_constant(step, "SHARED_SCALE_K", has_shared ? layer_scale_k(layer, LINEAR_SHARED_1) : NO_SCALES);
    layer_add_input_constants(step, layer, layer_scale_k(layer, LINEAR_1));
    layer_add_slot_constants(step, layer);
    step_set_params(step, &params, sizeof params);
    bind_routing(in, step);
    step_bind_address(step, offsetof(gather_params, x), LAYER_X, 0);
    step_bind_address(step, offsetof(gather_params, weights), LAYER_WEIGHTS + LINEAR_1, 0);
    step_bind_address(step, offsetof(gather_params, shared_gate), LAYER_SHARED_GATE, 0);
    layer_bind_shared_prefetch(step, layer, offsetof(gather_params, prefetch));
    bind_workspace(step, offsetof(gather_params, gates), in->at.gates);
    bind_workspace(step, offsetof(gather_params, progress), in->at.progress);
    if (links.gathers)
        bind_workspace(step, offsetof(gather_params, row_tokens), in->at.row_tokens);
    bind_input(in, step, offsetof(gather_params, routed), LINEAR_1);
    bind_input(in, step, offsetof(gather_params, shared), LINEAR_SHARED_1);
}

static layer_links links_of(const chain *in, int linear) {
    return linear == LINEAR_1 ? in->config->links
                              : (layer_links){.spare_sms = linear == LINEAR_2 ? in->config->combine_sms : 0};
}

/* Whether the kernel after a linear runs beside it. */
static bool follows(const chain *in, int linear) {
    return links_of(in, linear).spare_sms > 0;
}

/* Narrow sweeps stay in L2 until they are summed, but each reads all of the input again. */
static int64_t sweep_columns(const linked_gemm *gemm) {
    const int64_t width = (int64_t)gemm->config.tile.n * gemm->config.cluster_n;
    const int64_t tiles = gemm_n_tiles(&gemm->problem, &gemm->config);
    int64_t count = min64(ceil_div(gemm->problem.k, width), tiles);
    while (tiles % count != 0)
        count--;
    return count * width;
}

/* Whether that kernel finds the results in L2. It then drops them, which spares memory the writing. */
static bool finds_in_l2(const chain *in, int linear) {
    const int64_t bytes = layer_rows(in->layer, linear, in->chunks.tokens) * layer_output_stride(in->layer, linear);
    return follows(in, linear) || bytes <= in->device->l2_bytes / 2;
}

static void add_combine_step(const chain *in, const gemm_links *second) {
    const layer_problem *layer = in->layer;
    const int64_t sweep = second->sweep_columns, widest = (int64_t)COMBINE_THREADS * LAYER_RUN_VALUES;
    const int64_t piece = sweep > 0 ? min64(sweep & -sweep, widest) : widest;
    const combine_params params = {.routing = layer_routing_params(in->layer, in->chunks.tokens),
                                   .results_stride = layer_output_stride(layer, LINEAR_2),
                                   .y_stride = layer->y_stride * dtype_bytes(layer->type),
                                   .hidden = (unsigned)layer->hidden,
                                   .block_tokens = (unsigned)(widest / piece * (has_few_slots(in) ? 1 : COMBINE_TURNS)),
                                   .team_log2 = (unsigned)__builtin_ctzll((uint64_t)piece / LAYER_RUN_VALUES),
                                   .sweep_columns = (unsigned)sweep,
                                   .discards = finds_in_l2(in, LINEAR_2) && layer->hidden >= LAYER_LINE_VALUES};
    plan_step *step = add_step(in, "combine", "layer/combine.cuh", COMBINE_THREADS);
    step->grid[0] = (uint32_t)ceil_div(in->chunks.tokens, params.block_tokens);
    step->grid[1] = (uint32_t)ceil_div(layer->hidden, piece);
    step->shared_bytes = params.block_tokens * (uint32_t)(layer->topk + 1) * COMBINE_TERM_BYTES;
    step_add_constant(step, "TYPE", layer->type);
    layer_add_slot_constants(step, layer);
    step_set_params(step, &params, sizeof params);
    bind_routing(in, step);
    bind_workspace(step, offsetof(combine_params, results), in->at.linears[LINEAR_2].output);
    bind_workspace(step, offsetof(combine_params, shared_results), in->at.linears[LINEAR_SHARED_2].output);
    bind_workspace(step, offsetof(combine_params, gates), in->at.gates);
    step_bind_address(step, offsetof(combine_params, y), LAYER_Y, 0);
    if (second->reports_progress)
        bind_workspace(step, offsetof(combine_params, progress), second->counters);
}

/* Only the offsets of few slots come from the kernel just before a linear. After a first linear, the second's blocks
 * fill their rings on the SMs that finish early. The first shared linear has waited for the offsets, so the routed one
 * can fill its rings while the rest of the shared experts' launches run. */
static linked_gemm link_gemm(const chain *in, int linear) {
    const layer_problem *layer = in->layer;
    const linear_places *at = &in->at.linears[linear];
    linked_gemm gemm =
        layer_gemm_with(layer, linear, in->chunks, in->device, in->config->tiles[linear], links_of(in, linear));
    gemm.a = (tensor_place){SLOT_WORKSPACE, at->input};
    gemm.config.d_streams &= !follows(in, linear);
    gemm.links = (gemm_links){.b_is_settled = linear % 2 || layer_mlp_count(layer) > 1 || !has_few_slots(in),
                              .next_starts_early = linear % 2 == 0 || follows(in, linear),
                              .next_starts_at_once = linear == LINEAR_SHARED_2,
                              .a_rows = in->at.row_tokens,
                              .claims = at->offsets + (uint64_t)(layer->experts + 1 + linear) * sizeof(int32_t),
                              .reports_progress = follows(in, linear),
                              .counters = in->at.progress};
    if (linear == LINEAR_2 && follows(in, linear)) {
        gemm.links.counters += (uint64_t)layer_first_sweep_counter(layer, in->chunks.tokens) * sizeof(uint32_t);
        gemm.config.b_streams = true; /* Or they would push the results out of L2. */
        gemm.links.sweep_columns = sweep_columns(&gemm);
    }
    return gemm;
}

static int64_t footprint(const gemm_kernel *kernel, const gemm_config *config) {
    return gemm_lay_out_shared(kernel, config).total_bytes + RESERVED_SHARED_BYTES;
}

/* The blocks of a GEMM on one SM. */
typedef struct {
    int64_t count, bytes_of_each;
} sm_blocks;

/* Whether all of a GEMM's blocks find room, if they take the places of an earlier one's one by one. Shared memory is
 * not compacted, and a block that found none would start only once another had ended. */
static bool fits_in_place_of(sm_blocks own, sm_blocks earlier, const device_info *device) {
    for (int64_t place = 1; place <= earlier.count; place++) {
        const int64_t below = place * earlier.bytes_of_each, above = device->shared_bytes_per_sm - below;
        if (above >= own.bytes_of_each && below / own.bytes_of_each + above / own.bytes_of_each < own.count)
            return false;
    }
    return true;
}

/* Makes it so if a somewhat shorter ring will do, which costs less than a late start. Returns whether it is so. */
static bool fit_in_place_of(linked_gemm *gemm, const linked_gemm *earlier, const device_info *device) {
    const int64_t count = ceil_div(gemm->config.blocks, device->sm_count);
    if (count == 1)
        return true;
    const gemm_kernel kernel = gemm_kernel_for(&gemm->problem, &gemm->config.tile),
                      earlier_kernel = gemm_kernel_for(&earlier->problem, &earlier->config.tile);
    const sm_blocks places = {ceil_div(earlier->config.blocks, device->sm_count),
                              footprint(&earlier_kernel, &earlier->config)};
    gemm_config shorter = gemm->config;
    while (!fits_in_place_of((sm_blocks){count, footprint(&kernel, &shorter)}, places, device)) {
        shorter.stages -= gemm_k_warpgroups(&shorter.tile);
        if (shorter.stages < LEAST_SHORTENED_STAGES)
            return false;
    }
    gemm->config = shorter;
    return true;
}

static void add_mlp_steps(const chain *in, int mlp) {
    const layer_problem *layer = in->layer;
    const int first = 2 * mlp, second = first + 1;
    linked_gemm gemms[] = {link_gemm(in, first), link_gemm(in, second)};
    activate_job job = layer_job_between(layer, second, in->chunks.tokens, &in->at.linears[second]);
    job.discards = finds_in_l2(in, first);
    job.next_starts_early = fit_in_place_of(&gemms[1], &gemms[0], in->device);
    job.has_many_rows = !has_few_slots(in);
    job.follows_gemm = follows(in, first);

    layer_add_gemm_steps(in->plan, layer, first, in->device, &gemms[0], &in->at.linears[first]);
    plan_step *activate = layer_add_activate_step(in->plan, layer, in->device, &job);
    if (job.follows_gemm)
        bind_workspace(activate, offsetof(activate_params, progress), in->at.progress);
    if (mlp == MLP_ROUTED)
        bind_workspace(activate, offsetof(activate_params, rows_in_use),
                       in->at.offsets + (uint64_t)layer->experts * sizeof(int32_t));
    layer_add_gemm_steps(in->plan, layer, second, in->device, &gemms[1], &in->at.linears[second]);
    if (mlp == MLP_ROUTED)
        add_combine_step(in, &gemms[1].links);
}

void layer_chain_plan(const layer_problem *layer, const device_info *device, const layer_choices *config,
                      op_plan *plan) {
    const layer_chunks chunks = layer_chunks_of(layer);
    const chain in = {plan, layer, device, config, chunks, layer_reserve_workspace(plan, layer, chunks.tokens)};
    plan->passes = (int)chunks.passes;
    if (!has_few_slots(&in)) {
        add_route_step(&in, false);
        add_route_step(&in, true);
    }
    add_gather_step(&in);
    /* The shared experts come first, as their weights do not wait for the routing. */
    for (int mlp = layer_mlp_count(layer) - 1; mlp >= 0; mlp--)
        add_mlp_steps(&in, mlp);
}
