#include "base/clock.h"
#include "base/error.h"
#include "cli/command.h"
#include "harness/overheads.h"
#include "harness/session.h"
#include "harness/sweep.h"
#include "harness/timing.h"
#include "harness/watchdog.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

enum {
    OPTION_CSV,
    OPTION_SWEEP,
    OPTION_SECONDS,
    OPTION_QUICK,
    OPTION_CONFIG,
    OPTION_NO_PEERS,
    OPTION_OVERHEADS,
    OPTION_TIMEOUT,
    OPTION_BATCH_INVARIANT
};

static const cli_option options[] = {
    [OPTION_CSV] = {"csv", 0, NULL, "Print comma-separated rows"},
    [OPTION_SWEEP] = {"sweep", 0, NULL, "Time every candidate config beside its predicted cost, and no peers"},
    [OPTION_SECONDS] = {"seconds", 0, "N",
                        "Sweep for about this long in all, with brief timings of the best candidates"},
    [OPTION_QUICK] = {"quick", 0, NULL, "Time with PDL only, from fewer and shorter replays"},
    [OPTION_CONFIG] = {"config", 0, "VALUES", CONFIG_OPTION_HELP},
    [OPTION_NO_PEERS] = {"no-peers", 0, NULL, "Do not time cuBLASLt"},
    [OPTION_OVERHEADS] = {"overheads", 0, NULL, "Measure compile, load and call costs; alone, time no operator"},
    [OPTION_TIMEOUT] = TIMEOUT_OPTION,
    [OPTION_BATCH_INVARIANT] = BATCH_INVARIANT_OPTION,
    {0},
};

typedef struct {
    bool csv, sweep, peers;
    const char *impl;
    timing_mode mode;
    bool printed_notes;
    double best, picked; /* Microseconds in the case that is running. 0: none yet. */
    const case_session *session;
    const trial_case *last; /* That was timed. */
    double fastest;         /* Of it and the cases just before that differ only in a last key `acts`. */
    double deadline;        /* On clock_seconds. 0: none. */
    config_choice swept[SWEEP_MOST_CONFIGS]; /* Under a deadline, a case's configs are timed together at its end. */
    int swept_count;
} bench;

static void print_note(const bench *state, const char *lines) {
    while (*lines) {
        const size_t length = strcspn(lines, "\n");
        cli_printf("%s%.*s\n", state->csv ? "# " : "", (int)length, lines);
        lines += length + (lines[length] == '\n');
    }
}

static void print_header(const bench *state, const device_info *device) {
    if (!state->csv)
        printf("%s, %d SMs\n", device->name, device->sm_count);
    else
        printf("# device: %s\n%s\n", device->name,
               state->sweep ? "suite,case,config,cost,us,picked" : "suite,case,impl,us");
}

static void print_time(const bench *state, const session_step *step, const char *impl, double microseconds) {
    if (state->csv) {
        printf("%s,%s,%s,%.2f\n", step->subject->call.op->name, step->subject->fields, impl, microseconds);
        return;
    }
    printf("  %-16s %9.2f us", impl, microseconds);
    if (step->trial->flops > 0)
        printf(" %7.1f TFLOPS", step->trial->flops / microseconds / 1e6);
    printf(" %6.0f GB/s", step->trial->bytes / microseconds / 1e3);
}

static void print_swept(const bench *state, const session_step *step, double microseconds) {
    const config_choice *choice = step->choice;
    if (state->csv)
        printf("%s,%s,%s,%.2f,%.3f,%d\n", step->subject->call.op->name, step->subject->fields, step->config_text,
               choice->cost, microseconds, choice->picked);
    else
        printf("%c %9.2f us  cost %9.2f  %s\n", choice->picked ? '*' : ' ', microseconds, choice->cost,
               step->config_text);
}

static void note_time(bench *state, const config_choice *choice, double microseconds) {
    state->best = state->best == 0 ? microseconds : fmin(state->best, microseconds);
    if (choice->picked)
        state->picked = microseconds;
}

static void print_case(const bench *state, const trial_case *subject) {
    if (!state->csv)
        printf("%s %s\n", subject->call.op->name, subject->fields);
}

/* Each case gets an even share of the time that is left. */
static dg_status sweep_until_deadline(bench *state, session_step step) {
    const case_list *all = &state->session->cases;
    const op_definition *op = step.subject->call.op;
    const config_list configs = {state->swept, state->swept_count};
    sweep times = {op, &configs};
    state->swept_count = 0;
    watchdog_start(state->session->options.timeout_seconds, "%s %s [sweeping]", op->name, step.subject->fields);
    TRY(sweep_run(&times, step.trial,
                  (state->deadline - clock_seconds()) / (double)(all->cases + all->count - step.subject)));
    print_case(state, step.subject);
    for (int i = 0; i < configs.count; i++) {
        if (sweep_time_of(&times, i) == 0)
            continue;
        text config = {0};
        op_format_config(op, &configs.choices[i].config, &config);
        step.choice = &configs.choices[i], step.config_text = text_string(&config);
        note_time(state, step.choice, sweep_time_of(&times, i));
        print_swept(state, &step, sweep_time_of(&times, i));
        text_free(&config);
    }
    return DG_OK;
}

static size_t length_before_precision(const trial_case *subject) {
    const char *key = strstr(subject->fields, " acts=");
    return key && !strchr(key + 1, ' ') ? (size_t)(key - subject->fields) : strlen(subject->fields);
}

/* A case that leaves the precision open, straight after the same one at stated precisions, gets the best time of them
 * all. Other libraries are compared at their fastest precision too. */
static double with_precisions(bench *state, const trial_case *subject, double microseconds) {
    const size_t length = length_before_precision(subject);
    const trial_case *last = state->last;
    const bool goes_on = last && last->call.op == subject->call.op && length_before_precision(last) == length &&
                         last->fields[length] && strncmp(last->fields, subject->fields, length) == 0;
    state->fastest = goes_on ? fmin(state->fastest, microseconds) : microseconds;
    state->last = subject;
    return subject->fields[length] ? microseconds : state->fastest;
}

static dg_status time_config(void *context, const session_step *step) {
    bench *state = context;
    if (state->deadline > 0) {
        state->swept[state->swept_count++] = *step->choice;
        return DG_OK;
    }
    call_time time;
    /* A case's first timing follows the filling of its tensors, so a sweep does not count it. */
    if (state->sweep && state->best == 0)
        TRY(time_trial(step->trial, config_to_force(step->choice), state->mode, &time));
    TRY(time_trial(step->trial, config_to_force(step->choice), state->mode, &time));
    if (state->best == 0)
        print_case(state, step->subject);
    note_time(state, step->choice, time.best);
    if (state->sweep) {
        print_swept(state, step, time.best);
        return DG_OK;
    }
    const double shown = with_precisions(state, step->subject, time.best);
    print_time(state, step, state->impl, shown);
    if (state->csv)
        return DG_OK;
    if (shown < time.best) {
        puts("  the best of the precisions above");
        return DG_OK;
    }
    if (state->mode == TIMING_FULL)
        printf("  PDL off %.2f, on %.2f", time.without_pdl, time.with_pdl);
    printf("  %s\n", step->config_text);
    return DG_OK;
}

static dg_status time_peers(bench *state, const session_step *step, double ours) {
    trial_peer peers[TRIAL_MAX_PEERS];
    text notes = {0};
    const int count = step->trial->workload->peers(step->trial, peers, &notes);
    if (notes.length > 0 && !state->printed_notes) {
        print_note(state, text_string(&notes));
        state->printed_notes = true;
    }
    text_free(&notes);
    for (int i = 0; i < count; ++i) {
        double microseconds = 0;
        TRY(time_peer(step->trial, &peers[i], state->mode, &microseconds));
        print_time(state, step, peers[i].name, microseconds);
        if (!state->csv)
            printf("  %.2f x dgjit's time\n", microseconds / ours);
    }
    return DG_OK;
}

static dg_status end_case(void *context, const session_step *step) {
    bench *state = context;
    if (state->swept_count > 0)
        TRY(sweep_until_deadline(state, *step));
    const double best = state->best, picked = state->picked;
    state->best = state->picked = 0;
    if (state->sweep && !state->csv && picked > 0)
        printf("  the pick takes %.2f x the best, %.2f us\n", picked / best, best);
    return state->peers && best > 0 && step->trial->workload->peers ? time_peers(state, step, best) : DG_OK;
}

static dg_status print_overheads(const bench *state, gpu_rig *gpu) {
    overheads measured;
    TRY(overheads_measure(gpu, &measured));
    text lines = {0};
    text_printf(&lines, "compile: %.2f s for a kernel, at the median\n", measured.compile_seconds);
    text_printf(&lines, "cached kernel ready: %.2f ms\n", measured.ready_milliseconds);
    text_printf(&lines, "warm call: %.2f us over the driver's launch of %.2f us\n",
                measured.call_microseconds - measured.launch_microseconds, measured.launch_microseconds);
    print_note(state, text_string(&lines));
    text_free(&lines);
    return DG_OK;
}

static int run_overheads_alone(const bench *state) {
    gpu_rig *opened = NULL;
    dg_status status = gpu_open(&opened);
    if (status == DG_OK) {
        print_header(state, gpu_device(opened));
        status = print_overheads(state, opened);
    }
    const int exit_status = cli_exit_status(status);
    gpu_close(opened);
    return exit_status;
}

static int run(const cli_args *args) {
    const char *const *given = args->values;
    bench state = {.csv = given[OPTION_CSV] != NULL,
                   .sweep = given[OPTION_SWEEP] != NULL,
                   .peers = !given[OPTION_NO_PEERS] && !given[OPTION_SWEEP],
                   .impl = given[OPTION_BATCH_INVARIANT] ? "dgjit_invariant" : "dgjit",
                   .mode = given[OPTION_QUICK] ? TIMING_QUICK : TIMING_FULL};
    int64_t timeout = SESSION_DEFAULT_TIMEOUT, seconds = 0;
    dg_status status = cli_integer(args, OPTION_TIMEOUT, 0, SESSION_MAX_TIMEOUT, &timeout);
    if (status == DG_OK)
        status = cli_integer(args, OPTION_SECONDS, 1, SESSION_MAX_TIMEOUT, &seconds);
    if (status == DG_OK && seconds > 0 && !state.sweep)
        return cli_usage_error(args, "--seconds needs --sweep");
    if (status == DG_OK && given[OPTION_OVERHEADS] && args->word_count == 0)
        return run_overheads_alone(&state);
    const session_options chosen = {CASES_FOR_BENCH,
                                    {state.sweep, given[OPTION_CONFIG], seconds > 0 ? SWEEP_MOST_CONFIGS : 0},
                                    (int)timeout,
                                    given[OPTION_BATCH_INVARIANT] != NULL};
    state.deadline = seconds > 0 ? clock_seconds() + (double)seconds : 0;
    case_session timed;
    if (status == DG_OK)
        status = session_open(args->word_count, args->words, chosen, &timed);
    if (status != DG_OK)
        return cli_exit_status(status);

    print_header(&state, gpu_device(timed.gpu));
    const tuned_table *table = timed.options.request.table;
    if (table->count > 0)
        cli_printf("%stuned table: %s\n", state.csv ? "# " : "", text_string(&table->path));
    state.session = &timed;
    session_run(&timed, &(session_visitor){time_config, end_case, &state});
    const bool plain = args->word_count == 0 && !state.sweep && state.mode == TIMING_FULL;
    if ((plain || given[OPTION_OVERHEADS]) && !gpu_is_lost(timed.gpu))
        status = print_overheads(&state, timed.gpu);
    const bool failed = cli_exit_status(status) != EXIT_DONE || timed.failed > 0 || timed.passed == 0;
    session_close(&timed);
    return failed ? EXIT_FAILED : EXIT_DONE;
}

const cli_command bench_command = {
    .name = "bench",
    .usage = "[OP... | CALL...] [options]",
    .summary = "Time operators on this GPU, beside cuBLASLt.",
    .details = "With no words it times every operator on its default cases, then the library's own overheads. An\n"
               "operator's name selects its cases, and key=value words after it narrow them. A whole call is timed\n"
               "as written, once for each row count of a range.",
    .options = options,
    .takes_calls = true,
    .run = run,
};
