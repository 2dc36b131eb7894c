/* Configs as people write them, "tile_n=128 split=2", and the search for one among a planner's candidates. Only
 * candidates are ever planned: another config may not fit the GPU, or may compute something else. */
#pragma once

#include "ops/operator.h"

/* Some values of a config. {0} has none, and so matches every config. */
typedef struct config_filter {
    op_config config;
    uint32_t given; /* A bit for each value. */
} config_filter;

typedef struct {
    op_config config;
    double cost;
} config_candidate;

/* With a null `op` it checks only the syntax. */
dg_status config_filter_parse(const op_definition *op, const char *words, config_filter *filter);
config_filter config_filter_of(const op_config *config);
bool config_matches(const op_config *config, const config_filter *filter);

typedef struct {
    config_sink sink;
    config_candidate *cheapest;
    bool found;
} cheapest_sink;

/* A sink that writes to `cheapest` each candidate that matches and costs less than those before. */
cheapest_sink config_cheapest_sink(const config_filter *filter, config_candidate *cheapest);

/* Whether the sink has any use for a config that starts with these values. */
bool config_sink_admits(const config_sink *sink, const int32_t *values, int count);
/* Whether it has any for one that costs at least so much. */
static inline bool config_sink_may_take(const config_sink *sink, double least_cost) {
    return !sink->filter || least_cost <= sink->bound;
}
/* Whether it has none but for the cheapest of all candidates. */
static inline bool config_sink_takes_cheapest(const config_sink *sink) {
    return sink->filter && !sink->filter->given;
}

/* Finds the cheapest candidate that matches, for a call that has passed op_check. */
bool config_find(const op_call *call, const device_info *device, const config_filter *filter, config_candidate *found);
/* The same, with an error that names the first value that no candidate has. */
dg_status config_require(const op_call *call, const device_info *device, const config_filter *filter,
                         config_candidate *found);
