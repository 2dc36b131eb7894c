/* Fits the constants of the GEMM cost model to the training calls' times, and prints each name with its value. It never
 * reads the held-out calls. With --validate it prints the losses of a cross-validation instead.
 *
 * The time lost by picking the cheapest is a step function of the constants, so the fit minimizes that of a soft pick,
 * which it makes harder in each round. A round takes the slopes of all costs from the model itself, and then descends
 * on that linear approximation. Costs and constants are handled as logarithms, which keeps them positive. */
#include "base/arith.h"
#include "base/error.h"
#include "cost_model/timings.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CONSTANT(name, prior, fitted) double name = fitted;
#include "ops/gemm/cost_constants.h"
#undef CONSTANT

static const struct {
    const char *name;
    double *value, prior;
} constants[] = {
#define CONSTANT(name, prior, fitted) {#name, &(name), prior},
#include "ops/gemm/cost_constants.h"
};

enum { CONSTANTS = COUNT_OF(constants), ROUNDS = 12, STEPS = 40, FOLDS = 5 };

/* The weights, beside the mean loss, of the squared distance from the priors and of the squared error of the costs. */
static const double PRIOR_WEIGHT = 2e-4, ERROR_WEIGHT = 10;
/* The error of a candidate whose time and cost are both this far from the least counts e times less. Errors beyond
 * OUTLIER count only in proportion: the time of a short call can jump with where its blocks happen to land. */
static const double NEAR = 0.1, OUTLIER = 0.05;
/* The order of a call's costs matters most, so only this share of their mean error counts. */
static const double MEAN_ERROR_SHARE = 0.1;
/* A soft pick takes a candidate that costs this much more e times less often. Steps shrink along with it. */
static const double FIRST_SOFTNESS = 0.01, LAST_SOFTNESS = 0.003;
/* The default benchmark's times are published, so a fit must not slow its cases by more than noise. A slowdown counts
 * this many times more than a loss. That has no slope once the pick is far from right, so the logarithm of the chance
 * of no slowdown counts too, with the second weight times the softness. */
static const double SLOWDOWN_WEIGHT = 30, KEEPING_WEIGHT = 60, NOISE = 0.005;
/* The loss that is assumed of a candidate without a time. */
static const double UNMEASURED_LOSS = 0.08;

/* One call, with an element for each candidate. */
typedef struct {
    const timed_call *timed;
    int fold;
    double *losses, *log_times, *log_costs, *weights, *scratch; /* The weights are those of the errors. */
    float (*slopes)[CONSTANTS];
} sample;

typedef struct {
    timings all;
    sample *samples;
    int left_out; /* A fold, or -1. */
} problem;

static void *allocate(int count, size_t bytes) {
    void *memory = calloc((size_t)count, bytes);
    if (!memory)
        abort();
    return memory;
}

/* `point` has the logarithm of each constant over its prior. */
static void set_constants(const double *point) {
    for (int c = 0; c < CONSTANTS; c++)
        *constants[c].value = constants[c].prior * exp(point[c]);
}

static void take_slopes(const timings *all, sample *each) {
    const double nudge = 1e-4;
    timed_call_costs(all, each->timed, each->log_costs);
    for (int c = 0; c < CONSTANTS; c++) {
        const double value = *constants[c].value;
        *constants[c].value *= 1 + nudge;
        timed_call_costs(all, each->timed, each->scratch);
        *constants[c].value = value;
        for (int i = 0; i < each->timed->count; i++)
            each->slopes[i][c] = (float)((each->scratch[i] / each->log_costs[i] - 1) / nudge);
    }
    for (int i = 0; i < each->timed->count; i++)
        each->log_costs[i] = log(each->log_costs[i]);
}

static double least_of(const double *values, int count) {
    double least = INFINITY;
    for (int i = 0; i < count; i++)
        least = fmin(least, values[i]);
    return least;
}

/* They add up to 1. */
static void weigh_errors(sample *each) {
    const timed_call *timed = each->timed;
    const double least = least_of(each->log_costs, timed->count);
    double sum = 0;
    for (int i = 0; i < timed->count; i++) {
        each->weights[i] = timed->microseconds[i] > 0
                               ? exp(-fmin(each->log_times[i] - log(timed->best), each->log_costs[i] - least) / NEAR)
                               : 0;
        sum += each->weights[i];
    }
    for (int i = 0; i < timed->count; i++)
        each->weights[i] /= sum;
}

static double time_of(const timed_call *timed, int candidate) {
    return timed->microseconds[candidate] > 0 ? timed->microseconds[candidate] : timed->best * (1 + UNMEASURED_LOSS);
}

static double loss_of(const timed_call *timed, int candidate) {
    const double time = time_of(timed, candidate);
    const double slowdown = timed->in_benchmark ? fmax(log(time / timed->previous) - NOISE, 0) : 0;
    return log(time / timed->best) + SLOWDOWN_WEIGHT * slowdown;
}

static bool keeps_speed(const timed_call *timed, int candidate) {
    const double time = timed->microseconds[candidate];
    return !timed->in_benchmark || (time > 0 && time <= timed->previous * (1 + NOISE));
}

/* Adds the gradient of a call's objective, at `move` from where its slopes were taken. */
static void add_gradient(const sample *each, const double *move, double softness, double *gradient) {
    const timed_call *timed = each->timed;
    double *costs = each->scratch, mean_error = 0;
    for (int i = 0; i < timed->count; i++) {
        costs[i] = each->log_costs[i];
        for (int c = 0; c < CONSTANTS; c++)
            costs[i] += each->slopes[i][c] * move[c];
        mean_error += each->weights[i] * (costs[i] - each->log_times[i]);
    }
    const double least = least_of(costs, timed->count);
    double odds = 0, keeping_odds = DBL_MIN, expected_loss = 0;
    for (int i = 0; i < timed->count; i++) {
        const double own = exp((least - costs[i]) / softness);
        odds += own;
        keeping_odds += keeps_speed(timed, i) * own;
        expected_loss += own * each->losses[i];
    }
    for (int i = 0; i < timed->count; i++) {
        const double own = exp((least - costs[i]) / softness), chance = own / odds;
        const double error = costs[i] - each->log_times[i] - (1 - MEAN_ERROR_SHARE) * mean_error;
        const double by_cost = chance * (expected_loss / odds - each->losses[i]) / softness +
                               KEEPING_WEIGHT * (keeps_speed(timed, i) * own / keeping_odds - chance) +
                               2 * ERROR_WEIGHT * each->weights[i] * error / hypot(1, error / OUTLIER);
        for (int c = 0; c < CONSTANTS; c++)
            gradient[c] += by_cost * each->slopes[i][c];
    }
}

/* Moves `point` by Adam's method, whose steps are bounded, so the linear approximation holds. */
static void descend(const problem *fit, double softness, double *point) {
    double move[CONSTANTS] = {0}, mean[CONSTANTS] = {0}, square[CONSTANTS] = {0};
    for (int step = 1; step <= STEPS; step++) {
        double gradient[CONSTANTS] = {0}, calls = 0;
        for (const sample *each = fit->samples; each < fit->samples + fit->all.count; each++)
            if (each->fold != fit->left_out) {
                add_gradient(each, move, softness, gradient);
                calls++;
            }
        for (int c = 0; c < CONSTANTS; c++) {
            const double slope = gradient[c] / calls + 2 * PRIOR_WEIGHT * (point[c] + move[c]);
            mean[c] += 0.3 * (slope - mean[c]);
            square[c] += 0.05 * (slope * slope - square[c]);
            move[c] -= softness * mean[c] / (sqrt(square[c] / (1 - pow(0.95, step))) + 1e-12);
        }
    }
    for (int c = 0; c < CONSTANTS; c++)
        point[c] += move[c];
}

/* Starts from the priors, so the result does not depend on the last fit. */
static void fit_constants(problem *fit, int left_out) {
    double point[CONSTANTS] = {0};
    fit->left_out = left_out;
    set_constants(point);
    for (int round = 0; round < ROUNDS; round++) {
        for (sample *each = fit->samples; each < fit->samples + fit->all.count; each++)
            if (each->fold != left_out) {
                take_slopes(&fit->all, each);
                weigh_errors(each);
            }
        const double softness = FIRST_SOFTNESS * pow(LAST_SOFTNESS / FIRST_SOFTNESS, round / (ROUNDS - 1.0));
        descend(fit, softness, point);
        set_constants(point);
    }
}

static void validate(problem *fit) {
    double sum = 0, worst = 0;
    int unmeasured = 0;
    for (int fold = 0; fold < FOLDS; fold++) {
        fit_constants(fit, fold);
        for (const sample *each = fit->samples; each < fit->samples + fit->all.count; each++) {
            if (each->fold != fold)
                continue;
            const pick_result pick = timed_call_pick(&fit->all, each->timed);
            sum += pick.loss;
            worst = fmax(worst, pick.loss);
            unmeasured += !pick.measured;
        }
    }
    printf("%d folds of %d calls: mean loss %.2f%%, worst %.1f%%, %d picks without a time\n", FOLDS, fit->all.count,
           100 * sum / fit->all.count, 100 * worst, unmeasured);
}

static dg_status set_up(problem *fit) {
    TRY(timings_read("training", &fit->all));
    fit->samples = allocate(fit->all.count, sizeof *fit->samples);
    for (int i = 0; i < fit->all.count; i++) {
        const timed_call *timed = &fit->all.calls[i];
        fit->samples[i] = (sample){timed,
                                   .fold = i % FOLDS,
                                   .losses = allocate(timed->count, sizeof(double)),
                                   .log_times = allocate(timed->count, sizeof(double)),
                                   .weights = allocate(timed->count, sizeof(double)),
                                   .log_costs = allocate(timed->count, sizeof(double)),
                                   .scratch = allocate(timed->count, sizeof(double)),
                                   .slopes = allocate(timed->count, sizeof(float[CONSTANTS]))};
        for (int candidate = 0; candidate < timed->count; candidate++) {
            fit->samples[i].log_times[candidate] = log(time_of(timed, candidate));
            fit->samples[i].losses[candidate] = loss_of(timed, candidate);
        }
    }
    return DG_OK;
}

int main(int argc, char **argv) {
    static problem fit;
    const bool validates = argc == 2 && strcmp(argv[1], "--validate") == 0;
    if (argc > 1 && !validates) {
        fprintf(stderr, "usage: fit_cost_model [--validate]\n");
        return 2;
    }
    if (set_up(&fit) != DG_OK) {
        fprintf(stderr, "fit_cost_model: %s\n", error_text());
        return 1;
    }
    if (validates) {
        validate(&fit);
        return 0;
    }
    fit_constants(&fit, -1);
    for (int c = 0; c < CONSTANTS; c++)
        printf("%s %.4g\n", constants[c].name, *constants[c].value);
    return 0;
}
