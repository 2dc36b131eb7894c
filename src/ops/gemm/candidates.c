/* Lists the ways to run a GEMM: each listed tile, in each cluster shape, on each grid. grid_candidates.c goes on from
 * there, and the cost model ranks them. For a sink that keeps only the cheapest, it leaves out those that cannot be. */
#include "base/arith.h"
#include "ops/gemm/correction.h"
#include "ops/gemm/grid_candidates.h"
#include "ops/gemm/planner.h"
#include "ops/gemm/tiles.h"

#include <math.h>

enum {
    MIN_SPLIT_BLOCKS = 3,
    MOST_REDUCING_BLOCKS = 2, /* On an SM. Room for a third never measured best. */
    MOST_WAITING_GRIDS = 32
};

static const int multicasts[][2] = {{1, 1}, {2, 1}, {1, 2}, {2, 2}}, splits[] = {1, 2, 3, 4, 6, 8};

typedef struct {
    const gemm_problem *gemm;
    const device_info *device;
    const gemm_model *model;
    config_sink *sink;
    gemm_config config;     /* In hand. Each level of the search sets its own members. */
    gemm_kernel kernels[2]; /* Of its tile: without and with partial sums. */
    gemm_tiling tilings[COUNT_OF(multicasts)];
    const gemm_tiling *tiling; /* Its own. */
    gemm_floors floors;
    int64_t summed_blocks; /* K blocks that a typical tile adds up. */
    gemm_grid grids[MOST_WAITING_GRIDS];
    int grid_count;
} search;

static const gemm_kernel *kernel_of(const search *in) {
    return &in->kernels[in->config.partials > 1];
}

static int64_t typical_rows(const gemm_problem *gemm) {
    return gemm_groups_rows(gemm) ? max64(gemm->group_rows, 1) : gemm->m;
}

/* The most promising first, which rules out the most others. A whole list keeps its order. */
static void offer_grids(search *in) {
    for (int done = 0; done < in->grid_count; done++) {
        gemm_grid *next = &in->grids[in->sink->filter ? 0 : done];
        for (gemm_grid *other = next + 1; in->sink->filter && other < in->grids + in->grid_count; other++)
            next = other->least_cost < next->least_cost ? other : next;
        if (!config_sink_may_take(in->sink, next->least_cost))
            break;
        gemm_grid_candidates(&in->config.tile, next, in->sink);
        next->least_cost = INFINITY;
    }
    in->grid_count = 0;
}

/* Of the config in hand, for `load->resident` blocks on an SM and down to `least_resident`. */
static void add_grid(search *in, const gemm_load *load, int least_resident) {
    const gemm_config *config = &in->config;
    const gemm_load roomiest = gemm_load_with(load, kernel_of(in)->blocks_per_sm);
    const gemm_least_costs costs =
        in->sink->filter ? gemm_least_costs_for(in->tiling, config, &roomiest, in->sink->bound) : (gemm_least_costs){0};
    const double least = costs.plain < costs.streaming ? costs.plain : costs.streaming;
    if (!config_sink_may_take(in->sink, least))
        return;
    in->grids[in->grid_count++] = (gemm_grid){.kernel = kernel_of(in),
                                              .tiling = in->tiling,
                                              .load = gemm_load_with(load, load->resident),
                                              .least_cost = least,
                                              .least_costs = costs,
                                              .least_resident = least_resident,
                                              .cluster_m = config->cluster_m,
                                              .cluster_n = config->cluster_n,
                                              .split = config->split,
                                              .partials = config->partials,
                                              .blocks = config->blocks};
}

/* In one batch or a typical group. */
static double cluster_tiles(const search *in) {
    return in->tiling->m_tiles * in->tiling->n_tiles;
}

/* For blocks that take several tiles each, with at most so many on an SM. */
static void add_grids_of_waves(search *in, gemm_load load) {
    gemm_config *config = &in->config;
    const bool reduces = in->gemm->kind == GEMM_BATCH_REDUCE, has_all = in->device->sm_budget == in->device->sm_count;
    const int size = gemm_cluster_size(config), most = in->device->sm_budget / size;
    /* Under a budget, waves are even: a last one of a few tiles would leave memory idle. */
    const bool evens = !has_all && !gemm_groups_rows(in->gemm) && !reduces;
    load.waves = (int64_t)ceil(load.cluster_tiles / most);
    config->blocks = size * (evens ? (int)ceil(load.cluster_tiles / (double)load.waves) : most);
    add_grid(in, &load, 1);
    load.fills_sms = true;
    for (; !reduces && gemm_may_fill_sms(&config->tile) && size == 1 && has_all && load.resident > 1; load.resident--) {
        config->blocks = most * load.resident;
        load.waves = (int64_t)ceil(load.cluster_tiles / config->blocks);
        add_grid(in, &load, load.resident);
    }
}

/* For the config in hand, of which the tile, the cluster and `partials` are set. Returns false if its split is
 * unsuited, as every larger one then is. */
static bool add_grids(search *in) {
    const gemm_problem *gemm = in->gemm;
    gemm_config *config = &in->config;
    const gemm_kernel *kernel = kernel_of(in);
    const bool reduces = gemm->kind == GEMM_BATCH_REDUCE;
    const int64_t products = reduces ? config->partials : gemm->batches;
    gemm_load load = {.cluster_tiles = cluster_tiles(in) * (double)products,
                      .waves = 1,
                      .tile_blocks = ceil_div(in->summed_blocks, (int64_t)config->partials * config->split),
                      .resident =
                          (int)min64(kernel->blocks_per_sm, reduces ? MOST_REDUCING_BLOCKS : GEMM_MAX_RESIDENT)};
    /* Tiles of every shape add a row's K blocks in the same order, but a split does not. */
    const bool splits_k = gemm_tile_parts(config) > 1;
    if (splits_k && (!kernel->can_split || in->device->batch_invariant || load.tile_blocks < MIN_SPLIT_BLOCKS))
        return false;

    /* Blocks spread over the SMs before they share one, so only with the whole GPU can several count on one. */
    const int size = gemm_cluster_size(config), budget = in->device->sm_budget, usable = in->model->usable_sms[size];
    const double blocks = gemm_groups_rows(gemm) ? INFINITY : load.cluster_tiles * size;
    int needed = 1; /* On an SM, for a single wave. */
    while (needed <= load.resident &&
           blocks > (budget == in->device->sm_count ? usable * needed : (int)min64(budget, usable)))
        needed++;
    if (needed > load.resident && splits_k)
        return false;
    /* Multicast among blocks that share SMs never measured best. */
    if (needed <= load.resident && (needed == 1 || size == config->split)) {
        config->blocks = (int)blocks;
        add_grid(in, &load, needed);
    }
    load.resident = needed - 1;
    if (load.resident > 0 && !splits_k)
        add_grids_of_waves(in, load);
    return true;
}

/* For so many K blocks in each part of the split. */
static int32_t partials_for(const search *in, int64_t blocks) {
    const int size = gemm_cluster_size(&in->config);
    const int64_t sms = min64(in->device->sm_budget, in->model->usable_sms[size]);
    const int64_t to_fill = sms / ((int64_t)cluster_tiles(in) * size);
    const int64_t needed = max64(ceil_div(blocks + 1, GEMM_MAX_SUMMED_BLOCKS), 2);
    const int64_t worthwhile = min64(to_fill, blocks / MIN_SPLIT_BLOCKS);
    return (int32_t)(needed <= worthwhile ? worthwhile : needed <= 2 ? 2 : round_up(needed, max64(to_fill, 1)));
}

/* Clusters of 3 or 6 leave many SMs unused. They never measured best beside multicast or partial sums. */
static bool wastes_sms(const gemm_config *config) {
    return config->split % 3 == 0;
}

static void add_reductions(search *in) {
    const int64_t blocks = in->summed_blocks / in->config.split;
    in->config.partials = 1;
    /* A long sum is far too slow without partials. */
    if (config_sink_may_take(in->sink, gemm_least_steps_time(in->tiling, blocks)))
        (void)add_grids(in);
    /* Partial sums never measured best with both multicast and a split in more than two. */
    if (wastes_sms(&in->config) || (in->config.split > 2 && gemm_cluster_size(&in->config) > in->config.split))
        return;
    in->config.partials = partials_for(in, blocks);
    (void)add_grids(in);
}

static bool can_multicast(const gemm_problem *gemm, const gemm_config *config) {
    /* Larger clusters leave SMs unused, which only a product that waits for memory can afford. */
    if (config->cluster_m * config->cluster_n > 2 && (gemm->kind != GEMM_BATCH_REDUCE || gemm->n <= config->tile.n))
        return false;
    /* Narrow dense tiles wait for memory and for latencies, not for L2. */
    if (config->cluster_m * config->cluster_n > 1 && config->tile.m <= 32 && gemm->kind == GEMM_DENSE)
        return false;
    /* Each block's part of B must be whole swizzle atoms. */
    if (config->cluster_m > 1)
        return typical_rows(gemm) > config->tile.m && config->tile.n % (8 * config->cluster_m) == 0;
    return config->cluster_n == 1 || (config->tile.m >= 32 && gemm->n > config->tile.n && gemm->a_loading == A_BY_TMA);
}

static void add_clusters(search *in, int multicast) {
    gemm_config *config = &in->config;
    const bool reduces = in->gemm->kind == GEMM_BATCH_REDUCE;
    config->cluster_m = multicasts[multicast][0];
    config->cluster_n = multicasts[multicast][1];
    if (!can_multicast(in->gemm, config))
        return;
    gemm_fill_tiling(in->model, &in->kernels[0], config, &in->tilings[multicast]);
    in->tiling = &in->tilings[multicast];
    if (reduces && !config_sink_may_take(in->sink, gemm_reduced_floor(in->tiling, config)))
        return;
    const int largest = device_max_cluster(in->device, GEMM_MAX_CLUSTER);
    const bool may_split = in->kernels[0].can_split && config_sink_may_take(in->sink, in->floors.split);
    const int end = may_split ? COUNT_OF(splits) : 1;
    for (int split = 0; split < end; split++) {
        if (in->grid_count > MOST_WAITING_GRIDS - 2 * (GEMM_MAX_RESIDENT + 1))
            offer_grids(in);
        config->split = splits[split];
        if (gemm_cluster_size(config) > largest)
            break;
        if ((multicast > 0 && wastes_sms(config)) ||
            !config_sink_may_take(in->sink, gemm_floor_at(&in->floors, config->split)))
            continue;
        if (reduces)
            add_reductions(in);
        else if (!add_grids(in))
            break;
    }
}

void gemm_tile_candidates(const gemm_model *model, const gemm_tile *tile, gemm_floors floors, config_sink *sink) {
    const gemm_problem *gemm = model->gemm;
    if (!config_sink_may_take(sink, gemm_least_floor(floors)) ||
        !config_sink_admits(sink, &tile->m, sizeof *tile / sizeof tile->m))
        return;
    search in; /* Set member by member, as zeroing it all would take a twentieth of the search. */
    in.gemm = gemm, in.device = model->device, in.model = model, in.sink = sink, in.floors = floors;
    in.summed_blocks = gemm->kind == GEMM_BATCH_REDUCE ? gemm->batches * model->k_blocks
                       : gemm->kind == GEMM_ALONG_K    ? ceil_div(model->k_blocks, gemm->batches)
                                                       : model->k_blocks;
    in.config = (gemm_config){.tile = *tile, .partials = 1};
    gemm_fill_kernel(gemm, tile, model->a_row, model->b_row, &in.kernels[0]);
    if (gemm->kind == GEMM_BATCH_REDUCE) {
        const gemm_problem to_partials = gemm_main_problem(gemm, 2);
        gemm_fill_kernel(&to_partials, tile, model->a_row, model->b_row, &in.kernels[1]);
    }
    in.grid_count = 0;
    for (int multicast = 0; multicast < COUNT_OF(multicasts); multicast++)
        add_clusters(&in, multicast);
    offer_grids(&in);
}

void gemm_rank_tiles(const gemm_model *model, int count, gemm_tile *tiles, gemm_floors *floors) {
    for (int i = 0; i < count; i++) {
        const gemm_tile tile = tiles[i];
        const gemm_floors own = gemm_floors_for(model, &tile);
        int at = i;
        for (; at > 0 && gemm_least_floor(floors[at - 1]) > gemm_least_floor(own); at--)
            tiles[at] = tiles[at - 1], floors[at] = floors[at - 1];
        tiles[at] = tile, floors[at] = own;
    }
}

void gemm_candidates(const op_problem *problem, const device_info *device, config_sink *sink) {
    const gemm_problem *gemm = as_gemm(problem);
    if (gemm_is_empty(gemm)) {
        sink->add(sink, &(op_config){0}, 0);
        return;
    }
    gemm_model model = gemm_model_for(gemm, device);
    gemm_correct_model(&model, false);
    gemm_tile tiles[GEMM_MAX_TILES];
    gemm_floors floors[GEMM_MAX_TILES] = {0};
    const int count = gemm_tiles_for(gemm, tiles);
    /* A whole list keeps one order, whatever the costs, as their fit needs. */
    if (sink->filter)
        gemm_rank_tiles(&model, count, tiles, floors);
    for (int i = 0; i < count; i++)
        gemm_tile_candidates(&model, &tiles[i], floors[i], sink);
}
