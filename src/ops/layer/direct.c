#include "ops/layer/direct.h"

#include "base/arith.h"
#include "ops/gemm/maths.h"
#include "ops/layer/linears.h"
#include "ops/layer/steps.h"
#include "ops/tensor.h"
#include "ops/weights/layout.h"
#include "weights/panels.h"

#include <math.h>

enum {
    MAX_TOKENS = 4, /* Past this the chain is as fast, or faster. */
    MAX_VECTOR_BYTES = 48 << 10,
    STATIC_BYTES = 4 << 10, /* Of shared memory: the kernel's own, and what the driver keeps. */
    MOST_WARPS = 16,
    LEAST_WARPS = 6,
    MOST_SHAPES = 4 * MOST_WARPS, /* Over the sum of MOST_WARPS / slabs. */
    /* Of the first linear's rings in a block. With more in flight, all else that it loads only waits longer. */
    MOST_FIRST_RING_BYTES = 76 << 10
};

/* In microseconds, and bytes a microsecond. */
#define FIXED_TIME 4.0
#define START_TIME 0.33
#define ROUND_TRIP 0.41
#define SHARE_OF_BANDWIDTH 0.75
#define DECODE_TIME 0.034 /* Of a unit, on a full SM. */
#define SM_RATE 36e3      /* What an SM's copies bring while memory is busy. */
#define BLOCK_TIME 0.79
#define UNIT_TIME 0.25 /* For a warp alone. */

static int64_t terms_of(const layer_problem *layer) {
    return layer->topk + layer_mlp_count(layer) - 1;
}

static int64_t k_blocks_of(const layer_problem *layer, int linear) {
    return ceil_div(layer->linears[linear].packed_k, DIRECT_UNIT_K);
}

/* The most that a block's vector has. */
static int64_t units_of(const layer_problem *layer, int linear) {
    const int64_t shared = layer_mlp_count(layer) > 1 ? k_blocks_of(layer, linear + 2) : 0;
    return linear == LINEAR_1 ? max64(k_blocks_of(layer, linear), shared)
                              : layer->topk * k_blocks_of(layer, linear) + shared;
}

static int64_t vector_bytes(int64_t units) {
    return (1 + units) * 2 * DIRECT_UNIT_K + units * DIRECT_UNIT_K / 32 * (int64_t)sizeof(float);
}

static int64_t slabs_of(const layer_problem *layer, int linear) {
    const int64_t shared = layer_mlp_count(layer) > 1 ? layer_n(layer, linear + 2) : 0;
    return ceil_div(max64(layer_n(layer, linear), shared), DIRECT_SLAB_ROWS);
}

/* One kernel serves the routed and the shared experts, so they need the same format. */
static bool serves(const layer_problem *layer, const device_info *device) {
    if (layer->tokens > MAX_TOKENS || terms_of(layer) > DIRECT_MAX_TERMS || device->batch_invariant ||
        device->sm_budget < device->sm_count)
        return false;
    for (int linear = 0; linear < layer_linear_count(layer); linear++) {
        const layer_linear own = layer_linear_of(layer, linear), routed = layer_linear_of(layer, linear % 2);
        if (own.packing & DG_WEIGHTS_REORDERED || own.weights != routed.weights || own.packing != routed.packing ||
            layer_precision_of(layer, linear / 2) != layer_precision_of(layer, MLP_ROUTED) ||
            (layer->gating == GATING_HALVES && layer->mlps[linear / 2].inter % DIRECT_SLAB_ROWS != 0))
            return false;
    }
    /* From the fields alone, as they decide the kernels. A lead may add a unit to each term. */
    const int64_t second = layer->topk * ceil_div(layer_k(layer, LINEAR_2), DIRECT_UNIT_K) +
                           ceil_div(layer->mlps[MLP_SHARED].inter, DIRECT_UNIT_K);
    return vector_bytes(max64(ceil_div(layer->hidden, DIRECT_UNIT_K), second) + terms_of(layer)) <= MAX_VECTOR_BYTES;
}

static double matrix_bytes(const layer_problem *layer, int linear) {
    const dg_weights_format format = layer_format_of(layer, linear);
    return (double)weights_layout_of(&format).bytes;
}

/* The slots that name an expert here, and the shared experts, of all tokens. */
static double expected_bytes(const layer_problem *layer, int linear) {
    const double slots = (double)(layer->topk * layer->experts) / (double)max64(layer->experts, layer->mapped_experts);
    return (double)layer->tokens *
           (slots * matrix_bytes(layer, linear) + (layer_mlp_count(layer) > 1 ? matrix_bytes(layer, linear + 2) : 0));
}

/* As the kernel's Weights policy has it. */
static int64_t slot_bytes(const layer_problem *layer, int linear) {
    const dg_weights_format format = layer_format_of(layer, linear);
    const weights_layout parts = weights_layout_of(&format);
    if (parts.in_panels)
        return parts.unit_bytes * DIRECT_SLAB_ROWS / PANEL_ROWS;
    const int64_t scale_bytes = format.scales == DG_UE8M0 ? 4 * DIRECT_SLAB_ROWS : format.block.k > 0 ? 32 : 0;
    return DIRECT_SLAB_ROWS * row_bytes_of(&(operand_format){format.codes}, DIRECT_UNIT_K) + scale_bytes;
}

/* Likewise. */
static int adjacent_rows(const layer_problem *layer, int linear) {
    const dg_weights_format format = layer_format_of(layer, linear);
    return weights_layout_of(&format).in_panels ? DIRECT_SLAB_ROWS : DIRECT_SLAB_ROWS / 2;
}

/* What a linear's shapes have in common. */
typedef struct {
    int linear;
    int64_t grid_rows, slabs, units, slot_bytes;
    int64_t scale_terms; /* Those whose channel scales a block holds. */
    int64_t share;       /* Of shared memory, for a block. */
    int max_warps;
    double bytes; /* Expected, of all weights. */
} direct_work;

static int64_t half_share(const device_info *device) {
    return device->shared_bytes_per_sm / 2 - STATIC_BYTES;
}

/* Half an SM leaves room for a block of the other linear. For 4-bit weights a third is a little faster, where it holds
 * a whole slab of the second linear. */
static int64_t block_share(const layer_problem *layer, const device_info *device) {
    const int64_t third = device->shared_bytes_per_sm / 3 - STATIC_BYTES - RESERVED_SHARED_BYTES;
    const int64_t slot = slot_bytes(layer, LINEAR_2);
    return slot < (int64_t)DIRECT_SLAB_ROWS * DIRECT_UNIT_K && units_of(layer, LINEAR_2) * slot <= third
               ? third
               : half_share(device);
}

static direct_work work_of(const layer_problem *layer, int linear, const device_info *device) {
    const int64_t slot = slot_bytes(layer, linear), weight_bytes = slot / ((int64_t)DIRECT_SLAB_ROWS * DIRECT_UNIT_K);
    /* Two blocks share an SM's registers, of which a unit of wider weights takes more. */
    const int max_warps = weight_bytes == 0 ? MOST_WARPS : weight_bytes == 1 ? 12 : 8;
    return (direct_work){.linear = linear,
                         .grid_rows = layer->tokens * (linear == LINEAR_1 ? terms_of(layer) : 1),
                         .slabs = slabs_of(layer, linear),
                         .units = units_of(layer, linear),
                         .slot_bytes = slot,
                         .scale_terms = linear == LINEAR_2 ? terms_of(layer) : 0,
                         .share = block_share(layer, device),
                         .max_warps = max_warps,
                         .bytes = expected_bytes(layer, linear)};
}

static int64_t blocks_of(const direct_work *work, layer_block shape) {
    return work->grid_rows * ceil_div(work->slabs, shape.slabs);
}

typedef struct {
    int64_t scales_offset, ring_offset, depth, total;
} shared_layout;

/* The rings are as deep as fits. A depth of 0: they do not. */
static shared_layout lay_out_shared(const direct_work *work, layer_block shape) {
    const int64_t level_bytes = work->slot_bytes * shape.slabs * shape.team, vector = vector_bytes(work->units);
    const int64_t scales = work->scale_terms * shape.slabs * DIRECT_SLAB_ROWS;
    shared_layout layout = {vector, round_up(vector + scales * (int64_t)sizeof(float), 128)};
    const int64_t room =
        min64(work->share - layout.ring_offset, work->linear == LINEAR_1 ? MOST_FIRST_RING_BYTES : INT32_MAX);
    layout.depth = min64(min64(max64(room, 0) / level_bytes, DIRECT_MAX_DEPTH), ceil_div(work->units, shape.team));
    layout.total = layout.ring_offset + layout.depth * level_bytes;
    return layout;
}

/* ---- Configs ---- */

/* Memory, the busiest SM's loads or decoding, or a warp's chain of units is the limit. Each wave of blocks also starts
 * anew. */
static double cost_of(const direct_work *work, const device_info *device, layer_block shape) {
    const shared_layout shared = lay_out_shared(work, shape);
    if (shared.depth == 0)
        return INFINITY;
    const int64_t per_sm = ceil_div(blocks_of(work, shape), device->sm_count);
    const int64_t resident = min64(2 * work->max_warps / (shape.slabs * shape.team),
                                   device->shared_bytes_per_sm / (shared.total + STATIC_BYTES));
    const double sm_bytes = (double)(per_sm * shape.slabs) * work->bytes / (double)(work->grid_rows * work->slabs);
    const double warp_units = (double)ceil_div(work->units, shape.team);
    const double limits[] = {work->bytes / (SHARE_OF_BANDWIDTH * 1e3 * (double)max64(device->memory_gb_per_s, 1)),
                             sm_bytes * fmax(DECODE_TIME / (double)work->slot_bytes, 1 / SM_RATE),
                             (double)ceil_div(per_sm, resident) *
                                 (START_TIME + warp_units * (UNIT_TIME + ROUND_TRIP / (double)shared.depth))};
    double sixth_powers = 0;
    for (int i = 0; i < COUNT_OF(limits); i++) {
        const double cube = limits[i] * limits[i] * limits[i];
        sixth_powers += cube * cube;
    }
    return cbrt(sqrt(sixth_powers)) + BLOCK_TIME * (double)per_sm;
}

typedef struct {
    layer_block shapes[MOST_SHAPES];
    double costs[MOST_SHAPES];
    int count, best;
} shape_list;

static void list_shapes(const layer_problem *layer, int linear, const device_info *device, shape_list *list) {
    const direct_work work = work_of(layer, linear, device);
    const bool has_halves = linear == LINEAR_1 && layer->gating == GATING_HALVES;
    const int step = has_halves ? 2 * adjacent_rows(layer, linear) / DIRECT_SLAB_ROWS : 1;
    for (int slabs = step; slabs <= MOST_WARPS; slabs += step)
        for (int team = (int)ceil_div(LEAST_WARPS, slabs); slabs * team <= work.max_warps; team++) {
            const int at = list->count;
            list->shapes[at] = (layer_block){slabs, team};
            list->costs[at] = cost_of(&work, device, list->shapes[at]);
            list->count += !isinf(list->costs[at]);
            list->best = list->costs[at] < list->costs[list->best] ? at : list->best;
        }
}

/* Each shape of either linear, beside the other's best. */
void layer_direct_candidates(const layer_problem *layer, const device_info *device, config_sink *sink) {
    if (!serves(layer, device))
        return;
    shape_list lists[2] = {0};
    for (int linear = 0; linear < 2; linear++)
        list_shapes(layer, linear, device, &lists[linear]);
    for (int linear = 0; linear < 2 && lists[0].count > 0 && lists[1].count > 0; linear++) {
        int picks[] = {lists[0].best, lists[1].best};
        for (picks[linear] = 0; picks[linear] < lists[linear].count; picks[linear]++) {
            op_config untyped = {0};
            *(layer_choices *)&untyped =
                (layer_choices){DESIGN_DIRECT, .blocks = {lists[0].shapes[picks[0]], lists[1].shapes[picks[1]]}};
            if (linear == 0 || picks[linear] != lists[linear].best)
                sink->add(sink, &untyped, FIXED_TIME + lists[0].costs[picks[0]] + lists[1].costs[picks[1]]);
        }
    }
}

/* ---- Steps ---- */

static direct_linear linear_params(const layer_problem *layer, int linear) {
    const dg_weights_format format = layer_format_of(layer, linear);
    const weights_layout parts = weights_layout_of(&format);
    const int64_t k_blocks = k_blocks_of(layer, linear);
    return (direct_linear){.expert_bytes = parts.bytes + layer->linears[linear].expert_gap,
                           .scales = parts.in_panels ? parts.channel_scales : parts.scales,
                           .row_bytes = (unsigned)parts.row_bytes,
                           .scale_row_stride = (unsigned)parts.scale_row_stride,
                           .scale_column_stride = (unsigned)parts.scale_column_stride,
                           .n = (unsigned)format.n,
                           .k_blocks = (unsigned)k_blocks,
                           .k = format.k,
                           .k_lead = format.k_lead,
                           .bias_type = (int)layer_linear_of(layer, linear).bias_type};
}

/* The weights' constants are those of the GEMM that the chain would run. */
static void add_weights_policy(plan_step *step, const layer_problem *layer, int linear) {
    op_call call;
    (void)layer_gemm(layer, linear, layer->tokens, &call);
    const gemm_problem *gemm = as_gemm(&call.problem);
    const gemm_format *format = gemm_format_of(gemm);
    const operand_format *b = &gemm->b_format;
    step_add_constant(step, "B_SCALE_TYPE", b->scale_type);
    step_add_constant(step, "B_SCALE_K", gemm_scale_k(gemm, GEMM_B));
    if (format->in_panels) {
        step_add_policy(step, "WEIGHTS", "PanelWeights", "layer/direct_panels.cuh");
        step_add_policy(step, "CODES", format->decoder, format->decoder_path);
        step_add_constant(step, "A_TYPE", gemm->a_format.type);
        step_add_constant(step, "B_HAS_ZERO_POINT", b->has_zero_point);
    } else {
        step_add_policy(step, "WEIGHTS", "RowWeights", "layer/direct_rows.cuh");
        step_add_constant(step, "B_TYPE", b->type);
        step_add_constant(step, "B_SCALE_ROWS", scaled_in_loop(b) ? block_rows(b->scale_block) : 1);
    }
}

typedef struct {
    uint64_t h, gates;
    int64_t h_stride;
} direct_places;

static void add_linear_step(op_plan *plan, const layer_problem *layer, int linear, const device_info *device,
                            layer_block shape, const direct_places *at) {
    const bool is_second = linear == LINEAR_2;
    const direct_work work = work_of(layer, linear, device);
    const shared_layout shared = lay_out_shared(&work, shape);
    direct_params params = {.routing = layer_routing_params(layer, layer->tokens),
                            .activation = layer_activation_params(layer),
                            .x_stride = layer->x_stride * dtype_bytes(layer->type),
                            .y_stride = layer->y_stride * dtype_bytes(layer->type),
                            .h_stride = at->h_stride,
                            .slabs = (unsigned)shape.slabs,
                            .team = (unsigned)shape.team,
                            .inverse_k_blocks =
                                (unsigned)ceil_div(1 << DIRECT_INVERSE_BITS, k_blocks_of(layer, linear)),
                            .depth = (unsigned)shared.depth,
                            .scales_offset = (unsigned)shared.scales_offset,
                            .ring_offset = (unsigned)shared.ring_offset,
                            .prefetch = layer_shared_prefetch(layer, blocks_of(&work, shape))};
    for (int mlp = 0; mlp < layer_mlp_count(layer); mlp++)
        params.linears[mlp] = linear_params(layer, linear + 2 * mlp);

    plan_step *step = plan_add_step(plan, "dg_layer_direct_%d", 1 + is_second);
    step->threads = 32 * params.slabs * params.team;
    step->grid[0] = (uint32_t)ceil_div(work.slabs, shape.slabs);
    step->grid[1] = (uint32_t)work.grid_rows;
    step->shared_bytes = (uint32_t)shared.total;
    step_add_template(step, "layer/direct.cuh");
    step_add_constant(step, "SLOT_BYTES", work.slot_bytes);
    step_add_constant(step, "ADJACENT_ROWS", adjacent_rows(layer, linear));
    step_add_constant(step, "MAX_WARPS", work.max_warps);
    step_add_constant(step, "IS_SECOND", is_second);
    step_add_constant(step, "EXPERT_ACTIVATION", is_second ? 0 : layer->activation);
    step_add_constant(step, "GATING", is_second ? 0 : layer->gating);
    add_weights_policy(step, layer, linear);
    layer_add_input_constants(step, layer, layer_scale_k(layer, linear));
    layer_add_slot_constants(step, layer);
    step_set_params(step, &params, sizeof params);

    layer_bind_ids(step, layer);
    step_bind_address(step, offsetof(direct_params, x), LAYER_X, 0);
    step_bind_address(step, offsetof(direct_params, y), LAYER_Y, 0);
    step_bind_address(step, offsetof(direct_params, shared_gate), LAYER_SHARED_GATE, 0);
    step_bind_address(step, offsetof(direct_params, h), SLOT_WORKSPACE, at->h);
    layer_bind_shared_prefetch(step, layer, offsetof(direct_params, prefetch));
    step_bind_address(step, offsetof(direct_params, gates), SLOT_WORKSPACE, at->gates);
    for (int mlp = 0; mlp < layer_mlp_count(layer); mlp++) {
        const size_t own = offsetof(direct_params, linears) + (size_t)mlp * sizeof(direct_linear);
        step_bind_address(step, own + offsetof(direct_linear, weights), LAYER_WEIGHTS + linear + 2 * mlp, 0);
        if (params.linears[mlp].bias_type != DG_NONE)
            step_bind_address(step, own + offsetof(direct_linear, bias), LAYER_BIAS + linear + 2 * mlp, 0);
    }
}

/* A linear's blocks start while the kernel before runs, and would crowd onto the SMs that it leaves idle. Over half of
 * an SM's shared memory keeps them apart. For both linears, it also keeps the second from starting beside the first.
 * That start is worth more if the second's weights would fit in half of every SM. */
static void spread_blocks(op_plan *plan, const layer_problem *layer, const device_info *device) {
    const bool is_brief = expected_bytes(layer, LINEAR_2) <= (double)device->sm_count * (double)half_share(device);
    const int64_t over_half = device->shared_bytes_per_sm / 2 - RESERVED_SHARED_BYTES;
    const bool second_fits_beside =
        plan->steps[LINEAR_1].shared_bytes + over_half + 2 * (int64_t)STATIC_BYTES <= device->shared_bytes_per_sm;
    for (int linear = 0; linear < 2; linear++) {
        plan_step *step = &plan->steps[linear];
        if ((int64_t)step->grid[0] * step->grid[1] <= device->sm_count &&
            (!is_brief || (linear == LINEAR_2 && second_fits_beside)))
            step->shared_bytes = (uint32_t)over_half;
    }
}

void layer_direct_plan(const layer_problem *layer, const device_info *device, const layer_choices *config,
                       op_plan *plan) {
    const int64_t inter = max64(layer->mlps[MLP_ROUTED].inter, layer->mlps[MLP_SHARED].inter);
    direct_places at = {.h_stride = round_up(inter * dtype_bytes(layer->type), 32)};
    at.h = plan_reserve_workspace(plan, (uint64_t)(layer->tokens * terms_of(layer) * at.h_stride));
    at.gates = plan_reserve_workspace(plan, (uint64_t)layer->tokens * sizeof(float));
    for (int linear = 0; linear < 2; linear++)
        add_linear_step(plan, layer, linear, device, config->blocks[linear], &at);
    spread_blocks(plan, layer, device);
}
