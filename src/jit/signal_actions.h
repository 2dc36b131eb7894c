/* Undoes what NVRTC does to the process's signal handlers.
 *
 * While it starts up, in a process's first compile, NVRTC takes over SIGINT, SIGTERM and SIGXFSZ. It then puts the old
 * handlers back with signal(), which drops their masks and flags, such as SA_SIGINFO and SA_ONSTACK. */
#pragma once

#include <signal.h>

enum { SWAPPED_SIGNAL_COUNT = 3 };

typedef struct {
    struct sigaction saved[SWAPPED_SIGNAL_COUNT];
} signal_actions;

void signal_actions_save(signal_actions *actions);
/* Restores each action that now is its saved handler as signal() would install it. Any other change is the program's
 * own, or the repair by a compile on another thread, and stays: so overlapping compiles need no lock. */
void signal_actions_repair(const signal_actions *actions);
