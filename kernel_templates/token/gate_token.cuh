// From one token's logits to its ids and weights, in one warp. The arithmetic never depends on the token count.
// Constants: SHARED, LOGIT_TYPE, ID_BYTES; and for the router LOGIT_BIAS_TYPE, HAS_SOFTCAP, RANKS_LOGITS, SCALE_TYPE,
// TOKEN_ID_BYTES, TABLE_BYTES and COPIES_LOGITS, each of which may be 0.
#pragma once
#include "ptx/report_fault.cuh"
#include "token/gate_picks.cuh"

// A lane's part of a row with a value for each expert.
template <int GIVEN_TYPE>
struct ExpertValues {
    static constexpr int TYPE = GIVEN_TYPE == TYPE_NONE ? TYPE_FP32 : GIVEN_TYPE, RUNS = VALUES / RUN;
    static constexpr int RUN_STRIDE = 32 * RUN * type_bytes(TYPE);
    const char *from;
    InputRun<TYPE, RUN> runs[RUNS];

    ExpertValues(const char *row, u32 lane) : from(row + lane * RUN * type_bytes(TYPE)) {}

    bool is_whole(int available) const { return GIVEN_TYPE == TYPE_NONE || runs[0].is_whole(from, available); }

    // WHOLE promises is_whole.
    template <bool WHOLE>
    void load(int available) {
#pragma unroll
        for (int i = 0; i < RUNS && GIVEN_TYPE != TYPE_NONE; i++)
            WHOLE ? runs[i].load_aligned(from + i * RUN_STRIDE) : runs[i].load_each(from + i * RUN_STRIDE, available);
    }

    void load(int available) {
        is_whole(available) ? load<true>(available) : load<false>(available);
    }

    float operator[](int i) const {
        return runs[i / RUN][i % RUN];
    }
};

struct TokenGate {
    const gate_params &p;
    const u32 token, lane;
    const int available = EXPERTS % 32 == 0 ? VALUES : EXPERTS - static_cast<int>(lane) * VALUES;
    ExpertValues<BIAS_TYPE> bias{p.bias, lane};
    ExpertValues<LOGIT_BIAS_TYPE> logit_bias{p.logit_bias, lane};
    int listed_expert; // From the table, for the slot of this lane.

    // A negative token or expert is padding. One past the end is too, and is reported.
    void look_up_expert() {
        const i64 id = load_index<TOKEN_ID_BYTES>(p.token_ids + token * p.token_ids_stride);
        const bool is_listed = u64(id) < p.vocabulary && lane < ROUTED;
        const i64 expert = is_listed ? load_index<TABLE_BYTES>(p.table + id * p.table_stride + lane * TABLE_BYTES) : -1;
        listed_expert = u64(expert) < EXPERTS ? expert : -1;
        report_fault(p.faults, FAULT_ROUTE, id >= p.vocabulary || expert >= EXPERTS, [&] {
            return is_listed ? Fault{{u64(expert), EXPERTS, u64(id) << 32 | (lane + 1)}}
                             : Fault{{u64(id), p.vocabulary, u64{token} << 32}};
        });
    }

    // All but `bias`, which the caller loads.
    void load_router_terms() {
        logit_bias.load(available);
        if constexpr (TABLE_BYTES != 0)
            look_up_expert();
    }

    void finish_logits(float (&logits)[VALUES]) const {
#pragma unroll
        for (int i = 0; i < VALUES; i++) {
            if (LOGIT_BIAS_TYPE != TYPE_NONE)
                logits[i] += logit_bias[i];
            if (HAS_SOFTCAP)
                logits[i] = __fmul_rn(p.softcap, tanhf(__fdiv_rn(logits[i], p.softcap)));
            if (COPIES_LOGITS && i < available)
                store_global(p.copy + token * p.copy_stride + expert_at(lane, i) * 4, __float_as_uint(logits[i]));
        }
    }

    // Both set the expert of this lane's slot, and return whether it may weigh anything.
    bool take_listed(const WarpShared &shared, int &expert) const {
        __syncwarp();
        expert = listed_expert;
        return expert >= 0 && shared.scores[expert] >= 0;
    }

    bool choose(WarpShared &shared, const float (&ranked)[VALUES], int &expert) const {
        const u32 place = lane < ROUTED ? lane : 0;
        u32 keys[VALUES];
#pragma unroll
        for (int i = 0; i < VALUES; i++)
            keys[i] = i < available ? key_of_sum(ranked[i], BIASED ? bias[i] : 0) : KEY_ABSENT;
        const Choice choice = pick_best(shared, lane, place, keys);
        expert = choice.expert;
        return choice.key != KEY_NAN;
    }

    // Each warp has shared memory of its own, which its lanes hand over by [barrier]. In the end lane j serves slot j.
    void route(WarpShared &shared, float (&logits)[VALUES]) const {
        finish_logits(logits);
        float scores[VALUES];
#pragma unroll
        for (int i = 0; i < VALUES; i++)
            scores[i] = logits[i];
        score(scores, available);
        share(shared.scores, lane, scores);
        const bool routed = lane < ROUTED;
        int expert;
        const bool is_chosen =
            TABLE_BYTES != 0 ? take_listed(shared, expert) : choose(shared, RANKS_LOGITS ? logits : scores, expert);
        const bool weighs = is_chosen && routed;
        float weight = weighs ? shared.scores[expert] : 0.0F;
        const float gain = SCALE_TYPE != TYPE_NONE && weighs ? load_any_float(p.scales, SCALE_TYPE, expert) : 1;
        const float sum = sum_over_lanes<floor_power_of_two(2 * (ROUTED + SHARED) - 1)>(weight);
        if (lane >= ROUTED + SHARED)
            return;
        const int id = routed ? expert : EXPERTS + lane - ROUTED;
        const u32 words[2] = {u32(id), TABLE_BYTES != 0 && id < 0 ? ~0U : 0};
        store_global<ID_BYTES>(p.ids + token * p.ids_stride + lane * ID_BYTES, words);
        if (!routed)
            weight = __fdiv_rn(sum, p.shared_divisor);
        if (p.renormalize && sum > 0)
            weight = __fdiv_rn(weight, sum);
        store_global(p.weights + token * p.weights_stride + lane * 4, __float_as_uint(weight * p.output_factor * gain));
    }
};
