#include "ops/layer/dense.h"

#include "base/arith.h"
#include "ops/gemm/pipeline_step.h"
#include "ops/layer/activate_step.h"
#include "ops/layer/linears.h"
#include "ops/layer/steps.h"
#include "ops/tensor.h"

#include <math.h>

enum { MOST_CONVERTED_ROWS = 16, MOST_CONVERTED_BYTES = 36 << 10, RUN_BYTES = 16 };
/* A GEMM that converts x leaves memory to its prefetch for so long. After a brief kernel such as a norm, x would
 * otherwise arrive behind a whole ring of weights. */
enum { PREFETCH_CYCLES = 900 };

/* In microseconds. */
#define LAUNCH_TIME 2.1
#define SETTLED_LAUNCH_TIME 1.2 /* The GEMM loads its weights meanwhile. */
#define RUN_TIME 0.45           /* For one thread. */
#define GATED_RUN_TIME 0.9

/* They are once one of the call's kernels has waited before it lets the next start. */
static bool weights_are_settled(const layer_problem *layer, int linear) {
    return layer->has_constant_weights || linear == LINEAR_2;
}

/* Where a GEMM keeps its converted input: `rows` rows of so many K blocks, then room for their scales. */
static int64_t value_bytes(const gemm_problem *gemm, int64_t rows, int64_t k_blocks) {
    return k_blocks * rows * gemm_row_bytes(gemm, GEMM_A);
}

static int64_t converted_bytes(const gemm_problem *gemm, const gemm_tile *tile, int64_t rows, int64_t k_blocks) {
    return value_bytes(gemm, rows, k_blocks) +
           (gemm_scale_k(gemm, GEMM_A) ? k_blocks * tile->m * (int64_t)sizeof(float) : 0);
}

/* It asks only the size class, and nothing of the config, so that warm-up finds the kernels. */
static bool can_convert(const layer_problem *layer, int linear, const gemm_problem *gemm, const gemm_tile *tile) {
    const int64_t rows = layer_chunks_of(layer).class_tokens, scale_k = layer_scale_k(layer, linear);
    return !layer_reads_x(layer, linear) && !gemm->reordered && rows <= MOST_CONVERTED_ROWS && rows <= tile->m &&
           tile->m <= 2 * MOST_CONVERTED_ROWS &&
           (scale_k == NO_SCALES || (scale_k == GEMM_SCALE_BLOCK && gemm_format_of(gemm)->math != MATH_FP8_GROUPS)) &&
           converted_bytes(gemm, tile, rows, ceil_div(layer_k(layer, linear), gemm_math_of(gemm)->stage_k)) <=
               MOST_CONVERTED_BYTES;
}

static double conversion_cost(const layer_problem *layer, int linear, const gemm_problem *gemm,
                              const gemm_config *config) {
    const int64_t runs = value_bytes(gemm, layer->tokens, ceil_div(gemm_k_blocks(gemm), config->split)) / RUN_BYTES;
    return (double)ceil_div(runs, 128 * (int64_t)config->tile.warpgroups) *
           (linear == LINEAR_2 ? GATED_RUN_TIME : RUN_TIME);
}

typedef struct {
    dense_way ways[2 * GEMM_MAX_TILES];
    double costs[2 * GEMM_MAX_TILES];
    int count, best;
} way_list;

/* Every way with the GEMM's own pick costs less than any other, so that the sums are dg_gemm's, bit for bit. With
 * `only_best`, it leaves out tiles that cannot be that pick. */
static void list_ways(const layer_problem *layer, int linear, const device_info *device, bool only_best,
                      way_list *list) {
    layer_gemm_search search;
    layer_begin_search(layer, linear, layer_chunks_of(layer), device, &search);
    const gemm_problem *gemm = as_gemm(&search.call.problem);
    const double launch = weights_are_settled(layer, linear) ? SETTLED_LAUNCH_TIME : LAUNCH_TIME;
    double least = INFINITY;
    for (const gemm_tile *tile = search.tiles; tile < search.tiles + search.count; tile++) {
        const config_candidate found =
            layer_cheapest_with(&search, (int)(tile - search.tiles), (layer_links){0}, only_best ? least : INFINITY);
        if (isinf(found.cost))
            continue;
        const double extras[] = {layer_reads_x(layer, linear) ? 0 : launch,
                                 conversion_cost(layer, linear, gemm, (const gemm_config *)&found.config)};
        const int ways = can_convert(layer, linear, gemm, tile) ? 2 : 1;
        if (found.cost < least) {
            least = found.cost, list->best = list->count + (ways == 2 && extras[1] < extras[0]);
            layer_note_config(layer, linear, device, (layer_links){0}, &found.config);
        }
        for (int converts = 0; converts < ways; converts++, list->count++) {
            list->ways[list->count] = (dense_way){layer_tile_name(tile), converts};
            list->costs[list->count] = found.cost + extras[converts];
        }
    }
    for (int i = 0; i < list->count; i++)
        if (i != list->best)
            list->costs[i] = fmax(list->costs[i], 1.001 * list->costs[list->best]);
}

/* Each way of either linear, beside the other's best. */
void dense_candidates(const op_problem *problem, const device_info *device, config_sink *sink) {
    const layer_problem *layer = as_layer(problem);
    if (layer->tokens == 0) {
        sink->add(sink, &(op_config){0}, 0);
        return;
    }
    way_list lists[2] = {0};
    for (int linear = 0; linear < layer_linear_count(layer); linear++)
        list_ways(layer, linear, device, config_sink_takes_cheapest(sink), &lists[linear]);
    for (int linear = 0; linear < layer_linear_count(layer); linear++) {
        int picks[] = {lists[0].best, lists[1].best};
        for (picks[linear] = 0; picks[linear] < lists[linear].count; picks[linear]++) {
            op_config config = {0};
            for (int i = 0; i < COUNT_OF(lists); i++)
                ((dense_way *)&config)[i] = lists[i].ways[picks[i]];
            if (linear == 0 || picks[linear] != lists[linear].best)
                sink->add(sink, &config, lists[0].costs[picks[0]] + lists[1].costs[picks[1]]);
        }
    }
}

/* ---- Steps ---- */

typedef struct {
    const layer_problem *layer;
    activate_job job; /* What the GEMM does itself. */
    int64_t k_lead, value_bytes, bytes, ring_offset, stages;
} conversion;

static void append_conversion(plan_step *step, const void *user) {
    const conversion *of = user;
    const uint32_t start = (uint32_t)round_up(step->shared_bytes, RUN_BYTES);
    const converting_params params = {.source_stride = of->job.from_stride,
                                      .rows = gemm_divisor(of->job.rows),
                                      .columns = (unsigned)of->job.columns,
                                      .k_lead = (unsigned)of->k_lead,
                                      .values_offset = start,
                                      .scales_offset = start + (unsigned)of->value_bytes,
                                      .ring_offset = (unsigned)of->ring_offset,
                                      .stages = (unsigned)of->stages,
                                      .activation = layer_activation_params(of->layer)};
    step->shared_bytes = start + (uint32_t)of->bytes;
    layer_add_activation_constants(step, of->layer, of->job.activates, of->job.scale_k);
    step_bind_address(step, STEP_APPEND_PARAMS(step, params) + offsetof(converting_params, source), GEMM_A, 0);
}

/* The ring gives up stages, which changes no sum, so that as many blocks as before share an SM. */
static void make_room(linked_gemm *gemm, const device_info *device, int64_t bytes) {
    const gemm_kernel kernel = gemm_kernel_for(&gemm->problem, &gemm->config.tile);
    const int resident = gemm_resident_blocks(&kernel, &gemm->config, device);
    device_info smaller = *device;
    smaller.shared_bytes_per_block -= (int)bytes + RUN_BYTES;
    smaller.shared_bytes_per_sm -= resident * ((int)bytes + RUN_BYTES);
    gemm->config.stages =
        (int32_t)max64(gemm_fit_stages(&kernel, &gemm->config, &smaller, resident, gemm->config.stages),
                       min64(gemm->config.stages, 2 * (int64_t)gemm_k_warpgroups(&gemm->config.tile)));
}

static activate_job input_job(const layer_problem *layer, int linear, const linear_places *at) {
    if (linear == LINEAR_2)
        return layer_job_between(layer, linear, layer->tokens, at);
    return (activate_job){.from = {LAYER_X},
                          .values = {SLOT_WORKSPACE, at->input},
                          .scales = {SLOT_WORKSPACE, at->scales},
                          .to = layer_input_of(layer, linear, layer->tokens),
                          .from_stride = layer->x_stride * dtype_bytes(layer->type),
                          .rows = layer->tokens,
                          .columns = layer->hidden,
                          .scale_k = layer_scale_k(layer, linear)};
}

static void add_linear(op_plan *plan, const layer_problem *layer, int linear, const device_info *device, dense_way way,
                       linear_places *at) {
    const bool was_settled = weights_are_settled(layer, linear);
    const bool has_launch = !way.converts && !layer_reads_x(layer, linear);
    if (has_launch) {
        at->input = plan_reserve_workspace(plan, (uint64_t)(layer->tokens * layer_input_stride(layer, linear)));
        at->scales = plan_reserve_workspace(
            plan, (uint64_t)(layer_scale_columns(layer, linear) * layer_scale_stride(layer->tokens)));
    }
    if (!layer_writes_y(layer, linear))
        at->output = plan_reserve_workspace(plan, (uint64_t)(layer->tokens * layer_output_stride(layer, linear)));
    conversion own = {layer, input_job(layer, linear, at), layer->linears[linear].k_lead};
    own.job.next_starts_early = was_settled;
    if (has_launch)
        layer_add_activate_step(plan, layer, device, &own.job);

    linked_gemm gemm = layer_gemm_with(layer, linear, layer_chunks_of(layer), device, way.tile, (layer_links){0});
    gemm.links = (gemm_links){.b_is_settled = was_settled && !layer->has_constant_weights,
                              .next_starts_early = layer->has_constant_weights && layer_reads_x(layer, linear),
                              .a_loader = "ConvertingALoader",
                              .a_loader_path = "layer/load_converted.cuh",
                              .user = &own};
    if (layer->has_constant_weights)
        gemm_load_ahead(&gemm.problem, device, &gemm.config, &gemm.links);
    gemm.a = has_launch ? own.job.values : own.job.from;
    if (way.converts) {
        const int64_t k_blocks = ceil_div(gemm_k_blocks(&gemm.problem), gemm.config.split);
        gemm.problem.a_loading = A_CONVERTED;
        gemm.links.append_a = append_conversion;
        gemm.links.b_delay = layer->has_constant_weights && linear == LINEAR_1 ? PREFETCH_CYCLES : 0;
        own.value_bytes = value_bytes(&gemm.problem, layer->tokens, k_blocks);
        own.bytes = converted_bytes(&gemm.problem, &gemm.config.tile, layer->tokens, k_blocks);
        make_room(&gemm, device, own.bytes);
        const gemm_kernel kernel = gemm_kernel_for(&gemm.problem, &gemm.config.tile);
        own.ring_offset = gemm_lay_out_shared(&kernel, &gemm.config).ring_offset;
        own.stages = gemm.config.stages;
    }
    layer_add_gemm_steps(plan, layer, linear, device, &gemm, at);
}

static void add_output_step(op_plan *plan, const layer_problem *layer, const device_info *device, uint64_t sums) {
    const int64_t *strides = layer->y_scale_strides;
    const activate_job job = {.from = {SLOT_WORKSPACE, sums},
                              .values = {LAYER_Y},
                              .scales = {LAYER_Y_SCALE},
                              .to = {.row_stride = layer->y_stride * (layer->y_scale_k == NO_SCALES ? 2 : 1),
                                     .scale_stride = strides[1] * (int64_t)sizeof(float),
                                     .scale_row_stride = strides[0] * (int64_t)sizeof(float)},
                              .from_stride = layer_output_stride(layer, LINEAR_1),
                              .rows = layer->tokens,
                              .columns = layer_y_columns(layer),
                              .scale_k = (int)layer->y_scale_k,
                              .activates = true,
                              .next_starts_early = layer->has_constant_weights};
    layer_add_activate_step(plan, layer, device, &job);
}

void dense_plan(const op_problem *problem, const device_info *device, const op_config *config, op_plan *plan) {
    const layer_problem *layer = as_layer(problem);
    linear_places places[2] = {0};
    if (layer->tokens == 0)
        return;
    for (int linear = 0; linear < layer_linear_count(layer); linear++)
        add_linear(plan, layer, linear, device, ((const dense_way *)config)[linear], &places[linear]);
    if (layer->ends_early && !layer_writes_y(layer, LINEAR_1))
        add_output_step(plan, layer, device, places[LINEAR_1].output);
}
