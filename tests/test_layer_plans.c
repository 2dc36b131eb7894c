/* The plans of moe_layer: their launches, workspace, kernels and configs. */
#include "base/arith.h"
#include "fake_driver/fake_driver.h"
#include "harness/workload.h"
#include "ops/layer/linears.h"
#include "ops/layer/steps.h"
#include "ops/weights/layout.h"
#include "support/planning.h"
#include "support/scratch.h"
#include "support/test.h"

#include <string.h>

static op_plan plan;

static const char *const layers[] = {
    "weights=fp8 experts=256 topk=8 hidden=7168 inter=2048 shared_inter=2048",
    "weights=mxfp4 experts=48 mapped_experts=384 topk=6 hidden=7168 inter=3072 shared_inter=3072 shared_weights=fp8",
    "weights=mxfp4 acts=16_bit experts=128 topk=4 hidden=2880 inter=360 bias=bf16",
    "weights=int4 packing=both experts=160 topk=10 hidden=5120 inter=1536 shared_inter=1536",
    "weights=e4m3_channel experts=16 topk=1 hidden=5120 inter=8192 weights_on_input=1",
    "weights=16_bit experts=1000 topk=22 hidden=64 inter=24 gating=none"};

static op_call layer_call(const char *layer, int64_t tokens) {
    return parsed_call(scratch_format("moe_layer tokens=%lld %s", (long long)tokens, layer));
}

static void make_plan(const op_call *call, const device_info *device) {
    assert_ok(op_make_plan(call, device, NULL, NULL, &plan));
}

static void few_tokens_are_routed_as_they_are_gathered(void **state) {
    (void)state;
    const device_info device = h100();
    for (int tokens = 256; tokens <= 257; tokens++) {
        const op_call call = layer_call("weights=fp8 experts=256 topk=8 hidden=7168 inter=256", tokens);
        make_plan(&call, &device);
        assert_int_equal(plan.step_count, tokens == 256 ? 5 : 7);
        assert_string_equal(plan.steps[0].kernel.name, tokens == 256 ? "dg_layer_gather" : "dg_layer_count");
    }
}

static void the_workspace_stays_under_1_gib(void **state) {
    (void)state;
    const device_info device = h100();
    for (int i = 0; i < COUNT_OF(layers); i++)
        for (int64_t tokens = 1; tokens < 3000000; tokens += tokens / 3 + 1) {
            const op_call call = layer_call(layers[i], tokens);
            const layer_chunks chunks = layer_chunks_of(as_layer(&call.problem));
            make_plan(&call, &device);
            assert_true(plan.workspace_bytes < 1 << 30);
            assert_int_equal(plan.passes, ceil_div(tokens, chunks.tokens));
        }
}

static void warm_up_finds_every_kernel(void **state) {
    (void)state;
    for (int i = 0; i < COUNT_OF(layers); i++)
        for (int64_t tokens = 1; tokens < 70000; tokens += tokens / 4 + 1) {
            device_info device = h100();
            const op_call call = layer_call(layers[i], tokens);
            kernel_set set = {0};
            assert_ok(kernel_set_add_call(&set, &call, power_of_two_from(tokens), power_of_two_from(tokens), &device));
            for (int variant = 0; variant < 3; variant++) {
                device.batch_invariant = variant == 1;
                device.sm_budget = variant == 2 ? 7 : device.sm_count;
                make_plan(&call, &device);
                for (int step = 0; step < plan.step_count; step++)
                    if (count_kernel(&set, &plan.steps[step].kernel) != 1)
                        fail_test("%s with %d tokens: warm-up lacks %s", layers[i], (int)tokens,
                                  plan.steps[step].kernel.name);
            }
            kernel_set_free(&set);
        }
}

static void a_config_chooses_each_tile(void **state) {
    (void)state;
    const device_info device = h100();
    const op_call call = layer_call("weights=fp8 experts=256 topk=8 hidden=7168 inter=2048", 4096);
    config_filter filter;
    config_candidate found;
    const struct {
        const char *values, *kernel;
        int step;
    } cases[] = {{"l1_tile_m=128 l1_tile_n=128 l1_gathers=0", "dg_fp8_grouped_128x128", 3},
                 {"l1_tile_m=128 l1_tile_n=192 l1_gathers=1", "dg_fp8_gathering_128x192", 3},
                 {"l2_tile_m=128 l2_tile_n=128", "dg_fp8_grouped_128x128", 5}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        assert_ok(config_filter_parse(call.op, cases[i].values, &filter));
        assert_ok(config_require(&call, &device, &filter, &found));
        assert_ok(op_make_plan(&call, &device, &found.config, NULL, &plan));
        assert_string_equal(plan.steps[cases[i].step].kernel.name, cases[i].kernel);
    }
}

static void the_second_linear_fits_where_the_first_was(void **state) {
    (void)state;
    const device_info device = h100();
    const op_call call = layer_call("weights=fp8 experts=256 topk=8 hidden=7168 inter=256", 16);
    make_plan(&call, &device);
    assert_true(((const activate_params *)plan.steps[2].params)->next_starts_early);
}

static void the_gather_prefetches_only_within_a_matrix(void **state) {
    (void)state;
    device_info device = h100();
    device.batch_invariant = true; /* So that it is the chain. */
    for (int i = 0; i < COUNT_OF(layers); i++)
        for (int tokens = 1; tokens <= 128; tokens += tokens / 2 + 1) {
            const op_call call = layer_call(layers[i], tokens);
            make_plan(&call, &device);
            const gather_params *params = (const gather_params *)plan.steps[0].params;
            assert_in_range((uint64_t)params->parts * params->part_bytes, 1, params->expert_bytes);
            assert_int_equal(params->part_bytes % 16, 0);
        }
}

static void the_shared_experts_are_prefetched_only_within_their_matrices(void **state) {
    (void)state;
    for (int inter = 16; inter <= 4096; inter *= 4) {
        const op_call call =
            layer_call(scratch_format("weights=fp8 experts=8 topk=2 hidden=1160 inter=64 shared_inter=%d", inter), 1);
        for (int blocks = 1; blocks <= 5000; blocks += blocks / 2 + 1) {
            const shared_prefetch prefetch = layer_shared_prefetch(as_layer(&call.problem), blocks);
            assert_true(prefetch.part_bytes[0] > 0 || blocks > inter * 100);
            for (int i = 0; i < COUNT_OF(prefetch.part_bytes); i++) {
                const dg_weights_format format = layer_format_of(as_layer(&call.problem), LINEAR_SHARED_1 + i);
                assert_true((int64_t)prefetch.part_bytes[i] * blocks <= weights_layout_of(&format).bytes);
                assert_int_equal(prefetch.part_bytes[i] % 16, 0);
            }
        }
    }
}

static void direct_blocks_that_can_have_an_sm_each_do(void **state) {
    (void)state;
    const device_info device = h100();
    static const struct {
        const char *weights;
        int tokens;
        bool overlaps; /* The layer is so brief that its linears share SMs. */
    } cases[] = {{"fp8", 1, false}, {"fp8", 2, false}, {"int4", 1, true}, {"int4", 2, false}, {"int4", 4, false}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const op_call call = layer_call(
            scratch_format("weights=%s experts=256 topk=8 hidden=7168 inter=256 shared_inter=256", cases[i].weights),
            cases[i].tokens);
        make_plan(&call, &device);
        assert_int_equal(plan.step_count, 2);
        const plan_step *first = &plan.steps[0], *second = &plan.steps[1];
        assert_in_range(first->grid[0] * first->grid[1], device.sm_count / 2, device.sm_count);
        assert_true(second->shared_bytes >= device_shared_room(&device, 2));
        assert_int_equal(first->shared_bytes < device_shared_room(&device, 2), cases[i].overlaps);
    }
}

/* Either would put x behind a ring of weights. */
static void a_converting_gemm_neither_fences_nor_hurries_its_constant_weights(void **state) {
    (void)state;
    const device_info device = h100();
    typedef struct {
        TmaParams b;
        converting_params a;
        StoreParams epilogue;
        PipelineParams pipeline;
    } first_params;
    for (int constant = 0; constant < 2; constant++) {
        const op_call call = parsed_call(scratch_format("linear weights=fp8 m=1 n=2112 k=7168 constant=%d", constant));
        make_plan(&call, &device);
        assert_int_equal(plan.step_count, 1);
        PipelineParams pipeline;
        memcpy(&pipeline, plan.steps[0].params + offsetof(first_params, pipeline), sizeof pipeline);
        assert_int_equal(pipeline.cluster_n * pipeline.cluster_m * pipeline.split, max64(plan.steps[0].cluster, 1));
        assert_false(pipeline.b_is_settled);
        assert_int_equal(pipeline.b_is_constant, constant);
        assert_int_equal(pipeline.b_delay > 0, constant);
    }
}

static void constant_weights_change_only_the_length_of_the_ring(void **state) {
    (void)state;
    const device_info device = h100();
    int longer = 0;
    for (int m = 1; m <= 64; m *= 2)
        for (int n = 64; n <= 20000; n += n / 2) {
            const char *const linear = scratch_format("linear weights=fp8 m=%d n=%d k=7168", m, n);
            const op_call usual = parsed_call(linear), constant = parsed_call(scratch_format("%s constant=1", linear));
            make_plan(&usual, &device);
            const plan_step before = plan.steps[plan.step_count - 1];
            make_plan(&constant, &device);
            const plan_step *after = &plan.steps[plan.step_count - 1];
            assert_int_equal(after->grid[0], before.grid[0]);
            assert_int_equal(after->cluster, before.cluster);
            /* Blocks that share an SM still can. */
            const int64_t resident = ceil_div(after->grid[0], device.sm_count);
            assert_true(after->shared_bytes <= device_shared_room(&device, (int)resident));
            longer += after->shared_bytes > before.shared_bytes + (16 << 10);
        }
    assert_true(longer > 0);
}

static void gemms_expect_the_rows_of_a_local_expert(void **state) {
    (void)state;
    const op_call call = layer_call(layers[1], 1024);
    op_call gemm;
    assert_ok(layer_gemm(as_layer(&call.problem), LINEAR_2, 1024, &gemm));
    assert_int_equal(as_gemm(&gemm.problem)->group_rows, 1024 * 6 / 384);
    assert_int_equal(as_gemm(&gemm.problem)->m, 1024 * 6);
    assert_true(as_gemm(&gemm.problem)->trusts_rows);
}

/* The GEMMs are told of a K that includes the padding, which must not move any part of the weights. */
static void any_size_takes_five_launches(void **state) {
    (void)state;
    static const char *const formats[] = {
        "16_bit", "fp8",  "fp8 acts=16_bit",      "mxfp8",       "mxfp4", "mxfp4 acts=16_bit",
        "nvfp4",  "int4", "int4 acts=e4m3_token", "e4m3_channel"};
    device_info device = h100();
    device.batch_invariant = true; /* So that it is the chain. */
    for (int i = 0; i < COUNT_OF(formats); i++)
        for (int k = 1; k <= 270; k++) {
            const op_call call =
                layer_call(scratch_format("experts=3 topk=2 hidden=%d inter=%d weights=%s", 271 - k, k, formats[i]), 3);
            const dg_weights_format format = layer_format_of(as_layer(&call.problem), LINEAR_2);
            const weights_layout layout = weights_layout_of(&format);
            op_call gemm;
            make_plan(&call, &device);
            assert_int_equal(plan.step_count, 5);
            assert_ok(layer_gemm(as_layer(&call.problem), LINEAR_2, 3, &gemm));
            assert_int_equal(as_gemm(&gemm.problem)->b.batch * (format.scales ? 1 : 2), layout.bytes);
            assert_int_equal(as_gemm(&gemm.problem)->b.outer * (format.scales ? 1 : 2), layout.row_bytes);
        }
}

/* The longest plan, on the recording driver. */
static void each_pass_launches_every_step(void **state) {
    (void)state;
    enum { TOKENS = 32768 };
    const device_info device = h100();
    const op_call call = layer_call(layers[3], TOKENS);
    const layer_problem *layer = as_layer(&call.problem);
    make_plan(&call, &device);
    assert_int_equal(plan.step_count, PLAN_MAX_STEPS);
    assert_true(plan.passes > 1);

    dg_moe_layer_args args = {.size = sizeof args,
                              .x = PACKED_TENSOR(fake_memory(0, 0), DG_BF16, TOKENS, layer->hidden),
                              .topk_idx = PACKED_TENSOR(fake_memory(0, 256), DG_INT32, TOKENS, layer->topk),
                              .topk_weights = PACKED_TENSOR(fake_memory(0, 512), DG_FP32, TOKENS, layer->topk),
                              .y = PACKED_TENSOR(fake_memory(0, 768), DG_BF16, TOKENS, layer->hidden)};
    dg_weights *const weights[] = {&args.routed.l1, &args.routed.l2, &args.shared.l1, &args.shared.l2};
    for (int linear = 0; linear < LAYER_LINEARS; linear++) {
        const dg_weights_format format = layer_format_of(layer, linear);
        const int64_t bytes = weights_layout_of(&format).bytes;
        *weights[linear] =
            (dg_weights){linear < LINEAR_SHARED_1 ? PACKED_TENSOR(fake_memory(0, 1024), DG_UINT8, layer->experts, bytes)
                                                  : PACKED_TENSOR(fake_memory(0, 1024), DG_UINT8, bytes),
                         format};
    }
    dg_context *context = NULL;
    fake_reset();
    fake_driver.lean_kernels = true;
    fake_driver.param_bytes[0] = sizeof(token_chunk);
    assert_ok(dg_context_create(NULL, &context));
    assert_ok(dg_moe_layer(context, &args, NULL));
    assert_int_equal(fake_driver.launches, plan.passes * plan.step_count);
    token_chunk last; /* The parameters of the last step begin with it. */
    memcpy(&last, fake_recent_launch(0)->params, sizeof last);
    assert_int_equal(last.pass, plan.passes - 1);
    assert_true(last.pass * last.size < TOKENS && (last.pass + 1) * last.size >= TOKENS);
    dg_context_destroy(context);
}

int main(void) {
    const struct CMUnitTest tests[] = {scratch_test(few_tokens_are_routed_as_they_are_gathered),
                                       scratch_test(the_workspace_stays_under_1_gib),
                                       scratch_test(warm_up_finds_every_kernel),
                                       scratch_test(a_config_chooses_each_tile),
                                       scratch_test(the_second_linear_fits_where_the_first_was),
                                       scratch_test(the_gather_prefetches_only_within_a_matrix),
                                       scratch_test(the_shared_experts_are_prefetched_only_within_their_matrices),
                                       scratch_test(direct_blocks_that_can_have_an_sm_each_do),
                                       scratch_test(a_converting_gemm_neither_fences_nor_hurries_its_constant_weights),
                                       scratch_test(constant_weights_change_only_the_length_of_the_ring),
                                       scratch_test(gemms_expect_the_rows_of_a_local_expert),
                                       scratch_test(any_size_takes_five_launches),
                                       scratch_test(each_pass_launches_every_step)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
