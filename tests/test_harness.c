/* The parts of check and bench that need no GPU. */
#include "base/arith.h"
#include "harness/cases.h"
#include "harness/configs.h"
#include "harness/gemm/state.h"
#include "harness/timing.h"
#include "harness/watchdog.h"
#include "manifest/call.h"
#include "support/planning.h"
#include "support/scratch.h"
#include "support/test.h"

#include <math.h>
#include <sys/wait.h>
#include <unistd.h>

static dg_status select_cases(const char *words, case_list *list) {
    return cases_select(1, (char *const[]){(char *)words}, CASES_FOR_BENCH, list);
}

static void its_kernels_compile_even_where_operators_may_not(void **state) {
    (void)state;
    setenv("DG_JIT_NO_COMPILE", "1", 1);
    for (int capability = 89; capability <= 90; ++capability) {
        jit_cubin cubin;
        assert_ok(harness_kernels_compile((jit_target){.capability = capability}, &cubin));
        assert_true(cubin.compiled);
        assert_int_equal(cubin.local_bytes, 0);
        jit_cubin_free(&cubin);
    }
}

static void every_operator_has_cases_that_it_accepts(void **state) {
    (void)state;
    const device_info device = h100();
    for (case_purpose purpose = CASES_FOR_CHECK; purpose <= CASES_FOR_BENCH; ++purpose) {
        case_list list;
        assert_ok(cases_select(0, NULL, purpose, &list));
        assert_true(list.count > 0);
        for (int i = 0; i < list.count; ++i)
            assert_ok(op_check(&list.cases[i].call, &device));
        for (const op_definition *const *op = all_operators; *op && purpose == CASES_FOR_CHECK; ++op) {
            int count = 0;
            for (int i = 0; i < list.count; ++i)
                count += list.cases[i].call.op == *op;
            if (count == 0)
                fail_test("dgjit check has no case for %s", (*op)->name);
        }
        cases_free(&list);
    }
}

static void words_select_calls_ranges_and_default_cases(void **state) {
    (void)state;
    case_list list;
    assert_ok(
        select_cases(" fp8_dense k=128  n=8 m=3 fp8_wgrad fp8_dense m=1 k=7168 bf16_dense m=7..8 n=8 k=8", &list));
    static const char *const expected[] = {"k=128 n=8 m=3",     "m=4096 n=4096 k=7168", "m=7168 n=4096 k=2048",
                                           "m=1 n=2112 k=7168", "m=1 n=576 k=7168",     "m=1 n=4096 k=7168",
                                           "m=7 n=8 k=8",       "m=8 n=8 k=8"};
    assert_int_equal(list.count, COUNT_OF(expected));
    for (int i = 0; i < list.count; ++i)
        assert_string_equal(list.cases[i].fields, expected[i]);
    assert_int_equal(as_gemm(&list.cases[6].call.problem)->m, 7);
    cases_free(&list);

    assert_fails(select_cases("fp8_dens", &list), DG_INVALID, "fp8_dens");
    assert_fails(select_cases("m=1", &list), DG_INVALID, "m=1");
    assert_fails(select_cases("fp8_dense m=3", &list), DG_INVALID, "missing");
    assert_fails(select_cases(" ", &list), DG_INVALID, "blank");
    assert_fails(select_cases("fp8_dense m=1..1000000 n=8 k=128", &list), DG_INVALID, "at most 4096 cases");
}

static void configs_are_the_pick_a_sweep_or_another_candidate(void **state) {
    (void)state;
    const device_info device = h100();
    const op_call call = parsed_call("fp8_dense m=16 n=4096 k=7168");
    op_config pick;
    op_plan plan;
    assert_ok(op_make_plan(&call, &device, NULL, &pick, &plan));

    config_list all, one;
    assert_ok(configs_select(&call, &device, (config_request){.sweep = true}, &all));
    assert_ok(configs_select(&call, &device, (config_request){0}, &one));
    assert_true(all.count > 1 && one.count == 1 && one.choices[0].picked);
    assert_memory_equal(&one.choices[0].config, &pick, sizeof pick);
    configs_free(&one);

    text values = {0};
    const config_choice *other = &all.choices[all.choices[0].picked ? all.count - 1 : 0];
    op_format_config(call.op, &other->config, &values);
    for (int sweep = 0; sweep < 2; ++sweep) {
        assert_ok(configs_select(&call, &device, (config_request){sweep, values.data}, &one));
        assert_true(!one.choices[0].picked && one.choices[0].cost == other->cost);
        assert_memory_equal(config_to_force(&one.choices[0]), &other->config, sizeof pick);
        configs_free(&one);
    }
    text_free(&values);
    configs_free(&all);

    assert_ok(configs_select(&call, &device, (config_request){.sweep = true, .values = "split=2"}, &all));
    assert_ok(configs_select(&call, &device, (config_request){.values = "split=2"}, &one));
    assert_true(all.count > 1 && one.count == 1);
    for (int i = 0; i < all.count; ++i)
        assert_true(one.choices[0].cost <= all.choices[i].cost);
    configs_free(&one);
    configs_free(&all);

    static const char *const refused[][2] = {
        {"stage=3", "stages"},
        {"stages", "name=value"},
        {"=3", "name=value"},
        {"stages=", "whole number"},
        {"stages= 3", "whole number"},
        {"stages=-1", "whole number"},
        {"stages=3x", "whole number"},
        {"stages=4294967299", "whole number"},
        {"split=1 split=2", "split is given twice"},
        {"stages=0", "no candidate of this call has stages=0; the nearest is tile_m"},
        {"band=999 split=2 prefetch_blocks=2", "has split=2 band=999;"}};
    for (int i = 0; i < COUNT_OF(refused); ++i)
        assert_fails(configs_select(&call, &device, (config_request){.values = refused[i][0]}, &one), DG_INVALID,
                     refused[i][1]);
}

static void only_candidates_can_be_forced(void **state) {
    (void)state;
    const device_info device = h100();
    case_list list;
    assert_ok(cases_select(0, NULL, CASES_FOR_BENCH, &list));
    assert_true(list.count > 0);
    for (int i = 0; i < list.count; ++i) {
        const op_call *call = &list.cases[i].call;
        op_config pick;
        op_plan plan;
        assert_ok(op_make_plan(call, &device, NULL, &pick, &plan));
        assert_ok(op_make_plan(call, &device, &pick, NULL, &plan));
        assert_non_null(call->op->config_names[0]);
        for (int value = 0; call->op->config_names[value]; ++value) {
            op_config forced = pick;
            forced.values[value] = 99999;
            assert_fails(op_make_plan(call, &device, &forced, NULL, &plan), DG_INVALID, "=99999; the nearest");
        }
    }
    cases_free(&list);
}

static void default_groups_ramp_from_seventy_percent(void **state) {
    (void)state;
    int32_t sizes[32];
    op_call call = parsed_call("fp8_contiguous groups=32 rows=256 n=8 k=128");
    gemm_problem problem = *as_gemm(&call.problem);
    gemm_fit_default_rows(&problem);
    gemm_default_sizes(&problem, sizes);
    assert_true(sizes[0] == 179 && sizes[15] == 254 && sizes[16] == 258 && sizes[31] == 333);
    assert_int_equal(problem.m, 16 * 256 + 16 * 384);

    call = parsed_call("fp8_masked groups=6 rows=1024 n=8 k=128");
    gemm_default_sizes(as_gemm(&call.problem), sizes);
    assert_true(as_gemm(&call.problem)->m == 2048 && sizes[0] == 717 && sizes[5] == 1331);

    call = parsed_call("fp8_masked groups=6 rows=1 actual_rows=1024 n=8 k=128");
    gemm_default_sizes(as_gemm(&call.problem), sizes);
    assert_true(as_gemm(&call.problem)->group_rows == 1 && sizes[0] == 717 && sizes[5] == 1331);

    call = parsed_call("fp8_k_grouped groups=3 m=8 n=8 k=3840");
    gemm_default_sizes(as_gemm(&call.problem), sizes);
    assert_true(sizes[0] == 7 * 128 && sizes[1] == 10 * 128 && sizes[2] == 13 * 128);
}

static void assert_part(const gemm_part *part, int group, int first_row, int rows, int zeroed_rows) {
    assert_int_equal(part->b_matrix, group);
    assert_int_equal(part->first_row, first_row);
    assert_int_equal(part->rows, rows);
    assert_int_equal(part->zeroed_rows, zeroed_rows);
}

static void layouts_read_back_as_their_groups(void **state) {
    (void)state;
    static const int32_t sizes[] = {5, 0, 32, 100};
    const op_call call = parsed_call("fp8_contiguous groups=4 rows=9 m=80 n=8 k=128 alignment=16");
    gemm_problem problem = *as_gemm(&call.problem);
    int32_t layout[80];
    gemm_part parts[5];
    for (problem.layout = DG_GROUP_BY_IDS; problem.layout <= DG_GROUP_BY_OFFSETS; ++problem.layout) {
        const int padding = problem.layout == DG_GROUP_BY_OFFSETS ? 0 : 11;
        gemm_write_layout(&problem, sizes, layout);
        assert_int_equal(gemm_find_parts(&problem, layout, parts), 3);
        assert_part(&parts[0], 0, 0, 5, padding);
        assert_part(&parts[1], 2, 5 + padding, 32, 0);
        assert_part(&parts[2], 3, 37 + padding, 43 - padding, 0);
        layout[1] = problem.layout == DG_GROUP_BY_IDS ? 2 : 81;
        assert_int_equal(gemm_find_parts(&problem, layout, parts), problem.layout == DG_GROUP_BY_IDS ? 5 : -1);
    }
}

static void graphs_last_long_enough_and_miss_l2(void **state) {
    (void)state;
    enum { L2_BYTES = 50 << 20 };
    const op_trial small_weights = {.copies = 64, .rotating_bytes = 4 << 20};
    const op_trial large_weights = {.copies = 3, .rotating_bytes = 112 << 20};
    assert_int_equal(timing_graph_calls(&small_weights, TIMING_FULL, 3, L2_BYTES), 64);
    assert_int_equal(timing_graph_calls(&large_weights, TIMING_FULL, 40, L2_BYTES), 50);
    assert_int_equal(timing_graph_calls(&large_weights, TIMING_FULL, 5000, L2_BYTES), 2);
    assert_int_equal(timing_graph_calls(&large_weights, TIMING_QUICK, 40, L2_BYTES), 10);
    assert_int_equal(timing_graph_calls(&small_weights, TIMING_QUICK, 25, L2_BYTES), 38);
    assert_int_equal(timing_graph_calls(&small_weights, TIMING_QUICK, 200, L2_BYTES), 10);
    assert_true(median((double[]){9, 1, 4}, 3) == 4 && median((double[]){9, 1, 4, 2}, 4) == 3);
}

static void only_heavy_computing_earns_a_long_rest(void **state) {
    (void)state;
    const op_trial bf16 = {.flops = 7e10}, fp8 = {.flops = 7e10, .computes_in_fp8 = true};
    assert_true(fabs(timing_rest_seconds(&bf16, 100, 90) - 0.036) < 1e-9);
    assert_true(fabs(timing_rest_seconds(&fp8, 100, 1000) - 0.02) < 1e-9);
    assert_true(timing_rest_seconds(&(op_trial){.bytes = 1e9}, 100, 400) == 0);
}

static void the_watchdog_names_what_hangs(void **state) {
    (void)state;
    capture_stderr();
    const pid_t child = fork();
    if (child == 0) {
        watchdog_start(1, "fp8_dense m=%d", 5);
        sleep(20);
        _exit(0);
    }
    int status = 0;
    waitpid(child, &status, 0);
    assert_contains(captured_stderr(), "fp8_dense m=5: still running after 1 s");
    assert_true(WIFEXITED(status) && WEXITSTATUS(status) == 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(its_kernels_compile_even_where_operators_may_not),
        cmocka_unit_test(every_operator_has_cases_that_it_accepts),
        cmocka_unit_test(words_select_calls_ranges_and_default_cases),
        cmocka_unit_test(configs_are_the_pick_a_sweep_or_another_candidate),
        cmocka_unit_test(only_candidates_can_be_forced),
        cmocka_unit_test(default_groups_ramp_from_seventy_percent),
        cmocka_unit_test(layouts_read_back_as_their_groups),
        cmocka_unit_test(graphs_last_long_enough_and_miss_l2),
        cmocka_unit_test(only_heavy_computing_earns_a_long_rest),
        scratch_test(the_watchdog_names_what_hangs),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
