/* The calls of dense MLPs, and of expert layers in each way that engines run them. */
#include "base/arith.h"
#include "manifest/number.h"
#include "model/expert_layer.h"
#include "model/notes.h"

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

typedef struct {
    char text[64];
} real_key;

/* " name=value", or "" for the operator's default. */
static real_key key_unless(const char *name, double value, double usual) {
    real_key key = {""};
    text digits = {0};
    number_format_real(value, &digits);
    if (value != usual)
        snprintf(key.text, sizeof key.text, " %s=%s", name, text_string(&digits));
    text_free(&digits);
    return key;
}

static int64_t first_linear_width(const model_calls *calls, int64_t width) {
    return calls->layer.mlp.gated ? 2 * width : width;
}

static void add_activation(model_calls *calls, int64_t max_rows, int64_t width, int64_t groups, const char *keys) {
    if (calls->layer.mlp.swiglu)
        calls_add_quantizer(calls, max_rows, "swiglu_quantize inter=%" PRId64 " groups=%" PRId64 " %s%s", width, groups,
                            keys, key_unless("limit", calls->layer.mlp.swiglu_limit, 0).text);
}

/* Uses the first linear layer's weights, for a rank's `width`. Without a gate, its GEMM may apply the activation. */
static void use_first_linear(model_calls *calls, module_class kind, int64_t width) {
    static const char *const in_gemms[][2] = {{"relu", "relu"},           {"relu2", "relu2"},
                                              {"gelu", "gelu"},           {"gelu_new", "gelu_tanh"},
                                              {"gelu_fast", "gelu_tanh"}, {"gelu_pytorch_tanh", "gelu_tanh"}};
    const mlp_config *mlp = &calls->layer.mlp;
    calls_use(calls, kind, mlp->gated ? GATE " " UP : UNGATED_UP);
    calls_cut(calls, CUT_ALONG_N, width);
    for (int i = 0; i < COUNT_OF(in_gemms) && !mlp->gated; i++)
        if (is(mlp->activation, in_gemms[i][0]))
            calls->activation = in_gemms[i][1];
}

static void use_second_linear(model_calls *calls, module_class kind, int64_t width, int64_t ranks) {
    calls_use(calls, kind, calls->layer.mlp.gated ? DOWN : UNGATED_DOWN);
    if (ranks > 1)
        calls_cut(calls, CUT_ALONG_K, width);
}

static mlp_products add_dense_mlp(model_calls *calls, model_size whole_width, int64_t ranks) {
    const int64_t width = calls_split(calls, whole_width, ranks, "--tp");
    const mlp_config *mlp = &calls->layer.mlp;
    calls->biased = mlp->biased;
    use_first_linear(calls, MODULE_LINEAR, width);
    mlp_products used = {width, {calls->products}};
    calls_add_linear(calls, mlp->separate_gate_up ? width : first_linear_width(calls, width), calls->model->hidden);
    use_second_linear(calls, MODULE_LINEAR, width, ranks);
    add_activation(calls, calls->options.max_tokens, width, 1, "");
    calls_add_linear(calls, calls->model->hidden, width);
    used.linears[1] = calls->products;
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
    /* A shared expert like the others may run as one more of them. */
    if (experts->shared_count == 1 && experts->shared_width.value == experts->width.value)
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

static void add_token_loads(model_calls *calls, const char *weights) {
    const experts_config *experts = &calls->layer.mlp.experts;
    for (const char *const *ids = KEYS("int64", "int32"); *ids && !calls->part_noted; ids++)
        calls_add(calls, "moe_load_tokens topk=%" PRId64 " hidden=%" PRId64 " weights=%s ids=%s type=%s", experts->topk,
                  experts->hidden, weights, *ids, calls_plain_type(calls));
}

/* The weights that Mega MoE takes. Its operators judge the sizes. */
static const struct {
    const operand_format *weights;
    const char *variants[3]; /* An operator, and its keys for the weights. */
    const char *tokens;      /* What moe_load_tokens calls the weights. */
} mega_moe_formats[] = {{&fp8_block_weights, {"moe_fp8"}, "fp8"},
                        {&mxfp4_weights, {"moe_fp4 weights=packed", "moe_fp4 weights=checkpoint"}, "fp4"}};

/* Notes each thing that the experts compute and Mega MoE does not. */
static bool mega_moe_computes_layer(model_calls *calls) {
    const mlp_config *mlp = &calls->layer.mlp;
    if (!mlp->swiglu)
        notes_add(calls->skipped, calls->part, "the activation is '%.32s', and it has only SwiGLU", mlp->activation);
    if (mlp->experts.biased)
        notes_add(calls->skipped, calls->part, "the experts have biases, which it does not add");
    if (mlp->experts.weighs_input)
        notes_add(calls->skipped, calls->part, "the router's weight multiplies the input, where it cannot apply it");
    return mlp->swiglu && !mlp->experts.biased && !mlp->experts.weighs_input;
}

/* The whole layer in one call. A rank that brings no tokens needs no further kernel. */
static void add_mega_moe(model_calls *calls, scheme_set schemes, int64_t slots, int64_t width) {
    const experts_config *experts = &calls->layer.mlp.experts;
    calls_begin(calls, "experts as Mega MoE", NULL);
    const bool computes = mega_moe_computes_layer(calls);
    for (int i = 0; i < calls->weights->scheme_count; i++) {
        const weight_scheme *scheme = &calls->weights->schemes[i];
        if (!(schemes >> i & 1))
            continue;
        int at = 0;
        while (at < COUNT_OF(mega_moe_formats) && !same_format(mega_moe_formats[at].weights, &scheme->stored))
            at++;
        if (at == COUNT_OF(mega_moe_formats))
            notes_add(calls->skipped, calls->part, "weights are %s, which it does not take", scheme->name);
        if (at == COUNT_OF(mega_moe_formats) || !computes)
            continue;
        for (const char *const *variant = mega_moe_formats[at].variants; *variant; variant++)
            calls_add(calls,
                      "%s experts=%" PRId64 " topk=%" PRId64 " hidden=%" PRId64 " inter=%" PRId64 " ranks=%" PRId64
                      " out=%s%s",
                      *variant, slots, experts->topk, experts->hidden, width, calls->options.ep,
                      calls_plain_type(calls), key_unless("limit", calls->layer.mlp.swiglu_limit, 0).text);
        add_token_loads(calls, mega_moe_formats[at].tokens);
    }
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

static void add_routed_experts(model_calls *calls, const mlp_products *shared) {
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

    use_first_linear(calls, MODULE_EXPERTS, width);
    const scheme_set first_schemes = calls->schemes;
    mlp_products routed = {width, {calls->products}};
    add_grouped_gemms(calls, groups, max_rows, first_linear_width(calls, width), hidden);
    use_second_linear(calls, MODULE_EXPERTS, width, slices);
    routed.linears[1] = calls->products;
    /* Some engines apply the router's weights here, and some as they combine the experts' results. */
    add_activation(calls, max_rows, width, 1, "");
    add_activation(calls, max_rows, width, 1, "row_weights=1");
    add_activation(calls, max_rows, width, groups, "rows=prefix_sums");
    add_activation(calls, max_rows, width, groups, "rows=prefix_sums row_weights=1");
    add_activation(calls, max_rows, width, groups, "rows=masked");
    add_grouped_gemms(calls, groups, max_rows, hidden, width);
    if (first_schemes & calls->schemes)
        add_mega_moe(calls, first_schemes & calls->schemes, slots, width);
    else
        notes_add(calls->skipped, "experts as Mega MoE", "the two linear layers have different formats");
    add_expert_layer(calls, &routed, shared, slots, all_tokens);
}

static mlp_products add_shared_experts(model_calls *calls) {
    const experts_config *experts = &calls->layer.mlp.experts;
    calls_begin(calls, "shared experts", MLP_NAMES "." SHARED_NAMES);
    const mlp_products split = add_dense_mlp(calls, experts->shared_width, calls->options.tp);
    if (calls->options.ep > 1) /* With all-to-all dispatch, each rank holds them whole. */
        add_dense_mlp(calls, experts->shared_width, 1);
    if (experts->shared_gate) {
        calls_begin(calls, "shared experts' gate", NULL);
        calls_add_linear(calls, 1, calls->model->hidden);
    }
    return split;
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
    const mlp_products shared = mlp->experts.shared_width.value > 0 ? add_shared_experts(calls) : (mlp_products){0};
    if (mlp->experts.hidden != hidden) {
        calls_begin(calls, "experts' latent projections", MLP_NAMES);
        calls_add_module(calls, "fc1_latent_proj|routed_expert_down_proj", mlp->experts.hidden, hidden);
        calls_add_module(calls, "fc2_latent_proj|routed_expert_up_proj", hidden, mlp->experts.hidden);
    }
    add_routed_experts(calls, &shared);
}
