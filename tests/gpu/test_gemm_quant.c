/* Packed weights, with 16-bit activations, and INT4 with E4M3 ones. */
#include "gpu/support/gemm_on_host.h"
#include "harness/token/reference.h"
#include "ops/tensor.h"

#include <math.h>
#include <string.h>

/* Every NAN_ROWS-th row of B has a NaN among its codes, scales or zero points. */
enum { NAN_ROWS = 13 };

static uint64_t random_state = 9;

static int64_t below(int64_t limit) {
    return random_below(&random_state, limit);
}

static void store_bits(const host_tensor *tensor, int64_t row, int64_t column, uint32_t bits) {
    memcpy(byte_at(tensor, row, column), &bits, (size_t)dtype_bytes(tensor->view.dtype));
}

static double value_at(const host_tensor *tensor, int64_t row, int64_t column) {
    uint32_t bits = 0;
    memcpy(&bits, byte_at(tensor, row, column), (size_t)dtype_bytes(tensor->view.dtype));
    return reference_decode(tensor->view.dtype, bits);
}

static uint32_t any_e4m3(void) {
    const uint32_t bits = (uint32_t)below(256);
    return (bits & 0x7F) == 0x7F ? 0 : bits;
}

typedef struct {
    const gemm_problem *gemm; /* With B as the checkpoint has it. */
    host_tensor inputs[HOST_INPUTS];
} weights;

static uint8_t *beside_weight(const weights *of, int slot, int64_t row, int64_t k) {
    const int64_t block = of->gemm->b_format.scale_block;
    return byte_at(&of->inputs[slot], row / block_rows(block), k / block_k(block));
}

/* To nearest even, whatever the exponent. */
static double to_precision_of(int64_t dtype, double value) {
    int exponent;
    const int bits = dtype == DG_BF16 ? 8 : 11;
    const double fraction = frexpf((float)value, &exponent);
    return ldexp(nearbyint(ldexp(fraction, bits)), exponent - bits);
}

static float weight_at(const weights *of, int64_t row, int64_t k) {
    const operand_format *format = &of->gemm->b_format;
    const host_tensor *codes = &of->inputs[GEMM_B];
    uint32_t scale_bits = 0;
    memcpy(&scale_bits, beside_weight(of, GEMM_B_SCALE, row, k), (size_t)dtype_bytes(format->scale_type));
    const int zero_point = format->has_zero_point ? *beside_weight(of, TRIAL_ZERO_POINTS, row, k) : 8;
    const double code = format->type == DG_E4M3     ? value_at(codes, row, k)
                        : format->type == DG_E2M1X2 ? e2m1_value(nibble_at(codes, row, k))
                                                    : nibble_at(codes, row, k) - zero_point;
    const double exact = code * reference_decode(format->scale_type, scale_bits);
    if (format->scale_type == DG_E4M3)
        return (float)(exact * value_at(&of->inputs[TRIAL_TENSOR_SCALE], 0, 0));
    const bool rounds = scaled_in_loop(format) && of->gemm->a_format.type != DG_E4M3;
    return (float)(rounds ? to_precision_of(of->gemm->a_format.type, exact) : exact);
}

static void plant_nan(const weights *of, int64_t row) {
    const operand_format *format = &of->gemm->b_format;
    const int64_t k = below(of->gemm->k);
    if (format->type == DG_E4M3)
        *byte_at(&of->inputs[GEMM_B], row, k) = POISON_BYTE;
    else if (format->has_zero_point && row % 2 == 0)
        *beside_weight(of, TRIAL_ZERO_POINTS, row, k) = (uint8_t)(17 + below(239));
    else
        memset(beside_weight(of, GEMM_B_SCALE, row, k), POISON_BYTE, (size_t)dtype_bytes(format->scale_type));
}

/* Rows lie anywhere in FP32's range, and a row's scales as far apart as leaves its weights normal in A's type. Where
 * packing does not move rows into FP16's range, they start there. */
static void sample_scales(const weights *of, int64_t row) {
    const operand_format *format = &of->gemm->b_format;
    const bool fp16 = of->gemm->a_format.type == DG_FP16;
    const bool narrow = format->scale_type == DG_FP16 || (fp16 && format->type == DG_E4M3);
    const int64_t lowest = format->scale_type == DG_FP16 ? -14 : narrow ? -4 : below(150) - 100;
    const int64_t spread = format->scale_type == DG_FP16 ? 25 : fp16 ? 10 : 60;
    for (int64_t k = 0; k < of->gemm->k; k += block_k(format->scale_block)) {
        const int exponent = (int)(lowest + below(spread));
        const float scale = ldexpf(1 + (float)below(1 << 23) * 0x1p-23F, exponent) * (below(2) ? 1.0F : -1.0F);
        const uint32_t bits = format->scale_type == DG_E4M3 ? any_e4m3()
                              : format->scale_type == DG_UE8M0
                                  ? (uint32_t)(127 + exponent)
                                  : reference_encode(format->scale_type, below(20) ? scale : 0);
        memcpy(beside_weight(of, GEMM_B_SCALE, row, k), &bits, (size_t)dtype_bytes(format->scale_type));
    }
}

/* Bytes between and after the scales are NaN. */
static void sample_weights(const weights *of) {
    const host_tensor *codes = &of->inputs[GEMM_B], *zero_points = &of->inputs[TRIAL_ZERO_POINTS];
    memset(of->inputs[GEMM_B_SCALE].host, POISON_BYTE, of->inputs[GEMM_B_SCALE].bytes);
    for (size_t i = 0; i < codes->bytes; i++)
        codes->host[i] = (uint8_t)(codes->view.dtype == DG_E4M3 ? any_e4m3() : below(256));
    for (size_t i = 0; i < zero_points->bytes; i++)
        zero_points->host[i] = (uint8_t)below(17);
    if (of->inputs[TRIAL_TENSOR_SCALE].bytes > 0)
        *float_at(&of->inputs[TRIAL_TENSOR_SCALE], 0, 0) = 3.3e-21F;
    for (int64_t row = 0; row < of->gemm->n; row++) {
        sample_scales(of, row);
        if (row % NAN_ROWS == 1)
            plant_nan(of, row);
    }
}

/* Each token is 1 at a single k, so D holds weights, most of which FP16 could not. */
static bool weights_come_out_exactly(op_trial *trial, const op_config *config) {
    const gemm_problem *gemm = &((const gemm_trial *)trial->state)->problem;
    const int64_t first_k = below(gemm->k), k_step = 37;
    weights sample = {gemm};
    inputs_on_host(trial, sample.inputs);
    sample_weights(&sample);
    for (int64_t token = 0; token < gemm->m; token++) {
        store_bits(&sample.inputs[GEMM_A], token, (first_k + token * k_step) % gemm->k,
                   reference_encode(gemm->a_format.type, 1));
        if (gemm->a_format.scale_type != DG_NONE)
            *float_at(&sample.inputs[GEMM_A_SCALE], token, 0) = 1;
    }
    const host_tensor d = multiply_from_host(trial, config, sample.inputs);
    for (int64_t token = 0; token < gemm->m; token++)
        for (int64_t row = 0; row < gemm->n; row++) {
            const int64_t k = (first_k + token * k_step) % gemm->k;
            const float expected = row % NAN_ROWS == 1 ? NAN : weight_at(&sample, row, k),
                        found = *float_at(&d, token, row);
            if (isnan(expected) ? !isnan(found) : found != expected)
                return is_ok(FAIL(DG_CUDA_FAILED, "B[%d][%d] is %a, and came out as %a for token %d", (int)row, (int)k,
                                  expected, found, (int)token));
        }
    return true;
}

/* There is a token for each k. Rows of scales have odd lengths, and the last stage is short. */
static void every_format_is_exact(void **state) {
    (void)state;
    static text calls;
#define SIZES " m=288 n=200 k=288 out=fp32 "
    for (const field_choice *each = gemm_weights; each->name; each++) {
        const operand_format format = gemm_weights_format(each->value);
        for (int form = 0; form < (format.type == DG_UINT4X2 ? 4 : 2); form++)
            text_printf(&calls, "quant_dense weights=%s acts=%s zero_point=%d" SIZES, each->name,
                        form % 2 ? "fp16" : "bf16", form / 2);
    }
    text_printf(&calls, "quant_dense weights=int4 acts=e4m3" SIZES "quant_dense weights=int4_fp16 acts=e4m3" SIZES);
    assert_gemms_right(text_string(&calls), (gemm_test){.scenario = weights_come_out_exactly});
    text_free(&calls);
}

#define EACH_LOOP(op, sizes)                                                                                           \
    op " weights=int4_g64 acts=bf16 zero_point=1 " sizes " " op " weights=e4m3_block32 acts=bf16 " sizes " " op        \
       " weights=int4 acts=e4m3 " sizes " "

/* Blocks that split K start in the middle of the rows of scales. */
static void every_candidate_is_exact(void **state) {
    (void)state;
    assert_gemms_right(EACH_LOOP("quant_dense", "m=8 n=200 k=3104 out=fp32"),
                       (gemm_test){.config_step = 3, .scenario = weights_come_out_exactly});
}

#define DENSE                                                                                                          \
    EACH_LOOP("quant_dense", "m=5 n=584 k=3104")                                                                       \
    EACH_LOOP("quant_dense", "m=100 n=584 k=672") EACH_LOOP("quant_dense", "m=300 n=584 k=672")
#define GROUPS                                                                                                         \
    EACH_LOOP("quant_masked", "groups=5 rows=3 n=264 k=672")                                                           \
    EACH_LOOP("quant_masked", "groups=5 rows=50 n=264 k=672")                                                          \
    EACH_LOOP("quant_contiguous", "groups=5 rows=300 n=264 k=672 layout=ids")                                          \
    EACH_LOOP("quant_contiguous", "groups=37 rows=12 n=264 k=672")

static void every_candidate_sums_right(void **state) {
    (void)state;
    assert_gemms_right(DENSE GROUPS, (gemm_test){.config_step = 1});
}

static void blocks_take_several_tiles_of_strided_tensors(void **state) {
    (void)state;
    assert_gemms_right(DENSE GROUPS, (gemm_test){.variation.strided = true, .sm_budget = 2, .config_step = 2});
}

static void edges_and_options(void **state) {
    (void)state;
    assert_gemms_right(EACH_LOOP("quant_dense", "m=1..20 n=8 k=32") EACH_LOOP("quant_dense", "m=0 n=8 k=32")
                           EACH_LOOP("quant_dense", "m=5 n=136 k=0")
                               EACH_LOOP("quant_dense", "m=30 n=264 k=672 c=1 alpha=0.04 bias=bf16 activation=silu"),
                       (gemm_test){0});
    assert_gemms_right("quant_dense weights=e4m3_channel acts=fp16 m=5 n=136 k=16 out=fp16 "
                       "quant_dense weights=e4m3_channel acts=e4m3 m=5 n=136 k=656 "
                       "quant_masked weights=e4m3_tensor acts=bf16 groups=3 rows=3 n=264 k=672 "
                       "quant_masked weights=mxfp8 acts=bf16 groups=3 rows=3 n=264 k=672 "
                       "quant_masked weights=nvfp4 acts=bf16 groups=3 rows=3 n=264 k=360 "
                       "quant_masked weights=mxfp4 acts=e4m3 groups=3 rows=3 n=136 k=672",
                       (gemm_test){.variation.strided = true});
    assert_gemms_right("quant_dense weights=mxfp4 acts=fp16 m=16 n=1024 k=16384 out=fp32 "
                       "quant_dense weights=mxfp4 acts=bf16 m=16 n=1024 k=16384 out=fp32",
                       (gemm_test){.variation.values = VALUES_POSITIVE});
}

static void disturbed_repeats_give_the_same_bits(void **state) {
    (void)state;
    assert_gemms_right(DENSE EACH_LOOP("quant_masked", "groups=32 rows=3 n=2048 k=2080"),
                       (gemm_test){.scenario = repeats_give_the_same_bits});
}

static const struct CMUnitTest tests[] = {
    cmocka_unit_test(every_format_is_exact),      cmocka_unit_test(every_candidate_is_exact),
    cmocka_unit_test(every_candidate_sums_right), cmocka_unit_test(blocks_take_several_tiles_of_strided_tensors),
    cmocka_unit_test(edges_and_options),          cmocka_unit_test(disturbed_repeats_give_the_same_bits),
};
GPU_TEST_MAIN(tests)
