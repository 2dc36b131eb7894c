#include "base/error.h"
#include "cli/command.h"
#include "harness/session.h"
#include "harness/trial.h"

#include <stdio.h>

enum { OPTION_SWEEP, OPTION_CONFIG, OPTION_TIMEOUT, OPTION_BATCH_INVARIANT };

static const cli_option options[] = {
    [OPTION_SWEEP] = {"sweep", 0, NULL, "Check every candidate config, not only the planner's pick"},
    [OPTION_CONFIG] = {"config", 0, "VALUES", CONFIG_OPTION_HELP},
    [OPTION_TIMEOUT] = TIMEOUT_OPTION,
    [OPTION_BATCH_INVARIANT] = BATCH_INVARIANT_OPTION,
    {0},
};

/* Of the case that is running. */
typedef struct {
    int configs, right;
    double worst_error;
} tally;

static dg_status check_config(void *context, const session_step *step) {
    tally *seen = context;
    trial_verdict result;
    ++seen->configs;
    TRY(trial_check(step->trial, config_to_force(step->choice), &result));
    if (result.wrong)
        return FAIL(DG_CUDA_FAILED, "wrong result: %s", result.reason);
    ++seen->right;
    if (result.error > seen->worst_error)
        seen->worst_error = result.error;
    return DG_OK;
}

static dg_status print_case(void *context, const session_step *step) {
    tally *seen = context;
    const char *outcome = seen->right < seen->configs ? "FAILED" : seen->configs > 0 ? "ok" : "none";
    printf("%-6s %s %s", outcome, step->subject->call.op->name, step->subject->fields);
    if (seen->configs > 1)
        printf("  %d of %d configs right", seen->right, seen->configs);
    if (seen->worst_error > 0)
        printf("  error %.2e", seen->worst_error);
    printf("\n");
    *seen = (tally){0};
    return DG_OK;
}

static int run(const cli_args *args) {
    int64_t timeout = SESSION_DEFAULT_TIMEOUT;
    dg_status status = cli_integer(args, OPTION_TIMEOUT, 0, SESSION_MAX_TIMEOUT, &timeout);
    const session_options chosen = {CASES_FOR_CHECK,
                                    {args->values[OPTION_SWEEP] != NULL, args->values[OPTION_CONFIG]},
                                    (int)timeout,
                                    args->values[OPTION_BATCH_INVARIANT] != NULL};
    case_session checks;
    if (status == DG_OK)
        status = session_open(args->word_count, args->words, chosen, &checks);
    if (status != DG_OK)
        return cli_exit_status(status);

    tally seen = {0};
    session_run(&checks, &(session_visitor){check_config, print_case, &seen});
    printf("%s: %d passed, %d failed, %d skipped\n", gpu_device(checks.gpu)->name, checks.passed, checks.failed,
           checks.skipped);
    session_close(&checks);
    return checks.failed == 0 && checks.passed > 0 ? EXIT_DONE : EXIT_FAILED;
}

const cli_command check_command = {
    .name = "check",
    .usage = "[OP... | CALL...] [options]",
    .summary = "Run operators on this GPU against references.",
    .details = "With no words it checks every operator on its default cases. An operator's name selects its cases,\n"
               "and key=value words after it narrow them. A whole call is checked as written, once for each row\n"
               "count of a range.",
    .options = options,
    .takes_calls = true,
    .run = run,
};
