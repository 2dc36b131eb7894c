/* The GEMM and Mega MoE planners' picks, against times that were measured on an H100. */
#include "support/test.h"

#include "base/arith.h"
#include "cost_model/timings.h"
#include "gemm/params.h"
#include "harness/configs.h"
#include "ops/config.h"
#include "ops/gemm/config.h"
#include "support/planning.h"
#include "support/scratch.h"

#include <math.h>
#include <string.h>

static op_plan plan;

/* Leaves the plan of the cheapest candidate with these values in `plan`. */
static gemm_config pick_with(const char *line, const char *values) {
    const op_call call = parsed_call(line);
    const device_info device = h100();
    config_filter filter;
    config_candidate found;
    assert_ok(config_filter_parse(call.op, values, &filter));
    assert_ok(config_require(&call, &device, &filter, &found));
    assert_ok(op_make_plan(&call, &device, &found.config, NULL, &plan));
    gemm_config config;
    memcpy(&config, &found.config, sizeof config);
    return config;
}

static gemm_config pick(const char *line) {
    return pick_with(line, "");
}

static void only_packed_mxfp4_gets_the_wide_tile(void **state) {
    (void)state;
    assert_int_equal(pick("fp4_masked groups=32 rows=20 n=4096 k=7168").tile.n, 256);
    assert_int_equal(pick("fp4_masked groups=32 rows=20 n=4096 k=7168 b_layout=checkpoint").tile.n, 128);
    assert_int_equal(pick("fp4_dense m=64 n=32768 k=4096 b_layout=checkpoint").tile.n, 128);
}

static void only_short_sums_stream_through_a_deep_ring(void **state) {
    (void)state;
    const gemm_config few = pick("bmk_bnk_mn s=129 m=384 n=128 k=384");
    const gemm_config many = pick("bmk_bnk_mn s=4096 m=384 n=128 k=384");
    assert_true(few.b_streams && few.stages >= 8);
    assert_true(!many.b_streams && many.stages <= 5);
}

static void waves_are_even_under_a_budget(void **state) {
    (void)state;
    const op_call call = parsed_call("fp8_dense m=16 n=7168 k=16384"); /* 112 tiles. */
    device_info device = h100();
    for (device.sm_budget = 56; device.sm_budget < 112; device.sm_budget++) {
        assert_ok(op_make_plan(&call, &device, NULL, NULL, &plan));
        assert_int_equal(plan.steps[0].grid[0], 56);
    }
}

static void groups_leave_room_for_far_more_rows(void **state) {
    (void)state;
    static const struct {
        const char *call;
        bool also_if_short;
    } roomy[] = {{"fp8_masked rows=1", false},
                 {"fp8_masked rows=2", true},
                 {"fp8_masked rows=17", false},
                 {"bf16_contiguous rows=4", true},
                 {"fp4_masked rows=2", false},
                 {"fp4_masked rows=9", false},
                 {"quant_masked weights=int4 acts=bf16 rows=16", true},
                 {"quant_masked weights=nvfp4 acts=bf16 rows=4", true}};
    for (int i = 0; i < COUNT_OF(roomy); i++) {
        const char *call = roomy[i].call;
        assert_true(pick(scratch_format("%s groups=80 n=2560 k=4096", call)).tile.m >= 64);
        if (roomy[i].also_if_short) {
            assert_true(pick(scratch_format("%s groups=8 n=2560 k=4096", call)).tile.m >= 64);
            assert_true(pick(scratch_format("%s groups=80 n=2560 k=512", call)).tile.m >= 64);
        } else {
            assert_true(pick(scratch_format("%s groups=8 n=2560 k=4096", call)).tile.m <= 32);
            assert_true(pick(scratch_format("%s groups=80 n=2560 k=512", call)).tile.m <= 32);
        }
        /* With too few tiles or a very short K, that room would cost too much. */
        assert_true(pick(scratch_format("%s groups=2 n=2560 k=4096", call)).tile.m <= 32);
        assert_true(pick(scratch_format("%s groups=80 n=2560 k=256", call)).tile.m <= 32);
    }
    assert_true(pick("fp4_masked rows=1 groups=80 n=2560 k=4096").tile.m <= 16);
}

static bool discards(const char *line, const char *values) {
    assert_true(pick_with(line, values).partials > 1);
    SumParams params;
    memcpy(&params, plan.steps[plan.step_count - 1].params, sizeof params);
    return params.discards;
}

static void partial_sums_are_dropped_in_whole_lines_where_l2_overflows(void **state) {
    (void)state;
    assert_true(discards("bmk_bnk_mn s=9000 m=20 n=136 k=128", "b_streams=0"));
    assert_false(discards("bmk_bnk_mn s=9000 m=21 n=136 k=128", "b_streams=0"));
    assert_true(discards("bmk_bnk_mn s=9000 m=20 n=136 k=128", "b_streams=1"));
    assert_false(discards("bmk_bnk_mn s=300 m=20 n=136 k=128", "b_streams=1"));
}

typedef struct {
    int calls;                    /* At least. */
    double mean_loss, worst_loss; /* At most, against the best measured candidate. */
} family_limits;

/* They are up to about half a point above the mean loss of the committed fit, and about three above its worst. */
static const family_limits limits[FAMILY_COUNT] = {
    [FAMILY_DENSE] = {62, 0.019, 0.19},      [FAMILY_REDUCED] = {30, 0.028, 0.23}, [FAMILY_MASKED] = {15, 0.012, 0.07},
    [FAMILY_CONTIGUOUS] = {13, 0.015, 0.06}, [FAMILY_MXFP4] = {28, 0.018, 0.18},   [FAMILY_PACKED] = {51, 0.019, 0.13},
    [FAMILY_MEGA_MOE] = {16, 0.02, 0.18}};

static void held_out_picks_are_near_the_best(void **state) {
    (void)state;
    timings held_out;
    family_losses losses[FAMILY_COUNT] = {0}, before[FAMILY_COUNT] = {0};
    assert_ok(timings_read("held-out", &held_out));
    for (const timed_call *timed = held_out.calls; timed < held_out.calls + held_out.count; timed++) {
        add_loss(losses, timed, timed_call_pick(&held_out, timed));
        add_loss(before, timed, (pick_result){timed->previous / timed->best - 1, true});
    }
    print_losses("Before the fit", before);
    print_losses("Held out", losses);
    timings_free(&held_out);
    for (int i = 0; i < FAMILY_COUNT; i++) {
        const family_losses *own = &losses[i];
        /* A few candidates may be picked that a sweep did not reach. */
        if (own->calls < limits[i].calls || own->unmeasured > own->calls / 5 ||
            own->sum > limits[i].mean_loss * own->calls || own->worst > limits[i].worst_loss)
            fail_test("row %d of the last table is outside its limits: see scripts/fit-cost-model", i + 1);
    }
}

static void no_held_out_call_is_trained_on(void **state) {
    (void)state;
    timings held_out, training;
    assert_ok(timings_read("held-out", &held_out));
    assert_ok(timings_read("training", &training));
    for (const timed_call *held = held_out.calls; held < held_out.calls + held_out.count; held++)
        for (const timed_call *trained = training.calls; trained < training.calls + training.count; trained++)
            if (strcmp(held->text, trained->text) == 0)
                fail_test("%s is in both sets", held->text);
    timings_free(&held_out);
    timings_free(&training);
}

static void a_fit_does_not_slow_the_benchmark(void **state) {
    (void)state;
    timings training;
    assert_ok(timings_read("training", &training));
    int cases = 0, bad = 0;
    for (const timed_call *timed = training.calls; timed < training.calls + training.count; timed++) {
        if (!timed->in_benchmark)
            continue;
        const pick_result picked = timed_call_pick(&training, timed);
        const double ratio = (1 + picked.loss) * timed->best / timed->previous;
        if (!picked.measured)
            print_message("%s: the pick has no time\n", timed->text);
        else if (ratio > 1.01)
            print_message("%s: %.1f%% slower than before the fit\n", timed->text, 100 * (ratio - 1));
        cases++;
        bad += !picked.measured || ratio > 1.02;
    }
    timings_free(&training);
    assert_true(cases >= 144);
    assert_int_equal(bad, 0);
}

static void sweeps_can_sample_the_hints(void **state) {
    (void)state;
    const op_call call = parsed_call("fp8_masked groups=32 rows=64 n=4096 k=7168");
    const device_info device = h100();
    config_list all, sampled;
    assert_ok(configs_select(&call, &device, (config_request){.sweep = true}, &all));
    assert_ok(configs_select(&call, &device, (config_request){.sweep = true, .samples_hints = true}, &sampled));
    assert_int_equal(all.count, 2 * sampled.count); /* With and without b_streams. */
    int picked = 0, streaming = 0;
    for (int i = 0; i < sampled.count; i++) {
        picked += sampled.choices[i].picked;
        streaming += ((const gemm_config *)&sampled.choices[i].config)->b_streams;
    }
    assert_int_equal(picked, 1);
    assert_in_range(streaming, 1, sampled.count - 1);
    configs_free(&all);
    configs_free(&sampled);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(held_out_picks_are_near_the_best),
        cmocka_unit_test(no_held_out_call_is_trained_on),
        cmocka_unit_test(a_fit_does_not_slow_the_benchmark),
        cmocka_unit_test(only_packed_mxfp4_gets_the_wide_tile),
        cmocka_unit_test(only_short_sums_stream_through_a_deep_ring),
        cmocka_unit_test(waves_are_even_under_a_budget),
        scratch_test(groups_leave_room_for_far_more_rows),
        cmocka_unit_test(partial_sums_are_dropped_in_whole_lines_where_l2_overflows),
        cmocka_unit_test(sweeps_can_sample_the_hints),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
