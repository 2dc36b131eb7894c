/* Lists the ways to run a GEMM: each listed tile, in each cluster shape, with each share of an SM, each way to stage
 * its results and each setting of its hints to L2. The cost model ranks them. For a sink that keeps only the cheapest,
 * it leaves out those that cannot be. */
#include "base/arith.h"
#include "ops/config.h"
#include "ops/gemm/cost.h"
#include "ops/gemm/planner.h"
#include "ops/gemm/tiles.h"

#include <math.h>

enum {
    MIN_SPLIT_BLOCKS = 3,
    AMPLE_STAGES = 8,
    /* wgmma truncates as it accumulates, so a batch-reduced sum is cut into parts of at most this many K blocks. */
    MAX_SUMMED_BLOCKS = 4096,
    SHORT_RING_BYTES = 120 << 10,
    /* Of B in all the rings of an SM that its blocks fill. With more in flight, memory gets slower. */
    SM_WEIGHT_BYTES = 96 << 10,
    RASTER_HEIGHT = 8,
    GROUP_RASTER_HEIGHT = 16
};

typedef struct {
    const gemm_problem *gemm;
    const device_info *device;
    const gemm_model *model;
    config_sink *sink;
    /* The candidate in hand. Each level of the search sets its own members, as copies would take much of its time. */
    union {
        gemm_config config;
        op_config untyped;
    };
    gemm_kernel kernels[2]; /* Of its tile: without and with partial sums. */
    gemm_tiling tiling;
    gemm_floors floors;
} search;

static const gemm_kernel *kernel_of(const search *in) {
    return &in->kernels[in->config.partials > 1];
}

static int64_t typical_rows(const gemm_problem *gemm) {
    return gemm_groups_rows(gemm) ? max64(gemm->group_rows, 1) : gemm->m;
}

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
    const int m_tiles = (int)in->tiling.m_tiles;
    if (load->waves == 1)
        return (hint_values){1, {config->cluster_m > 1 || in->tiling.n_tiles < m_tiles ? 1 : m_tiles}};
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

/* Copies member by member, as a copy of the whole would wait for the stores that have just set it. */
static gemm_load with_resident(const gemm_load *load, int resident) {
    return (gemm_load){load->cluster_tiles, load->waves, load->tile_blocks, resident, load->fills_sms};
}

/* Offers the config with each setting of its hints to L2. */
static void offer_hints(search *in, const gemm_load *load) {
    const gemm_problem *gemm = in->gemm;
    gemm_config *config = &in->config;
    /* A ring that need not be long may leave room for more blocks than were asked for. */
    const bool may_fit_more = load->resident < kernel_of(in)->blocks_per_sm;
    const gemm_load actual =
        with_resident(load, may_fit_more ? gemm_resident_blocks(kernel_of(in), config, in->device) : load->resident);
    const gemm_estimate estimate = gemm_estimate_for(&in->tiling, config, &actual);
    const hint_values heights = raster_heights(in, load), streams = streaming_choices(gemm, config),
                      depths = prefetch_depths(in, load);
    /* Too long a sum is still listed, so that the kernels do not depend on its length. */
    const double factor = gemm->kind == GEMM_BATCH_REDUCE && load->tile_blocks > MAX_SUMMED_BLOCKS ? 1e6 : 1;
    double prefetch_costs[COUNT_OF(depths.values)];
    for (int depth = 0; depth < depths.count; depth++)
        prefetch_costs[depth] = gemm_cost_of_prefetch(&estimate, depths.values[depth]);
    for (int height = 0; height < heights.count; height++)
        for (int stream = 0; stream < streams.count; stream++) {
            config->raster_height = heights.values[height];
            config->b_streams = streams.values[stream];
            const double cost = gemm_cost_without_prefetch(&estimate, config->raster_height, config->b_streams);
            for (int depth = 0; depth < depths.count; depth++) {
                config->prefetch_blocks = depths.values[depth];
                in->sink->add(in->sink, &in->untyped, factor * (cost + prefetch_costs[depth]));
            }
        }
}

/* Blocks that read the same batches meet in L2 only while none gets far ahead. Where four must free a stage, each
 * stage is in use for longer. */
static int64_t short_ring_stages(const gemm_kernel *kernel, const gemm_config *config) {
    return max64(SHORT_RING_BYTES / kernel->operand_bytes, 3) + (config->cluster_m * config->cluster_n > 2);
}

/* Offers the config with each way to divide shared memory between the ring and the results. */
static void offer_scratch(search *in, const gemm_kernel *kernel, const gemm_load *load) {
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
    config->stages = gemm_fit_stages(kernel, config, in->device, load->resident, wanted);
    /* Sharing the ring's memory costs a barrier, which only a short ring is worth. */
    if (load->waves == 1 && !groups && kernel->subtiles > 0 && config->stages < min64(wanted, AMPLE_STAGES)) {
        config->scratch = SCRATCH_IN_RING;
        config->stages = gemm_fit_stages(kernel, config, in->device, load->resident, wanted);
    }
    const bool has_parts = config->scratch == SCRATCH_WHOLE_TILE && kernel->subtiles > 1;
    if (config->stages >= (has_parts ? 3 : least))
        offer_hints(in, load);
    if (!has_parts)
        return;
    /* Staging one subtile at a time makes the stores wait, but may leave room for a longer ring. */
    const int whole_stages = config->stages;
    config->scratch = SCRATCH_ONE_SUBTILE;
    config->stages = gemm_fit_stages(kernel, config, in->device, load->resident, wanted);
    if (config->stages >= least && (groups || whole_stages < 3 || config->stages > whole_stages))
        offer_hints(in, load);
}

static bool is_worth_offering(const search *in, const gemm_load *load) {
    const gemm_load roomiest = with_resident(load, kernel_of(in)->blocks_per_sm);
    return !in->sink->filter || isinf(in->sink->bound) ||
           gemm_may_cost_less(&in->tiling, &in->config, &roomiest, in->sink->bound);
}

/* In one batch or a typical group. */
static double cluster_tiles(const search *in) {
    return in->tiling.m_tiles * in->tiling.n_tiles;
}

typedef enum {
    UNSUITED_SPLIT, /* And so is every larger one. */
    TOO_SLOW,       /* For the sink, on every grid. */
    OFFERED
} outcome;

/* Offers the config, of which the tile, the cluster and `partials` are set, for each count of resident blocks. */
static outcome offer(search *in) {
    const gemm_problem *gemm = in->gemm;
    gemm_config *config = &in->config;
    const gemm_kernel *kernel = kernel_of(in);
    const bool reduces = gemm->kind == GEMM_BATCH_REDUCE, groups = gemm_groups_rows(gemm);
    const int size = gemm_cluster_size(config), budget = in->device->sm_budget;
    const int64_t k_blocks = reduces                      ? gemm->batches * in->model->k_blocks
                             : gemm->kind == GEMM_ALONG_K ? ceil_div(in->model->k_blocks, gemm->batches)
                                                          : in->model->k_blocks;
    gemm_load load = {.cluster_tiles = cluster_tiles(in) * (double)(reduces ? config->partials : gemm->batches),
                      .tile_blocks = ceil_div(k_blocks, (int64_t)config->partials * config->split)};
    /* Tiles of every shape add a row's K blocks in the same order, but a split does not. */
    const bool splits = gemm_tile_parts(config) > 1;
    if (splits && (!kernel->can_split || in->device->batch_invariant || load.tile_blocks < MIN_SPLIT_BLOCKS))
        return UNSUITED_SPLIT;

    const int usable = gemm_usable_sms(in->device, size);
    outcome result = TOO_SLOW;
    int slow_blocks = 0; /* A grid that is too slow, and so also with fewer resident blocks. */
    for (load.resident = kernel->blocks_per_sm; load.resident >= 1; load.resident--) {
        /* Blocks spread over the SMs before they share one, so only with the whole GPU can several count on one. */
        const int at_once = budget == in->device->sm_count ? usable * load.resident : (int)min64(budget, usable);
        const bool one_wave = !groups && load.cluster_tiles * size <= at_once;
        if (!one_wave && splits)
            return load.resident < kernel->blocks_per_sm ? result : UNSUITED_SPLIT;
        /* Narrow tiles wait for latencies, which more blocks on each SM hide. */
        const bool may_fill = !one_wave && !reduces && config->tile.m <= 32 && size == 1 && load.resident > 1 &&
                              budget == in->device->sm_count;
        for (int fills = 0; fills <= may_fill; fills++) {
            const int most = one_wave ? (int)load.cluster_tiles : budget / size * (fills ? load.resident : 1);
            /* Under a budget, waves are even: a last one of a few tiles would leave memory idle. */
            const bool evens = budget < in->device->sm_count && !groups && !reduces;
            const int clusters = evens ? (int)ceil(load.cluster_tiles / ceil(load.cluster_tiles / most)) : most;
            config->blocks = clusters * size;
            if (config->blocks == slow_blocks)
                continue;
            load.fills_sms = fills;
            load.waves = one_wave ? 1 : (int64_t)ceil(load.cluster_tiles / clusters);
            if (is_worth_offering(in, &load)) {
                offer_scratch(in, kernel, &load);
                result = OFFERED;
            } else if (!fills) {
                slow_blocks = config->blocks;
            }
        }
    }
    return result;
}

/* For so many K blocks in each part of the split. */
static int32_t partials_for(const search *in, int64_t blocks) {
    const int size = gemm_cluster_size(&in->config);
    const int64_t sms = min64(in->device->sm_budget, gemm_usable_sms(in->device, size));
    const int64_t to_fill = sms / ((int64_t)cluster_tiles(in) * size);
    const int64_t needed = max64(ceil_div(blocks + 1, MAX_SUMMED_BLOCKS), 2);
    const int64_t worthwhile = min64(to_fill, blocks / MIN_SPLIT_BLOCKS);
    return (int32_t)(needed <= worthwhile ? worthwhile : needed <= 2 ? 2 : round_up(needed, max64(to_fill, 1)));
}

/* Operands that leave L2 first keep the partial sums there, but may be gone before another tile has read them. */
static void offer_reductions(search *in) {
    const int64_t blocks = gemm_reduced_blocks(in->gemm) / in->config.split;
    const int32_t partials[] = {1, partials_for(in, blocks)};
    /* A long sum is far too slow without partials. What is too slow with `b_streams` is so without. */
    bool has_chance[] = {config_sink_may_take(in->sink, gemm_least_steps_time(&in->tiling, blocks)), true};
    for (int streams = 1; streams >= 0; streams--)
        for (int i = 0; i < COUNT_OF(partials); i++) {
            in->config.b_streams = streams;
            in->config.partials = partials[i];
            has_chance[i] = has_chance[i] && offer(in) == OFFERED;
        }
}

static bool can_multicast(const gemm_problem *gemm, const gemm_config *config) {
    /* Larger clusters leave SMs unused, which only a product that waits for memory can afford. */
    if (config->cluster_m * config->cluster_n > 2 && (gemm->kind != GEMM_BATCH_REDUCE || gemm->n <= config->tile.n))
        return false;
    /* Each block's part of B must be whole swizzle atoms. */
    if (config->cluster_m > 1)
        return typical_rows(gemm) > config->tile.m && config->tile.n % (8 * config->cluster_m) == 0;
    return config->cluster_n == 1 || (config->tile.m >= 32 && gemm->n > config->tile.n && gemm->a_loading == A_BY_TMA);
}

static void offer_clusters(search *in) {
    static const int multicasts[][2] = {{1, 1}, {2, 1}, {1, 2}, {2, 2}}, splits[] = {1, 2, 3, 4, 6, 8};
    gemm_config *config = &in->config;
    for (int multicast = 0; multicast < COUNT_OF(multicasts); multicast++) {
        config->cluster_m = multicasts[multicast][0];
        config->cluster_n = multicasts[multicast][1];
        if (!can_multicast(in->gemm, config))
            continue;
        in->tiling = gemm_tiling_for(in->model, &in->kernels[0], config);
        for (int split = 0; split < COUNT_OF(splits); split++) {
            config->split = splits[split];
            if (gemm_cluster_size(config) > device_max_cluster(in->device, GEMM_MAX_CLUSTER))
                break;
            if (!config_sink_may_take(in->sink, split ? in->floors.split : in->floors.whole))
                continue;
            if (in->gemm->kind == GEMM_BATCH_REDUCE)
                offer_reductions(in);
            else if (offer(in) == UNSUITED_SPLIT)
                break;
        }
    }
}

void gemm_tile_candidates(const gemm_model *model, const gemm_tile *tile, gemm_floors floors, config_sink *sink) {
    const gemm_problem *gemm = model->gemm;
    if (!config_sink_may_take(sink, gemm_least_floor(floors)) ||
        !config_sink_admits(sink, &tile->m, sizeof *tile / sizeof tile->m))
        return;
    search in; /* Set member by member, as zeroing it all would take a twentieth of the search. */
    in.gemm = gemm, in.device = model->device, in.model = model, in.sink = sink, in.floors = floors;
    in.untyped = (op_config){0};
    in.config = (gemm_config){.tile = *tile, .partials = 1, .d_streams = model->d_streams};
    in.kernels[0] = gemm_kernel_for(gemm, tile);
    if (gemm->kind == GEMM_BATCH_REDUCE) {
        const gemm_problem to_partials = gemm_main_problem(gemm, 2);
        in.kernels[1] = gemm_kernel_for(&to_partials, tile);
    }
    offer_clusters(&in);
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
    const gemm_model model = gemm_model_for(gemm, device);
    gemm_tile tiles[GEMM_MAX_TILES];
    gemm_floors floors[GEMM_MAX_TILES] = {0};
    const int count = gemm_tiles_for(gemm, tiles);
    /* A whole list keeps one order, whatever the costs, as their fit needs. */
    if (sink->filter)
        gemm_rank_tiles(&model, count, tiles, floors);
    for (int i = 0; i < count; i++)
        gemm_tile_candidates(&model, &tiles[i], floors[i], sink);
}
