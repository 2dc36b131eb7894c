/* Fits the network that corrects the formulas, by Adam's method on small batches of calls.
 *
 * A call's objective is the error of its costs' order, the time that a soft pick loses, and a little for the correction
 * itself: the less that adds to the best candidates, the fewer others a search must look at. Noise on the inputs keeps
 * the network from learning single calls. */
#include "cost_model/fit.h"

#include "harness/workload.h"
#include "ops/gemm/network.h"

#include <math.h>
#include <string.h>

enum {
    INPUTS = NETWORK_INPUTS,
    WEIGHTS = sizeof(network_weights) / sizeof(float),
    BATCH = 16,
    EPOCHS = 400,
    MOST_REPAIRS = 4000
};

/* Of Adam's first steps, and the pull of the weights to 0, which the calls share. Outputs count in units of the last.
 */
static const double RATE = 0.006, DECAY = 0.06, OUTPUT_SCALE = 0.05;
/* In deviations of each input. */
static const double INPUT_NOISE = 0.15;
/* Of the parts of a call's objective. A loss of 1 / TAIL counts twice, since the worst picks matter most. */
static const double ERROR_WEIGHT = 10, PICK_WEIGHT = 0.3, TAIL = 20, CORRECTION_WEIGHT = 0.03, KEEPING_WEIGHT = 0.3;
/* As in fit_constants.c. Candidates that cost REACH more than the least are left out. */
static const double NEAR = 0.1, OUTLIER = 0.06, SOFTNESS = 0.01, REACH = 0.3;
/* A case of the benchmark may get slower by NOISE. What is slower still must cost MARGIN more than its pick. */
static const double NOISE = 0.005, MARGIN = 0.003;

/* ---- The planners' network, which records its arguments ---- */

static network_weights fitted;
static network_ranges ranges;
static struct {
    float inputs[INPUTS];
    network_outputs blend;
    bool is_new; /* The inputs are. */
} seen;
static bool is_off;

network_units network_start(const float call_inputs[NETWORK_CALL_INPUTS]) {
    memcpy(seen.inputs, call_inputs, NETWORK_CALL_INPUTS * sizeof(float));
    return (network_units){0};
}

network_outputs network_finish(const network_units *started, const float config_inputs[NETWORK_CONFIG_INPUTS]) {
    (void)started;
    memcpy(seen.inputs + NETWORK_CALL_INPUTS, config_inputs, NETWORK_CONFIG_INPUTS * sizeof(float));
    seen.is_new = true;
    if (is_off)
        return (network_outputs){0};
    network_units units = fitted.biases;
    float confined[INPUTS];
    network_confine(&ranges, 0, INPUTS, seen.inputs, confined);
    network_add_inputs(&units, fitted.inputs, confined, INPUTS);
    return network_outputs_of(&fitted, &units);
}

double network_factor(const network_outputs *outputs, const network_outputs *blend) {
    seen.blend = *blend;
    return 1 + network_clamp(network_blend(outputs, blend));
}

void switch_network_off(void) {
    is_off = true;
}

/* ---- Samples ---- */

/* Candidates that differ only in their hints share one. */
typedef struct {
    float inputs[INPUTS];
} input_row;

typedef struct {
    network_outputs blend;
    int row;
    double log_cost, loss, weight; /* The loss is a logarithm too. The weight is that of its error: 0 without a time. */
    bool keeps_speed;
} rival;

typedef struct {
    input_row *rows;
    rival *rivals;
    int row_count, count;
    bool in_benchmark;
} sample;

typedef struct {
    config_sink sink;
    const timed_call *timed;
    sample *into;
    int index;
    double least_cost;
} recorder;

/* Candidates without a time matter only to the benchmark's cases, which may not pick them. */
static void record(config_sink *sink, const op_config *config, double cost) {
    (void)config;
    recorder *from = (recorder *)sink;
    const timed_call *timed = from->timed;
    sample *into = from->into;
    const double time = timed->microseconds[from->index++], excess = cost / from->least_cost;
    if (timed->in_benchmark ? excess > 1 + NETWORK_MOST_ADDED : time == 0 || excess > 1 + REACH)
        return;
    if (seen.is_new)
        memcpy(into->rows[into->row_count++].inputs, seen.inputs, sizeof seen.inputs);
    seen.is_new = false;
    into->rivals[into->count++] = (rival){seen.blend,
                                          into->row_count - 1,
                                          log(cost),
                                          time > 0 ? log(time / timed->best) : 0,
                                          time > 0 ? pow(fmin(time / timed->best, excess), -1 / NEAR) : 0,
                                          time > 0 && time <= timed->previous * (1 + NOISE)};
}

static void *copy_of(const void *from, int count, size_t bytes) {
    return memcpy(allocate(count, bytes), from, (size_t)count * bytes);
}

static sample sample_of(const timings *all, const timed_call *timed) {
    static double costs[MAX_CANDIDATES];
    static input_row rows[MAX_CANDIDATES];
    static rival rivals[MAX_CANDIDATES];
    sample made = {rows, rivals};
    recorder sink = {{record}, timed, &made, .least_cost = INFINITY};
    timed_call_costs(all, timed, costs);
    for (int i = 0; i < timed->count; i++)
        sink.least_cost = fmin(sink.least_cost, costs[i]);
    timed->call.op->candidates(&timed->call.problem, &all->device, &sink.sink);
    double sum = 0;
    for (int i = 0; i < made.count; i++)
        sum += rivals[i].weight;
    for (int i = 0; i < made.count && sum > 0; i++)
        rivals[i].weight /= sum;
    return (sample){copy_of(rows, made.row_count, sizeof *rows), copy_of(rivals, made.count, sizeof *rivals),
                    made.row_count, made.count, timed->in_benchmark};
}

/* ---- Training ---- */

typedef union {
    network_weights network;
    float values[WEIGHTS];
} weight_vector;

/* Its weights take inputs that are centred and scaled, and give outputs in units of OUTPUT_SCALE. */
typedef struct {
    sample *samples;
    int count, steps;
    double means[INPUTS], scales[INPUTS];
    weight_vector weights, gradient, mean, square;
    uint64_t random;
} trainer;

/* With a deviation of 1. */
static float noise_from(uint64_t bits) {
    return ((float)(bits & 0xFF) - 127.5f) * (1 / 73.9f);
}

/* As it is printed. */
static float rounded(double value) {
    char digits[32];
    snprintf(digits, sizeof digits, "%.5g", fabs(value) < 1e-7 ? 0 : value);
    return strtof(digits, NULL);
}

/* An input that is nearly always the same is not blown up. */
static void standardize_inputs(trainer *in) {
    for (int i = 0; i < INPUTS; i++) {
        double count = 0, sum = 0, squares = 0, low = INFINITY, high = -INFINITY;
        for (const sample *each = in->samples; each < in->samples + in->count; each++)
            for (int row = 0; row < each->row_count; row++) {
                const double value = each->rows[row].inputs[i];
                count++, sum += value, squares += value * value;
                low = fmin(low, value), high = fmax(high, value);
            }
        ranges.least[i] = rounded(low), ranges.most[i] = rounded(high);
        in->means[i] = sum / count;
        const double deviation = sqrt(fmax(squares / count - in->means[i] * in->means[i], 0));
        in->scales[i] = high > low ? 1 / fmax(deviation, 0.3 * fmin(high - low, 1)) : 0;
        for (const sample *each = in->samples; each < in->samples + in->count; each++)
            for (int row = 0; row < each->row_count; row++)
                each->rows[row].inputs[i] = (float)((each->rows[row].inputs[i] - in->means[i]) * in->scales[i]);
    }
}

/* One call on its way through the network. */
typedef struct {
    struct {
        float inputs[INPUTS];
        network_units units;
        network_outputs outputs, slopes;
    } rows[MAX_CANDIDATES];
    float added[MAX_CANDIDATES];                          /* Before it is clamped. */
    double costs[MAX_CANDIDATES], slopes[MAX_CANDIDATES]; /* Logarithms, and the objective's slopes by them. */
} pass;

static void run_forward(trainer *in, const sample *each, double noise, pass *out) {
    const network_weights *weights = &in->weights.network;
    for (int row = 0; row < each->row_count; row++) {
        float *inputs = out->rows[row].inputs;
        uint64_t bits = 0;
        for (int i = 0; i < INPUTS; i++, bits >>= 8) {
            bits = i % 8 ? bits : random_next(&in->random);
            inputs[i] = each->rows[row].inputs[i] + (float)noise * noise_from(bits);
        }
        out->rows[row].units = weights->biases;
        network_add_inputs(&out->rows[row].units, weights->inputs, inputs, INPUTS);
        out->rows[row].outputs = network_outputs_of(weights, &out->rows[row].units);
        out->rows[row].slopes = (network_outputs){0};
    }
    for (int i = 0; i < each->count; i++) {
        const rival *one = &each->rivals[i];
        out->added[i] = (float)OUTPUT_SCALE * network_blend(&out->rows[one->row].outputs, &one->blend);
        out->costs[i] = one->log_cost + logf(1 + network_clamp(out->added[i]));
        out->slopes[i] = 0;
    }
}

/* A clamped correction still follows a slope that leads back into its range. */
static void run_backward(trainer *in, const sample *each, pass *from) {
    network_weights *gradient = &in->gradient.network;
    for (int i = 0; i < each->count; i++) {
        const float added = from->added[i],
                    slope = (float)(from->slopes[i] * OUTPUT_SCALE) / (1 + network_clamp(added));
        if ((added <= 0 && slope > 0) || (added >= NETWORK_MOST_ADDED && slope < 0))
            continue;
        from->rows[each->rivals[i].row].slopes.all += slope * each->rivals[i].blend.all;
    }
    for (int row = 0; row < each->row_count; row++) {
        const network_outputs slopes = from->rows[row].slopes;
        if (slopes.values[0] == 0)
            continue;
        network_units by_sum;
        gradient->output_biases.all += slopes.all;
        for (int unit = 0; unit < NETWORK_UNITS; unit++) {
            const float value = from->rows[row].units.values[unit];
            gradient->outputs[unit].all += value * slopes.all;
            by_sum.values[unit] = (float)(value > 0) * network_blend(&in->weights.network.outputs[unit], &slopes);
        }
        network_add_inputs(&gradient->biases, &by_sum, &(float){1}, 1);
        for (int i = 0; i < INPUTS; i++)
            network_add_inputs(&gradient->inputs[i], &by_sum, &from->rows[row].inputs[i], 1);
    }
}

static double penalty_of(const rival *pick) {
    return pick->loss * (1 + TAIL * pick->loss);
}

/* Only differences between a call's costs count as errors. */
static void add_objective(const sample *each, pass *on) {
    static double odds[MAX_CANDIDATES];
    double least = INFINITY, mean_error = 0, all_odds = 0, expected = 0, mean_pull = 0;
    for (int i = 0; i < each->count; i++) {
        mean_error += each->rivals[i].weight * (on->costs[i] - each->rivals[i].loss);
        least = each->rivals[i].weight > 0 && on->costs[i] < least ? on->costs[i] : least;
    }
    for (int i = 0; i < each->count; i++) {
        const rival *one = &each->rivals[i];
        const double error = on->costs[i] - one->loss - mean_error;
        on->slopes[i] = 2 * ERROR_WEIGHT * one->weight * error / sqrt(1 + error * error / (OUTLIER * OUTLIER));
        mean_pull += on->slopes[i];
        odds[i] = one->weight > 0 ? expf((float)fmax((least - on->costs[i]) / SOFTNESS, -30)) : 0;
        all_odds += odds[i];
        expected += odds[i] * penalty_of(one);
    }
    for (int i = 0; i < each->count && all_odds > 0; i++) {
        const rival *one = &each->rivals[i];
        on->slopes[i] += PICK_WEIGHT * odds[i] / all_odds * (expected / all_odds - penalty_of(one)) / SOFTNESS +
                         (CORRECTION_WEIGHT - mean_pull) * one->weight;
    }
}

/* The benchmark's times are published, so a fit must not slow its cases by more than noise. Returns by how much the
 * cheapest candidate that keeps the speed costs more than the cheapest that does not, and pushes that below 0. */
static double add_keeping(const sample *each, pass *on) {
    int cheapest[2] = {-1, -1};
    for (int i = 0; i < each->count; i++) {
        int *own = &cheapest[each->rivals[i].keeps_speed];
        *own = *own < 0 || on->costs[i] < on->costs[*own] ? i : *own;
    }
    if (cheapest[0] < 0 || cheapest[1] < 0)
        return -INFINITY;
    const double lead = on->costs[cheapest[1]] - on->costs[cheapest[0]];
    if (lead > -MARGIN)
        on->slopes[cheapest[0]] = -KEEPING_WEIGHT, on->slopes[cheapest[1]] = KEEPING_WEIGHT;
    return lead;
}

static void take_step(trainer *in, double rate, double decay) {
    in->steps++;
    const float step = (float)(rate * sqrt(1 - pow(0.999, in->steps)));
    for (int i = 0; i < WEIGHTS; i++) {
        const float slope = in->gradient.values[i] / BATCH + (float)decay * in->weights.values[i];
        in->mean.values[i] += 0.1f * (slope - in->mean.values[i]);
        in->square.values[i] += 0.001f * (slope * slope - in->square.values[i]);
        in->weights.values[i] -= step * in->mean.values[i] / (sqrtf(in->square.values[i]) + 1e-8f);
        /* Subnormal numbers are slow. */
        if (fabsf(in->weights.values[i]) < 1e-12f)
            in->weights.values[i] = in->mean.values[i] = 0, in->square.values[i] += 1e-20f;
    }
    in->gradient = (weight_vector){0};
}

/* Returns add_keeping's lead. */
static double train_to_keep(trainer *in, const sample *each, pass *scratch) {
    run_forward(in, each, 0, scratch);
    const double lead = add_keeping(each, scratch);
    run_backward(in, each, scratch);
    return lead;
}

static void train(trainer *in, pass *scratch) {
    const int steps = EPOCHS * in->count / BATCH;
    for (int step = 0; step < steps; step++) {
        for (int i = 0; i < BATCH; i++) {
            const sample *each = &in->samples[random_below(&in->random, in->count)];
            run_forward(in, each, INPUT_NOISE, scratch);
            add_objective(each, scratch);
            run_backward(in, each, scratch);
            if (each->in_benchmark && 2 * step > steps)
                (void)train_to_keep(in, each, scratch);
        }
        take_step(in, RATE * (1 - (double)step / steps), DECAY / in->count);
    }
}

/* Takes tiny steps until no case of the benchmark is slower. Returns how many still are. */
static int repair(trainer *in, pass *scratch) {
    for (int round = 0;; round++) {
        int slower = 0;
        for (const sample *each = in->samples; each < in->samples + in->count; each++)
            slower += each->in_benchmark && train_to_keep(in, each, scratch) > -MARGIN / 10;
        if (slower == 0 || round == MOST_REPAIRS)
            return slower;
        take_step(in, RATE / 50, 0);
    }
}

/* Gives the planners' network the weights for plain inputs and outputs. */
static void publish(const trainer *in) {
    const network_weights *weights = &in->weights.network;
    for (int unit = 0; unit < NETWORK_UNITS; unit++) {
        double bias = weights->biases.values[unit];
        for (int i = 0; i < INPUTS; i++) {
            fitted.inputs[i].values[unit] = rounded(weights->inputs[i].values[unit] * in->scales[i]);
            bias -= fitted.inputs[i].values[unit] * in->means[i];
        }
        fitted.biases.values[unit] = rounded(bias);
        for (int i = 0; i < NETWORK_OUTPUTS; i++)
            fitted.outputs[unit].values[i] = rounded(weights->outputs[unit].values[i] * OUTPUT_SCALE);
    }
    for (int i = 0; i < NETWORK_OUTPUTS; i++)
        fitted.output_biases.values[i] = rounded(weights->output_biases.values[i] * OUTPUT_SCALE);
    is_off = false;
}

int fit_network(const timings *all) {
    static trainer in;
    static pass scratch;
    in = (trainer){allocate(all->count, sizeof(sample)), all->count, .random = 1};
    is_off = true;
    for (int i = 0; i < all->count; i++)
        in.samples[i] = sample_of(all, &all->calls[i]);
    standardize_inputs(&in);
    for (int i = 0; i < WEIGHTS; i++)
        in.weights.values[i] = noise_from(random_next(&in.random)) * (i < (INPUTS + 1) * NETWORK_UNITS ? 0.07f : 0.01f);
    in.weights.network.output_biases.values[0] = 1;
    train(&in, &scratch);
    const int slower = repair(&in, &scratch);
    publish(&in);
    for (int i = 0; i < all->count; i++)
        free(in.samples[i].rows), free(in.samples[i].rivals);
    free(in.samples);
    return slower;
}

static void print_list(FILE *to, const char *start, const float *values, int count, const char *end) {
    for (int i = 0; i < count; i++)
        fprintf(to, "%s%.5g", i == 0 ? start : i % 8 ? ", " : ",\n  ", values[i]);
    fputs(end, to);
}

static void print_row(FILE *to, const float *values, int count) {
    print_list(to, "{{", values, count, "}},\n");
}

void print_network(FILE *to) {
    fputs("/* scripts/fit-cost-model writes this file. */\nstatic const network_ranges ranges = {\n", to);
    print_list(to, "{", ranges.least, INPUTS, "},\n");
    print_list(to, "{", ranges.most, INPUTS, "}};\n\nstatic const network_weights weights = {\n");
    print_row(to, fitted.biases.values, NETWORK_UNITS);
    fputs("{\n", to);
    for (int i = 0; i < INPUTS; i++)
        print_row(to, fitted.inputs[i].values, NETWORK_UNITS);
    fputs("},\n", to);
    print_row(to, fitted.output_biases.values, NETWORK_OUTPUTS);
    fputs("{\n", to);
    for (int unit = 0; unit < NETWORK_UNITS; unit++)
        print_row(to, fitted.outputs[unit].values, NETWORK_OUTPUTS);
    fputs("}};\n", to);
}
