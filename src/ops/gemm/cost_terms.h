/* What the files of the cost model share: its constants, and a little arithmetic. */
#pragma once

#ifdef COST_CONSTANTS_VARY /* In tools/cost_model. */
#define CONSTANT(name, prior, fitted) extern double(name);
#else
#define CONSTANT(name, prior, fitted) static const double name = fitted;
#endif
#include "ops/gemm/cost_constants.h"
#undef CONSTANT

static const double AREA = 64 * 128;

/* Unlike fmin and fmax, these are no calls. */
static inline double lesser(double a, double b) {
    return a < b ? a : b;
}

static inline double greater(double a, double b) {
    return a > b ? a : b;
}
