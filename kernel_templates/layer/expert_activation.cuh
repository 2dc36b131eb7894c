// The function between an expert's two linears. Constants: EXPERT_ACTIVATION, an EXPERT_ value.
#pragma once
#include "common/activation.cuh"
#include "layer/params.h"

inline float activate_gate(const activation_params &p, float gate) {
    if constexpr (EXPERT_ACTIVATION == EXPERT_IDENTITY)
        return gate;
    if constexpr (EXPERT_ACTIVATION == EXPERT_SWIGLUSTEP)
        return min_or_nan(gate * fast_sigmoid(gate), p.limit);
    gate = min_or_nan(gate, p.limit);
    return EXPERT_ACTIVATION == EXPERT_SILU         ? gate * fast_sigmoid(gate)
           : EXPERT_ACTIVATION == EXPERT_GELU       ? gelu(gate)
           : EXPERT_ACTIVATION == EXPERT_GELU_TANH  ? gelu_tanh(gate)
           : EXPERT_ACTIVATION == EXPERT_RELU2      ? relu2(gate)
           : EXPERT_ACTIVATION == EXPERT_SWIGLU_OAI ? gate * fast_sigmoid(p.alpha * gate)
                                                    : p.beta * tanhf(gate * p.inverse_beta) * fast_sigmoid(gate);
}

inline float activate_pair(const activation_params &p, float gate, float up) {
    up = max_or_nan(min_or_nan(up, p.limit), -p.limit);
    if (EXPERT_ACTIVATION == EXPERT_SITU && p.linear_beta != 0)
        up = p.linear_beta * tanhf(up * p.inverse_linear_beta);
    return activate_gate(p, gate) * (EXPERT_ACTIVATION == EXPERT_SWIGLU_OAI ? up + 1 : up);
}
