/* The projections of linear attention, state-space mixers and short convolutions. The engine runs what lies between. */
#include "base/arith.h"
#include "model/calls.h"

static void add_delta_net(model_calls *calls, const recurrent_config *mixer) {
    const int64_t hidden = calls->model->hidden;
    calls_begin(calls, "linear attention", "linear_attn");
    const int64_t heads = calls_split_by_tp(calls, mixer->heads), values = heads * mixer->value_dim;
    const int64_t keys = calls_split_by_tp(calls, mixer->key_heads) * mixer->key_dim;
    calls_add_module(calls, "in_proj_qkvz|in_proj_qkv in_proj_qkvz|in_proj_z", 2 * (keys + values), hidden);
    calls_add_module(calls, "in_proj_ba|in_proj_b in_proj_ba|in_proj_a", 2 * heads, hidden);
    calls_add_row_parallel(calls, "out_proj", hidden, values);
}

/* Queries, keys, values, a step size for each head and the decay's low-rank input are one projection. */
static void add_kda(model_calls *calls, const recurrent_config *mixer) {
    const int64_t hidden = calls->model->hidden, dim = mixer->value_dim;
    calls_begin(calls, "linear attention", "self_attn|linear_attn");
    const int64_t heads = calls_split_by_tp(calls, mixer->heads), width = heads * dim;
    if (mixer->full_rank_gate) {
        calls_add_module(calls, "q_proj k_proj v_proj g_proj f_a_proj b_proj", round_up(4 * width + dim + heads, 16),
                         hidden);
    } else {
        calls_add_module(calls, "q_proj k_proj v_proj f_a_proj b_proj", 3 * width + dim + heads, hidden);
        calls_add_module(calls, "g_a_proj", dim, hidden);
        calls_add_module(calls, "g_b_proj", width, dim);
    }
    calls_add_module(calls, "f_b_proj", width, dim);
    calls_add_row_parallel(calls, "o_proj", hidden, width);
}

static void add_state_space(model_calls *calls, const recurrent_config *mixer) {
    const int64_t hidden = calls->model->hidden;
    calls_begin(calls, "state-space layers", "mixer|mamba");
    const int64_t heads = calls_split_by_tp(calls, mixer->heads);
    int64_t width = heads;
    if (mixer->kind == RECURRENT_MAMBA) {
        calls_add_module(calls, "in_proj", 2 * width, hidden);
        calls_add_module(calls, "x_proj", mixer->step_rank + 2 * mixer->key_dim, width);
        calls_add_module(calls, "dt_proj", width, mixer->step_rank);
    } else {
        width *= mixer->value_dim;
        const int64_t groups = calls_split_or_replicate(calls, mixer->key_heads);
        calls_add_module(calls, "in_proj", 2 * (width + groups * mixer->key_dim) + heads, hidden);
    }
    calls_add_row_parallel(calls, "out_proj", hidden, width);
}

static void add_convolution(model_calls *calls) {
    const int64_t hidden = calls->model->hidden, width = ceil_div(hidden, calls->options.tp);
    calls_begin(calls, "short convolution", "conv");
    calls_add_module(calls, "in_proj", 3 * width, hidden);
    calls_add_row_parallel(calls, "out_proj", hidden, width);
}

void add_recurrent(model_calls *calls) {
    const recurrent_config *mixer = &calls->layer.recurrent;
    switch (mixer->kind) {
    case RECURRENT_NONE:
        break;
    case RECURRENT_UNKNOWN:
        calls_begin(calls, "linear attention", NULL);
        calls_skip(calls, "no known field gives its sizes");
        break;
    case RECURRENT_DELTA_NET:
        add_delta_net(calls, mixer);
        break;
    case RECURRENT_KDA:
        add_kda(calls, mixer);
        break;
    case RECURRENT_MAMBA:
    case RECURRENT_MAMBA_2:
        add_state_space(calls, mixer);
        break;
    case RECURRENT_CONVOLUTION:
        add_convolution(calls);
        break;
    }
}
