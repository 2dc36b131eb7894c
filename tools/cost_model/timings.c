/* A file of times has the device's profile, the names of a config's values, and then each call, followed by a line for
 * each config that was timed: its values, its microseconds, and a star if it is an earlier pick, which a fit is held
 * to. scripts/fit-cost-model writes it. */
#include "cost_model/timings.h"

#include "base/error.h"
#include "base/file.h"
#include "jit/device_profile.h"
#include "ops/config.h"
#include "ops/gemm/planner.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_FILE_BYTES = 16 << 20, MAX_CANDIDATES = 4096, MAX_LINE_BYTES = 512 };

typedef struct {
    config_sink sink;
    op_config *configs; /* Either may be null. */
    double *costs;
    int count;
} candidate_list;

static void append(config_sink *sink, const op_config *config, double cost) {
    candidate_list *list = (candidate_list *)sink;
    if (list->configs && list->count < MAX_CANDIDATES)
        list->configs[list->count] = *config;
    if (list->costs)
        list->costs[list->count] = cost;
    list->count++;
}

void timed_call_costs(const timings *all, const timed_call *timed, double *costs) {
    candidate_list list = {{append}};
    list.costs = costs;
    timed->call.op->candidates(&timed->call.problem, &all->device, &list.sink);
}

pick_result timed_call_pick(const timings *all, const timed_call *timed) {
    double costs[MAX_CANDIDATES] = {0};
    timed_call_costs(all, timed, costs);
    int pick = 0, measured = -1;
    for (int i = 0; i < timed->count; i++) {
        if (costs[i] < costs[pick])
            pick = i;
        if (timed->microseconds[i] > 0 && (measured < 0 || costs[i] < costs[measured]))
            measured = i;
    }
    return (pick_result){timed->microseconds[measured] / timed->best - 1, pick == measured};
}

/* Values are matched by name, so the times outlive a change in a config's layout. */
static dg_status read_time(const char *names, const char *line, const op_config *candidates, timed_call *timed) {
    text words = {0};
    for (; *names; names += strspn(names, " "), line += strspn(line, " ")) {
        const size_t name = strcspn(names, " "), value = strcspn(line, " ");
        text_printf(&words, "%.*s=%.*s ", (int)name, names, (int)value, line);
        names += name;
        line += value;
    }
    config_filter filter;
    const dg_status status = config_filter_parse(timed->call.op, text_string(&words), &filter);
    text_free(&words);
    TRY(status);
    char *end = NULL;
    const double microseconds = strtod(line, &end);
    const bool starred = strcmp(end, " *") == 0;
    if ((*end && !starred) || !isfinite(microseconds) || microseconds <= 0)
        return FAIL(DG_INVALID, "'%s': expected a time above 0", line);
    if (starred)
        timed->previous = microseconds;
    for (int i = 0; i < timed->count; i++)
        if (config_matches(&candidates[i], &filter)) {
            timed->microseconds[i] = microseconds;
            timed->best = fmin(timed->best, microseconds);
        }
    return DG_OK;
}

/* The times are those of calls whose expected rows are right, and so say nothing of the room to leave for more. */
static void trust_rows(op_call *call) {
    if (call->op->candidates == gemm_candidates)
        ((gemm_problem *)&call->problem)->trusts_rows = true;
}

static dg_status read_call(const char *times, const device_info *device, const char *names, timed_call *timed) {
    static op_config candidates[MAX_CANDIDATES];
    call_range range;
    TRY(call_parse(timed->text, &range));
    TRY(op_check(&range.call, device));
    trust_rows(&range.call);
    candidate_list list = {{append}, candidates};
    range.call.op->candidates(&range.call.problem, device, &list.sink);
    if (list.count == 0 || list.count > MAX_CANDIDATES)
        return FAIL(DG_INVALID, "it has %d candidates: expected 1 to %d", list.count, MAX_CANDIDATES);
    timed->call = range.call;
    timed->count = list.count;
    timed->best = INFINITY;
    timed->microseconds = calloc((size_t)list.count, sizeof(double));
    if (!timed->microseconds)
        return FAIL(DG_OUT_OF_MEMORY, "out of host memory");

    char line[CASE_TEXT_BYTES + 2];
    snprintf(line, sizeof line, "\n%s\n", timed->text);
    const char *at = strstr(times, line);
    for (at = at ? at + strlen(line) : ""; isdigit((unsigned char)*at); at += strspn(at, "\n")) {
        const size_t length = strcspn(at, "\n");
        snprintf(line, sizeof line, "%.*s", (int)length, at);
        TRY(read_time(names, line, candidates, timed));
        at += length;
    }
    return isfinite(timed->best) && timed->previous > 0 ? DG_OK
                                                        : FAIL(DG_INVALID, "its times are missing: sweep again");
}

static dg_status read_calls(char *calls, char *times, timings *all) {
    const char *profile = strsep(&times, "\n");
    char names[MAX_LINE_BYTES];
    if (!times || sscanf(times, "%511[^\n]", names) != 1)
        return FAIL(DG_INVALID, "expected a device, then the names of a config's values");
    TRY(device_profile_load(profile, &all->device));
    all->calls = calloc(MAX_CASES, sizeof *all->calls);
    if (!all->calls)
        return FAIL(DG_OUT_OF_MEMORY, "out of host memory");
    for (const char *line = strsep(&calls, "\n"); line; line = strsep(&calls, "\n")) {
        if (!*line)
            continue;
        if (all->count == MAX_CASES)
            return FAIL(DG_INVALID, "a set has at most %d calls", MAX_CASES);
        timed_call *timed = &all->calls[all->count++];
        snprintf(timed->text, sizeof timed->text, "%s", line);
        const dg_status status = read_call(times, &all->device, names, timed);
        if (status != DG_OK)
            return FAIL(status, "%s: %s", line, error_text());
    }
    return all->count > 0 ? DG_OK : FAIL(DG_INVALID, "the set has no calls");
}

static dg_status read_file(const char *folder, const char *set, const char *ending, char **data) {
    char path[MAX_LINE_BYTES];
    size_t length = 0;
    snprintf(path, sizeof path, "%s/%s%s", folder, set, ending);
    const int error = file_read(path, MAX_FILE_BYTES, data, &length);
    return error ? FAIL(DG_INVALID, "%s: %s", path, strerror(error)) : DG_OK;
}

static dg_status mark_benchmark(timings *all) {
    case_list benchmark;
    TRY(cases_select(0, NULL, CASES_FOR_BENCH, &benchmark));
    for (int i = 0; i < benchmark.count; i++)
        trust_rows(&benchmark.cases[i].call);
    for (timed_call *timed = all->calls; timed < all->calls + all->count; timed++)
        for (const trial_case *known = benchmark.cases; known < benchmark.cases + benchmark.count; known++)
            timed->in_benchmark |= known->call.op == timed->call.op &&
                                   memcmp(&known->call.problem, &timed->call.problem, sizeof(op_problem)) == 0;
    cases_free(&benchmark);
    return DG_OK;
}

dg_status timings_read(const char *set, timings *all) {
    *all = (timings){0};
    char *calls = NULL, *times = NULL;
    dg_status status = read_file("docs/performance", set, ".txt", &calls);
    if (status == DG_OK)
        status = read_file("tools/cost_model", set, "-times.txt", &times);
    if (status == DG_OK)
        status = read_calls(calls, times, all);
    if (status == DG_OK)
        status = mark_benchmark(all);
    free(calls);
    free(times);
    if (status != DG_OK)
        timings_free(all);
    return status;
}

void timings_free(timings *all) {
    for (int i = 0; i < all->count; i++)
        free(all->calls[i].microseconds);
    free(all->calls);
    *all = (timings){0};
}
