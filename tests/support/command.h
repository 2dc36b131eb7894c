/* Runs the dgjit executable, with this process's environment. For tests that use scratch_setup. */
#pragma once

#include <sys/types.h>

#define DGJIT_PATH TEST_BUILD_DIR "/dgjit"

typedef struct {
    int status; /* The exit status, or minus the signal that ended it. */
    const char *out, *err;
} command_result;

/* `line` is split at spaces. A null `out_path` or `err_path` is a file that command_finish reads back. */
pid_t command_start(const char *line, const char *out_path, const char *err_path);
command_result command_finish(pid_t command);

/* Runs the line, and fails the test with its output unless it exits with `status`. */
command_result expect_command(int status, const char *line);
#define expect_dgjit(status, ...) expect_command(status, scratch_format(__VA_ARGS__))

/* Writes `content` to a file of the scratch folder, and returns its path. */
const char *scratch_file(const char *name, const char *content);
