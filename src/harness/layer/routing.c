/* A trial's ids, their weights and its expert map. */
#include "base/arith.h"
#include "harness/layer/state.h"

#include <math.h>
#include <string.h>

static int64_t id_count(const layer_problem *layer) {
    return layer->mapped_experts ? layer->mapped_experts : layer->experts;
}

static double random_share(uint64_t *random) {
    return (double)(random_next(random) >> 11) * 0x1p-53;
}

static int32_t *shuffled_numbers(op_trial *trial, int64_t count) {
    int32_t *numbers = gpu_alloc_host(trial->gpu, (size_t)count * sizeof *numbers);
    for (int32_t i = 0; numbers && i < count; i++) {
        const int64_t other = random_below(&((layer_trial *)trial->state)->random, i + 1);
        numbers[i] = numbers[other];
        numbers[other] = i;
    }
    return numbers;
}

void layer_draw_expert_map(op_trial *trial) {
    layer_trial *state = trial->state;
    const int64_t count = state->problem.mapped_experts;
    state->expert_map = shuffled_numbers(trial, count);
    if (!state->expert_map)
        return;
    for (int32_t *expert = state->expert_map; expert < state->expert_map + count; expert++)
        *expert = *expert < state->problem.experts ? *expert : -1;
    const size_t bytes = (size_t)count * sizeof(int32_t);
    state->args.expert_map = PACKED_TENSOR(gpu_alloc(trial->gpu, bytes), DG_INT32, count);
    gpu_upload(trial->gpu, state->args.expert_map.data, state->expert_map, bytes);
}

/* The ids from the most popular down, and the running sum of their popularity. */
typedef struct {
    const int32_t *ids;
    double *ends;
    int64_t count;
} popularity;

static int64_t draw_rank(const popularity *ranks, uint64_t *random) {
    const double point = random_share(random) * ranks->ends[ranks->count - 1];
    int64_t low = 0;
    for (int64_t high = ranks->count - 1; low < high;) {
        const int64_t middle = (low + high) / 2;
        if (ranks->ends[middle] <= point)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static bool is_among(int64_t id, const int64_t *ids, int64_t count) {
    while (count > 0 && ids[count - 1] != id)
        count--;
    return count > 0;
}

/* A great skew would draw the same few for ever, so repeats soon give way to the next in rank. */
static void draw_distinct(const popularity *ranks, uint64_t *random, int64_t topk, int64_t *ids) {
    enum { TRIES = 16 };
    for (int64_t slot = 0; slot < topk; slot++) {
        int64_t rank = draw_rank(ranks, random);
        for (int tries = 0; slot < ranks->count && is_among(ranks->ids[rank], ids, slot); tries++)
            rank = tries < TRIES ? draw_rank(ranks, random) : (rank + 1) % ranks->count;
        ids[slot] = ranks->ids[rank];
    }
}

static void roughen(const layer_problem *layer, uint64_t *random, int64_t *ids) {
    const int64_t aliases_0 = layer->id_type == DG_INT64 ? INT64_C(1) << 32 : INT32_MIN;
    const bool has_none = random_below(random, 16) == 0;
    for (int64_t slot = 0; slot < layer->topk; slot++) {
        const int64_t odd[] = {-1, id_count(layer), aliases_0, ids[0]}, choice = random_below(random, 32);
        ids[slot] = has_none ? -1 : choice < COUNT_OF(odd) ? odd[choice] : ids[slot];
    }
}

/* Returns the slot's expert. */
static int32_t put_id(const layer_trial *state, int64_t id, char *ids, int64_t index) {
    const size_t bytes = (size_t)dtype_bytes(state->problem.id_type);
    memcpy(ids + (size_t)index * bytes, &id, bytes);
    if (id < 0 || id >= id_count(&state->problem))
        return -1;
    return state->expert_map ? state->expert_map[id] : (int32_t)id;
}

void layer_reroute(op_trial *trial, layer_ids kind) {
    layer_trial *state = trial->state;
    const layer_problem *layer = &state->problem;
    const dg_tensor *id_tensor = &state->args.topk_idx, *weight_tensor = &state->args.topk_weights;
    const int64_t count = id_count(layer);
    const popularity ranks = {shuffled_numbers(trial, count),
                              gpu_alloc_host(trial->gpu, (size_t)count * sizeof(double)), count};
    char *all_ids = gpu_alloc_host(trial->gpu, layer_span_bytes(id_tensor));
    float *all_weights = gpu_alloc_host(trial->gpu, layer_span_bytes(weight_tensor));
    if (!ranks.ids || !ranks.ends || !all_ids || !all_weights)
        return;
    for (int64_t rank = 0; rank < count; rank++)
        ranks.ends[rank] = (rank ? ranks.ends[rank - 1] : 0) + pow((double)rank + 1, -layer->skew);
    if (kind == LAYER_IDS_USUAL)
        kind = trial->options.timed ? LAYER_IDS_DISTINCT : LAYER_IDS_ROUGH;

    for (int64_t token = 0; token < layer->tokens; token++) {
        int64_t ids[DG_LAYER_MAX_TOPK] = {0};
        draw_distinct(&ranks, &state->random, layer->topk, ids);
        if (kind == LAYER_IDS_ROUGH)
            roughen(layer, &state->random, ids);
        for (int64_t slot = 0; slot < layer->topk; slot++) {
            const int64_t id = kind == LAYER_IDS_ALL_NONE ? -1 : kind == LAYER_IDS_ALL_ALIKE ? ranks.ids[0] : ids[slot];
            const int64_t at = token * layer->topk + slot;
            state->experts[at] = put_id(state, id, all_ids, token * id_tensor->stride[0] + slot);
            /* A slot with no expert must add nothing, whatever its weight. */
            state->slot_weights[at] = state->experts[at] < 0 ? NAN : (float)(0.25 + random_share(&state->random));
            all_weights[token * weight_tensor->stride[0] + slot] = state->slot_weights[at];
        }
    }
    gpu_upload(trial->gpu, id_tensor->data, all_ids, layer_span_bytes(id_tensor));
    gpu_upload(trial->gpu, weight_tensor->data, all_weights, layer_span_bytes(weight_tensor));
    state->expected = NULL;
}
