/* Which configs of a call to run. */
#pragma once

#include "tuning/table.h"

typedef struct {
    bool sweep;         /* Every candidate, and not only the planner's pick. */
    const char *values; /* Null, or "name=value ...": asks for the cheapest candidate with these, or narrows a sweep. */
    int most;           /* Not 0: a sweep keeps only so many, the most promising of those that tuning may pick. */
    const tuned_table *table; /* What plain calls follow. May be null. */
    bool samples_hints;       /* A sweep keeps one of the configs that differ only in their hints to L2. */
} config_request;

typedef struct {
    op_config config;
    double cost; /* As the planner predicts it. */
    bool picked; /* What a plain call runs. */
    /* From 1, by cost: among configs that differ in more than their L2 hints, and among those that do not. */
    int rank, hints_rank;
} config_choice;

typedef struct {
    config_choice *choices;
    int count;
} config_list;

/* In the planner's order or, under `most`, with the most promising first. A failure leaves nothing to free. */
dg_status configs_select(const op_call *call, const device_info *device, config_request request, config_list *list);
void configs_free(config_list *list);

/* Whether two configs differ at most in their hints to L2, which change neither the kernel nor the result. */
bool configs_same_but_for_hints(const op_definition *op, const op_config *a, const op_config *b);

/* What trial_launch takes. The pick is not forced, so that it takes the path of a user's call. */
static inline const op_config *config_to_force(const config_choice *choice) {
    return choice->picked ? NULL : &choice->config;
}

/* Adds the kernels of the requested configs. */
dg_status configs_add_kernels(const op_call *call, const device_info *device, config_request request, kernel_set *set);
