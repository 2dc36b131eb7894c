// The MoE gate: a warp for each token.
#include "ptx/shared.cuh"
#include "token/gate_token.cuh"

static_assert(sizeof(gate_params) == PARAM_BYTES);

extern "C" __global__ void __launch_bounds__(TOKEN_MAX_THREADS) KERNEL_NAME(const __grid_constant__ gate_params p) {
    const u32 warp = threadIdx.x / 32, token = blockIdx.x * (blockDim.x / 32) + warp;
    if (token >= p.tokens)
        return;
    TokenGate gate = {p, token, threadIdx.x % 32};
    ExpertValues<LOGIT_TYPE> loaded(p.logits + token * p.logits_stride, gate.lane);
    WarpShared &shared = *pointer_to_shared<WarpShared>(computed_once(shared_address(warp * sizeof(WarpShared))));
    const auto load = [&](bool is_whole) {
        if (is_whole) {
            loaded.load<true>(gate.available);
            gate.bias.load<true>(gate.available);
        } else {
            loaded.load<false>(gate.available);
            gate.bias.load<false>(gate.available);
        }
    };
    // With a wait in each branch, all the addresses are ready before it.
    const bool is_whole = loaded.is_whole(gate.available) && gate.bias.is_whole(gate.available);
    if (EXPERTS % 32 == 0 && __all_sync(ALL_LANES, is_whole)) {
        begin_kernel();
        load(true);
    } else {
        begin_kernel();
        load(EXPERTS % 32 != 0 && is_whole);
    }
    gate.load_router_terms();
    keep_loads_together();
    float logits[VALUES];
#pragma unroll
    for (int i = 0; i < VALUES; i++)
        logits[i] = loaded[i];
    gate.route(shared, logits);
}
