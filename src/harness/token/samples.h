/* Seeded inputs for checks. Ordinary values are mixed with those that break careless kernels. */
#pragma once

#include "harness/token/mirror.h"

float sample_normal(uint64_t *random);

/* Fills a quantizer's input, giving each block of `height` x `width` a character of its own. `largest` is the
 * quantized type's largest number. With `moderate`, products of two finite values stay far from overflow.
 * A timed trial gets rotating copies of normal values instead. */
void fill_blocks(op_trial *trial, const mirror *input, int height, int width, float largest, bool moderate);
/* Fills the gate's logits on the host, giving each row a character of its own. */
void sample_logits(const mirror *logits, uint64_t *random);
