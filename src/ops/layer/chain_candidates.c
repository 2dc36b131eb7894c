/* The chain's configs: every pair of tiles for the routed linears, and each tile for a shared one. */
#include "ops/layer/chain.h"
#include "ops/layer/linears.h"

#include <math.h>

#define LAUNCH_MICROSECONDS 2.5
#define SHARE_OF_BANDWIDTH 0.85

typedef struct {
    layer_tile names[3 * GEMM_MAX_TILES];
    double costs[3 * GEMM_MAX_TILES];
    int count, best;
} tile_costs;

static void cost_tiles(const layer_problem *layer, int linear, const device_info *device, tile_costs *tiles) {
    const layer_gemm_search search = layer_begin_search(layer, linear);
    for (int i = 0; i < search.count; i++) {
        const layer_tile name = layer_tile_name(&search.tiles[i]);
        const double cost = layer_cheapest_with(&search, device, name).cost;
        if (isinf(cost))
            continue;
        tiles->names[tiles->count] = name;
        tiles->costs[tiles->count] = cost;
        tiles->best = cost < tiles->costs[tiles->best] ? tiles->count : tiles->best;
        tiles->count++;
    }
}

/* The small kernels write each linear's input and read its output. */
static double cost_between_gemms(const layer_problem *layer, int64_t tokens, const device_info *device) {
    double bytes = 0;
    for (int linear = 0; linear < layer_linear_count(layer); linear++)
        bytes += (double)layer_rows(layer, linear, tokens) *
                 (double)(layer_input_stride(layer, linear) + layer_output_stride(layer, linear));
    return (2 + layer_mlp_count(layer)) * LAUNCH_MICROSECONDS +
           bytes / (SHARE_OF_BANDWIDTH * 1e3 * fmax(device->memory_gb_per_s, 1));
}

typedef struct {
    config_sink *sink;
    tile_costs linears[LAYER_LINEARS];
    int linear_count;
    double passes, other_cost;
} chain_search;

static void offer(const chain_search *search, const int picks[LAYER_LINEARS]) {
    op_config untyped = {0};
    layer_choices *config = (layer_choices *)&untyped;
    double cost = search->other_cost;
    config->design = DESIGN_CHAIN;
    for (int linear = 0; linear < search->linear_count; linear++) {
        config->tiles[linear] = search->linears[linear].names[picks[linear]];
        cost += search->linears[linear].costs[picks[linear]];
    }
    search->sink->add(search->sink, &untyped, search->passes * cost);
}

void layer_chain_candidates(const layer_problem *layer, const device_info *device, config_sink *sink) {
    const layer_chunks chunks = layer_chunks_of(layer);
    chain_search search = {.sink = sink,
                           .linear_count = layer_linear_count(layer),
                           .passes = (double)chunks.passes,
                           .other_cost = cost_between_gemms(layer, chunks.tokens, device)};
    const tile_costs *tiles = search.linears;
    for (int linear = 0; linear < search.linear_count; linear++) {
        cost_tiles(layer, linear, device, &search.linears[linear]);
        if (tiles[linear].count == 0)
            return;
    }
    for (int first = 0; first < tiles[LINEAR_1].count; first++)
        for (int second = 0; second < tiles[LINEAR_2].count; second++)
            offer(&search, (int[]){first, second, tiles[LINEAR_SHARED_1].best, tiles[LINEAR_SHARED_2].best});
    for (int linear = LINEAR_SHARED_1; linear < search.linear_count; linear++) {
        int picks[] = {tiles[0].best, tiles[1].best, tiles[2].best, tiles[3].best};
        for (picks[linear] = 0; picks[linear] < tiles[linear].count; picks[linear]++)
            if (picks[linear] != tiles[linear].best)
                offer(&search, picks);
    }
}
