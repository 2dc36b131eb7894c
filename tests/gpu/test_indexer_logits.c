/* Ragged and paged logits. The workload's own ranges and lengths include empty and out-of-range ones, and its pages
 * negative ones. test_fault_reports.c has pages past the end. */
#include "gpu/support/token_test.h"
#include "harness/indexer/state.h"

#include <math.h>
#include <string.h>

static const token_variation packed = {0};

static void ragged_heads_dims_and_outputs(void **state) {
    (void)state;
    static const char *const outputs[] = {"out=fp32 clean=1", "out=bf16", "out=bf16 clean=1 max_seqlen=301"};
    for (int heads = 32; heads <= 64; heads *= 2)
        for (int dim = 32, i = heads / 32; dim <= 128; dim *= 2, i++)
            assert_right_in_both_layouts("mqa_logits q=37 kv=777 heads=%d dim=%d %s", heads, dim, outputs[i % 3]);
}

static void ragged_sizes(void **state) {
    (void)state;
    static const int sizes[][2] = {{0, 100}, {5, 0}, {1, 1}, {3, 63}, {8, 128}, {9, 257}, {1, 70001}, {3500, 300}};
    for (int i = 0; i < COUNT_OF(sizes); i++)
        assert_right_in_both_layouts("mqa_logits q=%d kv=%d heads=64 dim=128 clean=%d", sizes[i][0], sizes[i][1],
                                     i % 2);
    assert_right_in_both_layouts("mqa_logits q=5 kv=0 heads=64 dim=128 clean=1 max_seqlen=9");
    assert_right_in_both_layouts("mqa_logits q=50 kv=200 heads=64 dim=128 clean=1 max_seqlen=5000");
    assert_right_in_both_layouts("mqa_logits q=50 kv=2000 heads=64 dim=128 max_seqlen=1");
}

static void paged_every_next_n(void **state) {
    (void)state;
    for (int next_n = 1; next_n <= 8; next_n++) {
        assert_right_in_both_layouts("paged_mqa_logits batch=11 next_n=%d context=1100 heads=64 dim=128 clean=%d",
                                     next_n, next_n % 2);
        assert_right_in_both_layouts(
            "paged_mqa_logits batch=7 next_n=%d context=1501 heads=32 dim=128 page=32 out=bf16 clean=%d", next_n,
            1 - next_n % 2);
    }
}

static void paged_sizes(void **state) {
    (void)state;
    static const int sizes[][2] = {{0, 100}, {3, 0}, {1, 1}, {1, 300000}, {32, 700}, {33, 700}, {133, 65}, {8192, 64}};
    for (int i = 0; i < COUNT_OF(sizes); i++)
        assert_right_in_both_layouts("paged_mqa_logits batch=%d next_n=1 context=%d heads=64 dim=128", sizes[i][0],
                                     sizes[i][1]);
}

/* Caches of over twice the size of L2 get more blocks, which guess their first pages. */
static void long_paged_calls(void **state) {
    (void)state;
    for (int next_n = 1; next_n <= 2; next_n++)
        assert_right_in_both_layouts("paged_mqa_logits batch=64 next_n=%d context=16000 heads=64 dim=128", next_n);
}

/* Counts that are padded have other queries, or poison, after their last head. */
static void any_count_of_heads(void **state) {
    (void)state;
    static const int ragged[][2] = {{16, 128}, {1, 32}, {43, 64}, {80, 128}, {128, 128}};
    for (int i = 0; i < COUNT_OF(ragged); i++)
        assert_right_in_both_layouts("mqa_logits q=37 kv=777 heads=%d dim=%d clean=%d", ragged[i][0], ragged[i][1],
                                     i % 2);
    static const int paged[][2] = {{16, 1}, {16, 2}, {16, 3}, {16, 8}, {5, 1}, {75, 1}, {99, 2}, {127, 4}, {96, 7}};
    for (int i = 0; i < COUNT_OF(paged); i++)
        assert_right_in_both_layouts("paged_mqa_logits batch=7 next_n=%d context=1100 heads=%d dim=128", paged[i][1],
                                     paged[i][0]);
}

/* Pages that are smaller than a tile, larger than a stage, and that stages cut anywhere. */
static void any_page_size(void **state) {
    (void)state;
    static const int cases[][2] = {{16, 1}, {16, 4}, {16, 5}, {48, 2}, {96, 3}, {128, 1}, {256, 8}, {1056, 1}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        op_trial *trial = start_call(packed, "paged_mqa_logits batch=9 next_n=%d context=5000 heads=32 dim=128 page=%d",
                                     cases[i][1], cases[i][0]);
        assert_trial_right(trial, NULL);
        trial->queue.sm_budget = 1; /* A segment then outlasts one read of the block table. */
        assert_trial_right(trial, NULL);
    }
}

static void fp16_logits(void **state) {
    (void)state;
    assert_right_in_both_layouts("mqa_logits q=37 kv=777 heads=64 dim=128 out=fp16 clean=1");
    assert_right_in_both_layouts("mqa_logits q=37 kv=777 heads=64 dim=128 out=fp16 max_seqlen=301");
    for (int next_n = 1; next_n <= 4; next_n *= 2)
        assert_right_in_both_layouts(
            "paged_mqa_logits batch=7 next_n=%d context=1501 heads=64 dim=128 out=fp16 clean=1", next_n);
}

static void set_lengths(op_trial *trial, int64_t most, int64_t sequence, int64_t own) {
    const mirror *lengths = mirror_find(trial, "lengths");
    for (int64_t row = 0; row < lengths->tensor.shape[0]; row++)
        for (int64_t token = 0; token < lengths->tensor.shape[1]; token++)
            set_integer(lengths, row, token, row == sequence ? own : most);
    mirror_upload(trial, lengths);
}

static void paged_lengths_that_are_zero_or_uneven(void **state) {
    (void)state;
    op_trial *trial = start_call(packed, "paged_mqa_logits batch=500 next_n=2 context=900 heads=64 dim=128 clean=1");
    set_lengths(trial, 0, 0, 0);
    assert_trial_right(trial, NULL);
    assert_true(seen_real(trial, "logits", 0, 0) == -INFINITY);
    set_lengths(trial, 0, 499, 900);
    assert_trial_right(trial, NULL);
    set_lengths(trial, 1, 250, 899);
    assert_trial_right(trial, NULL);
}

static void a_short_table_limits_what_is_read(void **state) {
    (void)state;
    op_trial *trial = start_call(packed, "paged_mqa_logits batch=3 next_n=1 context=300 heads=64 dim=128 clean=1");
    logits_problem *logits = (logits_problem *)&trial->call.problem;
    dg_paged_mqa_logits_args *args = &((indexer_state *)trial->state)->args.paged;
    args->block_table.shape[1] = 2;
    logits->keys = 128;
    assert_trial_right(trial, NULL);
    assert_true(seen_real(trial, "logits", 0, 128) == -INFINITY);
}

static void a_result_worked_out_by_hand(void **state) {
    (void)state;
    enum { ONE = 0x38, TWO = 0x40, MINUS = 0x80 };
    op_trial *trial = start_call(packed, "mqa_logits q=1 kv=4 heads=32 dim=32 clean=1");
    const mirror *q = mirror_find(trial, "q"), *k = mirror_find(trial, "k");
    memset(q->host, 0, q->bytes);
    memset(k->host, 0, k->bytes);
    q->host[mirror_offset(q, 0, 0, 5)] = TWO;
    q->host[mirror_offset(q, 0, 1, 5)] = MINUS | ONE;
    k->host[mirror_offset(k, 0, 1, 5)] = TWO;
    k->host[mirror_offset(k, 0, 2, 5)] = MINUS | ONE;
    mirror_upload(trial, q);
    mirror_upload(trial, k);
    set_reals(trial, "weights", 0, (const float[]){3, -5}, 2);
    set_reals(trial, "k_scale", 0, (const float[]){1, 0.5F, 2, 0}, 4);
    set_integers(trial, "starts", (const int64_t[]){1}, 1);
    assert_trial_right(trial, NULL);
    const float expected[] = {-INFINITY, 6, -10, 0};
    for (int key = 0; key < COUNT_OF(expected); key++)
        assert_true(seen_real(trial, "logits", 0, key) == expected[key]);
}

static const uint8_t *checked_logits(op_trial *trial) {
    const mirror *output = mirror_find(trial, "logits");
    uint8_t *copy = gpu_alloc_host(trial->gpu, output->bytes);
    assert_non_null(copy);
    assert_trial_right(trial, NULL);
    return memcpy(copy, output->seen, output->bytes);
}

static void expect_logits(op_trial *trial, const uint8_t *earlier) {
    assert_memory_equal(checked_logits(trial), earlier, mirror_find(trial, "logits")->bytes);
}

static void poison(op_trial *trial, const char *input, int64_t from, int64_t to) {
    const mirror *view = mirror_find(trial, input);
    memset(view->host + from, POISON_BYTE, (size_t)(to - from));
    mirror_upload(trial, view);
}

static void nan_outside_the_ranges_changes_no_bit(void **state) {
    (void)state;
    const int64_t dim = 128, page = 64;
    op_trial *trial = start_call(packed, "mqa_logits q=2 kv=200 heads=64 dim=128");
    set_integers(trial, "starts", (const int64_t[]){3, 7}, 2);
    set_integers(trial, "ends", (const int64_t[]){90, 0}, 2);
    const uint8_t *earlier = checked_logits(trial);
    poison(trial, "k", 0, 3 * dim);
    poison(trial, "k", 90 * dim, 200 * dim);
    poison(trial, "k_scale", 0, 3 * (int64_t)sizeof(float));
    poison(trial, "k_scale", 90 * (int64_t)sizeof(float), 200 * (int64_t)sizeof(float));
    poison(trial, "q", 64 * dim, 128 * dim);
    expect_logits(trial, earlier);

    trial = start_call(packed, "paged_mqa_logits batch=1 next_n=1 context=128 heads=64 dim=128");
    set_integers(trial, "block_table", (const int64_t[]){0, 1}, 2);
    set_lengths(trial, 10, 0, 10);
    earlier = checked_logits(trial);
    poison(trial, "cache", 10 * dim, page * dim);
    poison(trial, "cache", page * dim + 10 * (int64_t)sizeof(float), 2 * page * (dim + 4));
    expect_logits(trial, earlier);
}

/* With one block, it goes through every item, and many times round its ring. */
static void any_sm_budget_gives_the_same_bits(void **state) {
    (void)state;
    static const char *const calls[] = {"mqa_logits q=70 kv=3000 heads=64 dim=128 clean=1",
                                        "paged_mqa_logits batch=9 next_n=1 context=9000 heads=64 dim=128 clean=1",
                                        "paged_mqa_logits batch=9 next_n=5 context=5000 heads=64 dim=128"};
    for (int i = 0; i < COUNT_OF(calls); i++) {
        op_trial *trial = start_call(packed, "%s", calls[i]);
        const uint8_t *earlier = checked_logits(trial);
        for (trial->queue.sm_budget = 1; trial->queue.sm_budget < 100; trial->queue.sm_budget *= 7)
            expect_logits(trial, earlier);
    }
}

static const struct CMUnitTest tests[] = {
    cmocka_unit_test(ragged_heads_dims_and_outputs),
    cmocka_unit_test(ragged_sizes),
    cmocka_unit_test(paged_every_next_n),
    cmocka_unit_test(paged_sizes),
    cmocka_unit_test(long_paged_calls),
    cmocka_unit_test(any_count_of_heads),
    cmocka_unit_test(any_page_size),
    cmocka_unit_test(fp16_logits),
    cmocka_unit_test(paged_lengths_that_are_zero_or_uneven),
    cmocka_unit_test(a_short_table_limits_what_is_read),
    cmocka_unit_test(a_result_worked_out_by_hand),
    cmocka_unit_test(nan_outside_the_ranges_changes_no_bit),
    cmocka_unit_test(any_sm_budget_gives_the_same_bits),
};
GPU_TEST_MAIN(tests)
