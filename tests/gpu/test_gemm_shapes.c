/* Every GEMM against float64, over shapes, layouts, configs and values. */
#include "gpu/support/gemm_test.h"

#define FEATURE_CALLS                                                                                                  \
    "fp8_dense m=20 n=264 k=656 out=fp32  fp8_dense m=20 n=264 k=656 c=1  fp8_dense m=300 n=264 k=656 c=1 "            \
    "fp8_dense m=300 n=264 k=656 out=fp32 c=1  fp8_dense m=20 n=264 k=656 b_scale=row "                                \
    "fp8_dense m=133 n=512 k=512 head_left=128 head_mid=64 head_right=128 "                                            \
    "bf16_dense m=20 n=240 k=264 head_left=56 head_mid=8 head_right=24 c=1 "                                           \
    "bf16_dense m=133 n=264 k=264 a_major=mn  bf16_dense m=133 n=264 k=264 b_major=mn "                                \
    "bf16_dense m=133 n=264 k=261 a_major=mn b_major=mn out=fp32 c=1 "                                                 \
    "bmk_bnk_mn s=37 m=20 n=136 k=72 out=bf16 c=0  bhr_hdr_bhd b=37 h=3 r=264 d=136 c=1 "                              \
    "bf16_masked groups=3 rows=50 n=264 k=264 b_major=mn  fp8_masked groups=3 rows=50 n=264 k=272 out=fp32 "           \
    "fp8_k_grouped groups=3 m=133 n=136 k=640 "

/* First, because it compiles nearly every kernel at once. */
static void every_candidate_is_right(void **state) {
    (void)state;
    assert_gemms_right(EVERY_KIND_OF_CALL, (gemm_test){.config_step = 1});
}

static void options_are_right_with_many_configs(void **state) {
    (void)state;
    assert_gemms_right(FEATURE_CALLS, (gemm_test){.variation.strided = true, .config_step = 3});
}

static void odd_dense_shapes(void **state) {
    (void)state;
    static const int ms[] = {0, 1, 133}, ns[] = {8, 24, 576, 2112}, ks[] = {128, 144, 1152, 2880};
    static text calls;
    for (int i = 0; i < COUNT_OF(ms); ++i)
        for (int j = 0; j < COUNT_OF(ns); ++j)
            for (int l = 0; l < COUNT_OF(ks); ++l)
                text_printf(&calls, "fp8_dense m=%d n=%d k=%d bf16_dense m=%d n=%d k=%d ", ms[i], ns[j], ks[l], ms[i],
                            ns[j], ks[l]);
    assert_gemms_right(text_string(&calls), (gemm_test){0});
    text_free(&calls);
}

/* Loops that take two K blocks a turn, or hold one back. */
static void short_sums_with_every_config(void **state) {
    (void)state;
    assert_gemms_right("fp8_dense m=133 n=264 k=128  fp8_dense m=133 n=264 k=256  fp8_dense m=133 n=264 k=384 "
                       "fp8_dense m=133 n=264 k=512",
                       (gemm_test){.config_step = 1});
}

/* Whole, split and staged tiles, both ways round, with C, a bias and padding rows, in 16 and 32 bits. */
#define ANY_N_CALLS                                                                                                    \
    "bf16_dense m=5 n=1 k=1000  bf16_dense m=5 n=1076 k=1000  bf16_dense m=40 n=333 k=1000 c=1 bias=bf16 "             \
    "bf16_dense m=300 n=1 k=328  bf16_dense m=300 n=589 k=1000  fp8_wgrad m=300 n=333 k=656 "                          \
    "fp8_contiguous groups=5 rows=150 n=333 k=656  fp4_masked groups=5 rows=50 n=333 k=672 "

static void any_n_with_every_config(void **state) {
    (void)state;
    assert_gemms_right(ANY_N_CALLS, (gemm_test){.config_step = 1});
}

/* On two SMs, the store warp takes all but the last tiles. */
static void any_n_at_any_address(void **state) {
    (void)state;
    for (c_placement c = C_SEPARATE; c <= C_IS_D; ++c)
        assert_gemms_right(ANY_N_CALLS,
                           (gemm_test){.variation = {.c = c, .strided = true}, .sm_budget = 2, .config_step = 3});
}

/* The plain B's rows are padded with NaN. */
static void any_k(void **state) {
    (void)state;
    for (int strided = 0; strided < 2; ++strided)
        assert_gemms_right(
            "bf16_dense m=1 n=584 k=1076  bf16_dense m=1100 n=589 k=4099  bf16_dense m=5 n=584 k=3 "
            "bf16_dense m=133 n=264 k=261 a_major=mn  bf16_dense m=133 n=264 k=261 b_major=mn "
            "fp8_dense m=5 n=584 k=1  fp8_dense m=133 n=584 k=88  fp8_dense m=133 n=584 k=1001 "
            "fp8_masked groups=5 rows=9 n=584 k=40  fp8_contiguous groups=5 rows=150 n=584 k=88 "
            "fp4_dense m=5 n=584 k=48  fp4_dense m=5 n=584 k=360 "
            "fp4_masked groups=5 rows=50 n=584 k=361 a_scale=ue8m0 "
            "quant_dense weights=int4 acts=bf16 m=5 n=333 k=1076  quant_dense weights=mxfp8 acts=e4m3 m=5 n=333 k=88",
            (gemm_test){.variation.strided = strided});
}

/* Each group has an order of its own. The longest row does not fit shared memory. */
static void a_takes_the_order_of_its_weights(void **state) {
    (void)state;
#define REORDERED " weights=int4 reordered=1 n=136 "
    for (int strided = 0; strided < 2; ++strided)
        assert_gemms_right(
            "quant_dense" REORDERED "acts=bf16 m=5 k=4099  quant_dense" REORDERED "acts=bf16 m=1100 k=384 "
            "quant_dense" REORDERED "acts=bf16 m=2 k=131072  quant_dense" REORDERED "acts=e4m3 m=5 k=333 "
            "quant_masked" REORDERED "acts=bf16 groups=5 rows=9 k=384 "
            "quant_contiguous" REORDERED "acts=bf16 groups=5 rows=9 k=384 layout=ids "
            "quant_contiguous" REORDERED "acts=bf16 groups=5 rows=9 k=384 layout=prefix_sums "
            "quant_contiguous" REORDERED "acts=bf16 groups=300 rows=9 k=384 layout=offsets",
            (gemm_test){.variation.strided = strided});
#undef REORDERED
}

static void every_small_row_count(void **state) {
    (void)state;
    assert_gemms_right("fp8_dense m=1..270 n=576 k=1152  bmk_bnk_mn s=1..40 m=128 n=136 k=128", (gemm_test){0});
}

/* The first call's lines of partial sums straddle rows. The second's straddle the sums, so none may be dropped. */
static void dropping_partial_sums_from_l2_loses_none(void **state) {
    (void)state;
    assert_gemms_right("bmk_bnk_mn s=300 m=20 n=136 k=72  bmk_bnk_mn s=300 m=21 n=136 k=72",
                       (gemm_test){.config_step = 1});
}

static void parts_that_take_batches_in_turn_miss_none(void **state) {
    (void)state;
    assert_gemms_right("bmk_bnk_mn s=1207 m=70 n=136 k=72", (gemm_test){.sm_budget = 12, .config_step = 1});
}

static void offsets_past_32_bits(void **state) {
    (void)state;
    assert_gemms_right("fp8_dense m=1048704 n=4096 k=128  fp8_dense m=524416 n=4096 k=128 "
                       "fp8_dense m=1048704 n=8 k=4224  fp8_masked groups=3 rows=100 n=8192 k=128 max_m=262208",
                       (gemm_test){0});
}

static void empty_calls_write_nothing(void **state) {
    (void)state;
    assert_gemms_right("fp8_dense m=0 n=576 k=1152 c=1  fp8_dense m=5 n=0 k=128  bmk_bnk_mn s=3 m=0 n=128 k=128 "
                       "bhr_hdr_bhd b=0 h=4 r=128 d=128  bhr_hdr_bhd b=4 h=0 r=128 d=128 "
                       "fp8_contiguous groups=4 rows=0 n=128 k=128  fp8_masked groups=4 rows=0 n=128 k=128",
                       (gemm_test){0});
}

static void an_empty_sum_gives_c_or_zeros(void **state) {
    (void)state;
    for (c_placement c = C_SEPARATE; c <= C_IS_D; ++c)
        assert_gemms_right("fp8_dense m=5 n=136 k=0  fp8_dense m=300 n=136 k=0 c=1  fp8_wgrad m=133 n=136 k=0 "
                           "bf16_dense m=133 n=136 k=0  bmk_bnk_mn s=0 m=133 n=136 k=128 "
                           "bmk_bnk_mn s=3 m=133 n=136 k=0 out=bf16 c=0  bhr_hdr_bhd b=5 h=3 r=0 d=136 "
                           "fp8_masked groups=3 rows=20 n=136 k=0  fp8_contiguous groups=3 rows=20 n=136 k=0 "
                           "fp8_k_grouped groups=3 m=136 n=136 k=0 c=1  bf16_k_grouped groups=3 m=136 n=136 k=0",
                           (gemm_test){.variation.c = c});
}

static void scales_in_either_order(void **state) {
    (void)state;
    for (int flips = 1; flips < 4; ++flips)
        assert_gemms_right(EVERY_KIND_OF_CALL,
                           (gemm_test){.variation = {.flip_a_scale = flips & 1, .flip_b_scale = flips & 2}});
}

static void strided_tensors(void **state) {
    (void)state;
    assert_gemms_right(EVERY_KIND_OF_CALL, (gemm_test){.variation.strided = true});
}

static void c_is_separate_or_d(void **state) {
    (void)state;
    for (c_placement c = C_SEPARATE; c <= C_IS_D; ++c)
        assert_gemms_right(FEATURE_CALLS "bmk_bnk_mn s=37 m=133 n=136 k=200  fp8_wgrad m=300 n=584 k=656 "
                                         "bf16_k_grouped groups=5 m=264 n=328 k=384 c=1",
                           (gemm_test){.variation = {.c = c, .strided = true}});
}

static void sm_budgets(void **state) {
    (void)state;
    static const int budgets[] = {1, 7, 64};
    for (int i = 0; i < COUNT_OF(budgets); ++i)
        assert_gemms_right(EVERY_KIND_OF_CALL, (gemm_test){.sm_budget = budgets[i], .config_step = 11});
}

/* Whole and ragged pieces, staged all at once and one at a time, with the shortest K and with a long one. */
static void results_are_stored_beside_the_next_tile(void **state) {
    (void)state;
    assert_gemms_right("fp8_dense m=400 n=840 k=16  fp8_dense m=400 n=840 k=128 out=fp32  fp8_wgrad m=600 n=584 k=128 "
                       "fp8_masked groups=5 rows=150 n=584 k=4240  fp4_masked groups=5 rows=50 n=840 k=32 "
                       "fp4_masked groups=5 rows=20 n=840 k=672",
                       (gemm_test){.sm_budget = 2, .config_step = 1});
}

/* With 9, 10 and 11 tiles on 8 SMs, or as many clusters' on 16. The last tile ends in its first half, at its middle, or
 * in its second. The groups are more than a warp holds at once. */
static void clusters_share_the_tiles_of_a_last_wave(void **state) {
    (void)state;
    for (int sms = 8; sms <= 16; sms *= 2)
        assert_gemms_right("fp8_dense m=200 n=2120 k=272  fp8_dense m=200 n=2432 k=272 c=1 "
                           "bf16_dense m=200 n=2760 k=136  bf16_dense m=200 n=2120 k=136 b_major=mn "
                           "fp8_contiguous groups=3 rows=150 n=712 k=656  bf16_masked groups=35 rows=100 n=200 k=328",
                           (gemm_test){.variation.strided = sms == 8, .sm_budget = sms, .config_step = 1});
}

static void zero_blocks_and_zero_scales(void **state) {
    (void)state;
    assert_gemms_right(EVERY_KIND_OF_CALL, (gemm_test){.variation.values = VALUES_WITH_ZEROS});
}

static void long_sums_of_positive_values(void **state) {
    (void)state;
    assert_gemms_right("fp8_dense m=16 n=1024 k=16384  fp8_dense m=1024 n=2048 k=16384 "
                       "fp8_masked groups=2 rows=50 n=512 k=16384  bf16_dense m=256 n=512 k=16384 out=fp32 "
                       "bmk_bnk_mn s=128 m=128 n=128 k=128",
                       (gemm_test){.variation.values = VALUES_POSITIVE});
}

/* Spoils four bytes after a right run. */
static void assert_judged_wrong(op_trial *trial, ptrdiff_t offset, uint32_t bits, const char *reason) {
    trial_verdict result;
    assert_trial_right(trial, NULL);
    const dg_gemm_args *args = trial->workload->arguments(trial, 0);
    gpu_upload(trial->gpu, (char *)args->d.data + offset, &bits, sizeof bits);
    assert_ok(trial_verify(trial, &result));
    assert_true(result.wrong);
    assert_contains(result.reason, reason);
}

static void the_judge_notices_each_kind_of_fault(void **state) {
    (void)state;
    enum { ROW_BYTES = 264 * 4, QUIET_NAN = 0x7FC00000, THOUSAND = 0x447A0000 };
    op_trial trial;
    start_gemm(&trial, "fp8_dense m=300 n=264 k=656 out=fp32", &(gemm_variation){.strided = true});
    assert_judged_wrong(&trial, 8, QUIET_NAN, "1 elements are off, within D[0..0][0..0][2..2]");
    assert_judged_wrong(&trial, 0, THOUSAND, "D[0][0][0] is 1000,");
    assert_judged_wrong(&trial, ROW_BYTES, 0, "4 bytes that must be left alone were written, the first at element 264");
    assert_judged_wrong(&trial, -64, 0, "4 bytes were written just outside");
}

static const struct CMUnitTest tests[] = {
    cmocka_unit_test(every_candidate_is_right),
    cmocka_unit_test(the_judge_notices_each_kind_of_fault),
    cmocka_unit_test(options_are_right_with_many_configs),
    cmocka_unit_test(odd_dense_shapes),
    cmocka_unit_test(short_sums_with_every_config),
    cmocka_unit_test(any_n_with_every_config),
    cmocka_unit_test(any_n_at_any_address),
    cmocka_unit_test(any_k),
    cmocka_unit_test(a_takes_the_order_of_its_weights),
    cmocka_unit_test(every_small_row_count),
    cmocka_unit_test(empty_calls_write_nothing),
    cmocka_unit_test(an_empty_sum_gives_c_or_zeros),
    cmocka_unit_test(scales_in_either_order),
    cmocka_unit_test(strided_tensors),
    cmocka_unit_test(c_is_separate_or_d),
    cmocka_unit_test(sm_budgets),
    cmocka_unit_test(results_are_stored_beside_the_next_tile),
    cmocka_unit_test(clusters_share_the_tiles_of_a_last_wave),
    cmocka_unit_test(zero_blocks_and_zero_scales),
    cmocka_unit_test(long_sums_of_positive_values),
    cmocka_unit_test(dropping_partial_sums_from_l2_loses_none),
    cmocka_unit_test(parts_that_take_batches_in_turn_miss_none),
    cmocka_unit_test(offsets_past_32_bits),
};
GPU_TEST_MAIN(tests)
