/* The chain's configs: each way to run a linear, beside the others' best. */
#include "base/arith.h"
#include "ops/layer/chain.h"
#include "ops/layer/linears.h"

#include <math.h>

/* In microseconds, and bytes a microsecond. */
#define LAUNCH_TIME 2.5
#define SHARE_OF_BANDWIDTH 0.85
#define GATHER_START 1.0       /* A tile's first stage waits for its rows' numbers. */
#define FOLLOWER_RATE 40e3     /* At which one SM activates or sums. */
#define LEAST_FOLLOWED_TIME 20 /* Of the activation alone. */
#define FOLLOWER_SAVING 0.2    /* Of that. The rest comes back as the GEMM's, on fewer SMs. */
#define SWEEP_TIME 28          /* Sweeps slow the GEMM, and the last is summed after it. */
#define NEAR_TIE 1e-9          /* Costs this close may be equal in a sum. */

enum { MOST_WAYS = 4 * GEMM_MAX_TILES, LEAST_FOLLOWED_TILE_M = 96, LEAST_SHARED_SMS = 64 };

typedef struct {
    layer_tile tile;
    layer_links links;
    double cost;
} linear_way;

typedef struct {
    linear_way ways[MOST_WAYS];
    int count, best;
} way_list;

typedef struct {
    const layer_problem *layer;
    const device_info *device;
    int linear;
    int64_t tokens, rows, input_bytes, output_bytes; /* The last two of a row. */
    const layer_gemm_search *gemm;
    bool only_best; /* Ways that cannot be the best are left out, as are those that cost over `most`. */
    double most;
    way_list *list;
} linear_search;

static double memory_time(const linear_search *in, int64_t rows, int64_t row_bytes) {
    return (double)rows * (double)row_bytes /
           (SHARE_OF_BANDWIDTH * 1e3 * (double)max64(in->device->memory_gb_per_s, 1));
}

static void add_way(way_list *list, linear_way way) {
    if (list->count == MOST_WAYS)
        return;
    list->ways[list->count] = way;
    list->best = way.cost < list->ways[list->best].cost ? list->count : list->best;
    list->count++;
}

/* Whether a sweep of columns stays in L2 until it is summed. The weights then have to leave first, so each may serve
 * only one tile. */
static bool sweeps_stay_in_l2(const linear_search *in, layer_tile tile) {
    const gemm_problem *second = &in->gemm->costed;
    return in->rows * in->output_bytes / second->n * max64(second->k, tile.n) <= in->device->l2_bytes / 3 &&
           second->group_rows * 5 / 4 <= tile.m;
}

/* What is saved if the kernel after the GEMM runs beside it. That takes `after` alone, and `work` on one SM. */
static double follower_saving(const linear_search *in, layer_tile tile, double after, double work) {
    if (in->linear == LINEAR_1)
        return FOLLOWER_SAVING * (after - LEAST_FOLLOWED_TIME);
    const double on_all_sms = work / in->device->sm_budget;
    return sweeps_stay_in_l2(in, tile) ? after - on_all_sms - SWEEP_TIME : -on_all_sms;
}

/* The small kernels write a linear's input and read its output. The one after it may get the SMs with which it would
 * end together with the GEMM. */
static void add_ways(const linear_search *in, int at, bool gathers) {
    const layer_tile tile = layer_tile_name(&in->gemm->tiles[at]);
    const int64_t sms = in->device->sm_budget;
    const double before = memory_time(in, gathers ? in->tokens : in->rows, in->input_bytes) + gathers * GATHER_START;
    const double after = memory_time(in, in->rows, in->output_bytes);
    const double work = (double)in->rows * (double)in->output_bytes / FOLLOWER_RATE;
    const bool may_follow = in->linear <= LINEAR_2 && tile.m >= LEAST_FOLLOWED_TILE_M && sms >= LEAST_SHARED_SMS;
    const double saving = may_follow ? follower_saving(in, tile, after, work) : 0;
    const double best = in->only_best && in->list->count > 0 ? in->list->ways[in->list->best].cost : in->most;
    const double bound = best * (1 + NEAR_TIE) - before - after + (saving > 0 ? saving : 0);
    const config_candidate found = layer_cheapest_with(in->gemm, at, (layer_links){gathers}, bound);
    const double gemm = found.cost, cost = before + gemm + after;
    if (isinf(cost))
        return;
    add_way(in->list, (linear_way){tile, {gathers}, cost});
    if (in->list->best == in->list->count - 1)
        layer_note_config(in->layer, in->linear, in->device, (layer_links){gathers}, &found.config);
    if (!may_follow)
        return;
    /* A sum that falls behind finds nothing in L2, so it gets ample SMs. */
    const int64_t pairs =
        in->linear == LINEAR_1 ? min64((int64_t)ceil(work / (gemm + work / (double)sms) / 2), sms / 16) : sms / 8;
    const int spare = 2 * (int)pairs;
    add_way(in->list, (linear_way){tile, {gathers, spare}, cost - saving});
}

static bool can_gather(const layer_problem *layer) {
    return !(layer_linear_of(layer, LINEAR_1).packing & DG_WEIGHTS_REORDERED) &&
           !(layer->weights_on_input && layer_scale_k(layer, LINEAR_1) == NO_SCALES);
}

static void list_ways(const layer_problem *layer, int linear, layer_chunks chunks, const device_info *device,
                      bool only_best, double most, way_list *list) {
    layer_gemm_search gemm;
    layer_begin_search(layer, linear, chunks, device, &gemm);
    const linear_search in = {layer,
                              device,
                              linear,
                              chunks.tokens,
                              layer_rows(layer, linear, chunks.tokens),
                              layer_input_stride(layer, linear),
                              layer_output_stride(layer, linear),
                              &gemm,
                              only_best,
                              most,
                              list};
    const bool may_gather = linear == LINEAR_1 && can_gather(layer);
    for (int i = 0; i < gemm.count; i++)
        for (int gathers = 0; gathers <= may_gather; gathers++)
            add_ways(&in, i, gathers);
}

typedef struct {
    config_sink *sink;
    way_list linears[LAYER_LINEARS];
    int linear_count;
    double passes;
} chain_search;

static double launches_time(const chain_search *search) {
    return (2 + search->linear_count / 2.0) * LAUNCH_TIME;
}

static void offer(const chain_search *search, const int picks[LAYER_LINEARS]) {
    op_config untyped = {0};
    layer_choices *config = (layer_choices *)&untyped;
    double cost = launches_time(search);
    config->design = DESIGN_CHAIN;
    for (int linear = 0; linear < search->linear_count; linear++) {
        const linear_way *way = &search->linears[linear].ways[picks[linear]];
        config->tiles[linear] = way->tile;
        if (linear == LINEAR_1)
            config->links = way->links;
        else if (linear == LINEAR_2)
            config->combine_sms = way->links.spare_sms;
        cost += way->cost;
    }
    search->sink->add(search->sink, &untyped, search->passes * cost);
}

void layer_chain_candidates(const layer_problem *layer, const device_info *device, config_sink *sink) {
    const layer_chunks chunks = layer_chunks_of(layer);
    chain_search search; /* Set member by member, as most of it stays unused. */
    search.sink = sink, search.linear_count = layer_linear_count(layer), search.passes = (double)chunks.passes;
    for (int linear = 0; linear < LAYER_LINEARS; linear++)
        search.linears[linear].count = search.linears[linear].best = 0;
    const way_list *lists = search.linears;
    const bool only_best = config_sink_takes_cheapest(sink);
    double left = only_best ? sink->bound * (1 + NEAR_TIE) / search.passes - launches_time(&search) : INFINITY;
    for (int linear = 0; linear < search.linear_count; linear++) {
        if (left < 0)
            return;
        list_ways(layer, linear, chunks, device, only_best, left, &search.linears[linear]);
        if (lists[linear].count == 0)
            return;
        left -= lists[linear].ways[lists[linear].best].cost;
    }
    for (int linear = 0; linear < search.linear_count; linear++) {
        int picks[] = {lists[0].best, lists[1].best, lists[2].best, lists[3].best};
        for (picks[linear] = 0; picks[linear] < lists[linear].count; picks[linear]++)
            if (linear == 0 || picks[linear] != lists[linear].best)
                offer(&search, picks);
    }
}
