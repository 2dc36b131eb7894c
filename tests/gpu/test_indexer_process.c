/* The indexer and the pre-norm GEMM among graphs, other kernels and large buffers. `test_indexer_process 'small*'` runs
 * a subset that is quick under compute-sanitizer. */
#include "gpu/support/mirror_checks.h"

/* Every template and arrangement of queries. */
static const char *const calls[] = {
    "mqa_logits q=37 kv=701 heads=64 dim=128 clean=1",
    "mqa_logits q=9 kv=300 heads=32 dim=32 out=bf16 clean=1 max_seqlen=100",
    "paged_mqa_logits batch=40 next_n=1 context=700 heads=64 dim=128",
    "paged_mqa_logits batch=9 next_n=2 context=700 heads=64 dim=128 clean=1",
    "paged_mqa_logits batch=5 next_n=3 context=700 heads=32 dim=128 page=32 out=bf16",
    "paged_mqa_logits batch=5 next_n=7 context=700 heads=64 dim=128",
    "topk_logits rows=13 columns=3001 k=100 ranges=1",
    "topk_logits rows=6 columns=33000 k=2048 ranges=1 type=bf16",
    "hc_prenorm m=13 n=24 k=16384",
    "hc_prenorm m=137 n=24 k=4104 splits=4",
    "hc_prenorm m=2100 n=24 k=200",
};

static void small_calls_stay_inside_their_tensors(void **state) {
    (void)state;
    expect_right_in_own_allocations(calls, COUNT_OF(calls));
}

static void repeats_beside_other_kernels(void **state) {
    (void)state;
    for (int i = 0; i < COUNT_OF(calls); i++)
        expect_repeats_to_agree(calls[i]);
}

static void change_ranges(op_trial *trial) {
    if (mirror_find(trial, "ends")) {
        set_integers(trial, "starts", (const int64_t[]){33, 0, 5}, 3);
        set_integers(trial, "ends", (const int64_t[]){290, 0, 6}, 3);
    }
    if (mirror_find(trial, "lengths")) {
        set_integers(trial, "lengths", (const int64_t[]){130}, 1);
        set_integers(trial, "block_table", (const int64_t[]){2, -1, 0}, 3);
    }
}

static void replays_read_ranges_and_pages_anew(void **state) {
    (void)state;
    for (int i = 0; i < COUNT_OF(calls); i++)
        expect_replays_to_follow(calls[i], change_ranges);
}

static void offsets_past_32_bits(void **state) {
    (void)state;
    expect_right_when_spread_out("mqa_logits q=9 kv=257 heads=64 dim=128 clean=1", false);
    expect_right_when_spread_out("paged_mqa_logits batch=9 next_n=1 context=500 heads=64 dim=128 clean=1", false);
    expect_right_when_spread_out("topk_logits rows=9 columns=3001 k=100 ranges=1", false);
    expect_right_when_spread_out("hc_prenorm m=17 n=24 k=4096 splits=3", false);
}

static const struct CMUnitTest tests[] = {
    cmocka_unit_test(small_calls_stay_inside_their_tensors),
    cmocka_unit_test(repeats_beside_other_kernels),
    cmocka_unit_test(replays_read_ranges_and_pages_anew),
    cmocka_unit_test(offsets_past_32_bits),
};
GPU_TEST_MAIN(tests)
