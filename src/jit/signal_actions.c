#include "jit/signal_actions.h"

#include <stdbool.h>
#include <stddef.h>

static const int swapped_signals[SWAPPED_SIGNAL_COUNT] = {SIGINT, SIGTERM, SIGXFSZ};

/* signal() sets SA_RESTART alone, and masks the signal alone. */
static bool is_set_by_signal(const struct sigaction *action, int number) {
    const unsigned flags = SA_RESTART | SA_SIGINFO | SA_ONSTACK | SA_NODEFER | SA_RESETHAND;
    for (int other = 1; other < NSIG; other++)
        if ((sigismember(&action->sa_mask, other) == 1) != (other == number))
            return false;
    return ((unsigned)action->sa_flags & flags) == SA_RESTART;
}

void signal_actions_save(signal_actions *actions) {
    for (int i = 0; i < SWAPPED_SIGNAL_COUNT; i++)
        sigaction(swapped_signals[i], NULL, &actions->saved[i]);
}

void signal_actions_repair(const signal_actions *actions) {
    for (int i = 0; i < SWAPPED_SIGNAL_COUNT; i++) {
        const int number = swapped_signals[i];
        const struct sigaction *saved = &actions->saved[i];
        struct sigaction now;
        if (sigaction(number, NULL, &now) == 0 && now.sa_handler == saved->sa_handler &&
            is_set_by_signal(&now, number) && !is_set_by_signal(saved, number))
            sigaction(number, saved, NULL);
    }
}
