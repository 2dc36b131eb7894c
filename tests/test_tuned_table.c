/* Reading, matching and updating tuned tables. */
#include "base/arith.h"
#include "harness/cases.h"
#include "harness/configs.h"
#include "support/command.h"
#include "support/scratch.h"
#include "support/test.h"
#include "support/tuned_tables.h"
#include "tuning/table_file.h"
#include "tuning/table_json.h"

#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define DENSE(rows) "fp8_dense m=" #rows " n=576 k=7168"

static device_info device;
static tuned_table table;

static int set_up(void **state) {
    device = profile_named("h100");
    return scratch_setup(state);
}

static int tear_down(void **state) {
    tuned_table_free(&table);
    return scratch_teardown(state);
}

static dg_status read_text(const char *content) {
    json_file file;
    tuned_table_free(&table);
    TRY(json_parse("table.json", content, strlen(content), &file));
    const dg_status status = tuned_table_read_json(&file, &device, &table);
    json_free(&file);
    return status;
}

static void read_entries(const char *entries) {
    assert_ok(read_text(table_text(&device, entries)));
}

/* The config that the table gives the call, or "none". */
static const char *followed(const char *call) {
    const op_call parsed = parsed_call(call);
    op_config config;
    return tuned_table_find(&table, &parsed, &device, &config) ? config_text(call, config) : "none";
}

static void an_entry_serves_its_own_calls_only(void **state) {
    (void)state;
    read_entries("{\"call\": \"" DENSE(9..12) "\", \"config\": \"split=2\"}");
    assert_contains(followed(DENSE(9)), " split=2 ");
    assert_contains(followed(DENSE(12)), " split=2 ");
    static const char *const others[] = {DENSE(8),
                                         DENSE(13),
                                         DENSE(9) " out=fp32",
                                         "fp8_dense m=9 n=584 k=7168",
                                         "bf16_dense m=9 n=576 k=7168",
                                         "fp8_dense m=9 n=577 k=7168"};
    for (int i = 0; i < COUNT_OF(others); i++)
        assert_string_equal(followed(others[i]), "none");
    device.sm_budget = 100;
    assert_string_equal(followed(DENSE(9)), "none");

    read_entries("{\"call\": \"" DENSE(
        9) "\", \"config\": \"split=2\", \"sm_budget\": 100},"
           "{\"call\": \"" DENSE(9) "\", \"config\": \"split=1\", \"sm_budget\": 100, \"batch_invariant\": true}");
    assert_contains(followed(DENSE(9)), " split=2 ");
    device.batch_invariant = true;
    assert_contains(followed(DENSE(9)), " split=1 ");
    device.sm_budget = device.sm_count;
    assert_string_equal(followed(DENSE(9)), "none");
}

static void padding_and_other_names_do_not_hide_an_entry(void **state) {
    (void)state;
    read_entries("{\"call\": \"fp8_masked groups=8 rows=60 n=512 k=512 max_m=64\", \"config\": \"tile_n=256\"},"
                 "{\"call\": \"fp8_wgrad m=512 n=512 k=512\", \"config\": \"tile_n=96\"}");
    assert_contains(followed("fp8_masked groups=8 rows=60 n=512 k=512 max_m=4096"), " tile_n=256 ");
    assert_contains(followed("fp8_dense m=512 n=512 k=512 out=fp32 c=1 b_scale=row"), " tile_n=96 ");
}

static void the_first_entry_counts_among_many(void **state) {
    (void)state;
    text entries = {0};
    static const char entry[] = "%s{\"call\": \"fp8_dense m=%d..%d n=%d k=7168\", \"config\": \"split=%d\"}";
    text_printf(&entries, entry, "", 20, 22, 576, 2);
    for (int rows = 3000; rows > 30; rows -= 2)
        text_printf(&entries, entry, ",", rows, rows, 576 + rows % 4 * 64, 1);
    text_printf(&entries, entry, ",", 1, 40, 576, 3);
    text_printf(&entries, entry, ",", 21, 23, 576, 4);
    read_entries(text_string(&entries));
    text_free(&entries);
    assert_contains(followed(DENSE(21)), " split=2 ");
    assert_contains(followed(DENSE(23)), " split=3 ");
    assert_contains(followed(DENSE(36)), " split=1 ");
    assert_contains(followed(DENSE(38)), " split=3 ");
    assert_contains(followed(DENSE(3000)), " split=1 ");
    assert_string_equal(followed(DENSE(42)), "none");
}

static void entries_that_name_no_candidate_are_passed_over(void **state) {
    (void)state;
    static const char *const stale[] = {
        "{\"call\": \"" DENSE(9) "\", \"config\": \"stages=99\"}",
        "{\"call\": \"" DENSE(9) "\", \"config\": \"split=2 retired_name=1\"}",
        "{\"call\": \"later_operator m=9 flavour=mild\", \"config\": \"split=2\"}",
        "{\"call\": \"" DENSE(9) "\", \"config\": \"split=2\", \"batch_invariant\": true}"};
    for (int i = 0; i < COUNT_OF(stale); i++) {
        device.batch_invariant = i == 3;
        read_entries(stale[i]);
        assert_string_equal(followed(DENSE(9)), "none");
        device.batch_invariant = false;
        read_entries(scratch_format("%s, {\"call\": \"" DENSE(9) "\", \"config\": \"split=3\"}", stale[i]));
        assert_contains(followed(DENSE(9)), " split=3 ");
    }
}

static void a_table_cannot_choose_a_sum_too_long_to_be_accurate(void **state) {
    (void)state;
    read_entries("{\"call\": \"bmk_bnk_mn s=1..100000 m=128 n=128 k=128\", \"config\": \"split=1 partials=1\"}");
    assert_contains(followed("bmk_bnk_mn s=100 m=128 n=128 k=128"), " partials=1 ");
    assert_string_equal(followed("bmk_bnk_mn s=100000 m=128 n=128 k=128"), "none");
}

static void a_time_may_be_anything(void **state) {
    (void)state;
    static const struct {
        const char *written;
        double read;
    } times[] = {{"1.5", 1.5}, {"\"1.5\"", 1.5}, {"\"n/a\"", 0}, {"\"\"", 0},   {"\"1e\"", 0}, {"-1", 0},
                 {"1e10", 0},  {"NaN", 0},       {"true", 0},    {"[1, 2]", 0}, {"{}", 0},     {"2, \"us\": 2", 2}};
    for (int i = 0; i < COUNT_OF(times); i++) {
        read_entries(
            scratch_format("{\"call\": \"" DENSE(9) "\", \"config\": \"split=1\", \"us\": %s, \"default_us\": %s}",
                           times[i].written, times[i].written));
        assert_contains(followed(DENSE(9)), " split=1 ");
        assert_true(table.entries->microseconds == times[i].read);
        assert_true(table.entries->default_microseconds == times[i].read);
    }
}

static void damage_and_other_cards_are_refused_with_a_line(void **state) {
    (void)state;
    static const char *const entries[][2] = {
        {"7", "table.json:2: an entry must be an object"},
        {"{\"config\": \"split=1\"}", "\"call\" is missing"},
        {"{\"call\": \"" DENSE(9) "\"}", "\"config\" is missing"},
        {"{\"call\": 9, \"config\": \"\"}", "\"call\" must be a string"},
        {"{\"call\": \"\", \"config\": \"\"}", "a call is written"},
        {"{\"call\": \"fp8_dense m=9\", \"config\": \"\"}", "table.json:2: fp8_dense: n is missing"},
        {"{\"call\": \"" DENSE(9) "\", \"config\": \"split\"}", "expected name=value"},
        {"{\"call\": \"" DENSE(9) "\", \"config\": \"split=two\"}", "whole number"},
        {"{\"call\": \"" DENSE(9) "\", \"config\": \"\", \"sm_budget\": 133}", "from 0 to 132"},
        {"{\"call\": \"" DENSE(9) "\", \"config\": \"\", \"batch_invariant\": 2}", "true or false"},
        {"{\"call\": \"" DENSE(9) "\", \"config\": \"\", \"budget\": 1}", "unknown key 'budget'"}};
    for (int i = 0; i < COUNT_OF(entries); i++) {
        assert_fails(read_text(table_text(&device, entries[i][0])), DG_INVALID, entries[i][1]);
        assert_int_equal(table.count, 0);
    }
    assert_fails(read_text("{\"version\": 2, \"anything\": 1}"), DG_INVALID, "needs a newer dgjit");
    assert_fails(read_text("{\"version\": 1, \"calls\": []}"), DG_INVALID, "unknown key 'calls'");

    const char *whole = table_text(&device, entry_text(DENSE(9), &device, 1));
    for (int length = 0; whole[length]; length++)
        assert_fails(read_text(scratch_format("%.*s", length, whole)), DG_INVALID, "table.json:");
    device.sm_count = 114;
    assert_fails(read_text(whole), DG_INVALID, "made for another card");
    device = profile_named("h200");
    assert_fails(read_text(whole), DG_INVALID, "\"NVIDIA H100 80GB HBM3\" with 132 SMs, not \"NVIDIA H200\"");
}

static tuning_result result_of(const char *call, int rank, int64_t first_rows) {
    return (tuning_result){parsed_call(call), first_rows, ranked_config(call, &device, rank), 5, 10};
}

static void learn(const char *call, int rank, int64_t first_rows) {
    const tuning_result result = result_of(call, rank, first_rows);
    assert_ok(tuned_table_learn(&table, &result, &device));
}

static void expect_ranges(const char *expected) {
    const char *ranges = "";
    for (int i = 0; i < table.count; i++)
        ranges = scratch_format("%s %d..%d", ranges, (int)table.entries[i].range.min_rows,
                                (int)table.entries[i].range.max_rows);
    assert_string_equal(ranges, expected);
}

static void a_result_replaces_what_was_known_of_its_rows(void **state) {
    (void)state;
    learn(DENSE(16), 1, 13);
    expect_ranges(" 13..16");
    assert_string_equal(followed(DENSE(13)), config_text(DENSE(16), ranked_config(DENSE(16), &device, 1)));
    learn(DENSE(14), 2, 13);
    expect_ranges(" 15..16 13..14");
    learn(DENSE(16), 2, 1);
    expect_ranges(" 13..14 15..16");
    assert_string_equal(followed(DENSE(16)), config_text(DENSE(16), ranked_config(DENSE(16), &device, 2)));
    learn(DENSE(14), 0, 1);
    expect_ranges(" 15..16");

    tuning_result made_up = result_of(DENSE(16), 1, 1);
    made_up.fastest.values[0]++;
    assert_fails(tuned_table_learn(&table, &made_up, &device), DG_INVALID, "not a candidate");
    expect_ranges(" 15..16");
}

static void an_entry_ends_where_the_planner_changes_its_mind(void **state) {
    (void)state;
    static const int measured_rows[] = {8, 16, 40, 128, 384, 1024, 4096};
    for (int i = 0; i < COUNT_OF(measured_rows); i++) {
        const char *call = scratch_format("fp8_dense m=%d n=4096 k=7168", measured_rows[i]);
        const op_config pick = ranked_config(call, &device, 0), winner = ranked_config(call, &device, 1);
        tuned_table_free(&table);
        learn(call, 1, 1);
        const int first = (int)table.entries[0].range.min_rows;
        assert_in_range(first, 1, measured_rows[i] - 1);
        for (int rows = first; rows <= measured_rows[i]; rows += 1 + rows / 50) {
            const char *fewer = scratch_format("fp8_dense m=%d n=4096 k=7168", rows);
            assert_string_equal(followed(fewer), config_text(call, winner));
            assert_string_equal(config_text(call, ranked_config(fewer, &device, 0)), config_text(call, pick));
        }
    }
}

static void every_operator_finds_its_entries_after_a_round_trip(void **state) {
    (void)state;
    case_list list;
    assert_ok(cases_select(0, NULL, CASES_FOR_CHECK, &list));
    int tuned = 0;
    for (int i = 0; i < list.count; i++) {
        const op_call *call = &list.cases[i].call;
        config_list configs;
        assert_ok(configs_select(call, &device, (config_request){.sweep = true, .most = 2}, &configs));
        const tuning_result result = {*call, op_rows(call), configs.choices[configs.count - 1].config, 5, 10};
        const bool has_a_choice = configs.count == 2;
        configs_free(&configs);
        tuned_table_free(&table);
        assert_ok(tuned_table_learn(&table, &result, &device));
        text written = {0};
        tuned_table_format(&table, &device, &written);
        assert_ok(read_text(written.data));
        text_free(&written);
        op_config found = result.fastest;
        assert_int_equal(tuned_table_find(&table, call, &device, &found), has_a_choice);
        assert_memory_equal(&found, &result.fastest, sizeof found);
        tuned += has_a_choice;
    }
    assert_true(tuned >= 20);
    cases_free(&list);
}

static dg_status update(const char *path, const char *call, int *entries) {
    const tuning_result result = result_of(call, 1, 1);
    return tuned_table_update(path, &device, &result, entries);
}

static void an_update_keeps_the_rest_of_the_file(void **state) {
    (void)state;
    const char *others = "{\"call\":\"later_operator x=1\",\"sm_budget\":9,\"batch_invariant\":true,\"us\":1.25,"
                         "\"default_us\":2,\"config\":\"y=2\"}";
    const char *path = scratch_file("table.json", table_text(&device, others)), *link = scratch_path("link.json");
    assert_true(symlink(path, link) == 0 && chmod(path, 0600) == 0);
    int entries = 0;
    assert_ok(update(link, DENSE(16), &entries));
    assert_int_equal(entries, 2);
    assert_contains(scratch_read(path), others);
    assert_contains(scratch_read(path), "..16 n=576 k=7168\",\"us\":5,\"default_us\":10,\"config\":\"tile_m=");
    struct stat about;
    assert_true(stat(path, &about) == 0 && (about.st_mode & 0777) == 0600);
    assert_ok(update(scratch_file("empty.json", ""), DENSE(16), &entries));
    assert_int_equal(entries, 1);
}

static void an_update_leaves_other_files_alone(void **state) {
    (void)state;
    const device_info h200 = profile_named("h200");
    const char *const contents[] = {"notes", "{\"version\": 1, \"calls\": []}", table_text(&h200, "")};
    int entries = 0;
    for (int i = 0; i < COUNT_OF(contents); i++) {
        const char *path = scratch_file("file", contents[i]);
        assert_fails(update(path, DENSE(16), &entries), DG_INVALID, "It is left as it is");
        assert_string_equal(scratch_read(path), contents[i]);
    }
    assert_int_equal(mkfifo(scratch_path("pipe"), 0600), 0);
    assert_fails(update(scratch_path("pipe"), DENSE(16), &entries), DG_INVALID, "not a regular file");
    assert_fails(update(scratch_path("no/folder.json"), DENSE(16), &entries), DG_UNAVAILABLE, "cannot write");
}

static void processes_that_share_a_table_lose_no_entry(void **state) {
    (void)state;
    enum { PROCESSES = 4, EACH = 5 };
    const char *path = scratch_path("table.json");
    int entries = 0, status = 0;
    for (int process = 0; process < PROCESSES; process++) {
        if (fork() != 0)
            continue;
        for (int i = 1; i <= EACH; i++)
            status |= update(path, scratch_format("fp8_dense m=4 n=%d k=7168", 64 * (process * EACH + i)), &entries);
        _exit(status);
    }
    while (wait(&status) > 0)
        assert_int_equal(status, 0);
    assert_ok(tuned_table_update(path, &device, NULL, &entries));
    assert_int_equal(entries, PROCESSES * EACH);
}

static void sweeps_mark_the_tuned_config_and_can_be_cut_short(void **state) {
    (void)state;
    const op_call call = parsed_call(DENSE(16));
    read_entries(entry_text(DENSE(16), &device, 2));
    config_list configs;
    assert_ok(configs_select(&call, &device, (config_request){.sweep = true, .most = 4, .table = &table}, &configs));
    assert_int_equal(configs.count, 4);
    for (int i = 0; i < configs.count; i++) {
        assert_true(configs.choices[i].cost >= configs.choices[0].cost);
        assert_int_equal(configs.choices[i].picked,
                         strcmp(config_text(DENSE(16), configs.choices[i].config), followed(DENSE(16))) == 0);
    }
    assert_false(configs.choices[0].picked);
    configs_free(&configs);
}

#define table_test(function) cmocka_unit_test_setup_teardown(function, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        table_test(an_entry_serves_its_own_calls_only),
        table_test(padding_and_other_names_do_not_hide_an_entry),
        table_test(the_first_entry_counts_among_many),
        table_test(entries_that_name_no_candidate_are_passed_over),
        table_test(a_table_cannot_choose_a_sum_too_long_to_be_accurate),
        table_test(a_time_may_be_anything),
        table_test(damage_and_other_cards_are_refused_with_a_line),
        table_test(a_result_replaces_what_was_known_of_its_rows),
        table_test(an_entry_ends_where_the_planner_changes_its_mind),
        table_test(every_operator_finds_its_entries_after_a_round_trip),
        table_test(an_update_keeps_the_rest_of_the_file),
        table_test(an_update_leaves_other_files_alone),
        table_test(processes_that_share_a_table_lose_no_entry),
        table_test(sweeps_mark_the_tuned_config_and_can_be_cut_short),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
