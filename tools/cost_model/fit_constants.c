/* Fits the constants of the formulas.
 *
 * The time lost by picking the cheapest is a step function of the constants, so the fit minimizes that of a soft pick,
 * which it makes harder in each round. A round takes the slopes of all costs from the model itself, and then descends
 * on that linear approximation. Costs and constants are handled as logarithms, which keeps them positive. */
#include "base/arith.h"
#include "cost_model/fit.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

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

enum { CONSTANTS = COUNT_OF(constants), ROUNDS = 12, STEPS = 40 };

/* The weights, beside the mean loss, of the squared distance from the priors and of the squared error of the costs. */
static const double PRIOR_WEIGHT = 2e-4, ERROR_WEIGHT = 10;
/* The error of a candidate whose time and cost are both this far from the least counts e times less. Errors beyond
 * OUTLIER count only in proportion: the time of a short call can jump with where its blocks happen to land. */
static const double NEAR = 0.1, OUTLIER = 0.05;
/* The order of a call's costs matters most, so only this share of their mean error counts. */
static const double MEAN_ERROR_SHARE = 0.1;
/* A soft pick takes a candidate that costs this much more e times less often. Steps shrink along with it. */
static const double FIRST_SOFTNESS = 0.01, LAST_SOFTNESS = 0.003;
/* The loss that is assumed of a candidate without a time. One that costs this much more than the least is left out. */
static const double UNMEASURED_LOSS = 0.08;

enum { MOST_RIVALS = 256 };

/* A candidate that has a time, or could be picked. */
typedef struct {
    int index;
    double log_time, log_cost, weight; /* The weight is that of its error. */
    float slopes[CONSTANTS];
} rival;

typedef struct {
    const timed_call *timed;
    rival *rivals;
    int count;
} sample;

/* `point` has the logarithm of each constant over its prior. */
static void set_constants(const double *point) {
    for (int c = 0; c < CONSTANTS; c++)
        *constants[c].value = constants[c].prior * exp(point[c]);
}

static double least_of(const double *values, int count) {
    double least = INFINITY;
    for (int i = 0; i < count; i++)
        least = fmin(least, values[i]);
    return least;
}

/* The weights add up to 1. */
static void choose_rivals(sample *each, const double *costs) {
    const timed_call *timed = each->timed;
    const double least = least_of(costs, timed->count);
    static rival chosen[MOST_RIVALS];
    double sum = 0;
    each->count = 0;
    for (int measured = 1; measured >= 0; measured--)
        for (int i = 0; i < timed->count && each->count < MOST_RIVALS; i++) {
            if ((timed->microseconds[i] > 0) != measured || (!measured && costs[i] > least * (1 + UNMEASURED_LOSS)))
                continue;
            const double time = measured ? timed->microseconds[i] : timed->best * (1 + UNMEASURED_LOSS);
            const double weight = measured * pow(fmin(time / timed->best, costs[i] / least), -1 / NEAR);
            chosen[each->count++] = (rival){i, log(time), log(costs[i]), weight};
            sum += weight;
        }
    free(each->rivals);
    each->rivals = allocate(each->count, sizeof(rival));
    for (int i = 0; i < each->count; i++) {
        each->rivals[i] = chosen[i];
        each->rivals[i].weight /= sum;
    }
}

static void take_slopes(const timings *all, sample *each) {
    const double nudge = 1e-4;
    static double costs[MAX_CANDIDATES], nudged[MAX_CANDIDATES];
    timed_call_costs(all, each->timed, costs);
    choose_rivals(each, costs);
    for (int c = 0; c < CONSTANTS; c++) {
        const double value = *constants[c].value;
        *constants[c].value *= 1 + nudge;
        timed_call_costs(all, each->timed, nudged);
        *constants[c].value = value;
        for (rival *one = each->rivals; one < each->rivals + each->count; one++)
            one->slopes[c] = (float)((nudged[one->index] / costs[one->index] - 1) / nudge);
    }
}

/* Adds the gradient of a call's objective, at `move` from where its slopes were taken. */
static void add_gradient(const sample *each, const double *move, double softness, double *gradient) {
    double costs[MOST_RIVALS], odds[MOST_RIVALS], mean_error = 0;
    for (int i = 0; i < each->count; i++)
        costs[i] = each->rivals[i].log_cost;
    for (int c = 0; c < CONSTANTS; c++)
        for (int i = 0; i < each->count; i++)
            costs[i] += each->rivals[i].slopes[c] * move[c];
    const double least = least_of(costs, each->count);
    double all_odds = 0, expected = 0;
    for (int i = 0; i < each->count; i++) {
        mean_error += each->rivals[i].weight * (costs[i] - each->rivals[i].log_time);
        odds[i] = exp((least - costs[i]) / softness);
        all_odds += odds[i];
        expected += odds[i] * each->rivals[i].log_time;
    }
    for (int i = 0; i < each->count; i++) {
        const rival *one = &each->rivals[i];
        const double error = costs[i] - one->log_time - (1 - MEAN_ERROR_SHARE) * mean_error;
        const double by_cost = odds[i] / all_odds * (expected / all_odds - one->log_time) / softness +
                               2 * ERROR_WEIGHT * one->weight * error / hypot(1, error / OUTLIER);
        for (int c = 0; c < CONSTANTS; c++)
            gradient[c] += by_cost * one->slopes[c];
    }
}

/* Moves `point` by Adam's method, whose steps are bounded, so the linear approximation holds. */
static void descend(const sample *samples, int count, double softness, double *point) {
    double move[CONSTANTS] = {0}, mean[CONSTANTS] = {0}, square[CONSTANTS] = {0};
    for (int step = 1; step <= STEPS; step++) {
        double gradient[CONSTANTS] = {0};
        for (int i = 0; i < count; i++)
            add_gradient(&samples[i], move, softness, gradient);
        for (int c = 0; c < CONSTANTS; c++) {
            const double slope = gradient[c] / count + 2 * PRIOR_WEIGHT * (point[c] + move[c]);
            mean[c] += 0.3 * (slope - mean[c]);
            square[c] += 0.05 * (slope * slope - square[c]);
            move[c] -= softness * mean[c] / (sqrt(square[c] / (1 - pow(0.95, step))) + 1e-12);
        }
    }
    for (int c = 0; c < CONSTANTS; c++)
        point[c] += move[c];
}

/* Starts from the priors, so the result does not depend on the last fit. */
void fit_constants(const timings *all) {
    sample *samples = allocate(all->count, sizeof *samples);
    double point[CONSTANTS] = {0};
    set_constants(point);
    for (int round = 0; round < ROUNDS; round++) {
        for (int i = 0; i < all->count; i++) {
            samples[i].timed = &all->calls[i];
            take_slopes(all, &samples[i]);
        }
        const double softness = FIRST_SOFTNESS * pow(LAST_SOFTNESS / FIRST_SOFTNESS, round / (ROUNDS - 1.0));
        descend(samples, all->count, softness, point);
        set_constants(point);
    }
    /* The network then learns the errors of the constants as they are printed. */
    for (int c = 0; c < CONSTANTS; c++) {
        char digits[32];
        snprintf(digits, sizeof digits, "%.4g", *constants[c].value);
        *constants[c].value = strtod(digits, NULL);
    }
    for (int i = 0; i < all->count; i++)
        free(samples[i].rivals);
    free(samples);
}

void print_constants(FILE *to) {
    for (int c = 0; c < CONSTANTS; c++)
        fprintf(to, "%s %.4g\n", constants[c].name, *constants[c].value);
}
