#include "harness/sweep.h"

#include "base/clock.h"
#include "base/error.h"
#include "harness/timing.h"
#include "harness/watchdog.h"

#include <math.h>
#include <string.h>

enum {
    FEWEST_WIDE = 7,
    FEWEST_CLOSE = 4,
    FEWEST_REPEATS = 3,
    MOST_TIMES = 4, /* Of one config. */
    NOVEL_TURN = 3  /* One in so many of the first timings goes to a new kind of config. */
};

/* Shares of the time. */
static const double WIDE_END = 0.5, CLOSE_END = 0.82;
/* Over the least cost: what is timed at all. Over the least time: whose other hints are, and what is timed again. */
static const double WIDE_REACH = 1.7, CLOSE_REACH = 1.08, REPEAT_REACH = 1.03;

void sweep_add_time(sweep *state, int config, double microseconds) {
    state->sums[config] += microseconds;
    state->ended[config]++;
}

double sweep_time_of(const sweep *state, int config) {
    return state->ended[config] ? state->sums[config] / state->ended[config] : 0;
}

/* The model errs alike for all configs of one tile that split K, and for all that do not. */
static uint64_t kind_of(const op_definition *op, const op_config *config) {
    uint64_t kind = 0;
    for (int i = 0; op->config_names[i]; i++) {
        const char *name = op->config_names[i];
        if (strstr(name, "tile_") || strstr(name, "warpgroups"))
            kind = kind * 1021 + (uint64_t)config->values[i];
        else if (strcmp(name, "split") == 0)
            kind = 2 * kind + (config->values[i] > 1);
    }
    return kind;
}

static bool is_new_kind(const sweep *state, int config) {
    for (int i = 0; i < state->configs->count; i++)
        if (state->started[i] && state->kinds[i] == state->kinds[config])
            return false;
    return true;
}

/* The cheapest config that differs from all so far in more than its hints. */
static int next_wide(const sweep *state, bool of_new_kind) {
    const config_choice *choices = state->configs->choices;
    for (int i = 0; i < state->configs->count; i++)
        if (!state->started[i] && choices[i].hints_rank == 1 && choices[i].cost <= WIDE_REACH * choices[0].cost &&
            (!of_new_kind || is_new_kind(state, i)))
            return i;
    return of_new_kind ? next_wide(state, false) : -1;
}

static double least_time(const sweep *state) {
    double least = INFINITY;
    for (int i = 0; i < state->configs->count; i++)
        if (state->ended[i] && sweep_time_of(state, i) < least)
            least = sweep_time_of(state, i);
    return least;
}

/* Other hints for the fastest config that has some left. A later one is less likely to gain, and so waits longer. */
static int next_close(const sweep *state, double reach) {
    const config_choice *choices = state->configs->choices;
    double by_rank[SWEEP_MOST_CONFIGS + 1] = {0}, least = reach * least_time(state);
    for (int i = 0; i < state->configs->count; i++) {
        double *own = &by_rank[choices[i].rank];
        if (state->ended[i] && (*own == 0 || sweep_time_of(state, i) < *own))
            *own = sweep_time_of(state, i);
    }
    int next = -1;
    for (int i = 0; i < state->configs->count; i++) {
        const double time = by_rank[choices[i].rank] * (1 + 0.005 * (choices[i].hints_rank - 2));
        if (!state->started[i] && time > 0 && time < least)
            next = i, least = time;
    }
    return next;
}

/* The pick or one of the fastest, and sooner the fewer timings it has. */
static int next_repeat(const sweep *state) {
    const double best = least_time(state);
    double least = INFINITY;
    int next = -1;
    for (int i = 0; i < state->configs->count; i++) {
        const double ratio = state->configs->choices[i].picked ? 1 : sweep_time_of(state, i) / best;
        const double order = ratio + (REPEAT_REACH - 1) / 2 * state->started[i];
        if (state->ended[i] && state->started[i] < MOST_TIMES && ratio <= REPEAT_REACH && order < least)
            next = i, least = order;
    }
    return next;
}

static int choose(sweep *state, double share) {
    const int timings = state->timings;
    for (int i = 0; i < state->configs->count && timings == 0; i++)
        if (state->configs->choices[i].picked)
            return i;
    int next = -1;
    if (share < WIDE_END || timings < FEWEST_WIDE)
        next = next_wide(state, timings % NOVEL_TURN == NOVEL_TURN - 1);
    if (next < 0 && (share < CLOSE_END || timings < FEWEST_WIDE + FEWEST_CLOSE)) {
        next = next_close(state, CLOSE_REACH);
        next = next >= 0 ? next : next_wide(state, false);
        next = next >= 0 ? next : next_close(state, CLOSE_REACH * CLOSE_REACH);
    }
    if (next >= 0 || (share >= 1 && state->repeats >= FEWEST_REPEATS))
        return next;
    next = next_repeat(state);
    state->repeats += next >= 0;
    return next;
}

int sweep_next(sweep *state, double share) {
    for (int i = 0; i < state->configs->count && state->timings == 0; i++)
        state->kinds[i] = kind_of(state->op, &state->configs->choices[i].config);
    const int next = choose(state, share);
    if (next >= 0)
        state->started[next]++, state->timings++;
    return next;
}

/* The host prepares each timing while the GPU runs the one before, so a choice does not know that one's time. */
dg_status sweep_run(sweep *state, op_trial *trial, double seconds) {
    const double start = clock_seconds();
    const config_choice *choices = state->configs->choices;
    brief_timer timer;
    dg_status status = brief_timer_open(trial, config_to_force(&choices[0]), &timer);
    for (int running = -1; status == DG_OK;) {
        const int next = sweep_next(state, seconds > 0 ? (clock_seconds() - start) / seconds : 1);
        if (next < 0 && running < 0)
            break;
        double microseconds = 0;
        watchdog_restart();
        if (next >= 0)
            status = brief_timer_prepare(&timer, config_to_force(&choices[next]));
        if (status == DG_OK)
            status = brief_timer_advance(&timer, &microseconds);
        if (status == DG_OK && running >= 0)
            sweep_add_time(state, running, microseconds);
        running = next;
    }
    brief_timer_close(&timer);
    return status;
}
