/* dg_moe_layer and dg_linear against the harness's float64 reference, and against itself. */
#include "gpu/support/gpu_test.h"

#include "harness/configs.h"
#include "harness/graph.h"
#include "harness/layer/state.h"
#include "ops/layer/workspace.h"

#include <stdio.h>

#define SMALL " tokens=19 experts=5 topk=4 hidden=384 inter=256"

static layer_trial *create(op_trial *trial, const char *keys, layer_variation variation) {
    char call[400];
    snprintf(call, sizeof call, "moe_layer %s", keys);
    test_announce("%s", call);
    assert_ok(trial_create_from_text(test_gpu(), call, &(trial_options){.variation = &variation}, trial));
    return trial->state;
}

static void assert_all_right(const char *const *calls, int count, layer_variation variation) {
    int wrong = 0;
    for (int i = 0; i < count; i++) {
        op_trial trial;
        create(&trial, calls[i], variation);
        wrong += !is_ok(trial_launch(&trial, 0, NULL)) || !outputs_are_right(&trial);
    }
    assert_int_equal(wrong, 0);
}

static bool is_right_with(op_trial *trial, const op_config *config) {
    trial_verdict verdict;
    text name = {0};
    assert_ok(trial_check(trial, config, &verdict));
    op_format_config(trial->call.op, config, &name);
    const bool right =
        is_ok(verdict.wrong ? FAIL(DG_CUDA_FAILED, "%s: %s", text_string(&name), verdict.reason) : DG_OK);
    text_free(&name);
    return right;
}

/* Runs the `most` cheapest configs that have the values, or all if that is 0, and returns how many were wrong. */
static int count_wrong(op_trial *trial, const char *values, int most) {
    config_list list;
    int wrong = 0;
    assert_ok(configs_select(&trial->call, gpu_device(trial->gpu),
                             (config_request){.sweep = true, .values = values, .most = most}, &list));
    assert_true(list.count > 0);
    for (int i = 0; i < list.count; i++)
        wrong += !is_right_with(trial, &list.choices[i].config);
    configs_free(&list);
    return wrong;
}

#define FEW " tokens=3 experts=5 topk=4 hidden=1160 inter=336"

static void the_direct_design_takes_every_format_and_option(void **state) {
    (void)state;
    static const char *const calls[] = {
        "weights=16_bit type=fp16 weights_on_input=1 activation=relu2 gating=none" FEW,
        "weights=fp8 shared_inter=400 shared_gate=1 bias=bf16 limit=1.5" FEW,
        "weights=e4m3_block64 l2_weights=e4m3_block32 acts=16_bit" FEW,
        "weights=mxfp8 power_of_two=1 mapped_experts=12 ids=int64" FEW,
        "weights=e4m3_channel shared_inter=48 weights_on_input=1" FEW,
        "weights=mxfp4" FEW,
        "weights=mxfp4 acts=16_bit activation=swiglu_oai gating=interleaved bias=fp32 tokens=2 experts=5 topk=4 hidden=133 inter=77",
        "weights=nvfp4 shared_inter=336 activation=situ" FEW,
        "weights=int4_g32 packing=zero_points type=fp16" FEW,
        "weights=int4 acts=e4m3_token" FEW};
    int wrong = 0;
    for (int i = 0; i < COUNT_OF(calls); i++) {
        op_trial trial;
        create(&trial, calls[i], (layer_variation){.strided = i % 2, .in_place = i % 3 == 1});
        wrong += count_wrong(&trial, "design=1", i == 1 || i == 7 ? 0 : 2);
        for (int ids = LAYER_IDS_DISTINCT; ids <= LAYER_IDS_ALL_NONE; ids++) {
            layer_reroute(&trial, (layer_ids)ids);
            wrong += count_wrong(&trial, "design=1", 1);
        }
    }
    assert_int_equal(wrong, 0);
}

/* These include the configs whose activation follows the GEMM on spare SMs. */
static void the_first_linear_gathers_or_not_at_any_routing(void **state) {
    (void)state;
    static const char *const calls[] = {
        "weights=fp8 tokens=700 experts=12 topk=4 hidden=1160 inter=320 skew=1",
        "weights=mxfp4 acts=e4m3_token tokens=450 experts=9 mapped_experts=12 topk=4 hidden=1184 inter=352",
        "weights=16_bit tokens=300 experts=7 topk=3 hidden=456 inter=200 gating=interleaved bias=bf16"};
    int wrong = 0;
    for (int i = 0; i < COUNT_OF(calls); i++) {
        op_trial trial;
        create(&trial, calls[i], (layer_variation){.strided = i == 1, .in_place = i == 2});
        wrong += count_wrong(&trial, "design=0 l1_tile_m=128 l1_tile_n=128", i == 2 ? 2 : 0);
        for (int ids = LAYER_IDS_DISTINCT; ids <= LAYER_IDS_ALL_NONE; ids++) {
            layer_reroute(&trial, (layer_ids)ids);
            wrong += count_wrong(&trial, "l1_gathers=1", 3);
        }
    }
    assert_int_equal(wrong, 0);
}

/* H ends inside the last sweep, and in the second call inside a line. The last has sweeps of several tiles. */
static void slots_are_summed_beside_the_second_linear(void **state) {
    (void)state;
    static const char *const calls[] = {
        "weights=fp8 tokens=1500 experts=40 topk=4 hidden=1216 inter=128 skew=1 shared_inter=128 shared_gate=1",
        "weights=mxfp4 tokens=450 experts=9 mapped_experts=12 topk=4 hidden=1160 inter=96",
        "weights=16_bit tokens=300 experts=7 topk=3 hidden=1500 inter=520 bias=bf16"};
    int wrong = 0;
    for (int i = 0; i < COUNT_OF(calls); i++) {
        op_trial trial;
        config_list list;
        int tried = 0;
        create(&trial, calls[i], (layer_variation){.strided = i == 1, .in_place = i != 1});
        assert_ok(configs_select(&trial.call, gpu_device(trial.gpu), (config_request){.sweep = true}, &list));
        for (const config_choice *choice = list.choices; choice < list.choices + list.count; choice++) {
            if (((const layer_choices *)&choice->config)->combine_sms == 0)
                continue;
            for (int ids = LAYER_IDS_USUAL; ids <= LAYER_IDS_ALL_NONE; ids++, tried++) {
                layer_reroute(&trial, (layer_ids)ids);
                wrong += !is_right_with(&trial, &choice->config);
            }
        }
        assert_true(tried > 0);
        configs_free(&list);
    }
    assert_int_equal(wrong, 0);
}

static void a_dense_linear_converts_its_input_either_way(void **state) {
    (void)state;
    static const char *const calls[] = {
        "linear weights=fp8 m=2 n=17000 k=2176", /* Blocks take several tiles. */
        "linear weights=fp8 m=3 n=136 k=7200 constant=1",
        "linear weights=mxfp4 m=11 n=328 k=1160 linears=2 activation=silu gating=halves",
        "linear weights=nvfp4 m=1 n=336 k=1024 linears=2 activation=swiglu_oai gating=interleaved type=fp16"};
    int wrong = 0;
    for (int i = 0; i < COUNT_OF(calls); i++) {
        op_trial trial;
        test_announce("%s", calls[i]);
        assert_ok(trial_create_from_text(test_gpu(), calls[i], &(trial_options){0}, &trial));
        wrong += count_wrong(&trial, NULL, 0);
    }
    assert_int_equal(wrong, 0);
}

static void every_format_and_precision(void **state) {
    (void)state;
    static const char *const calls[] = {"weights=16_bit" SMALL,
                                        "weights=16_bit type=fp16" SMALL,
                                        "weights=fp8" SMALL,
                                        "weights=fp8 acts=16_bit" SMALL,
                                        "weights=fp8 acts=e4m3_token" SMALL,
                                        "weights=e4m3_block64 l2_weights=e4m3_block32" SMALL,
                                        "weights=mxfp8 power_of_two=1" SMALL,
                                        "weights=e4m3_channel" SMALL,
                                        "weights=mxfp4" SMALL,
                                        "weights=mxfp4 acts=e4m3_token" SMALL,
                                        "weights=mxfp4 acts=16_bit" SMALL,
                                        "weights=nvfp4" SMALL,
                                        "weights=int4_g32 packing=both" SMALL,
                                        "weights=int4 acts=e4m3_token l2_packing=reordered" SMALL};
    assert_all_right(calls, COUNT_OF(calls), (layer_variation){0});
}

static void every_activation(void **state) {
    (void)state;
    static const char *const calls[] = {
        "weights=16_bit limit=0.75" SMALL,
        "weights=16_bit activation=gelu" SMALL,
        "weights=16_bit activation=gelu_tanh" SMALL,
        "weights=16_bit activation=relu2 gating=none" SMALL,
        "weights=16_bit activation=swiglu_oai gating=interleaved limit=1.5 bias=bf16" SMALL,
        "weights=16_bit activation=swiglustep limit=0.75" SMALL,
        "weights=16_bit activation=situ beta=1.5 linear_beta=2" SMALL,
        "weights=16_bit activation=situ l2_bias=fp32" SMALL,
        "weights=16_bit weights_on_input=1" SMALL,
        "weights=fp8 weights_on_input=1" SMALL};
    assert_all_right(calls, COUNT_OF(calls), (layer_variation){0});
}

static void shared_experts(void **state) {
    (void)state;
    static const char *const calls[] = {
        "weights=mxfp4 shared_inter=384 shared_weights=fp8" SMALL,
        "weights=fp8 shared_inter=200 shared_weights=16_bit shared_gate=1" SMALL,
        "weights=nvfp4 shared_inter=128 shared_weights=e4m3_channel shared_bias=bf16" SMALL};
    assert_all_right(calls, COUNT_OF(calls), (layer_variation){.in_place = true});
}

static void any_size_at_any_stride(void **state) {
    (void)state;
    static const char *const calls[] = {
        "weights=fp8 tokens=19 experts=5 topk=4 hidden=133 inter=77",
        "weights=mxfp4 tokens=19 experts=5 topk=4 hidden=360 inter=88",
        "weights=mxfp4 acts=16_bit tokens=19 experts=5 topk=4 hidden=360 inter=90",
        "weights=16_bit tokens=19 experts=5 topk=4 hidden=1076 inter=41 gating=interleaved",
        "weights=e4m3_channel tokens=19 experts=5 topk=4 hidden=8328 inter=40 shared_inter=4200 shared_gate=1",
        "weights=fp8 tokens=0 experts=5 topk=4 hidden=384 inter=256"};
    assert_all_right(calls, COUNT_OF(calls), (layer_variation){0});
    assert_all_right(calls, COUNT_OF(calls), (layer_variation){.strided = true});
}

static void a_graph_follows_any_routing(void **state) {
    (void)state;
    static const char *const calls[] = {
        "weights=fp8 tokens=1 experts=256 topk=8 hidden=128 inter=128",
        "weights=fp8 tokens=256 experts=1024 topk=8 hidden=128 inter=128 skew=1",
        "weights=fp8 tokens=1100 experts=300 topk=8 hidden=128 inter=128",
        "weights=fp8 tokens=700 experts=7 mapped_experts=20 topk=6 hidden=128 inter=128 ids=int64"};
    for (int i = 0; i < COUNT_OF(calls); i++) {
        op_trial trial;
        call_graph graph;
        create(&trial, calls[i], (layer_variation){0});
        assert_trial_right(&trial, NULL);
        trial_call call = {&trial};
        const trial_peer launcher = peer_of(&call);
        assert_ok(graph_capture(trial.gpu, &launcher, 1, 1, &graph));
        for (int ids = LAYER_IDS_DISTINCT; ids <= LAYER_IDS_ALL_NONE; ids++) {
            layer_reroute(&trial, (layer_ids)ids);
            trial.workload->reset(&trial);
            assert_ok(graph_launch(trial.gpu, &graph));
            assert_true(outputs_are_right(&trial));
        }
        graph_destroy(trial.gpu, &graph);
    }
}

static void many_tokens_go_in_passes(void **state) {
    (void)state;
    op_trial trial;
    const layer_trial *layer =
        create(&trial, "weights=fp8 tokens=70001 experts=8 topk=8 hidden=128 inter=128 shared_inter=128 shared_gate=1",
               (layer_variation){.in_place = true});
    assert_int_equal(layer_chunks_of(&layer->problem).passes, 3);
    assert_trial_right(&trial, NULL);
}

/* Runs the tokens from `first` on as a batch of their own. */
static void run_part(op_trial *trial, int64_t first, int64_t count) {
    dg_moe_layer_args args = *(const dg_moe_layer_args *)trial->workload->arguments(trial, 0);
    dg_tensor *const rows[] = {&args.x, &args.topk_idx, &args.topk_weights, &args.y};
    for (int i = 0; i < COUNT_OF(rows); i++) {
        rows[i]->data = (char *)rows[i]->data + first * rows[i]->stride[0] * dtype_bytes(rows[i]->dtype);
        rows[i]->shape[0] = count;
    }
    assert_ok(dg_moe_layer(trial->context, &args, &trial->queue));
}

static void a_token_has_the_same_bits_in_any_batch_and_config(void **state) {
    (void)state;
    op_trial trial;
    const layer_trial *layer = create(
        &trial,
        "weights=mxfp4 tokens=900 experts=12 topk=4 hidden=1024 inter=256 shared_inter=256 shared_weights=fp8 shared_gate=1",
        (layer_variation){0});
    trial.queue.flags |= DG_QUEUE_BATCH_INVARIANT;
    assert_trial_right(&trial, NULL);
    assert_true(repeats_give_the_same_bits(&trial, NULL));
    assert_trial_right(&trial, NULL);
    const size_t bytes = layer_span_bytes(&layer->args.y);
    void *expected = gpu_alloc(trial.gpu, bytes);
    gpu_copy(trial.gpu, expected, layer->args.y.data, bytes);

    trial.workload->reset(&trial);
    run_part(&trial, 0, 1);
    run_part(&trial, 1, 70);
    trial.queue.sm_budget = 5;
    run_part(&trial, 71, 829);
    trial.queue.sm_budget = 0;
    assert_int_equal(gpu_count_different_bytes(trial.gpu, expected, layer->args.y.data, bytes), 0);

    config_list list;
    device_info device = *gpu_device(trial.gpu);
    device.batch_invariant = true;
    assert_ok(configs_select(&trial.call, &device, (config_request){.sweep = true, .most = 4}, &list));
    for (int i = 0; i < list.count; i++) {
        assert_trial_right(&trial, &list.choices[i].config);
        assert_int_equal(gpu_count_different_bytes(trial.gpu, expected, layer->args.y.data, bytes), 0);
    }
    configs_free(&list);
}

static const struct CMUnitTest tests[] = {cmocka_unit_test(the_direct_design_takes_every_format_and_option),
                                          cmocka_unit_test(the_first_linear_gathers_or_not_at_any_routing),
                                          cmocka_unit_test(slots_are_summed_beside_the_second_linear),
                                          cmocka_unit_test(a_dense_linear_converts_its_input_either_way),
                                          cmocka_unit_test(every_format_and_precision),
                                          cmocka_unit_test(every_activation),
                                          cmocka_unit_test(shared_experts),
                                          cmocka_unit_test(any_size_at_any_stride),
                                          cmocka_unit_test(a_graph_follows_any_routing),
                                          cmocka_unit_test(many_tokens_go_in_passes),
                                          cmocka_unit_test(a_token_has_the_same_bits_in_any_batch_and_config)};
GPU_TEST_MAIN(tests)
