#include "harness/configs.h"

#include "base/arith.h"
#include "base/error.h"
#include "ops/config.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    config_sink sink;
    config_list list;
    int capacity;
    bool out_of_memory;
} candidate_collector;

static void collect(config_sink *sink, const op_config *config, double cost) {
    candidate_collector *collector = (candidate_collector *)sink;
    config_list *list = &collector->list;
    /* A planner may reach one config by several routes. */
    for (int i = 0; i < list->count; ++i)
        if (memcmp(&list->choices[i].config, config, sizeof *config) == 0) {
            list->choices[i].cost = fmin(cost, list->choices[i].cost);
            return;
        }
    if (list->count == collector->capacity) {
        const int capacity = 2 * collector->capacity + 64;
        config_choice *grown = realloc(list->choices, (size_t)capacity * sizeof *grown);
        if (!grown) {
            collector->out_of_memory = true;
            return;
        }
        list->choices = grown;
        collector->capacity = capacity;
    }
    list->choices[list->count++] = (config_choice){.config = *config, .cost = cost};
}

static int compare_costs(const void *left, const void *right) {
    const config_choice *a = left, *b = right;
    return a->cost != b->cost ? (a->cost > b->cost ? 1 : -1) : b->picked - a->picked;
}

/* A bit for each value that is a hint to L2. */
static uint32_t hints_of(const op_definition *op) {
    uint32_t hints = 0;
    for (int i = 0; op->config_names[i]; ++i) {
        const char *name = op->config_names[i];
        if (strcmp(name, "band") == 0 || strcmp(name, "b_streams") == 0 || strcmp(name, "prefetch_blocks") == 0)
            hints |= 1U << i;
    }
    return hints;
}

static bool same_but_for(uint32_t hints, const op_config *a, const op_config *b) {
    for (int i = 0; i < CONFIG_MAX_VALUES; ++i)
        if (a->values[i] != b->values[i] && !(hints >> i & 1))
            return false;
    return true;
}

bool configs_same_but_for_hints(const op_definition *op, const op_config *a, const op_config *b) {
    return same_but_for(hints_of(op), a, b);
}

static int compare_ranks(const void *left, const void *right) {
    const config_choice *a = left, *b = right;
    const int order = a->rank * a->hints_rank - b->rank * b->hints_rank;
    return order != 0 ? order : compare_costs(left, right);
}

/* Orders by the product of the two ranks, since by cost alone the hints of a few configs would take every place. */
static void keep_most_promising(const op_definition *op, config_list *list, int most) {
    qsort(list->choices, (size_t)list->count, sizeof *list->choices, compare_costs);
    const uint32_t hints = hints_of(op);
    int kept = 0;
    for (int ranks = 0; kept < list->count && tuning_may_pick(list->choices[kept].cost, list->choices[0].cost);
         ++kept) {
        config_choice *choice = &list->choices[kept];
        int cheaper = kept - 1;
        while (cheaper >= 0 && !same_but_for(hints, &list->choices[cheaper].config, &choice->config))
            --cheaper;
        choice->rank = cheaper < 0 ? ++ranks : list->choices[cheaper].rank;
        choice->hints_rank = cheaper < 0 ? 1 : list->choices[cheaper].hints_rank + 1;
    }
    qsort(list->choices, (size_t)kept, sizeof *list->choices, compare_ranks);
    list->count = kept < most ? kept : most;
}

/* Planners list a config's hints together. Each such run keeps the pick, or else another of its members in turn. */
static void thin_out_hints(const op_definition *op, config_list *list) {
    int kept = 0;
    for (int first = 0, end = 0; first < list->count; first = end) {
        int picked = -1;
        for (; end < list->count &&
               configs_same_but_for_hints(op, &list->choices[first].config, &list->choices[end].config);
             ++end)
            picked = list->choices[end].picked ? end : picked;
        const int chosen = picked >= 0 ? picked : first + kept % (int)max64(end - first, 1);
        list->choices[kept++] = list->choices[chosen];
    }
    list->count = kept;
}

static dg_status narrow(const op_call *call, const device_info *device, config_request request, config_list *list) {
    config_filter wanted;
    config_candidate pick, asked;
    TRY(config_filter_parse(call->op, request.values ? request.values : "", &wanted));
    TRY(config_require(call, device, &(config_filter){0}, &pick));
    tuned_table_find(request.table, call, device, &pick.config);
    if (!request.sweep) {
        asked = pick;
        if (!config_matches(&pick.config, &wanted))
            TRY(config_require(call, device, &wanted, &asked));
        wanted = config_filter_of(&asked.config);
    }
    int kept = 0;
    for (int i = 0; i < list->count; ++i) {
        config_choice choice = list->choices[i];
        choice.picked = memcmp(&choice.config, &pick.config, sizeof pick.config) == 0;
        if (config_matches(&choice.config, &wanted))
            list->choices[kept++] = choice;
    }
    list->count = kept;
    if (request.samples_hints)
        thin_out_hints(call->op, list);
    if (request.most > 0 && kept > 0)
        keep_most_promising(call->op, list, request.most);
    return DG_OK;
}

dg_status configs_select(const op_call *call, const device_info *device, config_request request, config_list *list) {
    *list = (config_list){0};
    TRY(op_check(call, device));
    candidate_collector collector = {.sink = {collect}};
    call->op->candidates(&call->problem, device, &collector.sink);
    *list = collector.list;
    const dg_status status =
        collector.out_of_memory ? FAIL(DG_OUT_OF_MEMORY, "out of host memory") : narrow(call, device, request, list);
    if (status != DG_OK)
        configs_free(list);
    return status;
}

void configs_free(config_list *list) {
    free(list->choices);
    *list = (config_list){0};
}

dg_status configs_add_kernels(const op_call *call, const device_info *device, config_request request, kernel_set *set) {
    config_list list;
    dg_status status = configs_select(call, device, request, &list);
    for (int i = 0; i < list.count && status == DG_OK; ++i) {
        op_plan plan = {0};
        call->op->plan(&call->problem, device, &list.choices[i].config, &plan);
        status = kernel_set_add_plan(set, &plan);
    }
    configs_free(&list);
    return status;
}
