/* Ctrl-C and SIGTERM as a request to stop.
 *
 * NVRTC swaps signal handlers as it starts up, so no handler is relied on: every thread blocks both signals, and one
 * thread waits for them. */
#pragma once

#include <stdatomic.h>

/* Call before any other thread starts. Until interrupt_defer, a signal still ends the process at once. */
void interrupt_watch(void);
/* From now on the first signal only sets `*stop`, which must be static. A second ends the process. */
void interrupt_defer(atomic_bool *stop);
/* Dies of the deferred signal, if there was one, which tells a shell to stop its script too. */
void interrupt_finish(void);
