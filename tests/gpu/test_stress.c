/* A short form of `dgjit check --stress`. */
#include "gpu/support/gpu_test.h"

#include "dgjit/quantize.h"
#include "harness/stress.h"
#include "support/command.h"
#include "support/scratch.h"

/* Every ring, with scales in quads and in words, with multicast, with K split, and with tiles that follow each other.
 */
static void no_call_differs_from_its_quiet_run(void **state) {
    (void)state;
    if (gpu_device(test_gpu())->capability != 90)
        skip();
    const command_result result = expect_dgjit(
        0, "check --stress --calls 1500  fp8_dense m=200 n=2048 k=7168  fp8_dense m=16 n=576 k=7168 "
           "fp8_contiguous groups=8 rows=256 n=2112 k=1152  fp4_masked groups=8 rows=64 n=2112 k=1152 "
           "bmk_bnk_mn s=129 m=128 n=384 k=128  paged_mqa_logits batch=37 next_n=1 context=5000 heads=64 dim=128 "
           "topk_logits rows=4 columns=32768 k=2048  hc_prenorm m=137 n=24 k=7176 splits=16 "
           "moe_fp8 tokens=133 experts=12 topk=6 hidden=1408 inter=768 "
           "moe_fp4 tokens=133 experts=12 topk=6 hidden=1408 inter=768");
    assert_contains(result.out, "15000 disturbed calls, 0 mismatches");
    assert_contains(result.out, "kernels of other processes ran in between");
    /* Blocks that lend a stage, and in turn share B and load their own. The second call shares its last wave. */
    const command_result lending = expect_dgjit(
        0, "check --stress --calls 500 --config tile_n=256\tstages=4\tcluster_m=2 "
           "fp8_contiguous groups=12 rows=330 n=4352 k=640  fp8_contiguous groups=5 rows=330 n=2304 k=640");
    assert_contains(lending.out, "1000 disturbed calls, 0 mismatches");
}

static const workload *sound_workload;
static int calls_made;

/* From the twentieth on, every tenth call leaves its last row unwritten. */
static const void *faulty_arguments(op_trial *trial, int copy) {
    static dg_quantize_args args;
    args = *(const dg_quantize_args *)sound_workload->arguments(trial, copy);
    if (++calls_made > 10 && calls_made % 10 == 0)
        args.input.shape[0]--, args.output.shape[0]--, args.scales.shape[0]--;
    return &args;
}

static void each_wrong_call_is_counted_once(void **state) {
    (void)state;
    op_trial trial;
    assert_ok(trial_create_from_text(test_gpu(), "quantize tokens=133 k=7168", NULL, &trial));
    workload faulty = *(sound_workload = trial.workload);
    faulty.arguments = faulty_arguments;
    trial.workload = &faulty;
    stress_result result;
    assert_ok(stress_trial(&trial, NULL, &(stress_options){.calls = 300}, &result));
    assert_int_equal(result.calls, 300);
    assert_int_equal(result.mismatches, 29);
    assert_true(result.verdict.wrong);
    assert_contains(result.verdict.reason, "29 of 300 calls differ");
}

static const struct CMUnitTest tests[] = {
    scratch_test(no_call_differs_from_its_quiet_run),
    cmocka_unit_test(each_wrong_call_is_counted_once),
};
GPU_TEST_MAIN(tests)
