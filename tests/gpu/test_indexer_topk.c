/* Top-k of logits. The workload's own rows include ties, neighbouring floats, NaN and infinities. */
#include "gpu/support/token_test.h"
#include "harness/indexer/state.h"

#include <math.h>

static void sizes_and_types(void **state) {
    (void)state;
    static const int sizes[][3] = {{0, 100, 5},       {3, 0, 5},        {7, 1, 1},        {13, 33, 32},
                                   {13, 2048, 2048},  {13, 2049, 2048}, {300, 1025, 100}, {25, 9000, 1},
                                   {25, 40001, 2048}, {2, 300001, 2047}};
    static const char *const types[] = {"fp32", "bf16", "fp16"};
    for (int i = 0; i < 3 * COUNT_OF(sizes); i++)
        assert_right_in_both_layouts("topk_logits rows=%d columns=%d k=%d type=%s ranges=1 relative=%d page=%d",
                                     sizes[i / 3][0], sizes[i / 3][1], sizes[i / 3][2], types[i % 3], i % 4 == 0,
                                     (const int[]){0, 1, 48, 64, 0}[i % 5]);
}

static void every_config_on_whole_rows(void **state) {
    (void)state;
    assert_every_config_right(start_call((token_variation){0}, "topk_logits rows=18 columns=20011 k=2048"));
    assert_every_config_right(start_call((token_variation){0}, "topk_logits rows=2 columns=90001 k=100 type=bf16"));
}

/* The long rows wait for their whole cluster, one after the other, and the last cluster is not full. */
static void every_config_with_long_rows_among_short_ones(void **state) {
    (void)state;
    enum { ROWS = 19 };
    op_trial *trial = start_call((token_variation){0}, "topk_logits rows=%d columns=100003 k=2048 ranges=1", ROWS);
    int64_t starts[ROWS], ends[ROWS];
    for (int row = 0; row < ROWS; row++) {
        starts[row] = row % 5;
        ends[row] = row == 0 || row == 1 || row == ROWS - 1 ? 100003 : 900 * row;
    }
    set_integers(trial, "starts", starts, ROWS);
    set_integers(trial, "ends", ends, ROWS);
    assert_every_config_right(trial);
}

static void slots_worked_out_by_hand(void **state) {
    (void)state;
    op_trial *trial = start_call((token_variation){0}, "topk_logits rows=2 columns=12 k=5 page=3");
    set_reals(trial, "logits", 1, (const float[]){0, 1, 0, 0, 1, 0, 1, 0, 1, 0, 0, 1}, 12);
    set_integers(trial, "block_table", (const int64_t[]){7, -1, 2}, 3);
    assert_trial_right(trial, NULL);
    const int32_t expected[] = {22, -1, 6, 8, -1};
    assert_memory_equal(seen_at(trial, "slots", 1, 0), expected, sizeof expected);
}

static void expect_positions(const char *options, int64_t start, int64_t end, const int32_t expected[4]) {
    static const float logits[] = {NAN, 7, -0.0F, -INFINITY, 0, 7, -1, 0, NAN, INFINITY};
    op_trial *trial = start_call((token_variation){0}, "topk_logits rows=1 columns=10 k=4 ranges=1 %s", options);
    set_reals(trial, "logits", 0, logits, COUNT_OF(logits));
    set_integers(trial, "starts", &start, 1);
    set_integers(trial, "ends", &end, 1);
    assert_trial_right(trial, NULL);
    assert_memory_equal(seen_at(trial, "positions", 0, 0), expected, 4 * sizeof *expected);
}

static void results_worked_out_by_hand(void **state) {
    (void)state;
    expect_positions("", 0, 10, (const int32_t[]){1, 2, 5, 9});
    expect_positions("type=bf16", 0, 5, (const int32_t[]){1, 2, 3, 4});
    expect_positions("type=fp16", 0, 10, (const int32_t[]){1, 2, 5, 9});
    expect_positions("type=fp16", 0, 5, (const int32_t[]){1, 2, 3, 4});
    expect_positions("relative=1", 3, 9, (const int32_t[]){1, 2, 3, 4});
    expect_positions("", 8, 99, (const int32_t[]){8, 9, -1, -1});
    expect_positions("", 6, 2, (const int32_t[]){-1, -1, -1, -1});
}

/* Every one of FP16's bit patterns is in the row. The ranges make k cut through its largest numbers, its subnormals of
 * either sign, and the NaNs after -inf. */
static void every_fp16_value_has_its_rank(void **state) {
    (void)state;
    static const struct {
        int64_t start, end;
        int32_t first; /* The winners are k neighbours. */
    } cases[] = {
        {0, 0x10000, 0x7C00 - 499}, {0, 0x300, 0x300 - 500}, {0x7C01, 0x10000, 0x8000}, {0xFB00, 0x10000, 0xFB00}};
    op_trial *trial = start_call((token_variation){0}, "topk_logits rows=1 columns=65536 k=500 type=fp16 ranges=1");
    const mirror *logits = mirror_find(trial, "logits");
    for (int bits = 0; bits < 0x10000; bits++)
        ((uint16_t *)logits->host)[bits] = (uint16_t)bits;
    mirror_upload(trial, logits);
    for (int i = 0; i < COUNT_OF(cases); i++) {
        set_integers(trial, "starts", &cases[i].start, 1);
        set_integers(trial, "ends", &cases[i].end, 1);
        assert_trial_right(trial, NULL);
        for (int slot = 0; slot < 500; slot++)
            assert_int_equal(*(const int32_t *)seen_at(trial, "positions", 0, slot), cases[i].first + slot);
    }
}

static const struct CMUnitTest tests[] = {
    cmocka_unit_test(sizes_and_types),
    cmocka_unit_test(every_config_on_whole_rows),
    cmocka_unit_test(every_config_with_long_rows_among_short_ones),
    cmocka_unit_test(slots_worked_out_by_hand),
    cmocka_unit_test(results_worked_out_by_hand),
    cmocka_unit_test(every_fp16_value_has_its_rank),
};
GPU_TEST_MAIN(tests)
