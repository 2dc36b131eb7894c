/* The two stages of a fit. Each changes the costs that the planners give in this program. */
#pragma once

#include "cost_model/timings.h"

#include <stdio.h>
#include <stdlib.h>

/* With the network switched off. */
void fit_constants(const timings *all);
/* Each name with its value, on a line. */
void print_constants(FILE *to);

/* Until the next fit_network, it corrects nothing. */
void switch_network_off(void);
/* Returns how many of the benchmark's cases are left with a slower pick than before. */
int fit_network(const timings *all);
/* As network_weights.inc. */
void print_network(FILE *to);

/* Zeroed. */
static inline void *allocate(int count, size_t bytes) {
    void *memory = calloc((size_t)count + 1, bytes);
    if (!memory)
        abort();
    return memory;
}
