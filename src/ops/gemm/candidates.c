/* Lists the ways to run a GEMM: each listed tile, in each cluster shape, with each share of an SM, each way to stage
 * its results and each setting of its hints to L2. The cost model ranks them. */
#include "base/arith.h"
#include "ops/gemm/cost.h"
#include "ops/gemm/planner.h"
#include "ops/gemm/tiles.h"

#include <math.h>

enum {
    MAX_CLUSTER = 8,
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
    config_sink *sink;
    gemm_kernel kernels[2]; /* Of the tile in hand: without and with partial sums. */
} search;

static int64_t typical_rows(const gemm_problem *gemm) {
    return gemm_groups_rows(gemm) ? max64(gemm->group_rows, 1) : gemm->m;
}

static double expected_m_tiles(const gemm_problem *gemm, const gemm_config *config) {
    if (!gemm_groups_rows(gemm))
        return (double)gemm_m_tiles(gemm, config);
    /* Groups differ: take sizes spread evenly from 30% smaller to 30% larger. */
    int64_t tiles = 0;
    for (int thirty_seconds = 23; thirty_seconds < 42; thirty_seconds += 2)
        tiles +=
            ceil_div(max64(typical_rows(gemm) * thirty_seconds / 32, 1), (int64_t)config->tile.m * config->cluster_m);
    return (double)tiles / 10;
}

/* The values of one hint that are offered. */
typedef struct {
    int count, values[3];
} hint_values;

/* One raster group reads B just once, and several need less of A in L2. In a single wave, the order only decides which
 * blocks are neighbours. */
static hint_values raster_heights(const gemm_problem *gemm, const gemm_config *config, const gemm_load *load) {
    if (gemm_groups_rows(gemm))
        return (hint_values){1, {GROUP_RASTER_HEIGHT / config->cluster_m}};
    const int m_tiles = (int)gemm_m_tiles(gemm, config);
    if (load->waves == 1)
        return (hint_values){1, {config->cluster_m > 1 || gemm_n_tiles(gemm, config) < m_tiles ? 1 : m_tiles}};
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
static hint_values prefetch_depths(const gemm_problem *gemm, const gemm_config *config, const gemm_load *load) {
    /* Memory is idle while partial sums are added up. */
    if (gemm->kind == GEMM_BATCH_REDUCE)
        return (hint_values){1, {config->partials > 1 && config->b_streams ? 4 : 0}};
    /* A schedule of groups is in memory that the kernel before may still write. plan.c says when blocks guess it. */
    if (gemm->kind != GEMM_DENSE && gemm->kind != GEMM_BATCHED)
        return (hint_values){1, {0}};
    /* A panel's K block is small, and any number of them takes one instruction. */
    if (gemm_format_of(gemm)->in_panels)
        return (hint_values){load->waves == 1 ? 3 : 1, {4, 2, 8}};
    /* A single wave may also do with one block where B is multicast, or none. */
    return (hint_values){load->waves == 1 ? 3 : 2, {2, 4, config->cluster_m > 1}};
}

/* Offers a config with each setting of its hints to L2. */
static void offer_hints(const search *in, const gemm_load *load, const gemm_config *config) {
    const gemm_problem *gemm = in->gemm;
    const gemm_estimate estimate = gemm_estimate_for(gemm, in->device, config, load);
    const hint_values heights = raster_heights(gemm, config, load), streams = streaming_choices(gemm, config),
                      depths = prefetch_depths(gemm, config, load);
    /* Too long a sum is still listed, so that the kernels do not depend on its length. */
    const double factor = gemm->kind == GEMM_BATCH_REDUCE && load->tile_blocks > MAX_SUMMED_BLOCKS ? 1e6 : 1;
    op_config untyped = {0};
    gemm_config *hinted = (gemm_config *)&untyped;
    *hinted = *config;
    for (int height = 0; height < heights.count; height++)
        for (int stream = 0; stream < streams.count; stream++) {
            hinted->raster_height = heights.values[height];
            hinted->b_streams = streams.values[stream];
            const double cost = gemm_cost_without_prefetch(&estimate, hinted->raster_height, hinted->b_streams);
            for (int depth = 0; depth < depths.count; depth++) {
                hinted->prefetch_blocks = depths.values[depth];
                in->sink->add(in->sink, &untyped,
                              factor * (cost + gemm_cost_of_prefetch(&estimate, hinted->prefetch_blocks)));
            }
        }
}

/* Blocks that read the same batches meet in L2 only while none gets far ahead. Where four must free a stage, each
 * stage is in use for longer. */
static int64_t short_ring_stages(const gemm_kernel *kernel, const gemm_config *config) {
    return max64(SHORT_RING_BYTES / kernel->operand_bytes, 3) + (config->cluster_m * config->cluster_n > 2);
}

/* Offers a config with each way to divide shared memory between the ring and the results. */
static void offer_scratch(const search *in, const gemm_kernel *kernel, const gemm_load *load, gemm_config config) {
    const bool groups = gemm_groups_rows(in->gemm), reduces = in->gemm->kind == GEMM_BATCH_REDUCE;
    int64_t wanted = groups ? INT32_MAX : max64(load->waves * load->tile_blocks, 2);
    if (reduces && !config.b_streams)
        wanted = min64(wanted, short_ring_stages(kernel, &config));
    /* The narrowest tiles of 8-bit experts gain nothing from a short ring, and inside a layer lose a tenth to it. */
    const bool needs_long_ring = groups && config.tile.m <= 16 && gemm_row_bytes(in->gemm, GEMM_B) >= 128;
    if (load->fills_sms && !needs_long_ring)
        wanted = min64(wanted,
                       max64(SM_WEIGHT_BYTES / (load->resident * config.tile.n * gemm_row_bytes(in->gemm, GEMM_B)), 4));
    const int64_t least = min64(wanted, (int64_t)(load->resident > 1 ? 3 : 2) * gemm_k_warpgroups(&config.tile));

    config.scratch = SCRATCH_WHOLE_TILE;
    config.stages = gemm_fit_stages(kernel, &config, in->device, load->resident, wanted);
    /* Sharing the ring's memory costs a barrier, which only a short ring is worth. */
    if (load->waves == 1 && !groups && kernel->subtiles > 0 && config.stages < min64(wanted, AMPLE_STAGES)) {
        config.scratch = SCRATCH_IN_RING;
        config.stages = gemm_fit_stages(kernel, &config, in->device, load->resident, wanted);
    }
    const bool has_parts = config.scratch == SCRATCH_WHOLE_TILE && kernel->subtiles > 1;
    if (config.stages >= (has_parts ? 3 : least))
        offer_hints(in, load, &config);
    if (!has_parts)
        return;
    /* Staging one subtile at a time makes the stores wait, but may leave room for a longer ring. */
    const int whole_stages = config.stages;
    config.scratch = SCRATCH_ONE_SUBTILE;
    config.stages = gemm_fit_stages(kernel, &config, in->device, load->resident, wanted);
    if (config.stages >= least && (groups || whole_stages < 3 || config.stages > whole_stages))
        offer_hints(in, load, &config);
}

/* Offers a config, of which the tile, the cluster and `partials` are set, for each count of resident blocks. */
static void offer(const search *in, gemm_config config) {
    const gemm_problem *gemm = in->gemm;
    const gemm_kernel *kernel = &in->kernels[config.partials > 1];
    const bool reduces = gemm->kind == GEMM_BATCH_REDUCE, groups = gemm_groups_rows(gemm);
    const int size = gemm_cluster_size(&config), budget = in->device->sm_budget;
    const int64_t k_blocks = reduces                      ? gemm_reduced_blocks(gemm)
                             : gemm->kind == GEMM_ALONG_K ? ceil_div(gemm_k_blocks(gemm), gemm->batches)
                                                          : gemm_k_blocks(gemm);
    gemm_load load = {.cluster_tiles = expected_m_tiles(gemm, &config) * (double)gemm_n_tiles(gemm, &config) *
                                       (double)(reduces ? config.partials : gemm->batches),
                      .tile_blocks = ceil_div(k_blocks, (int64_t)config.partials * config.split)};
    /* Tiles of every shape add a row's K blocks in the same order, but a split does not. */
    const bool splits = gemm_tile_parts(&config) > 1;
    if (splits && (!kernel->can_split || in->device->batch_invariant || load.tile_blocks < MIN_SPLIT_BLOCKS))
        return;

    for (load.resident = kernel->blocks_per_sm; load.resident >= 1; load.resident--) {
        /* Blocks spread over the SMs before they share one, so only with the whole GPU can several count on one. */
        const int usable = gemm_usable_sms(in->device, size);
        const int at_once = budget == in->device->sm_count ? usable * load.resident : (int)min64(budget, usable);
        const bool one_wave = !groups && load.cluster_tiles * size <= at_once;
        if (!one_wave && splits)
            continue;
        /* Narrow tiles wait for latencies, which more blocks on each SM hide. */
        const bool may_fill = !one_wave && !reduces && config.tile.m <= 32 && size == 1 && load.resident > 1 &&
                              budget == in->device->sm_count;
        for (int fills = 0; fills <= may_fill; fills++) {
            const int clusters = one_wave ? (int)load.cluster_tiles : budget / size * (fills ? load.resident : 1);
            config.blocks = clusters * size;
            load.fills_sms = fills;
            load.waves = (int64_t)ceil(load.cluster_tiles / clusters);
            offer_scratch(in, kernel, &load, config);
        }
    }
}

static void offer_partials(const search *in, gemm_config config) {
    const int size = gemm_cluster_size(&config);
    const int64_t sms = min64(in->device->sm_budget, gemm_usable_sms(in->device, size));
    const int64_t to_fill = sms / (gemm_m_tiles(in->gemm, &config) * gemm_n_tiles(in->gemm, &config) * size);
    const int64_t blocks = gemm_reduced_blocks(in->gemm) / config.split;
    const int64_t needed = max64(ceil_div(blocks + 1, MAX_SUMMED_BLOCKS), 2);
    const int64_t worthwhile = min64(to_fill, blocks / MIN_SPLIT_BLOCKS);
    config.partials = (int32_t)(needed <= worthwhile ? worthwhile
                                : needed <= 2        ? 2
                                                     : round_up(needed, max64(to_fill, 1)));
    offer(in, config);
}

/* Operands that leave L2 first keep the partial sums there, but may be gone before another tile has read them. */
static void offer_reductions(const search *in, gemm_config config) {
    for (config.b_streams = 1; config.b_streams >= 0; config.b_streams--) {
        offer(in, config);
        offer_partials(in, config);
    }
}

static bool can_multicast(const gemm_problem *gemm, const gemm_config *config) {
    const int64_t m_tiles = ceil_div(typical_rows(gemm), config->tile.m);
    /* Larger clusters leave SMs unused, which only a product that waits for memory can afford. */
    if (config->cluster_m * config->cluster_n > 2 && (gemm->kind != GEMM_BATCH_REDUCE || gemm->n <= config->tile.n))
        return false;
    /* Each block's part of B must be whole swizzle atoms. */
    if (config->cluster_m > 1)
        return m_tiles > 1 && config->tile.n % (8 * config->cluster_m) == 0;
    return config->cluster_n == 1 || (config->tile.m >= 32 && gemm->n > config->tile.n && gemm->a_loading == A_BY_TMA);
}

static void offer_clusters(const search *in, gemm_config config) {
    static const int multicasts[][2] = {{1, 1}, {2, 1}, {1, 2}, {2, 2}}, splits[] = {1, 2, 3, 4, 6, 8};
    for (int multicast = 0; multicast < COUNT_OF(multicasts); multicast++)
        for (int split = 0; split < COUNT_OF(splits); split++) {
            config.cluster_m = multicasts[multicast][0];
            config.cluster_n = multicasts[multicast][1];
            config.split = splits[split];
            if (gemm_cluster_size(&config) > device_max_cluster(in->device, MAX_CLUSTER) ||
                !can_multicast(in->gemm, &config))
                break;
            if (in->gemm->kind == GEMM_BATCH_REDUCE)
                offer_reductions(in, config);
            else
                offer(in, config);
        }
}

void gemm_tile_candidates(const gemm_problem *gemm, const gemm_tile *tile, const device_info *device,
                          config_sink *sink) {
    search in = {gemm, device, sink, {gemm_kernel_for(gemm, tile)}};
    if (gemm->kind == GEMM_BATCH_REDUCE) {
        const gemm_problem to_partials = gemm_main_problem(gemm, 2);
        in.kernels[1] = gemm_kernel_for(&to_partials, tile);
    }
    offer_clusters(&in, (gemm_config){.tile = *tile, .partials = 1, .d_streams = gemm_output_streams(gemm, device)});
}

void gemm_candidates(const op_problem *problem, const device_info *device, config_sink *sink) {
    const gemm_problem *gemm = as_gemm(problem);
    if (gemm_is_empty(gemm)) {
        sink->add(sink, &(op_config){0}, 0);
        return;
    }
    gemm_tile tiles[GEMM_MAX_TILES];
    const int tile_count = gemm_tiles_for(gemm, tiles);
    for (const gemm_tile *tile = tiles; tile < tiles + tile_count; tile++)
        gemm_tile_candidates(gemm, tile, device, sink);
}
