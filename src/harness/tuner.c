#include "harness/tuner.h"

#include "base/arith.h"
#include "base/error.h"
#include "harness/timing.h"
#include "harness/trial.h"
#include "harness/watchdog.h"
#include "tuning/table_file.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

enum { FINALISTS = 3 };

/* A smaller gain is within the difference between two timings of one config. */
#define LEAST_GAIN 1.02

static int64_t next_rows(tuning_rows rows, const call_range *range, int64_t after) {
    for (int i = 0; i < rows.count; ++i)
        if (rows.rows[i] > after)
            return rows.rows[i];
    if (rows.count > 0 || after >= range->max_rows)
        return INT64_MAX;
    if (after < range->min_rows)
        return range->min_rows;
    const int64_t power = power_of_two_from(after + 1);
    const int64_t next = power >= 32 && power / 4 * 3 > after ? power / 4 * 3 : power;
    return next < range->max_rows ? next : range->max_rows;
}

/* An entry is for one exact shape, which such a call would seldom have again. */
static bool has_a_varying_field(const op_definition *op) {
    bool varies = false;
    for (const op_field *field = op->fields; field->name; ++field)
        varies |= field->varies;
    return varies;
}

static dg_status add_if_there_is_a_choice(const call_range *range, int64_t rows, const device_info *device,
                                          case_list *cases) {
    const op_call call = call_with_rows(range, rows);
    for (const trial_case *listed = cases->cases; listed < cases->cases + cases->count; ++listed)
        if (listed->call.op == call.op && memcmp(&listed->call.problem, &call.problem, sizeof call.problem) == 0)
            return DG_OK;
    config_list configs;
    const dg_status status = configs_select(&call, device, (config_request){.sweep = true, .most = 2}, &configs);
    const int count = configs.count;
    configs_free(&configs);
    if (status != DG_OK && status != DG_UNSUPPORTED)
        return status;
    return count > 1 ? cases_add_rows(cases, range, rows) : DG_OK;
}

dg_status tuner_list_cases(const manifest *calls, tuning_rows rows, const device_info *device, case_list *cases) {
    dg_status status = cases_create(cases);
    for (int i = 0; status == DG_OK && i < calls->count; ++i) {
        const call_range *range = &calls->calls[i];
        if (has_a_varying_field(range->call.op))
            continue;
        for (int64_t at = next_rows(rows, range, range->min_rows - 1); status == DG_OK && at <= range->max_rows;
             at = next_rows(rows, range, at))
            status = add_if_there_is_a_choice(range, at, device, cases);
    }
    if (status != DG_OK)
        cases_free(cases);
    return status;
}

typedef struct {
    op_config config;
    double microseconds; /* 0: not timed. */
} timed_config;

typedef struct {
    const case_session *session;
    const char *path;
    tuning_counts *counts;
    timed_config pick, finalists[FINALISTS]; /* Of the case that is running. The fastest comes first. */
} tuner;

static dg_status time_roughly(void *context, const session_step *step) {
    tuner *state = context;
    call_time time;
    TRY(time_trial(step->trial, &step->choice->config, TIMING_QUICK, &time));
    timed_config entrant = {step->choice->config, time.best};
    if (step->choice->picked) {
        state->pick = entrant;
        return DG_OK;
    }
    for (timed_config *place = state->finalists; place < state->finalists + FINALISTS && entrant.microseconds > 0;
         ++place)
        if (place->microseconds == 0 || entrant.microseconds < place->microseconds) {
            const timed_config displaced = *place;
            *place = entrant;
            entrant = displaced;
        }
    return DG_OK;
}

static dg_status time_fully(op_trial *trial, timed_config *timed) {
    call_time time;
    TRY(time_trial(trial, &timed->config, TIMING_FULL, &time));
    timed->microseconds = time.best;
    return DG_OK;
}

/* The best of many rough timings was partly lucky, so the finalists and the pick are timed afresh. */
static dg_status hold_final(op_trial *trial, const tuner *state, tuning_result *result) {
    timed_config pick = state->pick, best = pick;
    const bool contested = state->finalists[0].microseconds > 0 && state->finalists[0].microseconds < pick.microseconds;
    if (contested) {
        TRY(time_fully(trial, &pick));
        best = pick;
    }
    for (int i = 0; i < FINALISTS && contested && state->finalists[i].microseconds > 0; ++i) {
        timed_config finalist = state->finalists[i];
        TRY(time_fully(trial, &finalist));
        if (finalist.microseconds < fmin(best.microseconds, pick.microseconds / LEAST_GAIN))
            best = finalist;
    }
    result->fastest = best.config;
    result->microseconds = best.microseconds;
    result->default_microseconds = pick.microseconds;
    return DG_OK;
}

static dg_status expect_right(const case_session *session, const trial_case *subject, const op_config *config) {
    op_trial checked;
    trial_verdict verdict;
    TRY(session_create_trial(session, subject, false, &checked));
    TRY(trial_check(&checked, config, &verdict));
    return verdict.wrong ? FAIL(DG_CUDA_FAILED, "the fastest config gave a wrong result: %s", verdict.reason) : DG_OK;
}

/* The row count after that of the call's previous case. */
static int64_t first_rows_of(const case_session *session, const trial_case *subject) {
    if (subject == session->cases.cases)
        return 1;
    const call_range previous = call_range_of(&subject[-1].call), current = call_range_of(&subject->call);
    return call_compare_but_rows(&previous, &current) == 0 && previous.max_rows < current.max_rows
               ? previous.max_rows + 1
               : 1;
}

static dg_status finish_case(tuner *state, const session_step *step) {
    if (state->pick.microseconds == 0)
        return DG_OK; /* Its failure has been reported. */
    const case_session *session = state->session;
    const trial_case *subject = step->subject;
    watchdog_start(session->options.timeout_seconds, "%s %s [final]", subject->call.op->name, subject->fields);
    tuning_result result = {.first_rows = first_rows_of(session, subject)};
    TRY(trial_describe(step->trial, &result.call));
    TRY(hold_final(step->trial, state, &result));
    const bool improved = result.microseconds < result.default_microseconds;
    if (improved)
        TRY(expect_right(session, subject, &result.fastest));
    watchdog_stop();
    TRY(tuned_table_update(state->path, &session->device, &result, &state->counts->entries));
    ++state->counts->timed;
    state->counts->improved += improved;
    printf("%9.2f us", result.default_microseconds);
    if (improved)
        printf(" -> %9.2f us", result.microseconds);
    else
        printf("%16s", "kept");
    printf("  %s %s\n", subject->call.op->name, subject->fields);
    return DG_OK;
}

static dg_status end_case(void *context, const session_step *step) {
    tuner *state = context;
    const dg_status status = finish_case(state, step);
    *state = (tuner){state->session, state->path, state->counts};
    return status;
}

void tuner_run(case_session *session, const char *path, tuning_counts *counts) {
    session_run(session, &(session_visitor){time_roughly, end_case, &(tuner){session, path, counts}});
}
