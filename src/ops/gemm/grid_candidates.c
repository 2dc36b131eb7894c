/* Offers a grid with each share of an SM, each way to stage its results, and each setting of its hints to L2. */
#include "ops/gemm/grid_candidates.h"

#include "base/arith.h"
#include "ops/gemm/correction.h"

enum {
    AMPLE_STAGES = 8,
    SHORT_RING_BYTES = 120 << 10,
    /* Of B in all the rings of an SM that its blocks fill. With more in flight, memory gets slower. */
    SM_WEIGHT_BYTES = 96 << 10,
    RASTER_HEIGHT = 8,
    GROUP_RASTER_HEIGHT = 16
};

typedef struct {
    const gemm_problem *gemm;
    const gemm_model *model;
    const gemm_kernel *kernel;
    const gemm_tiling *tiling;
    config_sink *sink;
    /* The candidate in hand. Each level sets its own members, as copies would take much of the search's time. */
    union {
        gemm_config config;
        op_config untyped;
    };
} search;

/* The values of one hint that are offered. */
typedef struct {
    int count, values[3];
} hint_values;

/* One raster group reads B just once, and several need less of A in L2. In a single wave, the order only decides which
 * blocks are neighbours. */
static hint_values raster_heights(const search *in, const gemm_load *load) {
    const gemm_config *config = &in->config;
    if (gemm_groups_rows(in->gemm))
        return (hint_values){1, {GROUP_RASTER_HEIGHT / config->cluster_m}};
    const int m_tiles = (int)in->tiling->m_tiles;
    if (load->waves == 1)
        return (hint_values){1, {config->cluster_m > 1 || in->tiling->n_tiles < m_tiles ? 1 : m_tiles}};
    return (hint_values){m_tiles > RASTER_HEIGHT ? 2 : 1, {m_tiles, RASTER_HEIGHT}};
}

/* Whether B is loaded evict-first. It always is if only one cluster reads each part of it. */
static hint_values streaming_choices(const gemm_problem *gemm, const gemm_config *config) {
    if (gemm->kind == GEMM_BATCH_REDUCE)
        return (hint_values){1, {config->b_streams}};
    if (!gemm_groups_rows(gemm) && gemm->m <= (int64_t)config->tile.m * config->cluster_m)
        return (hint_values){1, {true}};
    return (hint_values){2, {false, true}};
}

/* K blocks of B to fetch into L2 while the kernel before still runs. */
static hint_values prefetch_depths(const search *in, const gemm_load *load) {
    const gemm_problem *gemm = in->gemm;
    const gemm_config *config = &in->config;
    /* Memory is idle while partial sums are added up. */
    if (gemm->kind == GEMM_BATCH_REDUCE)
        return (hint_values){1, {config->partials > 1 && config->b_streams ? 4 : 0}};
    /* A schedule of groups is in memory that the kernel before may still write. plan.c says when blocks guess it. */
    if (gemm->kind != GEMM_DENSE && gemm->kind != GEMM_BATCHED)
        return (hint_values){1, {0}};
    if (in->model->format->in_panels)
        return (hint_values){load->waves == 1 ? 3 : 1, {4, 2, in->model->deepest_prefetch}};
    /* A single wave may also do with one block where B is multicast, or none. */
    return (hint_values){load->waves == 1 ? 3 : 2, {2, in->model->deepest_prefetch, config->cluster_m > 1}};
}

/* Offers the config with each setting of its hints to L2. */
static void offer_hints(search *in, const gemm_load *load) {
    const gemm_problem *gemm = in->gemm;
    gemm_config *config = &in->config;
    /* A ring that need not be long may leave room for more blocks than were asked for. */
    const bool may_fit_more = load->resident < in->kernel->blocks_per_sm;
    const gemm_load actual = gemm_load_with(
        load, may_fit_more ? gemm_resident_blocks(in->kernel, config, in->model->device) : load->resident);
    gemm_estimate estimate;
    gemm_estimate_for(in->tiling, config, &actual, &estimate);
    const hint_values heights = raster_heights(in, load), streams = streaming_choices(gemm, config),
                      depths = prefetch_depths(in, load);
    /* Too long a sum is still listed, so that the kernels do not depend on its length. */
    const double factor = gemm->kind == GEMM_BATCH_REDUCE && load->tile_blocks > GEMM_MAX_SUMMED_BLOCKS ? 1e6 : 1;
    double prefetch_costs[COUNT_OF(depths.values)];
    for (int depth = 0; depth < depths.count; depth++)
        prefetch_costs[depth] = gemm_cost_of_prefetch(&estimate, depths.values[depth]);
    network_outputs correction;
    bool has_correction = false;
    for (int height = 0; height < heights.count; height++)
        for (int stream = 0; stream < streams.count; stream++) {
            config->raster_height = heights.values[height];
            config->b_streams = streams.values[stream];
            const double cost = gemm_cost_without_prefetch(&estimate, config->raster_height, config->b_streams);
            for (int depth = 0; depth < depths.count; depth++) {
                double total = factor * (cost + prefetch_costs[depth]);
                if (!config_sink_may_take(in->sink, total))
                    continue;
                config->prefetch_blocks = depths.values[depth];
                if (in->model->is_corrected) {
                    if (!has_correction)
                        correction = gemm_correction_for(in->tiling, config, &actual, &estimate);
                    has_correction = true;
                    total *= gemm_correction_factor(&correction, in->tiling, config);
                }
                in->sink->add(in->sink, &in->untyped, total);
            }
        }
}

/* Blocks that read the same batches meet in L2 only while none gets far ahead. Where four must free a stage, each
 * stage is in use for longer. */
static int64_t short_ring_stages(const gemm_kernel *kernel, const gemm_config *config) {
    return max64(SHORT_RING_BYTES / kernel->operand_bytes, 3) + (config->cluster_m * config->cluster_n > 2);
}

/* Offers the config with each way to divide shared memory between the ring and the results. Returns whether
 * more of it would change nothing. */
static bool offer_scratch(search *in, const gemm_load *load) {
    const gemm_kernel *kernel = in->kernel;
    gemm_config *config = &in->config;
    const bool groups = gemm_groups_rows(in->gemm), reduces = in->gemm->kind == GEMM_BATCH_REDUCE;
    int64_t wanted = groups ? INT32_MAX : max64(load->waves * load->tile_blocks, 2);
    if (reduces && !config->b_streams)
        wanted = min64(wanted, short_ring_stages(kernel, config));
    /* The narrowest tiles of 8-bit experts gain nothing from a short ring, and inside a layer lose a tenth to it. */
    const bool needs_long_ring = groups && config->tile.m <= 16 && in->model->b_row >= 128;
    if (load->fills_sms && !needs_long_ring)
        wanted = min64(wanted, max64(SM_WEIGHT_BYTES / (load->resident * config->tile.n * in->model->b_row), 4));
    const int64_t least = min64(wanted, (int64_t)(load->resident > 1 ? 3 : 2) * gemm_k_warpgroups(&config->tile));

    config->scratch = SCRATCH_WHOLE_TILE;
    config->stages = gemm_fit_stages(kernel, config, in->model->device, load->resident, wanted);
    /* Sharing the ring's memory costs a barrier, which only a short ring is worth. */
    if (load->waves == 1 && !groups && kernel->subtiles > 0 && config->stages < min64(wanted, AMPLE_STAGES)) {
        config->scratch = SCRATCH_IN_RING;
        config->stages = gemm_fit_stages(kernel, config, in->model->device, load->resident, wanted);
    }
    const bool has_parts = config->scratch == SCRATCH_WHOLE_TILE && kernel->subtiles > 1;
    const bool is_offered = config->stages >= (has_parts ? 3 : least);
    if (is_offered)
        offer_hints(in, load);
    if (!has_parts)
        return is_offered && config->scratch == SCRATCH_WHOLE_TILE && config->stages >= wanted && !load->fills_sms;
    /* Staging one subtile at a time makes the stores wait, but may leave room for a longer ring. */
    const int whole_stages = config->stages;
    config->scratch = SCRATCH_ONE_SUBTILE;
    config->stages = gemm_fit_stages(kernel, config, in->model->device, load->resident, wanted);
    if (config->stages >= least && (groups || whole_stages < 3 || config->stages > whole_stages))
        offer_hints(in, load);
    return false;
}

/* Operands of a batch-reduced product that leave L2 first keep the partial sums there, but may be gone before another
 * tile has read them. */
void gemm_grid_candidates(const gemm_tile *tile, const gemm_grid *grid, config_sink *sink) {
    const gemm_model *model = grid->tiling->model;
    search in = {model->gemm, model, grid->kernel, grid->tiling, sink, .untyped = {{0}}};
    gemm_config *config = &in.config;
    config->tile = *tile, config->cluster_m = grid->cluster_m, config->cluster_n = grid->cluster_n;
    config->split = grid->split, config->partials = grid->partials, config->blocks = grid->blocks;
    config->d_streams = model->d_streams;
    /* Only short sums gain by both a split and partial sums, and those never lose by streaming. But beside multicast of
     * both operands, a split leaves no further SM unused. */
    const int least_streams = grid->partials > 1 && grid->split > 1 && grid->cluster_m * grid->cluster_n <= 2;
    for (int streams = model->gemm->kind == GEMM_BATCH_REDUCE; streams >= least_streams; streams--)
        for (int resident = grid->load.resident; resident >= grid->least_resident; resident--) {
            const gemm_load load = gemm_load_with(&grid->load, resident);
            config->b_streams = streams;
            const double least = streams ? grid->least_costs.streaming : grid->least_costs.plain;
            if (!config_sink_may_take(sink, least) || offer_scratch(&in, &load))
                break;
        }
}
