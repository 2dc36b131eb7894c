/* Repeats a call behind a producer that signals early and writes late, beside a busy stream. */
#pragma once

#include "gpu/support/gpu_test.h"
#include "harness/gpu_internal.h"

enum { LATE_WRITER_MAX_BUFFERS = 7 };

/* `buffers` are all of the trial's tensors, each a whole number of aligned words. Returns whether one run was right and
 * 1,000 more, with PDL on and off, left the same bytes in all of them. */
bool repeats_give_the_same_bits(op_trial *trial, const op_config *config, const memory_range *buffers, int count);
