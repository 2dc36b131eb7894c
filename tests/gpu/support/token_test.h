/* Runs calls of the per-token operators. */
#pragma once

#include "gpu/support/gpu_test.h"
#include "harness/token/mirror.h"

/* Makes the trial of a call. It lasts until the next one starts. */
__attribute__((format(printf, 2, 3))) op_trial *start_call(token_variation variation, const char *format, ...);
/* Checks a call on packed tensors, then with gaps that misalign whatever may be misaligned, and flipped scales. */
__attribute__((format(printf, 1, 2))) void assert_right_in_both_layouts(const char *format, ...);
/* Checks a trial with each of its candidates, of which it has several. */
void assert_every_config_right(op_trial *trial);

/* Both replace the start of an input's row, on the host and on the GPU. */
void set_reals(op_trial *trial, const char *input, int64_t row, const float *values, int count);
void set_integers(op_trial *trial, const char *input, const int64_t *values, int count);
/* An element of an output, as the latest check saw it. */
const uint8_t *seen_at(const op_trial *trial, const char *output, int64_t row, int64_t column);
float seen_real(const op_trial *trial, const char *output, int64_t row, int64_t column);
