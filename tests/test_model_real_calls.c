/* What warm-up finds for a model serves the calls of dgjit.mega_moe_layer, dgjit.linear, dgjit.mlp and the plugins. */
#include "base/arith.h"
#include "fake_driver/fake_driver.h"
#include "runtime/runtime.h"
#include "support/command.h"
#include "support/models.h"
#include "support/packed_arguments.h"
#include "support/planning.h"
#include "support/scratch.h"

enum { RANKS = 2, HIDDEN = 5120, HEADS = 8, HEAD_DIM = 128, EXPERTS = 16, TOPK = 2, INTER = 256 };

#define MODEL                                                                                                          \
    "'hidden_size': 5120, 'num_attention_heads': 8, 'head_dim': 128, 'rms_norm_eps': 1e-6, 'num_experts': 16, "        \
    "'num_experts_per_tok': 2, 'moe_intermediate_size': 256, 'n_shared_experts': 2"
#define COMPRESSED(weights, inputs)                                                                                    \
    QUANTIZED("'quant_method': 'compressed-tensors', 'config_groups': {'a': {'targets': ['Linear'], "                  \
              "'weights': {" weights "}, 'input_activations': " inputs "}}")
#define INT4 COMPRESSED("'type': 'int', 'num_bits': 4, 'group_size': 128", "null")

typedef struct {
    const char *members;
    dg_weights_format routed, others;
    int32_t activation;
    uint32_t flags;
    bool biased; /* The routed experts. */
} model;

/* The calls go to the context if there is one, and are otherwise only planned. */
static dg_context *context;
static kernel_set warmed;

static void make_call(dg_function id, const void *args) {
    if (context) {
        assert_ok(runtime_call(context, op_find_function(id), args, NULL, NULL));
        return;
    }
    assert_ok(plan_call(id, args));
    assert_true(plan.step_count > 0);
    for (const plan_step *step = plan.steps; step < plan.steps + plan.step_count; step++)
        if (count_kernel(&warmed, &step->kernel) == 0)
            fail_test("%s needs %s", op_find_function(id)->name, step->kernel.name);
}

/* Each has an address of its own. */
static dg_tensor placed(dg_tensor tensor) {
    static uint64_t count;
    tensor.data = fake_memory(0, (1 + count++ % 64) << 24);
    return tensor;
}

#define ON_GPU(...) placed(TENSOR(__VA_ARGS__))

static dg_weights weights_on_gpu(dg_weights_format format, int64_t experts, int32_t n, int32_t k) {
    dg_weights weights = weights_of(format, experts, n, k);
    weights.data = placed(weights.data);
    return weights;
}

static dg_experts mlp_of(dg_weights_format format, int64_t experts, int32_t inter) {
    return (dg_experts){weights_on_gpu(format, experts, 2 * inter, HIDDEN),
                        weights_on_gpu(format, experts, HIDDEN, inter)};
}

static void run_mega_moe_layer(const model *of, int64_t tokens, int64_t max_tokens) {
    const dg_moe_shape shape = {RANKS, EXPERTS, (int32_t)max_tokens, TOPK, HIDDEN, 0, DG_BF16};
    void *const buffers[RANKS] = {fake_memory(0, 1ULL << 31), fake_memory(0, 1ULL << 32)};
    const dg_tensor x = ON_GPU(DG_BF16, tokens, HIDDEN), y = ON_GPU(DG_BF16, tokens, HIDDEN);
    const dg_tensor pool = ON_GPU(DG_BF16, RANKS * tokens, HIDDEN);
    const dg_moe_load_tokens_args load = {
        sizeof load, 0, shape, buffers[0], x, ON_GPU(DG_INT64, tokens, TOPK), ON_GPU(DG_FP32, tokens, TOPK)};
    const dg_linear_args shared = {.size = sizeof shared,
                                   .flags = (of->flags & ~DG_LAYER_WEIGHTS_ON_INPUT) | DG_LINEAR_ACTIVATED,
                                   .x = x,
                                   .linears = mlp_of(of->others, 0, 2 * INTER),
                                   .y = y,
                                   .activation = of->activation};
    const dg_moe_exchange_args exchange = {.size = sizeof exchange,
                                           .shape = shape,
                                           .buffers = buffers,
                                           .y = y,
                                           .shared = y,
                                           .most_tokens = (int32_t)tokens};
    dg_moe_layer_args layer = {.size = sizeof layer,
                               .flags = of->flags,
                               .x = pool,
                               .topk_idx = ON_GPU(DG_INT32, RANKS * tokens, TOPK),
                               .topk_weights = ON_GPU(DG_FP32, RANKS * tokens, TOPK),
                               .y = pool,
                               .routed = mlp_of(of->routed, EXPERTS / RANKS, INTER),
                               .expert_map = ON_GPU(DG_INT32, EXPERTS),
                               .activation = of->activation};
    if (of->biased) {
        layer.routed.l1_bias = ON_GPU(DG_BF16, EXPERTS / RANKS, 2L * INTER);
        layer.routed.l2_bias = ON_GPU(DG_BF16, EXPERTS / RANKS, HIDDEN);
    }
    make_call(DG_FN_MOE_LOAD_TOKENS, &load);
    make_call(DG_FN_LINEAR, &shared);
    make_call(DG_FN_MOE_DISPATCH, &exchange);
    make_call(DG_FN_MOE_LAYER, &layer);
    make_call(DG_FN_MOE_COMBINE, &exchange);
}

static void run_norm(int64_t rows, int64_t k) {
    const dg_rms_norm_args args = {.size = sizeof args,
                                   .input = ON_GPU(DG_BF16, rows, k),
                                   .weight = ON_GPU(DG_BF16, k),
                                   .normalized = ON_GPU(DG_BF16, rows, k),
                                   .epsilon = 1e-5F};
    make_call(DG_FN_RMS_NORM, &args);
}

/* No listed call has constant weights. */
static void run_with_constant_weights(const model *of, int64_t tokens) {
    const int32_t n = 3 * HEADS * HEAD_DIM / RANKS;
    const dg_tensor x = ON_GPU(DG_BF16, tokens, HIDDEN);
    const dg_linear_args linear = {.size = sizeof linear,
                                   .flags = DG_LINEAR_CONSTANT_WEIGHTS,
                                   .x = x,
                                   .linears = {weights_on_gpu(of->others, 0, n, HIDDEN)},
                                   .y = ON_GPU(DG_BF16, tokens, n)};
    const dg_moe_router_args router = {.size = sizeof router,
                                       .flags = DG_ROUTER_CONSTANT_WEIGHTS | DG_GATE_RENORMALIZE,
                                       .x = x,
                                       .router = ON_GPU(DG_BF16, EXPERTS, HIDDEN),
                                       .weights = ON_GPU(DG_FP32, tokens, TOPK),
                                       .ids = ON_GPU(DG_INT32, tokens, TOPK),
                                       .score = DG_SCORE_SOFTMAX,
                                       .routed_scaling_factor = 1,
                                       .logit_bias = of->biased ? ON_GPU(DG_BF16, EXPERTS) : (dg_tensor){0}};
    make_call(DG_FN_LINEAR, &linear);
    make_call(DG_FN_MOE_ROUTER, &router);
}

static void run_model(const model *of, int64_t max_tokens) {
    for (int64_t tokens = max_tokens; tokens > 0; tokens -= 1 + tokens / 4) {
        run_norm(tokens, HIDDEN);
        run_norm(tokens * HEADS / RANKS, HEAD_DIM);
        run_with_constant_weights(of, tokens);
        run_mega_moe_layer(of, tokens, max_tokens);
    }
}

static void after_warmup_they_compile_nothing(void **state) {
    (void)state;
    expect_dgjit(0, "warmup --model %s --tp 2 --ep 2 --max-tokens 3 --device h100",
                 scratch_file("config.json", json_of(MODEL INT4)));
    fake_reset();
    fake_driver.lean_kernels = true; /* A combine has up to 1024 threads. */
    assert_ok(
        dg_context_create(&(dg_context_options){sizeof(dg_context_options), .flags = DG_CONTEXT_NO_COMPILE}, &context));
    run_model(&(model){.routed = int4, .others = int4}, 3);
    assert_non_null(fake_recent_launch(0));
    dg_context_destroy(context);
}

static void every_format_and_row_count_has_its_kernels(void **state) {
    (void)state;
    const dg_weights_format nvfp4 = {.codes = DG_E2M1X2, .scales = DG_E4M3, .block = {1, 16}};
    const model models[] = {
        {MODEL, bf16, bf16},
        {MODEL INT4, int4, int4},
        {MODEL QUANTIZED("'quant_algo': 'NVFP4'"), nvfp4, nvfp4},
        {MODEL QUANTIZED("'quant_method': 'fbgemm_fp8'"), channels, channels},
        {MODEL QUANTIZED("'quant_method': 'fp8', 'activation_scheme': 'static'"), channels, channels},
        {MODEL ", 'moe_apply_router_weight_on_input': true" QUANTIZED(FP8_BLOCKS), fp8, fp8,
         .flags = DG_LAYER_WEIGHTS_ON_INPUT},
        {MODEL QUANTIZED(FP8_BLOCKS ", 'scale_fmt': 'ue8m0', 'ignored_layers': ['re:.*mlp.experts.*']"), bf16, fp8,
         .flags = DG_LAYER_POWER_OF_TWO_SCALES},
        {MODEL ", 'model_type': 'gpt_oss'" QUANTIZED("'quant_method': 'mxfp4'"), mxfp4, bf16, DG_EXPERT_SWIGLU_OAI,
         DG_LAYER_INTERLEAVED, .biased = true}};
    const model_options options = {RANKS, RANKS, 1000};
    const device_info device = h100();
    context = NULL;
    for (const model *of = models; of < models + COUNT_OF(models); of++) {
        manifest list = {0};
        text skipped = {0};
        assert_ok(derive_model(of->members, options, &list, &skipped));
        assert_string_equal(text_string(&skipped), "");
        for (const call_range *range = list.calls; range < list.calls + list.count; range++)
            assert_ok(kernel_set_add_call(&warmed, &range->call, range->min_rows, range->max_rows, &device));
        run_model(of, options.max_tokens);
        kernel_set_free(&warmed);
        manifest_free(&list);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(after_warmup_they_compile_nothing),
        scratch_test(every_format_and_row_count_has_its_kernels),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
