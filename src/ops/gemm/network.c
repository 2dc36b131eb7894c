#include "ops/gemm/network.h"

#include "ops/gemm/network_weights.inc"

__attribute__((always_inline)) static inline network_units start(const float *inputs) {
    network_units units = weights.biases;
    float confined[NETWORK_CALL_INPUTS];
    network_confine(&ranges, 0, NETWORK_CALL_INPUTS, inputs, confined);
    network_add_inputs(&units, weights.inputs, confined, NETWORK_CALL_INPUTS);
    return units;
}

__attribute__((always_inline)) static inline network_outputs finish(const network_units *started, const float *inputs) {
    network_units units;
    for (int part = 0; part < NETWORK_UNITS / NETWORK_LANES; part++)
        units.parts[part] = started->parts[part];
    float confined[NETWORK_CONFIG_INPUTS];
    network_confine(&ranges, NETWORK_CALL_INPUTS, NETWORK_CONFIG_INPUTS, inputs, confined);
    network_add_inputs(&units, weights.inputs + NETWORK_CALL_INPUTS, confined, NETWORK_CONFIG_INPUTS);
    return network_outputs_of(&weights, &units);
}

/* AVX2 gives the same bits in a third of the instructions. */
#ifdef __x86_64__
#define WIDE __attribute__((target("avx2")))
#define HAS_WIDE_VECTORS __builtin_cpu_supports("avx2")
#else
#define WIDE
#define HAS_WIDE_VECTORS 0
#endif

WIDE static network_units start_wide(const float *inputs) {
    return start(inputs);
}

WIDE static network_outputs finish_wide(const network_units *started, const float *inputs) {
    return finish(started, inputs);
}

network_units network_start(const float call_inputs[NETWORK_CALL_INPUTS]) {
    return HAS_WIDE_VECTORS ? start_wide(call_inputs) : start(call_inputs);
}

network_outputs network_finish(const network_units *started, const float config_inputs[NETWORK_CONFIG_INPUTS]) {
    return HAS_WIDE_VECTORS ? finish_wide(started, config_inputs) : finish(started, config_inputs);
}

double network_factor(const network_outputs *outputs, const network_outputs *blend) {
    return 1 + network_clamp(network_blend(outputs, blend));
}
