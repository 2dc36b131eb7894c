/* Mega MoE on one rank. */
#include "gpu/support/moe_test.h"
#include "harness/configs.h"
#include "harness/token/mirror.h"
#include "harness/token/reference.h"
#include "runtime/runtime.h"

#include <stdio.h>

static char fp8[] = "moe_fp8", fp4[] = "moe_fp4";

static void widths_match_the_reference(void **state) {
    static const int widths[][2] = {{768, 1408}, {1408, 3072}, {3072, 768}};
    for (int i = 0; i < COUNT_OF(widths); i++) {
        moe_layer layer;
        make_layer(&layer, "%s tokens=%d experts=8 topk=3 hidden=%d inter=%d fast_math=%d%s", (char *)*state,
                   37 + 300 * i, widths[i][0], widths[i][1], i % 2, i == 1 ? " limit=0.75" : "");
        run_on_one_rank(&layer);
        moe_layer_reroute(&layer, ROUTING_ONE_EXPERT);
        run_on_one_rank(&layer);
    }
}

/* Those of gpt-oss and Qwen3 under tensor parallelism, and the least. Poison lies past each row and its scales. */
static void widths_may_end_inside_a_block(void **state) {
    static const struct {
        int tokens, hidden, inter;
    } layers[] = {{9, 2880, 2880}, {40, 2880, 1440}, {100, 2880, 720}, {700, 2880, 360},
                  {20, 2880, 320}, {200, 2880, 192}, {60, 2880, 96},   {900, 96, 40}};
    for (int i = 0; i < COUNT_OF(layers); i++) {
        moe_layer layer;
        make_layer(&layer, "%s tokens=%d experts=4 topk=2 hidden=%d inter=%d%s", (char *)*state, layers[i].tokens,
                   layers[i].hidden, layers[i].inter, *state == fp4 && i == 2 ? " weights=checkpoint" : "");
        run_on_one_rank(&layer);
    }
}

static void extreme_counts_of_experts_and_slots(void **state) {
    (void)state;
    assert_call_right("moe_fp8 tokens=50 experts=1024 topk=32 hidden=128 inter=128", NULL);
    assert_call_right("moe_fp4 tokens=384 experts=1 topk=11 hidden=8320 inter=256 weights=checkpoint", NULL);
}

/* `expected_tokens` brings up the tiles of every batch size for the same tokens. */
static void assert_configs_agree(const char *name, const char *fields) {
    gpu_rig *gpu = test_gpu();
    moe_layer layer;
    make_layer(&layer, "%s tokens=1100 experts=6 topk=2 %s", name, fields);
    rank_team team;
    team_create(&team, &layer, 1, &layer.tokens);
    dg_mega_moe_args *args = &team.args[0];
    assert_ok(dg_prepare(gpu_context(gpu), DG_FN_MEGA_MOE, args, 1, layer.tokens));
    const void *expected = run_on_one_rank(&layer);
    for (args->expected_tokens = 16; args->expected_tokens <= layer.tokens; args->expected_tokens *= 2) {
        op_call call;
        config_list list;
        assert_ok(op_describe(&mega_moe_function, args, true, &call));
        assert_ok(configs_select(&call, gpu_device(gpu), (config_request){.sweep = true}, &list));
        assert_true(list.count > 0);
        for (int i = 0; i < list.count; i++) {
            text config = {0};
            op_format_config(call.op, &list.choices[i].config, &config);
            test_announce("%s", text_string(&config));
            team_load(&team);
            assert_ok(
                runtime_call(gpu_context(gpu), &mega_moe_function, args, &team.queues[0], &list.choices[i].config));
            assert_true(is_ok(team_check(&team, 0, NULL)));
            if (gpu_count_different_bytes(gpu, team.y, expected, y_bytes(&layer, layer.tokens)) != 0)
                fail_test("other bits with %s", text_string(&config));
            assert_team_right(&team, expected);
            text_free(&config);
        }
        configs_free(&list);
    }

    static const int batches[][2] = {{1, 0}, {77, 1}, {600, 2}, {1100, 7}};
    for (int i = 0; i < COUNT_OF(batches); i++) {
        test_announce("%d tokens on %d SMs", batches[i][0], batches[i][1]);
        team_create(&team, &layer, 1, (int64_t[]){batches[i][0]});
        team.queues[0].sm_budget = batches[i][1];
        team_run(&team);
        assert_same_bytes(team.y, expected, y_bytes(&layer, batches[i][0]));
        assert_same_bytes(team.y + y_bytes(&layer, batches[i][0]), NULL, y_bytes(&layer, layer.tokens - batches[i][0]));
    }
}

static void every_config_gives_the_same_bits(void **state) {
    assert_configs_agree(*state, "hidden=1408 inter=640");
    assert_configs_agree(*state, "hidden=416 inter=168");
}

/* The widest tiles have 256 rows, and so reach past the last of these. */
static void every_config_reads_deep_gemms_order(void **state) {
    assert_configs_agree(*state, "hidden=1408 inter=640 deep_gemm_order=1");
    moe_layer layer;
    make_layer(&layer, "%s tokens=60 experts=3 topk=2 hidden=128 inter=128 deep_gemm_order=1%s", (char *)*state,
               *state == fp4 ? " weights=checkpoint" : "");
    run_on_one_rank(&layer);
}

/* The pool in use and the slots both pass 2^32 bytes. */
static void the_last_of_very_many_tokens_are_right(void **state) {
    enum { LAST = 637 };
    (void)state;
    moe_layer layer;
    make_layer(&layer, "moe_fp8 tokens=480000 experts=8 topk=3 hidden=3072 inter=768");
    moe_layer_reroute(&layer, ROUTING_DISTINCT);
    rank_team all, few;
    team_create(&all, &layer, 1, &layer.tokens);
    team_run(&all);
    moe_layer tail = layer;
    tail.tokens = LAST;
    team_create(&few, &tail, 1, &tail.tokens);
    few.first_token[0] = layer.tokens - LAST;
    team_run(&few);
    assert_same_bytes(all.y + y_bytes(&layer, layer.tokens - LAST), few.y, y_bytes(&layer, LAST));
    assert_int_equal(gpu_count_damaged_guards(test_gpu()), 0);
}

/* As between the exchanges of a deployment on several nodes. */
static void assert_local_layers_sum_to_the_whole(const char *name, const char *sizes, int nodes) {
    gpu_rig *gpu = test_gpu();
    moe_layer layer;
    make_layer(&layer, "%s tokens=90 %s", name, sizes);
    const size_t count = y_bytes(&layer, layer.tokens) / 2;
    float *sum = gpu_alloc_host(gpu, count * sizeof(float));
    uint16_t *part = gpu_alloc_host(gpu, 2 * count), *y = gpu_alloc(gpu, 2 * count);
    moe_shape local = layer.problem.shape;
    local.experts /= nodes;
    void *buffer = moe_alloc_buffer(gpu, &local);
    moe_layer_load(&layer, &local, buffer, 0, layer.tokens);
    for (int node = 0; node < nodes; node++) {
        dg_mega_moe_args args = moe_layer_arguments(&layer, &local, node * local.experts, 0);
        args.buffers = &buffer;
        args.y = PACKED_TENSOR(y, DG_BF16, layer.tokens, local.hidden);
        assert_ok(dg_mega_moe(gpu_context(gpu), &args, &(dg_queue){sizeof(dg_queue), 0, gpu_stream(gpu)}));
        gpu_download(gpu, part, y, 2 * count);
        for (size_t i = 0; i < count; i++)
            sum[i] += reference_decode(DG_BF16, part[i]);
    }
    trial_verdict verdict = {0};
    moe_layer_judge_values(&layer, sum, &verdict);
    if (verdict.wrong)
        fail_test("%s", verdict.reason);
}

static void local_layers_sum_to_the_whole(void **state) {
    assert_local_layers_sum_to_the_whole(*state, "experts=16 topk=6 hidden=768 inter=768", 4);
}

/* 256 experts and 32 redundant ones, of which each GPU has 4 or 2. */
static void redundant_experts_on_72_or_144_ranks(void **state) {
    for (int ranks = 72; ranks <= 144; ranks *= 2) {
        assert_local_layers_sum_to_the_whole(*state, "experts=288 topk=8 hidden=256 inter=256", ranks);
        for (int masked = 0; masked < 2; masked++) {
            char call[100];
            snprintf(call, sizeof call, "%s_%s groups=%d rows=20 n=512 k=256", *state == fp4 ? "fp4" : "fp8",
                     masked ? "masked" : "contiguous", 288 / ranks);
            assert_call_right(call, NULL);
        }
    }
}

static void a_poisoned_token_spoils_only_itself(void **state) {
    gpu_rig *gpu = test_gpu();
    moe_layer layer;
    make_layer(&layer, "%s tokens=37 experts=8 topk=3 hidden=768 inter=1408", (char *)*state);
    const char *expected = run_on_one_rank(&layer);
    gpu_set_bytes(gpu, layer.x, POISON_BYTE, (size_t)layer.problem.shape.hidden);
    rank_team team;
    team_create(&team, &layer, 1, &layer.tokens);
    team_run(&team);
    uint16_t first = 0;
    gpu_download(gpu, &first, team.y, sizeof first);
    assert_true((first & 0x7FFF) > 0x7F80);
    assert_same_bytes(team.y + y_bytes(&layer, 1), expected + y_bytes(&layer, 1), y_bytes(&layer, layer.tokens - 1));
}

/* With one slot, the sum is that slot's BF16 value, so the two types of y differ by just one rounding. */
static void fp16_results(void **state) {
    gpu_rig *gpu = test_gpu();
    moe_layer layer;
    make_layer(&layer, "%s tokens=37 experts=8 topk=3 hidden=768 inter=1408 out=fp16", (char *)*state);
    run_on_one_rank(&layer);

    make_layer(&layer, "%s tokens=200 experts=8 topk=1 hidden=768 inter=128", (char *)*state);
    moe_layer_reroute(&layer, ROUTING_DISTINCT);
    const size_t bytes = y_bytes(&layer, layer.tokens);
    uint16_t *bf16 = gpu_alloc_host(gpu, bytes), *fp16 = gpu_alloc_host(gpu, bytes);
    gpu_download(gpu, bf16, run_on_one_rank(&layer), bytes);
    layer.problem.output_type = DG_FP16;
    gpu_download(gpu, fp16, run_on_one_rank(&layer), bytes);
    for (size_t i = 0; i < bytes / 2; i++)
        assert_int_equal(fp16[i], reference_encode(DG_FP16, reference_decode(DG_BF16, bf16[i])));
}

static void the_debug_variable_clears_the_buffer(void **state) {
    (void)state;
    gpu_rig *gpu = test_gpu();
    moe_layer layer;
    make_layer(&layer, "moe_fp8 tokens=37 experts=8 topk=3 hidden=768 inter=1408");
    const void *expected = run_on_one_rank(&layer);
    dg_context *context = NULL;
    setenv("DG_COMM_KERNEL_DEBUG", "1", 1);
    assert_ok(dg_context_create(NULL, &context));
    unsetenv("DG_COMM_KERNEL_DEBUG");
    rank_team team;
    team_create(&team, &layer, 1, &layer.tokens);
    const MoeLayout layout = moe_lay_out(&team.shape);
    void *zeros = gpu_alloc(gpu, (size_t)layout.end);
    gpu_set_bytes(gpu, zeros, 0, (size_t)layout.end);
    for (int call = 0; call < 2; call++) {
        team_load(&team);
        assert_ok(dg_mega_moe(context, &team.args[0], &team.queues[0]));
        assert_ok(team_check(&team, 0, NULL));
        assert_team_right(&team, expected);
        assert_same_bytes((char *)team.buffers[0] + layout.sent, zeros, (size_t)(layout.end - layout.sent));
    }
    dg_context_destroy(context);
}

static void loading_tokens_writes_exact_bytes(void **state) {
    (void)state;
    const trial_options with_gaps = {.variation = &(token_variation){.gap = 1}};
    assert_call_right("moe_load_tokens tokens=133 topk=6 hidden=1408 weights=fp4", &with_gaps);
    assert_call_right("moe_load_tokens tokens=7 topk=32 hidden=128 weights=fp8 type=fp16 ids=int32", &with_gaps);
    assert_call_right("moe_load_tokens tokens=384 topk=1 hidden=768 weights=fp8 type=fp32", NULL);
    assert_call_right("moe_load_tokens tokens=9 topk=4 hidden=2880 weights=fp4", &with_gaps);
    assert_call_right("moe_load_tokens tokens=33 topk=32 hidden=160 weights=fp8", NULL);
}

#define for_both(test)                                                                                                 \
    {#test "_fp8", test, NULL, NULL, fp8}, {                                                                           \
#test "_fp4", test, NULL, NULL, fp4                                                                            \
    }

static const struct CMUnitTest tests[] = {for_both(widths_match_the_reference),
                                          for_both(widths_may_end_inside_a_block),
                                          cmocka_unit_test(extreme_counts_of_experts_and_slots),
                                          for_both(every_config_gives_the_same_bits),
                                          for_both(every_config_reads_deep_gemms_order),
                                          cmocka_unit_test(the_last_of_very_many_tokens_are_right),
                                          for_both(local_layers_sum_to_the_whole),
                                          for_both(redundant_experts_on_72_or_144_ranks),
                                          for_both(a_poisoned_token_spoils_only_itself),
                                          for_both(fp16_results),
                                          cmocka_unit_test(the_debug_variable_clears_the_buffer),
                                          cmocka_unit_test(loading_tokens_writes_exact_bytes)};

GPU_TEST_MAIN(tests)
