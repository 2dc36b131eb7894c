/* What only the MXFP4 GEMMs have. The other GEMM tests run them too. */
#include "gpu/support/gemm_on_host.h"
#include "gpu/support/gemm_test.h"
#include "harness/gemm/state.h"
#include "harness/token/mirror.h"
#include "harness/token/reference.h"

#include <math.h>

enum { GROUP = 32, E4M3_ONE = 0x38, FP4_ONE = 2, UE8M0_ONE = 127 };
enum { WINDOW = 26 /* The widest spread of exponents that shares a wgmma. */ };

static uint64_t random_state = 5;

static int below(int limit) {
    return (int)random_below(&random_state, limit);
}

static float weight_at(const host_tensor *inputs, int64_t row, int64_t k) {
    return ldexpf((float)e2m1_value(nibble_at(&inputs[GEMM_B], row, k)),
                  *byte_at(&inputs[GEMM_B_SCALE], row, k / GROUP) - UE8M0_ONE);
}

/* Rows differ in their spread and in where it lies, and in every third row only lone groups leave its middle. Every
 * other row also has groups of zeros, with scale byte 0 or any other. */
static void sample_weights(const host_tensor *inputs, int64_t n, int64_t k) {
    enum { LARGEST = 252 /* 6 times its scale is still finite. */ };
    static const int spreads[] = {0, WINDOW, WINDOW + 1, 40, 100, LARGEST};
    for (int64_t row = 0; row < n; row++) {
        /* A warp has 16 rows: some warps get one spread, and others a mix. */
        const int spread = spreads[(row < 96 ? row / 16 : row + row / 6) % COUNT_OF(spreads)];
        const int least = row % 4 < 2 && spread <= 100 ? UE8M0_ONE - spread : below(LARGEST - spread + 1);
        for (int64_t group = 0; group < k / GROUP; group++) {
            const bool zeros = row % 2 == 1 && below(5) == 0;
            const bool usual = row % 3 == 2 && below(8) > 0;
            const int above = usual ? spread / 2 : below(2) ? spread * below(2) : below(spread + 1);
            *byte_at(&inputs[GEMM_B_SCALE], row, group) = (uint8_t)(zeros ? below(2) * below(255) : least + above);
            for (int i = 0; i < GROUP / 2; i++)
                *byte_at(&inputs[GEMM_B], row, group * GROUP / 2 + i) = (uint8_t)(zeros ? 0 : below(256));
        }
    }
}

/* Each token is 1 at a single k, so D holds weights, and even the least one shows. */
static bool weights_come_out_exactly(op_trial *trial, const op_config *config) {
    const gemm_problem *gemm = as_gemm(&trial->call.problem);
    host_tensor inputs[HOST_INPUTS];
    inputs_on_host(trial, inputs);
    const int64_t first_k = below((int)gemm->k), k_step = 37;
    sample_weights(inputs, gemm->n, gemm->k);
    for (int64_t token = 0; token < gemm->m; token++) {
        *byte_at(&inputs[GEMM_A], token, (first_k + token * k_step) % gemm->k) = E4M3_ONE;
        for (int64_t block = 0; block < inputs[GEMM_A_SCALE].view.shape[1]; block++)
            *float_at(&inputs[GEMM_A_SCALE], token, block) = 1;
    }
    const host_tensor d = multiply_from_host(trial, config, inputs);
    for (int64_t token = 0; token < gemm->m; token++)
        for (int64_t row = 0; row < gemm->n; row++) {
            const int64_t k = (first_k + token * k_step) % gemm->k;
            if (*float_at(&d, token, row) != weight_at(inputs, row, k))
                return is_ok(FAIL(DG_CUDA_FAILED, "B[%d][%d] is %a, and came out as %a for token %d", (int)row, (int)k,
                                  weight_at(inputs, row, k), *float_at(&d, token, row), (int)token));
        }
    return true;
}

static void weights_are_exact_at_any_spread(void **state) {
    (void)state;
    assert_gemms_right(
        "fp4_dense m=8 n=200 k=1184 out=fp32  fp4_dense m=30 n=200 k=1024 out=fp32 b_layout=checkpoint "
        "fp4_dense m=416 n=200 k=416 out=fp32  fp4_dense m=512 n=200 k=512 out=fp32 b_layout=checkpoint "
        "fp4_dense m=8 n=200 k=1184 out=fp32 a_scale=token  fp4_dense m=200 n=200 k=1184 out=fp32 a_scale=token",
        (gemm_test){.variation.b_scale_type = DG_UE8M0, .config_step = 2, .scenario = weights_come_out_exactly});
}

/* A token's outliers are 2^token above the rest. Its third group of each four is zeros, under a far larger scale. */
static void sample_outliers(const host_tensor *inputs, int64_t m, int64_t k) {
    for (int64_t token = 0; token < m; token++)
        for (int64_t i = 0; i < k; i++) {
            const int64_t group = i / GROUP % 4;
            const int bits = below(0x7F) | below(2) << 7;
            *byte_at(&inputs[GEMM_A], token, i) = (uint8_t)(group == 2 ? 0 : bits);
            *byte_at(&inputs[GEMM_A_SCALE], token, i / GROUP) =
                (uint8_t)(group == 2 ? 200 : 110 + (group == 1) * token);
        }
}

/* B is the identity, so D holds A as the kernel saw it. */
static void rebased_activations_keep_their_bound(void **state) {
    (void)state;
    enum { TOKENS = 30, K = 352 };
    op_trial trial;
    start_gemm(&trial, "fp4_dense m=30 n=352 k=352 out=fp32 a_scale=ue8m0",
               &(gemm_variation){.a_scale_type = DG_UE8M0, .b_scale_type = DG_UE8M0});
    host_tensor inputs[HOST_INPUTS];
    inputs_on_host(&trial, inputs);
    sample_outliers(inputs, TOKENS, K);
    for (int row = 0; row < K; row++) {
        *byte_at(&inputs[GEMM_B], row, row / 2) = (uint8_t)(FP4_ONE << (row % 2 * 4));
        for (int group = 0; group < K / GROUP; group++)
            *byte_at(&inputs[GEMM_B_SCALE], row, group) = UE8M0_ONE;
    }
    const host_tensor d = multiply_from_host(&trial, NULL, inputs);
    for (int token = 0; token < TOKENS; token++)
        for (int k = 0; k < K; k++) {
            const double largest = ldexp(1, 110 + token - UE8M0_ONE), seen = *float_at(&d, token, k);
            const double value = ldexp(reference_decode(DG_E4M3, *byte_at(&inputs[GEMM_A], token, k)),
                                       *byte_at(&inputs[GEMM_A_SCALE], token, k / GROUP) - UE8M0_ONE);
            if (!(fabs(seen - value) <= (fabs(value) >= 0x1p-6 * largest ? 0 : 0x1p-10 * largest)))
                fail_test("A[%d][%d] is %a, and came out as %a", token, k, value, seen);
        }
}

static void sums_are_right_at_any_spread(void **state) {
    (void)state;
    static const int spreads[] = {WINDOW, WINDOW + 1, 40, 100};
    for (int i = 0; i < COUNT_OF(spreads); i++)
        assert_gemms_right(FP4_CALLS "  fp4_masked groups=3 rows=150 n=264 k=1440 a_scale=token",
                           (gemm_test){.variation.b_scale_spread = spreads[i], .config_step = 3});
}

static void scales_of_every_type_and_order(void **state) {
    (void)state;
    static const int types[] = {DG_UE8M0, DG_UE8M0X4, DG_FP32};
    for (int i = 0; i < 4 * COUNT_OF(types); i++)
        assert_gemms_right(FP4_CALLS, (gemm_test){.variation = {.strided = i & 1,
                                                                .flip_a_scale = i & 1,
                                                                .flip_b_scale = i & 2,
                                                                .b_scale_type = types[i / 4],
                                                                .a_scale_type = i & 2 ? DG_UE8M0 : DG_UE8M0X4}});
}

/* Scales of every sort: powers of two, others, negative ones and zeros. Some runs of them have only the first. */
static bool any_scale_gives_the_product(op_trial *trial, const op_config *config) {
    static const float sorts[] = {1, 1.5F, 0.7F, 1.01F, -1, -1.3F, 0, 0x1p-127F};
    const host_tensor scales = on_host(trial, GEMM_B_SCALE);
    for (size_t i = 0; i < scales.bytes / sizeof(float); i++)
        ((float *)scales.host)[i] = ldexpf(sorts[i / 50 % 3 == 0 ? 0 : below(COUNT_OF(sorts))], below(3));
    gpu_upload(trial->gpu, gemm_buffer_of(trial, GEMM_B_SCALE).start, scales.host, scales.bytes);
    ((gemm_trial *)trial->state)->reference.ready = false;
    return gemm_runs_right(trial, config);
}

static void fp32_scales_need_not_be_powers_of_two(void **state) {
    (void)state;
    assert_gemms_right(
        FP4_CALLS "  fp4_dense m=8 n=200 k=4128 out=fp32  fp4_dense m=8 n=200 k=1184 out=fp32 a_scale=token",
        (gemm_test){.variation.b_scale_type = DG_FP32, .config_step = 5, .scenario = any_scale_gives_the_product});
}

/* The last warp of each tile has rows past N, whose exponents are what shared memory held before. */
static void junk_past_n_changes_no_bit(void **state) {
    (void)state;
    assert_gemms_right("fp4_dense m=8 n=200 k=4096 out=fp32  fp4_masked groups=3 rows=40 n=136 k=2048 out=fp32",
                       (gemm_test){.variation.b_scale_spread = WINDOW + 3, .scenario = repeats_give_the_same_bits});
}

static void edges_and_options(void **state) {
    (void)state;
    assert_gemms_right("fp4_dense m=1..200 n=136 k=416  fp4_dense m=0 n=8 k=32  fp4_dense m=3 n=8 k=32 "
                       "fp4_dense m=20 n=136 k=0 a_scale=ue8m0  fp4_dense m=133 n=264 k=2880 c=1 b_layout=checkpoint "
                       "fp4_dense m=133 n=512 k=512 head_left=128 head_mid=64 head_right=128 "
                       "fp4_masked groups=3 rows=1..260 n=136 k=160  fp4_masked groups=3 rows=50 n=264 k=288 out=fp32 "
                       "fp4_contiguous groups=37 rows=21 n=264 k=672 layout=offsets "
                       "fp4_contiguous groups=5 rows=300 n=264 k=672 layout=prefix_sums alignment=16",
                       (gemm_test){0});
    assert_gemms_right("fp4_dense m=16 n=1024 k=16384  fp4_dense m=512 n=1024 k=16384 "
                       "fp4_dense m=512 n=1024 k=16384 a_scale=token",
                       (gemm_test){.variation.values = VALUES_POSITIVE});
}

/* Such long calls have tiles with room for 64 rows, which they load and multiply from 8 up. */
static void groups_may_far_outgrow_a_small_hint(void **state) {
    (void)state;
    assert_gemms_right("fp4_masked groups=96 rows=4 n=1000 k=2048  fp4_masked groups=96 rows=4 n=1000 k=2048 "
                       "actual_rows=13  fp4_contiguous groups=96 rows=4 n=1000 k=2048 actual_rows=60",
                       (gemm_test){.config_step = 3});
}

static void packing_gives_the_documented_bytes(void **state) {
    (void)state;
    for (int gap = 0; gap < 2; gap++) {
        const trial_options options = {.variation = &(token_variation){.gap = gap}};
        assert_call_right("pack_fp4 n=133 k=2880", &options);
        assert_call_right("pack_fp4 n=24 k=32 groups=5", &options);
        assert_call_right("pack_fp4 n=0 k=32", &options);
    }
}

static const struct CMUnitTest tests[] = {
    cmocka_unit_test(packing_gives_the_documented_bytes),    cmocka_unit_test(weights_are_exact_at_any_spread),
    cmocka_unit_test(rebased_activations_keep_their_bound),  cmocka_unit_test(sums_are_right_at_any_spread),
    cmocka_unit_test(scales_of_every_type_and_order),        cmocka_unit_test(edges_and_options),
    cmocka_unit_test(fp32_scales_need_not_be_powers_of_two), cmocka_unit_test(junk_past_n_changes_no_bit),
    cmocka_unit_test(groups_may_far_outgrow_a_small_hint),
};
GPU_TEST_MAIN(tests)
