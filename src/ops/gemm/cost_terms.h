/* What the files of the cost model share: its constants, and a little arithmetic. */
#pragma once

#include "ops/gemm/cost.h"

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

static inline double fourth_power(double value) {
    return value * value * (value * value);
}

/* The share of misses among bytes that take `fill` times the room that a cache has for them: a smooth step at 1. */
static inline double miss_share(double fill) {
    return fourth_power(fill) / (1 + fourth_power(fill));
}

static inline double written_bytes(const gemm_model *model) {
    return model->d_streams ? model->d : 0;
}

static inline double intake_of(const gemm_model *model, const gemm_tile *tile, double loaded_rows) {
    return (loaded_rows * model->a_row + tile->n * model->b_row) * (1 / SM_INTAKE);
}

static inline double powering_of(const gemm_model *model, double products) {
    return products * 2 * model->a_row * (1 / POWER_LIMITED_RATE);
}
