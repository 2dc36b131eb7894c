#include "base/log.h"
#include "cli/command.h"
#include "cli/help.h"

#include <string.h>

static const cli_command *const COMMANDS[] = {&info_command,  &plan_command,  &warmup_command, &cache_command,
                                              &check_command, &bench_command, &tune_command,   NULL};

static const cli_command *find_command(const char *name) {
    for (const cli_command *const *command = COMMANDS; *command; command++)
        if (strcmp((*command)->name, name) == 0)
            return *command;
    log_line("unknown %s '%s'\n", name[0] == '-' ? "option" : "command", name);
    help_print_overview(COMMANDS, stderr);
    return NULL;
}

static int dispatch(int count, char **words) {
    if (count == 0) {
        help_print_overview(COMMANDS, stderr);
        return EXIT_BAD_INPUT;
    }
    if (strcmp(words[0], "--version") == 0) {
        printf("dgjit %s\n", DGJIT_VERSION);
        return EXIT_DONE;
    }
    const bool help = strcmp(words[0], "--help") == 0 || strcmp(words[0], "-h") == 0 || strcmp(words[0], "help") == 0;
    if (help && count == 1) {
        help_print_overview(COMMANDS, stdout);
        return EXIT_DONE;
    }
    const cli_command *command = find_command(words[help ? 1 : 0]);
    if (!command)
        return EXIT_BAD_INPUT;
    if (!help)
        return cli_run(command, count, words);
    help_print_command(command);
    return EXIT_DONE;
}

int main(int argc, char **argv) {
    const int status = dispatch(argc - 1, argv + 1);
    if (fflush(stdout) == 0 && !ferror(stdout))
        return status;
    log_line("cannot write to standard output");
    return EXIT_FAILED;
}
