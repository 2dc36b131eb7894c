#include "harness/token/samples.h"

#include "base/arith.h"
#include "harness/token/reference.h"

#include <math.h>

static float sample_uniform(uint64_t *random, float low, float high) {
    return low + (high - low) * (float)random_below(random, 1 << 24) * 0x1p-24F;
}

float sample_normal(uint64_t *random) {
    const float radius = sqrtf(-2 * logf(1 - sample_uniform(random, 0, 1)));
    return radius * cosf(sample_uniform(random, 0, 6.2831853F));
}

static float sample_any_bits(uint64_t *random) {
    return reference_decode(DG_FP32, (uint32_t)random_next(random));
}

static float sample_special(uint64_t *random) {
    static const float specials[] = {NAN, INFINITY, -INFINITY, 0.0F, -0.0F};
    return specials[random_below(random, COUNT_OF(specials))];
}

typedef enum {
    BLOCK_ZEROS,
    BLOCK_NEAR_FLOOR,
    BLOCK_SOME_NAN,
    BLOCK_ALL_NAN,
    BLOCK_SOME_SPECIAL,
    BLOCK_TIES,     /* The scale is a power of two, and values lie on and between codes. */
    BLOCK_BOUNDARY, /* The largest value is an ulp from where a rounded-up scale doubles. */
    BLOCK_ANY_BITS,
    BLOCK_POSITIVE,
    BLOCK_KINDS = 16 /* The others are normal. */
} block_kind;

static float sample_in_block(block_kind kind, float unit, bool first, float largest, uint64_t *random) {
    const float sign = random_below(random, 2) ? 1 : -1;
    switch (kind) {
    case BLOCK_ZEROS:
        return sign * 0.0F;
    case BLOCK_NEAR_FLOOR:
        return 4e-5F * sample_normal(random);
    case BLOCK_SOME_NAN:
        return random_below(random, 4) ? unit * sample_normal(random) : NAN;
    case BLOCK_ALL_NAN:
        return NAN;
    case BLOCK_SOME_SPECIAL:
        return random_below(random, 16) ? sample_normal(random) : sample_special(random);
    case BLOCK_TIES: {
        const float step = ldexpf((float)(16 + random_below(random, 16)), -(int)random_below(random, 16));
        return sign * unit * (first ? largest : fminf(largest, largest > 6 ? 16 * step : floorf(step) / 4));
    }
    case BLOCK_BOUNDARY:
        return first ? nextafterf(unit * largest, sign * INFINITY) : unit * sample_uniform(random, -5, 5);
    case BLOCK_ANY_BITS:
        return sample_any_bits(random);
    case BLOCK_POSITIVE:
        return sample_uniform(random, 0, 100);
    default:
        return unit * sample_normal(random);
    }
}

static void sample_blocks(const mirror *input, int height, int width, float largest, bool moderate, uint64_t *random) {
    const dg_tensor *tensor = &input->tensor;
    const int64_t rows = tensor->shape[tensor->ndim - 2], columns = tensor->shape[tensor->ndim - 1];
    const int64_t down = ceil_div(rows, height), across = ceil_div(columns, width);
    for (int64_t block = 0; block < (tensor->ndim == 3 ? tensor->shape[0] : 1) * down * across; block++) {
        const int64_t group = block / across / down, top = block / across % down * height,
                      left = block % across * width;
        block_kind kind = (block_kind)random_below(random, BLOCK_KINDS);
        if (moderate && (kind == BLOCK_ANY_BITS || kind == BLOCK_TIES || kind == BLOCK_BOUNDARY))
            kind = BLOCK_KINDS;
        const float unit = ldexpf(1, (int)random_below(random, 12) - 7);
        for (int64_t row = top; row < min64(top + height, rows); row++)
            for (int64_t column = left; column < min64(left + width, columns); column++)
                write_real(input, input->host + mirror_offset(input, group, row, column),
                           sample_in_block(kind, unit, row == top && column == left, largest, random));
    }
}

void fill_blocks(op_trial *trial, const mirror *input, int height, int width, float largest, bool moderate) {
    token_state *state = trial->state;
    if (trial->options.timed) {
        mirror_fill_normal(trial, input);
        if (input->bytes)
            trial_rotate(trial, input->tensor.data, input->bytes, state->copies);
    } else {
        sample_blocks(input, height, width, largest, moderate, &state->random);
        mirror_upload(trial, input);
    }
}

typedef enum {
    LOGITS_EQUAL,
    LOGITS_FEW_LEVELS,
    LOGITS_WIDE,
    LOGITS_VERY_NEGATIVE,
    LOGITS_ALL_NAN,
    LOGITS_MOSTLY_NAN,
    LOGITS_SOME_SPECIAL,
    LOGITS_RISING, /* The best experts are neighbours. */
    LOGITS_ANY_BITS,
    LOGITS_KINDS = 16 /* The others are normal. */
} logits_kind;

static float sample_logit(logits_kind kind, float level, int64_t expert, uint64_t *random) {
    switch (kind) {
    case LOGITS_EQUAL:
        return level;
    case LOGITS_FEW_LEVELS:
        return level + (float)random_below(random, 1 + random_below(random, 6));
    case LOGITS_WIDE:
        return sample_uniform(random, -200, 200);
    case LOGITS_VERY_NEGATIVE:
        return sample_uniform(random, -200, -30 * fabsf(level));
    case LOGITS_ALL_NAN:
        return NAN;
    case LOGITS_MOSTLY_NAN:
        return random_below(random, 32) ? NAN : sample_normal(random);
    case LOGITS_SOME_SPECIAL:
        return random_below(random, 16) ? sample_normal(random) : sample_special(random);
    case LOGITS_RISING:
        return level * (float)expert / 256;
    case LOGITS_ANY_BITS:
        return sample_any_bits(random);
    default:
        return level * sample_normal(random);
    }
}

void sample_logits(const mirror *logits, uint64_t *random) {
    for (int64_t token = 0; token < logits->tensor.shape[0]; token++) {
        /* Starts from an ordinary row, for calls with one token. */
        const logits_kind kind = (logits_kind)((token + LOGITS_KINDS - 1) % LOGITS_KINDS);
        const float level = 2 * sample_normal(random);
        for (int64_t expert = 0; expert < logits->tensor.shape[1]; expert++)
            write_real(logits, logits->host + mirror_offset(logits, 0, token, expert),
                       sample_logit(kind, level, expert, random));
    }
}
