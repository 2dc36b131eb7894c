/* The calls of dense MLPs, and of expert layers in each way that engines run them. */
#include "base/arith.h"
#include "model/expert_layer.h"

#include <stdio.h>
#include <string.h>

/* A contiguous call that gives no expected row count is planned for its padded rows. */
enum { WIDEST_ALIGNMENT = 128 };

/* The spellings of an MLP's matrices. */
#define GATE "gate_proj|w1|gate_up_proj|input_linear"
#define UP "up_proj|w3|gate_up_proj|input_linear"
#define UNGATED_UP "up_proj|w1|fc1|c_fc|dense_h_to_4h"
#define DOWN "down_proj|w2|output_linear"
#define UNGATED_DOWN "down_proj|w2|fc2|c_proj|dense_4h_to_h"
#define SHARED_NAMES "shared_experts|shared_expert|shared_mlp|share_expert"

static int64_t first_linear_width(const model_calls *calls, int64_t width) {
    return calls->layer.mlp.gated ? 2 * width : width;
}

static void add_activation(model_calls *calls, int64_t max_rows, int64_t width, int64_t groups, const char *keys) {
    if (calls->layer.mlp.swiglu)
        calls_add_quantizer(calls, max_rows, "swiglu_quantize inter=%" PRId64 " groups=%" PRId64 " %s%s", width, groups,
                            keys, key_unless("limit", calls->layer.mlp.swiglu_limit, 0).text);
}

/* Uses the first linear layer's weights, for a rank's `width`. Without a gate, its GEMM may apply the activation. */
static void use_first_linear(model_calls *calls, module_class kind, int64_t width, int64_t ranks) {
    static const char *const in_gemms[][2] = {{"relu", "relu"},           {"relu2", "relu2"},
                                              {"gelu", "gelu"},           {"gelu_new", "gelu_tanh"},
                                              {"gelu_fast", "gelu_tanh"}, {"gelu_pytorch_tanh", "gelu_tanh"}};
    const mlp_config *mlp = &calls->layer.mlp;
    calls_use(calls, kind, mlp->gated ? GATE " " UP : UNGATED_UP);
    calls_cut(calls, CUT_ALONG_N, width, ranks);
    for (int i = 0; i < COUNT_OF(in_gemms) && !mlp->gated; i++)
        if (is(mlp->activation, in_gemms[i][0]))
            calls->activation = in_gemms[i][1];
}

static void use_second_linear(model_calls *calls, module_class kind, int64_t width, int64_t ranks) {
    calls_use(calls, kind, calls->layer.mlp.gated ? DOWN : UNGATED_DOWN);
    calls_cut(calls, CUT_ALONG_K, width, ranks);
}

static mlp_products add_dense_mlp(model_calls *calls, model_size whole_width, int64_t ranks) {
    const int64_t width = calls_split(calls, whole_width, ranks, "--tp");
    const mlp_config *mlp = &calls->layer.mlp;
    calls->biased = mlp->biased;
    use_first_linear(calls, MODULE_LINEAR, width, ranks);
    mlp_products used = {width, mlp->biased, {calls->products}};
    calls_add_linear(calls, mlp->separate_gate_up ? width : first_linear_width(calls, width), calls->model->hidden);
    use_second_linear(calls, MODULE_LINEAR, width, ranks);
    add_activation(calls, calls->options.max_tokens, width, 1, "");
    calls_add_linear(calls, calls->model->hidden, width);
    used.linears[1] = calls->products;
    add_packed_mlp(calls, &used, false);
    return used;
}

static int64_t router_width(const experts_config *experts) {
    return experts->count.value + experts->idle_count;
}

/* Adds a call of the gate or the router, with further `keys`. The type of ids depends on the engine. */
static void add_selection(model_calls *calls, const char *op, int64_t fused_shared, const char *type, const char *bias,
                          const char *keys) {
    const experts_config *experts = &calls->layer.mlp.experts;
    for (const char *const *ids = KEYS("int32", "int64"); *ids; ids++)
        calls_add(calls,
                  "%s experts=%" PRId64 " topk=%" PRId64 " shared_experts=%" PRId64 " groups=%" PRId64
                  " topk_groups=%" PRId64 " score=%s type=%s bias=%s ids=%s renormalize=%d scale_output=%d%s %s",
                  op, router_width(experts), experts->topk + fused_shared, fused_shared, experts->groups,
                  experts->topk_groups, experts->score, type, bias, *ids, experts->renormalize, experts->factor != 1,
                  key_unless("factor", experts->factor, 1).text, keys);
}

/* `table` has the keys for a table of experts, or is "". */
static void add_one_call_router(model_calls *calls, int64_t fused_shared, const char *bias, const char *table) {
    const experts_config *experts = &calls->layer.mlp.experts;
    const char *type = calls_plain_type(calls);
    char keys[256];
    snprintf(keys, sizeof keys, "hidden=%" PRId64 " logit_bias=%s scales=%s rank_logits=%d%s %s", calls->model->hidden,
             experts->biased ? type : "none", experts->scales_experts ? type : "none", experts->ranks_logits,
             key_unless("softcap", experts->softcap, 0).text, table);
    add_selection(calls, "moe_router", fused_shared, type, bias, keys);
    if (fused_shared || *table)
        return;
    /* transformers' routers return their logits too. */
    const size_t length = strlen(keys);
    snprintf(keys + length, sizeof keys - length, "logits=1");
    add_selection(calls, "moe_router", fused_shared, type, bias, keys);
}

/* The types of logits and bias depend on the engine and its MoE backend. */
static void add_gates(model_calls *calls, int64_t fused_shared) {
    const experts_config *experts = &calls->layer.mlp.experts;
    const char *const *biases = experts->surely_biased ? KEYS("fp32") : KEYS("none", "fp32");
    for (const char *const *bias = biases; *bias; bias++) {
        add_selection(calls, "moe_gate", fused_shared, "fp32", *bias, "");
        add_selection(calls, "moe_gate", fused_shared, calls_plain_type(calls), *bias, "");
    }
    for (const char *const *bias = biases; *bias && !experts->by_table; bias++)
        add_one_call_router(calls, fused_shared, *bias, "");
    /* Checkpoints have int64 tables, which some engines narrow. */
    for (const char *const *table =
             KEYS("token_ids=int32 table=int32", "token_ids=int64 table=int32", "token_ids=int64 table=int64");
         *table && experts->by_table; table++)
        add_one_call_router(calls, fused_shared, "none", *table);
}

static void add_router(model_calls *calls) {
    const experts_config *experts = &calls->layer.mlp.experts;
    calls_begin(calls, "router", NULL);
    calls->biased = experts->biased;
    calls_add_linear(calls, router_width(experts), calls->model->hidden);
    calls_add_fp32_linear(calls, router_width(experts), calls->model->hidden);

    calls_begin(calls, "gate", NULL);
    const size_t length = strlen(experts->score);
    if (length > 32 || strspn(experts->score, "abcdefghijklmnopqrstuvwxyz") != length) {
        calls_skip(calls, "no operator scores by '%.32s'", experts->score);
        return;
    }
    add_gates(calls, 0);
    if (shared_expert_may_be_routed(experts))
        add_gates(calls, 1);
}

static void add_grouped_gemms(model_calls *calls, int64_t groups, int64_t max_rows, int64_t n, int64_t k) {
    calls_add_packer(calls, groups, n, k);
    calls_add_quantizer(calls, calls->options.max_tokens, "quantize k=%" PRId64, k);
    for (const char *const *layout = KEYS("ids", "prefix_sums", "offsets"); *layout; layout++)
        calls_add_gemm(calls, GEMM_CONTIGUOUS, DG_NONE, round_up(max_rows, WIDEST_ALIGNMENT),
                       "groups=%" PRId64 " n=%" PRId64 " k=%" PRId64 " layout=%s", groups, n, k, *layout);
    calls_add_gemm(calls, GEMM_MASKED, DG_NONE, max_rows, "groups=%" PRId64 " n=%" PRId64 " k=%" PRId64, groups, n, k);
}

/* The router still chooses among the model's own experts. The engine then maps each to one of its copies. */
static int64_t count_slots(model_calls *calls) {
    const model_size count = calls->layer.mlp.experts.count;
    const int64_t ranks = calls->options.ep, redundant = calls->options.redundant_experts;
    const int64_t slots = count.value + redundant;
    char more[64] = "";
    if (redundant > 0)
        snprintf(more, sizeof more, " and --redundant-experts makes that %" PRId64, slots);
    if (slots % ranks != 0 && calls->status == DG_OK)
        calls->status = JSON_FAIL(calls->file, count.source,
                                  "%s: %s gives %" PRId64 "%s, which --ep = %" PRId64
                                  " does not divide. With --redundant-experts %" PRId64 " it would",
                                  calls->part, count.source->string, count.value, more, ranks,
                                  round_up(slots, ranks) - count.value);
    return slots;
}

/* `shared` is as add_shared_experts leaves it. */
static void add_routed_experts(model_calls *calls, const mlp_products shared[2]) {
    const experts_config *experts = &calls->layer.mlp.experts;
    const model_options *options = &calls->options;
    const int64_t hidden = experts->hidden;
    calls_begin(calls, "routed experts", experts->outside_of_mlp ? "moe.experts" : MLP_NAMES ".experts");
    calls->biased = experts->biased;
    const int64_t slots = count_slots(calls), groups = slots / options->ep;
    const int64_t slices = max64(options->tp / options->ep, 1);
    const int64_t width = calls_split(calls, experts->width, slices, options->ep > 1 ? "--tp / --ep" : "--tp");
    /* Where --ep is the larger, several replicas of the attention send their tokens to the same experts. */
    const int64_t all_tokens = options->max_tokens * max64(options->ep / options->tp, 1);
    const int64_t max_rows = max64(options->max_tokens, ceil_div(all_tokens * experts->topk, experts->count.value));

    use_first_linear(calls, MODULE_EXPERTS, width, slices);
    rank_experts own = {slots, {width, experts->biased, {calls->products}}, {calls->schemes}, &shared[0], &shared[1]};
    add_grouped_gemms(calls, groups, max_rows, first_linear_width(calls, width), hidden);
    use_second_linear(calls, MODULE_EXPERTS, width, slices);
    own.routed.linears[1] = calls->products;
    own.schemes[1] = calls->schemes;
    /* Some engines apply the router's weights here, and some as they combine the experts' results. */
    add_activation(calls, max_rows, width, 1, "");
    add_activation(calls, max_rows, width, 1, "row_weights=1");
    add_activation(calls, max_rows, width, groups, "rows=prefix_sums");
    add_activation(calls, max_rows, width, groups, "rows=prefix_sums row_weights=1");
    add_activation(calls, max_rows, width, groups, "rows=masked");
    add_grouped_gemms(calls, groups, max_rows, hidden, width);
    add_mega_moe(calls, &own);
    add_expert_layer(calls, &own, all_tokens);
}

/* Sets `shared` to a rank's share by --tp, and then to what it holds with all-to-all dispatch: all of them. */
static void add_shared_experts(model_calls *calls, mlp_products shared[2]) {
    const experts_config *experts = &calls->layer.mlp.experts;
    calls_begin(calls, "shared experts", MLP_NAMES "." SHARED_NAMES);
    shared[0] = add_dense_mlp(calls, experts->shared_width, calls->options.tp);
    shared[1] = calls->options.ep > 1 ? add_dense_mlp(calls, experts->shared_width, 1) : shared[0];
    if (experts->shared_gate) {
        calls_begin(calls, "shared experts' gate", NULL);
        calls_add_linear(calls, 1, calls->model->hidden);
    }
}

void add_mlp(model_calls *calls) {
    const mlp_config *mlp = &calls->layer.mlp;
    const int64_t hidden = calls->model->hidden;
    if (mlp->dense_width.value > 0) {
        calls_begin(calls, "dense MLP", MLP_NAMES);
        add_dense_mlp(calls, mlp->dense_width, calls->options.tp);
    }
    if (mlp->experts.count.value == 0)
        return;
    add_router(calls);
    mlp_products shared[2] = {0};
    if (mlp->experts.shared_width.value > 0)
        add_shared_experts(calls, shared);
    if (mlp->experts.hidden != hidden) {
        calls_begin(calls, "experts' latent projections", MLP_NAMES);
        calls_add_module(calls, "fc1_latent_proj|routed_expert_down_proj", mlp->experts.hidden, hidden);
        calls_add_module(calls, "fc2_latent_proj|routed_expert_up_proj", hidden, mlp->experts.hidden);
    }
    add_routed_experts(calls, shared);
}
