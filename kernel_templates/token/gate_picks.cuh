// How a warp finds its token's best experts from their keys.
// Constants: ROUTED, GROUPS, TOPK_GROUPS, LOGIT_TYPE, BIAS_TYPE, WARP_SHARED_BYTES.
#pragma once
#include "token/gate_scores.cuh"
#include "token/run.cuh"

constexpr int GROUP_SIZE = EXPERTS / GROUPS, GROUP_LANES = GROUP_SIZE / VALUES;
constexpr bool BIASED = BIAS_TYPE != TYPE_NONE, TIES_ARE_RARE = BIASED || LOGIT_TYPE == TYPE_FP32;
constexpr bool GROUPS_FILL_LANES = GROUPS > 1 && EXPERTS % 32 == 0 && 32 % GROUPS == 0;

// A lane's experts come in runs of consecutive ids, at which the lanes take turns. Runs of 16 bytes load fastest, but
// groups and ties want a lane to have one run, so that the lowest lane has the lowest id.
constexpr int RUN = LOGIT_TYPE == TYPE_FP32 && EXPERTS % 128 == 0 && GROUPS == 1 ? 4 : VALUES;

inline u32 expert_at(u32 lane, u32 i, u32 run = RUN) {
    return (i / run * 32 + lane) * run + i % run;
}

// A run in shared memory, which moves in the widest accesses that fit it.
template <typename Value, int COUNT>
struct alignas(access_bytes(4 * COUNT)) SharedRun {
    Value values[COUNT];
};

template <typename Value>
inline void share(Value *to, u32 lane, const Value (&values)[VALUES]) {
#pragma unroll
    for (int first = 0; first < VALUES; first += RUN) {
        SharedRun<Value, RUN> run;
#pragma unroll
        for (int i = 0; i < RUN; i++)
            run.values[i] = values[first + i];
        *(SharedRun<Value, RUN> *)(to + expert_at(lane, first)) = run;
    }
}

// The reverse, for runs of any length.
template <int LANE_RUN, typename Value>
inline void fetch(const Value *from, u32 lane, Value (&values)[VALUES]) {
#pragma unroll
    for (int first = 0; first < VALUES; first += LANE_RUN) {
        const auto run = *(const SharedRun<Value, LANE_RUN> *)(from + expert_at(lane, first, LANE_RUN));
#pragma unroll
        for (int i = 0; i < LANE_RUN; i++)
            values[first + i] = run.values[i];
    }
}

struct alignas(8) Pick {
    u32 key, lanes; // A bit for each lane that has it.
};

struct alignas(16) WarpShared {
    u32 keys[32 * VALUES];
    float scores[32 * VALUES];
    Pick picks[32];
    u32 competing_groups[32]; // A bit for each.
    u32 group_keys[GROUPS];
};
static_assert(sizeof(WarpShared) == WARP_SHARED_BYTES);

constexpr int floor_power_of_two(int value) {
    return value <= 1 ? 1 : 2 * floor_power_of_two(value / 2);
}

// The key of a group that LANES lanes share, given the two best of each. A group ranks as its best expert or, with a
// bias, as its best two together.
template <int LANES>
inline u32 key_of_group(u32 best, u32 second) {
#pragma unroll
    for (int step = 1; step < LANES; step *= 2) {
        const u32 other = __shfl_xor_sync(ALL_LANES, best, step);
        second = max(max(second, __shfl_xor_sync(ALL_LANES, second, step)), min(best, other));
        best = max(best, other);
    }
    return BIASED && GROUP_SIZE > 1 ? key_of_sum(rank_of(best), rank_of(second)) : best;
}

// Whether a group is among the TOPK_GROUPS best, if key_at(group) gives their keys. Lower groups win ties.
template <class KeyAt>
inline bool competes(u32 group, u32 own, KeyAt key_at) {
    int better = 0;
#pragma unroll 8
    for (u32 other = 0; other < GROUPS; other++)
        better += key_at(other) > own - (other < group);
    return better < TOPK_GROUPS;
}

// The same for this lane's group, where GROUPS_FILL_LANES.
inline bool lane_competes(u32 lane, const u32 (&sorted)[VALUES]) {
    constexpr int LANES = GROUPS_FILL_LANES ? GROUP_LANES : 1;
    const u32 own = key_of_group<LANES>(sorted[0], VALUES > 1 ? sorted[1 % VALUES] : KEY_ABSENT);
    return competes(lane / LANES, own, [&](u32 group) { return __shfl_sync(ALL_LANES, own, group * LANES); });
}

// Fills group_keys, for groups of any size.
inline void rank_groups(WarpShared &shared, u32 lane) {
    constexpr int LANES = floor_power_of_two(32 / GROUPS), SLICE = (GROUP_SIZE + LANES - 1) / LANES;
    for (int base = 0; base < GROUPS; base += 32 / LANES) {
        const u32 group = base + lane / LANES, start = lane % LANES * SLICE;
        u32 best = KEY_ABSENT, second = KEY_ABSENT;
#pragma unroll
        for (int i = 0; i < SLICE; i++) {
            const bool exists = group < GROUPS && start + i < GROUP_SIZE;
            const u32 key = exists ? shared.keys[group * GROUP_SIZE + start + i] : KEY_ABSENT;
            second = max(second, min(best, key));
            best = max(best, key);
        }
        const u32 key = key_of_group<LANES>(best, second);
        if (group < GROUPS && start == 0)
            shared.group_keys[group] = key;
    }
}

// Takes the experts outside the TOPK_GROUPS best groups out of `keys`.
inline void limit_to_best_groups(WarpShared &shared, u32 lane, u32 (&keys)[VALUES]) {
    share(shared.keys, lane, keys);
    __syncwarp();
    rank_groups(shared, lane);
    __syncwarp();
    for (int base = 0; base < GROUPS; base += 32) {
        const u32 group = min(base + lane, GROUPS - 1);
        const auto key_at = [&](u32 other) { return shared.group_keys[other]; };
        const u32 competing = __ballot_sync(ALL_LANES, competes(group, key_at(group), key_at));
        if (lane == 0)
            shared.competing_groups[base / 32] = competing;
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < VALUES; i++) {
        const u32 expert = lane * VALUES + (GROUP_SIZE % VALUES == 0 ? 0 : i);
        const u32 group = min(expert / GROUP_SIZE, GROUPS - 1);
        if ((shared.competing_groups[group / 32] >> group % 32 & 1) == 0)
            keys[i] = KEY_ABSENT;
    }
}

// Batcher's odd-even merge sort, largest first. The compiler drops what the first ROUTED places do not need.
template <int SPAN = 1, int GAP = 1>
inline void sort_keys(u32 (&keys)[VALUES]) {
    if constexpr (SPAN < VALUES) {
#pragma unroll
        for (int i = GAP % SPAN; i + GAP < VALUES; i++) {
            if ((i - GAP % SPAN) / GAP % 2 == 0 && i / (2 * SPAN) == (i + GAP) / (2 * SPAN)) {
                const u32 smaller = min(keys[i], keys[i + GAP]);
                keys[i] = max(keys[i], keys[i + GAP]);
                keys[i + GAP] = smaller;
            }
        }
        sort_keys<(GAP > 1 ? SPAN : 2 * SPAN), (GAP > 1 ? GAP / 2 : 2 * SPAN)>(keys);
    }
}

// Merges the lanes' sorted keys into `picks`. Ids are left out, which halves the work of sorting and of each step.
// Without BREAKS_TIES the steps are much shorter, but all the lanes that have the best key give it up at once.
template <bool BREAKS_TIES>
inline void merge_keys(WarpShared &shared, u32 lane, u32 (&keys)[VALUES]) {
    sort_keys(keys);
    if (GROUPS_FILL_LANES && !lane_competes(lane, keys))
        keys[0] = KEY_ABSENT; // It never wins, so the others never come up.
    const u32 own_bit = 1U << lane, bits_to_own = own_bit | (own_bit - 1);
#pragma unroll
    for (int place = 0; place < ROUTED; place++) {
        const u32 best = __reduce_max_sync(ALL_LANES, keys[0]), holders = __ballot_sync(ALL_LANES, keys[0] == best);
        const bool wins = BREAKS_TIES ? (holders & bits_to_own) == own_bit : keys[0] == best;
        if (BREAKS_TIES ? wins : lane == 0)
            shared.picks[place] = {best, BREAKS_TIES ? own_bit : holders};
#pragma unroll
        for (int i = 0; i < VALUES; i++)
            keys[i] = !wins ? keys[i] : i + 1 < VALUES ? keys[i + 1] : KEY_ABSENT;
    }
    __syncwarp();
}

// Recovers the id of the expert picked for `place`. Equal picks are neighbours, and the n-th of them is the lane's n-th
// expert with that key.
template <int LANE_RUN>
inline u32 find_expert(const WarpShared &shared, u32 place, Pick pick) {
    const u32 holder = 31 - __clz(pick.lanes);
    u32 keys[VALUES], matches = 0;
    fetch<LANE_RUN>(shared.keys, holder, keys);
#pragma unroll
    for (int i = 0; i < VALUES; i++)
        if (keys[i] == pick.key)
            matches |= 1U << i;
    if (matches & (matches - 1)) {
#pragma unroll 1
        for (; place > 0 && shared.picks[place - 1].key == pick.key && shared.picks[place - 1].lanes == pick.lanes;
             place--)
            matches &= matches - 1;
    }
    return expert_at(holder, __ffs(matches) - 1, LANE_RUN);
}

struct Choice {
    u32 expert, key;
};

// The expert for `place`.
inline Choice pick_best(WarpShared &shared, u32 lane, u32 place, u32 (&keys)[VALUES]) {
    if constexpr (TOPK_GROUPS < GROUPS && !GROUPS_FILL_LANES)
        limit_to_best_groups(shared, lane, keys);
    share(shared.keys, lane, keys);
    if constexpr (TIES_ARE_RARE) {
        merge_keys<false>(shared, lane, keys);
        const Pick pick = shared.picks[place];
        if (__builtin_expect(__all_sync(ALL_LANES, (pick.lanes & (pick.lanes - 1)) == 0), true))
            return {find_expert<RUN>(shared, place, pick), pick.key};
        __syncwarp();
        fetch<VALUES>(shared.keys, lane, keys);
    }
    merge_keys<true>(shared, lane, keys);
    const Pick pick = shared.picks[place];
    return {find_expert<VALUES>(shared, place, pick), pick.key};
}
