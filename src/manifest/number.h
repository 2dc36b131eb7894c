/* Numbers as text, the same in every locale that a host program may have set. */
#pragma once

#include "base/text.h"

#include <stdint.h>

/* All `length` bytes must be a decimal integer, which may end in ".0". One too large for 64 bits saturates, so that
 * the caller's range check refuses it. */
bool number_parse_integer(const char *digits, size_t length, int64_t *value);
/* A finite decimal number. */
bool number_parse_real(const char *digits, double *value);
/* 0, 1, false or true, in any case. */
bool number_parse_flag(const char *word, bool *value);
/* Appends short text that reads back as exactly `value`. Whole numbers below 2^53 get no point and no exponent. */
void number_format_real(double value, text *out);
