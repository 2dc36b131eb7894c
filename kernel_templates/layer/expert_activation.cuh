// The function between an expert's two linears. Constants: ACTIVATION, an EXPERT_ value.
#pragma once
#include "common/activation.cuh"
#include "layer/params.h"

inline float activate_gate(const activation_params &p, float gate) {
    if constexpr (ACTIVATION == EXPERT_SWIGLUSTEP)
        return min_or_nan(gate * fast_sigmoid(gate), p.limit);
    gate = min_or_nan(gate, p.limit);
    return ACTIVATION == EXPERT_SILU         ? gate * fast_sigmoid(gate)
           : ACTIVATION == EXPERT_GELU       ? gelu(gate)
           : ACTIVATION == EXPERT_GELU_TANH  ? gelu_tanh(gate)
           : ACTIVATION == EXPERT_RELU2      ? relu2(gate)
           : ACTIVATION == EXPERT_SWIGLU_OAI ? gate * fast_sigmoid(p.alpha * gate)
                                             : p.beta * tanhf(gate * p.inverse_beta) * fast_sigmoid(gate);
}

inline float activate_pair(const activation_params &p, float gate, float up) {
    up = max_or_nan(min_or_nan(up, p.limit), -p.limit);
    if (ACTIVATION == EXPERT_SITU && p.linear_beta != 0)
        up = p.linear_beta * tanhf(up * p.inverse_linear_beta);
    return activate_gate(p, gate) * (ACTIVATION == EXPERT_SWIGLU_OAI ? up + 1 : up);
}
