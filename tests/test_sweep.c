/* Which configs a sweep under a time limit chooses to time, on made-up times. */
#include "harness/sweep.h"
#include "ops/gemm/config.h"
#include "support/planning.h"
#include "support/test.h"

#include <math.h>

static config_list configs;
static sweep swept;

static const gemm_config *config_at(int i) {
    return (const gemm_config *)&configs.choices[i].config;
}

static void list_configs(const char *line) {
    const op_call call = parsed_call(line);
    const device_info device = h100();
    assert_ok(configs_select(&call, &device, (config_request){.sweep = true, .most = SWEEP_MOST_CONFIGS}, &configs));
    swept = (sweep){call.op, &configs};
}

/* With time for so many timings. As on a GPU, each ends only after the next was chosen. */
static void run_sweep(int timings, double (*time_of)(int config)) {
    for (int running = -1;;) {
        const int next = sweep_next(&swept, (double)swept.timings / timings);
        if (next < 0 && running < 0)
            return;
        if (running >= 0)
            sweep_add_time(&swept, running, time_of(running));
        running = next;
    }
}

static double as_predicted(int config) {
    return configs.choices[config].cost;
}

static int favourite;

/* One tile is far faster than its costs say, most of all with its least promising hints. */
static double with_a_surprise(int config) {
    const bool is_favoured = config_at(config)->tile.m == config_at(favourite)->tile.m &&
                             config_at(config)->tile.n == config_at(favourite)->tile.n;
    return as_predicted(config) * (is_favoured ? 0.5 : 1) * (config == favourite ? 0.5 : 1);
}

static void a_tile_that_the_model_underrates_is_found(void **state) {
    (void)state;
    list_configs("fp8_dense m=128 n=4096 k=7168");
    /* The second hints of the cheapest config of the fourth tile. */
    int tiles = 0, lead = 0;
    for (int i = 0; tiles < 4; i++) {
        bool is_new = configs.choices[i].hints_rank == 1;
        for (int j = 0; j < i; j++)
            is_new &= config_at(j)->tile.m != config_at(i)->tile.m || config_at(j)->tile.n != config_at(i)->tile.n;
        tiles += is_new, lead = i;
    }
    for (favourite = lead;
         configs.choices[favourite].rank != configs.choices[lead].rank || configs.choices[favourite].hints_rank != 2;)
        favourite++;
    run_sweep(60, with_a_surprise);
    assert_in_range(swept.timings, 50, 64);
    assert_true(swept.ended[favourite] > 1);
    assert_true(fabs(sweep_time_of(&swept, favourite) - with_a_surprise(favourite)) < 1e-9);
    configs_free(&configs);
}

static void with_no_time_the_pick_and_a_few_others_are_timed(void **state) {
    (void)state;
    list_configs("bf16_dense m=200 n=2112 k=7168");
    run_sweep(1, as_predicted);
    assert_in_range(swept.timings, 10, 16);
    assert_true(configs.choices[0].picked && swept.ended[0] >= 2);
    configs_free(&configs);
}

static void a_sweep_ends_once_it_has_nothing_to_learn(void **state) {
    (void)state;
    list_configs("fp8_masked groups=8 rows=20 n=4096 k=2048");
    run_sweep(100000, as_predicted);
    assert_in_range(swept.timings, 4, 4 * configs.count);
    for (int i = 0; i < configs.count; i++)
        assert_true(swept.ended[i] > 0 || configs.choices[i].cost > 1.15 * configs.choices[0].cost);
    configs_free(&configs);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_tile_that_the_model_underrates_is_found),
        cmocka_unit_test(with_no_time_the_pick_and_a_few_others_are_timed),
        cmocka_unit_test(a_sweep_ends_once_it_has_nothing_to_learn),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
