/* What dg_linear refuses, and which launches and kernels a call takes. */
#include "base/arith.h"
#include "support/packed_arguments.h"
#include "support/planning.h"

#include <stdio.h>

/* With so many rows, a launch of its own converts the input. */
enum { M = 40, N = 384, K = 256 };

static const dg_function function = DG_FN_LINEAR;
static dg_linear_args good, args;

static int set_up(void **state) {
    (void)state;
    good = (dg_linear_args){.size = sizeof good,
                            .x = TENSOR(DG_BF16, M, K),
                            .linears.l1 = weights_of(fp8, 0, N, K),
                            .y = TENSOR(DG_BF16, M, N)};
    return 0;
}

static void gate(dg_weights_format format) {
    args.flags = DG_LINEAR_ACTIVATED;
    args.linears.l1 = weights_of(format, 0, 2 * N, K);
}

static void make_mlp(dg_weights_format format) {
    gate(format);
    args.linears.l2 = weights_of(format, 0, K, N);
    args.y = TENSOR(DG_BF16, M, K);
}

static void a_linear(void **state) {
    (void)state;
    ACCEPTED(2, (void)0);
    ACCEPTED(2, args.x.stride[0] = K + 1, args.linears.l1_bias = TENSOR(DG_FP32, N));
    ACCEPTED(1, args.linears.l1 = weights_of(int4, 0, N, K));
    ACCEPTED(1, args.linears.precision = DG_PRECISION_16_BIT);
    ACCEPTED(1, args.x.shape[0] = args.y.shape[0] = 1);
    ACCEPTED(0, args.x.shape[0] = args.y.shape[0] = 0, args.x.data = args.y.data = NULL);
    UNSERVED("x.dtype", args.x.dtype = DG_FP32);
    UNSERVED("y.dtype", args.y.dtype = DG_FP16);
    UNSERVED("flags", args.flags = 64);
    UNSERVED("x.stride[0] = 257", args.linears.l1 = weights_of(bf16, 0, N, K), args.x.stride[0] = K + 1);
    UNSERVED("y.stride[0] = 385", args.y.stride[0] = N + 1);
    REFUSED("y.shape[0]", args.y.shape[0]--);
    REFUSED("y.shape[1]", args.y.shape[1]--);
    REFUSED("linears.l1", args.x.shape[1] -= 8);
    REFUSED("linears.l1", args.linears.l1 = weights_of(fp8, 3, N, K));
    REFUSED("linears.l1_bias", args.linears.l1_bias = TENSOR(DG_BF16, N + 1));
    REFUSED("need DG_LINEAR_ACTIVATED", args.activation = DG_EXPERT_GELU);
    REFUSED("x.data is null", args.x.data = NULL);
}

static void a_quantized_result(void **state) {
    (void)state;
    ACCEPTED(3, gate(fp8), args.y.dtype = DG_E4M3, args.y_scale = TENSOR(DG_FP32, M, N / 128));
    ACCEPTED(2, gate(mxfp4), args.y.dtype = DG_E4M3, args.y_scale = TENSOR(DG_FP32, M, 1));
    REFUSED("y_scale", args.y.dtype = DG_E4M3);
    REFUSED("y_scale.shape[1] = 2", args.y.dtype = DG_E4M3, args.y_scale = TENSOR(DG_FP32, M, 2));
    REFUSED("needs an E4M3 y", args.y_scale = TENSOR(DG_FP32, M, 1));
    UNSERVED("y.dtype", make_mlp(fp8), args.y.dtype = DG_E4M3, args.y_scale = TENSOR(DG_FP32, M, 1));
}

static void an_mlp(void **state) {
    (void)state;
    ACCEPTED(4, make_mlp(fp8));
    ACCEPTED(3, make_mlp(with_flags(int4, DG_WEIGHTS_ZERO_POINTS)));
    ACCEPTED(2, make_mlp(int4), args.x.shape[0] = args.y.shape[0] = 1);
    REFUSED("linears.l", make_mlp(channels), args.linears.l2 = weights_of(channels, 0, K, N + 16));
    REFUSED("y.shape[1]", make_mlp(fp8), args.y = TENSOR(DG_BF16, M, N));
}

static void a_call_has_the_problem_of_its_text(void **state) {
    (void)state;
    op_call call;
    args = good;
    make_mlp(fp8);
    args.flags |= DG_LINEAR_CONSTANT_WEIGHTS;
    assert_ok(op_describe(op_find_function(function), &args, true, &call));
    const op_call parsed =
        parsed_call("linear weights=fp8 m=40 n=384 k=256 linears=2 activation=silu gating=halves constant=1");
    assert_memory_equal(&call.problem, &parsed.problem, sizeof call.problem);
}

static void warm_up_finds_every_kernel(void **state) {
    (void)state;
    static const char *const linears[] = {"weights=fp8 n=2112 k=7168", "weights=16_bit n=77 k=133",
                                          "weights=mxfp4 n=1536 k=4096 linears=2 activation=silu gating=halves",
                                          "weights=int4 packing=both n=768 k=2048 linears=2 activation=gelu"};
    for (int i = 0; i < COUNT_OF(linears); i++)
        for (int m = 1; m < 20000; m += m / 4 + 1) {
            char line[200];
            snprintf(line, sizeof line, "linear m=%d %s", m, linears[i]);
            const op_call call = parsed_call(line);
            device_info device = h100();
            kernel_set set = {0};
            assert_ok(kernel_set_add_call(&set, &call, power_of_two_from(m), power_of_two_from(m), &device));
            for (int variant = 0; variant < 3; variant++) {
                device.batch_invariant = variant == 1;
                device.sm_budget = variant == 2 ? 7 : device.sm_count;
                assert_ok(op_make_plan(&call, &device, NULL, NULL, &plan));
                for (const plan_step *step = plan.steps; step < plan.steps + plan.step_count; step++) {
                    assert_true((int)step->shared_bytes <= device.shared_bytes_per_block);
                    if (count_kernel(&set, &step->kernel) != 1)
                        fail_test("%s: warm-up lacks %s", line, step->kernel.name);
                }
            }
            kernel_set_free(&set);
        }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_linear), cmocka_unit_test(a_quantized_result),
                                       cmocka_unit_test(an_mlp), cmocka_unit_test(a_call_has_the_problem_of_its_text),
                                       cmocka_unit_test(warm_up_finds_every_kernel)};
    return cmocka_run_group_tests(tests, set_up, NULL);
}
