/* Choices of the GEMM planner that were measured to matter on an H100. */
#include "support/test.h"

#include "gemm/params.h"
#include "ops/config.h"
#include "ops/gemm/config.h"
#include "support/planning.h"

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

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_packed_mxfp4_gets_the_wide_tile),
        cmocka_unit_test(only_short_sums_stream_through_a_deep_ring),
        cmocka_unit_test(partial_sums_are_dropped_in_whole_lines_where_l2_overflows),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
