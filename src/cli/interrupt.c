#include "cli/interrupt.h"

#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <unistd.h>

static sigset_t watched;
static _Atomic(atomic_bool *) stop_flag;
static atomic_int deferred_signal;

static void die_of(int number) {
    signal(number, SIG_DFL);
    pthread_sigmask(SIG_UNBLOCK, &watched, NULL);
    raise(number);
    _exit(128 + number); /* The first process of a container is not ended by a signal that it raises. */
}

static void *watch(void *unused) {
    for (int number = 0; sigwait(&watched, &number) == 0;) {
        atomic_bool *stop = stop_flag;
        if (!stop || atomic_exchange(&deferred_signal, number) != 0)
            die_of(number);
        else
            *stop = true;
    }
    return unused;
}

void interrupt_watch(void) {
    sigemptyset(&watched);
    sigaddset(&watched, SIGINT);
    sigaddset(&watched, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &watched, NULL);
    pthread_t watcher;
    if (pthread_create(&watcher, NULL, watch, NULL) == 0)
        pthread_detach(watcher);
    else
        pthread_sigmask(SIG_UNBLOCK, &watched, NULL);
}

void interrupt_defer(atomic_bool *stop) {
    stop_flag = stop;
}

void interrupt_finish(void) {
    if (deferred_signal == 0)
        return;
    fflush(stdout);
    die_of(deferred_signal);
}
