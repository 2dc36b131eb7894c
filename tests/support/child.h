/* Forked children for tests. A failed assertion in a child aborts it. */
#pragma once

#include <sys/types.h>

/* The child exits with 0 once `body` returns, and is killed if the test program dies first. */
pid_t child_start(void (*body)(int argument), int argument);
void child_expect_success(pid_t child);
/* Waits until the child has stopped itself. */
void child_expect_stopped(pid_t child);
void child_kill(pid_t child);

static inline void child_run(void (*body)(int argument), int argument) {
    child_expect_success(child_start(body, argument));
}
