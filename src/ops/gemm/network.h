/* The network of correction.h: one layer of rectified units. Some inputs are the same for all of a call's configs, and
 * are summed only once. Each output is the effect of one property of the hints to L2. */
#pragma once

enum {
    NETWORK_CALL_INPUTS = 16,
    NETWORK_CONFIG_INPUTS = 48,
    NETWORK_INPUTS = NETWORK_CALL_INPUTS + NETWORK_CONFIG_INPUTS,
    NETWORK_UNITS = 32,
    NETWORK_OUTPUTS = 8
};

/* The most that it adds to a cost, as a share. */
#define NETWORK_MOST_ADDED 0.5f

/* Compilers turn the plain loops into vector code along the wrong index. */
enum { NETWORK_LANES = 8 };
typedef float float_lanes __attribute__((vector_size(NETWORK_LANES * sizeof(float)), aligned(sizeof(float))));

/* Each has a number for every unit, or for every output. */
typedef union {
    float values[NETWORK_UNITS];
    float_lanes parts[NETWORK_UNITS / NETWORK_LANES];
} network_units;

typedef union {
    float values[NETWORK_OUTPUTS];
    float_lanes all;
} network_outputs;

typedef struct {
    network_units biases, inputs[NETWORK_INPUTS];
    network_outputs output_biases, outputs[NETWORK_UNITS];
} network_weights;

/* Of the inputs that it was fitted to. Others are taken to be at these ends, so it does not extrapolate. */
typedef struct {
    float least[NETWORK_INPUTS], most[NETWORK_INPUTS];
} network_ranges;

/* The fit has its own definitions of these three, which record their arguments. */
network_units network_start(const float call_inputs[NETWORK_CALL_INPUTS]);
network_outputs network_finish(const network_units *started, const float config_inputs[NETWORK_CONFIG_INPUTS]);
double network_factor(const network_outputs *outputs, const network_outputs *blend);

/* Their steps, which the fit shares. */

static inline void network_confine(const network_ranges *ranges, int first, int count, const float *inputs,
                                   float *restrict confined) {
#pragma GCC unroll 1
    for (int i = 0; i < count; i++) {
        const float low = ranges->least[first + i], high = ranges->most[first + i];
        const float raised = inputs[i] > low ? inputs[i] : low;
        confined[i] = raised < high ? raised : high;
    }
}

static inline void network_add_inputs(network_units *restrict sums, const network_units *weights, const float *inputs,
                                      int count) {
#pragma GCC unroll 4
    for (int i = 0; i < count; i++)
        for (int part = 0; part < NETWORK_UNITS / NETWORK_LANES; part++)
            sums->parts[part] += inputs[i] * weights[i].parts[part];
}

/* Rectifies the units. Several partial sums keep the additions from waiting for each other. */
static inline network_outputs network_outputs_of(const network_weights *weights, network_units *units) {
#pragma GCC unroll 1
    for (int unit = 0; unit < NETWORK_UNITS; unit++)
        units->values[unit] = units->values[unit] > 0 ? units->values[unit] : 0;
    float_lanes sums[4] = {weights->output_biases.all};
#pragma GCC unroll 64
    for (int unit = 0; unit < NETWORK_UNITS; unit++)
        sums[unit % 4] += units->values[unit] * weights->outputs[unit].all;
    return (network_outputs){.all = (sums[0] + sums[1]) + (sums[2] + sums[3])};
}

static inline float network_blend(const network_outputs *outputs, const network_outputs *blend) {
    const float_lanes terms = outputs->all * blend->all;
    return ((terms[0] + terms[4]) + (terms[2] + terms[6])) + ((terms[1] + terms[5]) + (terms[3] + terms[7]));
}

/* A NaN adds nothing. */
static inline float network_clamp(float added) {
    return added > NETWORK_MOST_ADDED ? NETWORK_MOST_ADDED : added > 0 ? added : 0;
}
