#include "support/child.h"

#include "support/test.h"

#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { CHILD_SECONDS = 300 };

pid_t child_start(void (*body)(int argument), int argument) {
    fflush(NULL);
    const pid_t child = fork();
    assert_true(child >= 0);
    if (child > 0)
        return child;
    /* Otherwise cmocka would catch a failure or a crash and run the remaining tests in the child too. */
    setenv("CMOCKA_TEST_ABORT", "1", 1);
    signal(SIGSEGV, SIG_DFL);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    alarm(CHILD_SECONDS);
    body(argument);
    _exit(0);
}

static int wait_status(pid_t child, int options) {
    int status = 0;
    assert_int_equal(waitpid(child, &status, options), child);
    return status;
}

void child_expect_success(pid_t child) {
    assert_int_equal(wait_status(child, 0), 0);
}

void child_expect_stopped(pid_t child) {
    const int status = wait_status(child, WUNTRACED);
    assert_true(WIFSTOPPED(status));
}

void child_kill(pid_t child) {
    assert_int_equal(kill(child, SIGKILL), 0);
    const int status = wait_status(child, 0);
    assert_true(WIFSIGNALED(status));
}
