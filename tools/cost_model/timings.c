/* A file of times has the device's profile, the names of a config's values, and then each call, followed by a line for
 * each config that was timed: its values, its microseconds, and a star if it is an earlier pick, which a fit is held
 * to. A line leaves out the first values that it shares with the one before. scripts/fit-cost-model writes it. */
#include "cost_model/timings.h"

#include "base/error.h"
#include "base/file.h"
#include "harness/configs.h"
#include "jit/device_profile.h"
#include "ops/config.h"
#include "ops/gemm/planner.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_FILE_BYTES = 16 << 20, MAX_LINE_BYTES = 512 };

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
    static op_config configs[MAX_CANDIDATES];
    static double costs[MAX_CANDIDATES];
    candidate_list list = {{append}, configs, costs};
    timed->call.op->candidates(&timed->call.problem, &all->device, &list.sink);
    int pick = 0, measured = -1, alike = -1;
    for (int i = 0; i < timed->count; i++)
        pick = costs[i] < costs[pick] ? i : pick;
    for (int i = 0; i < timed->count; i++) {
        if (timed->microseconds[i] == 0)
            continue;
        if (measured < 0 || costs[i] < costs[measured])
            measured = i;
        if ((alike < 0 || costs[i] < costs[alike]) &&
            configs_same_but_for_hints(timed->call.op, &configs[i], &configs[pick]))
            alike = i;
    }
    return (pick_result){timed->microseconds[alike >= 0 ? alike : measured] / timed->best - 1, pick == measured};
}

static call_family family_of(const char *name) {
    return strstr(name, "bmk_")          ? FAMILY_REDUCED
           : strstr(name, "moe_")        ? FAMILY_MEGA_MOE
           : strstr(name, "fp4_")        ? FAMILY_MXFP4
           : strstr(name, "quant_")      ? FAMILY_PACKED
           : strstr(name, "_masked")     ? FAMILY_MASKED
           : strstr(name, "_contiguous") ? FAMILY_CONTIGUOUS
                                         : FAMILY_DENSE;
}

void add_loss(family_losses losses[FAMILY_COUNT], const timed_call *timed, pick_result pick) {
    family_losses *own = &losses[family_of(timed->call.op->name)];
    own->calls++;
    own->unmeasured += !pick.measured;
    own->beyond_tenth += pick.loss > 0.1;
    own->sum += pick.loss;
    if (pick.loss >= own->worst)
        own->worst = pick.loss, own->worst_call = timed;
}

static void print_row(const char *name, const family_losses *of) {
    printf("| %s | %d | %.2f%% | %.1f%% | %d | %d | %s |\n", name, of->calls, 100 * of->sum / fmax(of->calls, 1),
           100 * of->worst, of->beyond_tenth, of->unmeasured, of->worst_call ? of->worst_call->text : "");
}

void print_losses(const char *title, const family_losses losses[FAMILY_COUNT]) {
    static const char *const names[FAMILY_COUNT] = {"Dense", "Batch-reduced", "Masked",  "Contiguous",
                                                    "MXFP4", "Packed",        "Mega MoE"};
    printf("| %s | Calls | Mean | Worst | Over 10%% | Picks without a time | Worst call |\n", title);
    family_losses all = {0};
    for (const family_losses *own = losses; own < losses + FAMILY_COUNT; own++) {
        print_row(names[own - losses], own);
        all = (family_losses){all.calls + own->calls, all.unmeasured + own->unmeasured,
                              all.beyond_tenth + own->beyond_tenth, all.sum + own->sum, fmax(all.worst, own->worst)};
    }
    print_row("All", &all);
}

/* The columns of a file's lines. Values are matched by name, so the times outlive a change in a config's layout. */
typedef struct {
    int count, places[CONFIG_MAX_VALUES]; /* In a config. */
    config_filter line;                   /* That was read last. */
} columns;

static dg_status find_columns(const op_definition *op, const char *names, columns *found) {
    *found = (columns){0};
    for (; *names && found->count < CONFIG_MAX_VALUES; names += strspn(names, " ")) {
        char word[MAX_LINE_BYTES];
        config_filter one;
        snprintf(word, sizeof word, "%.*s=0", (int)strcspn(names, " "), names);
        names += strcspn(names, " ");
        TRY(config_filter_parse(op, word, &one));
        found->places[found->count++] = __builtin_ctz(one.given);
        found->line.given |= one.given;
    }
    return DG_OK;
}

static dg_status read_time(const char *line, columns *in, const op_config *candidates, timed_call *timed) {
    double numbers[CONFIG_MAX_VALUES + 1];
    int count = 0;
    char *end = (char *)line;
    for (; count <= in->count && isdigit((unsigned char)*end); end += strspn(end, " "))
        numbers[count++] = strtod(end, &end);
    const bool starred = *end == '*';
    const double microseconds = count > 0 ? numbers[--count] : 0;
    if (!strchr("\n", end[starred]) || !isfinite(microseconds) || microseconds <= 0)
        return FAIL(DG_INVALID, "'%.*s': expected values, and a time above 0", (int)strcspn(line, "\n"), line);
    for (int i = 0; i < count; i++)
        in->line.config.values[in->places[in->count - count + i]] = (int32_t)fmin(numbers[i], INT32_MAX);
    for (int i = 0; i < timed->count; i++)
        if (config_matches(&candidates[i], &in->line)) {
            timed->microseconds[i] = microseconds;
            timed->best = fmin(timed->best, microseconds);
            timed->offers_previous |= starred;
        }
    if (starred)
        timed->previous = microseconds;
    return DG_OK;
}

/* `lines` starts with the first of the call's. */
static dg_status match_times(const char *lines, const device_info *device, const char *names, timed_call *timed) {
    static op_config candidates[MAX_CANDIDATES];
    candidate_list list = {{append}, candidates};
    timed->call.op->candidates(&timed->call.problem, device, &list.sink);
    if (list.count == 0 || list.count > MAX_CANDIDATES)
        return FAIL(DG_INVALID, "it has %d candidates: expected 1 to %d", list.count, MAX_CANDIDATES);
    free(timed->microseconds);
    timed->count = list.count;
    timed->best = INFINITY;
    timed->microseconds = calloc((size_t)list.count, sizeof(double));
    if (!timed->microseconds)
        return FAIL(DG_OUT_OF_MEMORY, "out of host memory");
    columns format;
    TRY(find_columns(timed->call.op, names, &format));
    for (; isdigit((unsigned char)*lines); lines += strcspn(lines, "\n"), lines += strspn(lines, "\n"))
        TRY(read_time(lines, &format, candidates, timed));
    return DG_OK;
}

static dg_status read_call(const char *lines, const device_info *device, const char *names, timed_call *timed) {
    call_range range;
    TRY(call_parse(timed->text, &range));
    TRY(op_check(&range.call, device));
    timed->call = range.call;
    TRY(match_times(lines, device, names, timed));
    if (timed->offers_previous || timed->call.op->candidates != gemm_candidates)
        return DG_OK;
    /* These are times of tiles that leave no room for unexpected rows, as in a layer. */
    ((gemm_problem *)&timed->call.problem)->trusts_rows = true;
    return match_times(lines, device, names, timed);
}

/* The lines after the call's own, or null. */
static const char *find_times(const char *times, const char *call) {
    char line[CASE_TEXT_BYTES + 2];
    snprintf(line, sizeof line, "\n%s\n", call);
    const char *at = strstr(times, line);
    return at ? at + strlen(line) : NULL;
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
        const char *lines = *line ? find_times(times, line) : NULL;
        if (!lines)
            continue;
        if (all->count == MAX_CASES)
            return FAIL(DG_INVALID, "a set has at most %d calls", MAX_CASES);
        timed_call *timed = &all->calls[all->count++];
        snprintf(timed->text, sizeof timed->text, "%s", line);
        const dg_status status = read_call(lines, &all->device, names, timed);
        if (status != DG_OK)
            return FAIL(status, "%s: %s", line, error_text());
        if (isinf(timed->best) || timed->previous == 0) {
            free(timed->microseconds);
            all->calls[--all->count] = (timed_call){0};
        }
    }
    return all->count > 0 ? DG_OK : FAIL(DG_INVALID, "no call of the set has times: sweep again");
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
    for (timed_call *timed = all->calls; timed < all->calls + all->count; timed++) {
        call_range given; /* Without `trusts_rows`. */
        (void)call_parse(timed->text, &given);
        for (const trial_case *known = benchmark.cases; known < benchmark.cases + benchmark.count; known++)
            timed->in_benchmark |= known->call.op == given.call.op &&
                                   memcmp(&known->call.problem, &given.call.problem, sizeof(op_problem)) == 0;
    }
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
