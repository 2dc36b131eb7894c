/* The router, in one launch for a few tokens and in two for many. test_token_gate.c has the gate's special values. */
#include "gpu/support/token_test.h"
#include "ops/gemm/config.h"

#include <string.h>

static void the_rules_of_each_family_of_models(void **state) {
    (void)state;
    static const char *const rules[] = {
        "experts=256 topk=9 score=sigmoid groups=8 topk_groups=4 shared_experts=1 factor=2.5 scale_output=1",
        "experts=384 topk=7 score=sqrtsoftplus bias=none token_ids=int32 table=int64 shared_experts=1 ids=int64",
        "experts=128 topk=4 score=softmax bias=none logit_bias=bf16 scales=bf16 logits=1",
        "experts=256 topk=10 score=sigmoid softcap=3 logits=1 type=fp16",
        "experts=16 topk=1 score=sigmoid bias=none renormalize=0 rank_logits=1",
        "experts=33 topk=4 score=softmax logits=1"};
    for (int i = 0; i < COUNT_OF(rules); i++) {
        assert_right_in_both_layouts("moe_router tokens=7 hidden=1096 constant=%d %s", i % 2, rules[i]);
        assert_right_in_both_layouts("moe_router tokens=131 hidden=136 constant=%d %s", i % 2, rules[i]);
    }
}

static void any_size_in_one_launch(void **state) {
    (void)state;
    static const int sizes[][2] = {{1, 8}, {9, 1024}, {8, 7168}, {16, 9224}, {64, 2056}, {0, 64}};
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        op_trial *trial = start_call((token_variation){.gap = i % 2},
                                     "moe_router tokens=%d hidden=%d experts=70 topk=6 score=sigmoid logits=1",
                                     sizes[i][0], sizes[i][1]);
        op_config config = {0};
        ((gemm_config *)&config)->tile = (gemm_tile){.m = 8, .n = 16};
        assert_trial_right(trial, &config);
    }
    assert_trial_right(
        start_call((token_variation){0}, "moe_router tokens=3 hidden=2048 experts=896 topk=16 score=sigmoid"), NULL);
}

/* What a call leaves in the workspace must not pass for the next one's sums. */
static void calls_that_follow_each_other_share_a_workspace(void **state) {
    (void)state;
    op_trial *trial =
        start_call((token_variation){0}, "moe_router tokens=2 hidden=2048 experts=70 topk=6 score=sigmoid logits=1");
    trial->queue.flags = DG_QUEUE_PDL;
    for (int call = 0; call < 8; call++) {
        set_reals(trial, "x", call % 2, (const float[]){(float)(10 * call), -7}, 2);
        for (int repeat = 0; repeat < 3; repeat++)
            assert_ok(trial_launch(trial, 0, NULL));
        assert_true(outputs_are_right(trial));
    }
}

static void a_token_has_the_same_bits_in_any_batch_if_that_is_asked_for(void **state) {
    (void)state;
    op_trial *trial = start_call(
        (token_variation){0},
        "moe_router tokens=131 hidden=2048 experts=128 topk=4 score=softmax bias=none logit_bias=bf16 scales=bf16 logits=1");
    dg_moe_router_args *args = &((token_state *)trial->state)->args.router;
    float among_many[128], alone[128];
    trial->queue.flags = DG_QUEUE_BATCH_INVARIANT;
    assert_trial_right(trial, NULL);
    memcpy(among_many, seen_at(trial, "logits", 0, 0), sizeof among_many);
    args->x.shape[0] = args->weights.shape[0] = args->ids.shape[0] = args->logits.shape[0] = 1;
    token_reset(trial);
    assert_ok(trial_launch(trial, 0, NULL));
    gpu_download(trial->gpu, alone, args->logits.data, sizeof alone);
    assert_ok(gpu_finish(trial->gpu));
    assert_memory_equal(alone, among_many, sizeof alone);
}

static void ids_past_the_end_are_padding_and_are_reported(void **state) {
    (void)state;
    op_trial *trial = start_call((token_variation){0},
                                 "moe_router tokens=2 hidden=64 experts=384 topk=7 score=sqrtsoftplus bias=none "
                                 "token_ids=int32 table=int64 shared_experts=1 ids=int64");
    set_integers(trial, "token_ids", (const int64_t[]){5, 1000}, 2);
    assert_trial_right(trial, NULL);
    assert_fails(trial_launch(trial, 0, NULL), DG_EARLIER_FAILURE, "token_ids[1] = 1000");
    set_integers(trial, "token_ids", (const int64_t[]){0, -1}, 2);
    set_integers(trial, "expert_table", (const int64_t[]){1, 2, 384}, 3);
    assert_trial_right(trial, NULL);
    assert_fails(trial_launch(trial, 0, NULL), DG_EARLIER_FAILURE, "expert_table[0, 2] = 384");
}

static const struct CMUnitTest tests[] = {
    cmocka_unit_test(the_rules_of_each_family_of_models),
    cmocka_unit_test(any_size_in_one_launch),
    cmocka_unit_test(calls_that_follow_each_other_share_a_workspace),
    cmocka_unit_test(a_token_has_the_same_bits_in_any_batch_if_that_is_asked_for),
    cmocka_unit_test(ids_past_the_end_are_padding_and_are_reported),
};
GPU_TEST_MAIN(tests)
