/* Judges logits against float64, on the host. The limits are for the workload's own normal data, and far tighter than
 * the bounds of docs/accuracy.md, which hold on any. */
#include "base/arith.h"
#include "base/parallel.h"
#include "harness/indexer/state.h"
#include "harness/token/reference.h"
#include "ops/indexer/logits.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

enum { MAX_HEADS = LOGITS_MAX_HEADS, MAX_DIM = 128, MAX_COMPARED = 1 << 17, MIN_COMPARED_FOR_L2 = 256 };

typedef struct {
    trial_verdict verdict;
    double squared_error, squared_size;
    int64_t compared;
} row_result;

typedef struct {
    const logits_problem *logits;
    const mirror *q, *weights, *output, *k, *k_scale, *starts, *ends, *cache, *lengths, *table;
    double e4m3[256];
    int64_t step; /* Every step-th logit is compared. The others must be finite. */
    row_result *results;
} judge;

typedef struct {
    float values[MAX_DIM][MAX_HEADS], weights[MAX_HEADS];
} query;

static key_range range_of(const judge *with, int64_t row) {
    const logits_problem *logits = with->logits;
    if (!with->cache) {
        const key_range range = range_at(with->starts, with->ends, row, logits->keys);
        return (key_range){range.start, min64(range.end, range.start + logits->columns)};
    }
    const int64_t sequence = row / logits->tokens, token = row % logits->tokens;
    const int64_t length = with->lengths->tensor.ndim == 2
                               ? integer_at(with->lengths, sequence, token)
                               : integer_at(with->lengths, 0, sequence) - (logits->tokens - 1 - token);
    return (key_range){0, min64(max64(length, 0), logits->keys)};
}

/* Null for a key in a page outside the cache. */
static const uint8_t *find_key(const judge *with, int64_t row, int64_t key, float *scale) {
    if (!with->cache) {
        *scale = read_real(with->k_scale, with->k_scale->host + mirror_offset(with->k_scale, 0, 0, key));
        return with->k->host + mirror_offset(with->k, 0, key, 0);
    }
    const int64_t page_size = with->logits->page_size, slot = key % page_size;
    const int64_t page = integer_at(with->table, row / with->logits->tokens, key / page_size);
    if (page < 0 || page >= with->logits->pages)
        return NULL;
    const uint8_t *bytes = with->cache->host + mirror_offset(with->cache, 0, page, 0);
    memcpy(scale, bytes + 128 * page_size + 4 * slot, sizeof *scale);
    return bytes + 128 * slot;
}

/* `magnitude` gets the same sum with every term positive. */
static double exact_logit(const judge *with, const query *of, int64_t row, int64_t key, double *magnitude) {
    double dots[MAX_HEADS] = {0}, sizes[MAX_HEADS] = {0}, logit = 0;
    float scale = 0;
    const uint8_t *values = find_key(with, row, key, &scale);
    const int64_t heads = with->logits->heads;
    for (int64_t i = 0; values && i < with->logits->dim; i++) {
        for (int head = 0; head < heads; head++) {
            const double product = of->values[i][head] * with->e4m3[values[i]];
            dots[head] += product;
            sizes[head] += fabs(product);
        }
    }
    *magnitude = 0;
    for (int head = 0; head < heads; head++) {
        logit += of->weights[head] * (dots[head] < 0 ? 0 : dots[head]) * scale;
        *magnitude += fabs(of->weights[head] * sizes[head] * scale);
    }
    return logit;
}

static query query_of(const judge *with, int64_t row) {
    query of = {0};
    for (int64_t head = 0; head < with->logits->heads; head++) {
        of.weights[head] = read_real(with->weights, with->weights->host + mirror_offset(with->weights, 0, row, head));
        for (int64_t i = 0; i < with->logits->dim; i++)
            of.values[i][head] = (float)with->e4m3[with->q->host[mirror_offset(with->q, row, head, i)]];
    }
    return of;
}

/* The most that storing a logit may add. FP16's subnormals, which are 2^-24 apart, are within reach of real logits. */
static double rounding_error(int64_t dtype, double logit) {
    if (dtype == DG_FP16)
        return fmax(0x1p-11 * fabs(logit), 0x1p-25);
    return (dtype == DG_BF16 ? 0x1p-8 : 0x1p-23) * fabs(logit);
}

static void judge_row(void *context, int row) {
    const judge *with = context;
    const logits_problem *logits = with->logits;
    row_result *result = &with->results[row];
    const query of = query_of(with, row);
    const key_range range = range_of(with, row);
    for (int64_t column = 0; column < logits->columns; column++) {
        const int64_t key = column + (logits->max_seqlen ? range.start : 0);
        const bool inside = key >= range.start && key < range.end;
        if (!inside && !logits->clean)
            continue;
        const float seen = take_real(with->output, 0, row, column);
        double expected = inside ? 0 : -INFINITY, magnitude = 0;
        bool right = inside ? isfinite(seen) : seen == expected;
        if (inside && (key + row) % with->step == 0) {
            expected = exact_logit(with, &of, row, key, &magnitude);
            right = fabs(seen - expected) <= 0x1p-10 * magnitude + rounding_error(logits->output_type, expected);
            result->squared_error += (seen - expected) * (seen - expected);
            result->squared_size += expected * expected;
            result->compared++;
        }
        if (!right)
            verdict_fail(&result->verdict,
                         "logits[%d, %" PRId64 "] is %g, not %g; the range is %" PRId64 " to %" PRId64, row, column,
                         seen, expected, range.start, range.end);
    }
}

static judge judge_of(const op_trial *trial) {
    judge with = {.logits = (const logits_problem *)&trial->call.problem,
                  .q = mirror_find(trial, "q"),
                  .weights = mirror_find(trial, "weights"),
                  .output = mirror_find(trial, "logits"),
                  .k = mirror_find(trial, "k"),
                  .k_scale = mirror_find(trial, "k_scale"),
                  .starts = mirror_find(trial, "starts"),
                  .ends = mirror_find(trial, "ends"),
                  .cache = mirror_find(trial, "cache"),
                  .lengths = mirror_find(trial, "lengths"),
                  .table = mirror_find(trial, "block_table")};
    for (int byte = 0; byte < COUNT_OF(with.e4m3); byte++)
        with.e4m3[byte] = reference_decode(DG_E4M3, (uint32_t)byte);
    return with;
}

key_range logits_exact_row(const op_trial *trial, int64_t row, double *exact) {
    const judge with = judge_of(trial);
    const query of = query_of(&with, row);
    const key_range range = range_of(&with, row);
    double magnitude;
    for (int64_t key = range.start; key < range.end; key++)
        exact[key] = exact_logit(&with, &of, row, key, &magnitude);
    return range;
}

void logits_verify(op_trial *trial, trial_verdict *verdict) {
    judge with = judge_of(trial);
    const logits_problem *logits = with.logits;
    const int64_t rows = logits->batch * logits->tokens;
    with.results = gpu_alloc_host(trial->gpu, (size_t)(rows + 1) * sizeof(row_result));
    if (!with.results)
        return;
    int64_t inside = 0;
    for (int64_t row = 0; row < rows; row++)
        inside += range_of(&with, row).end - range_of(&with, row).start;
    with.step = ceil_div(inside, MAX_COMPARED) | 1;
    mirror_download(trial, with.output);
    parallel_for((int)rows, 0, judge_row, &with);

    row_result all = {0};
    for (const row_result *row = with.results; row < with.results + rows; row++) {
        if (row->verdict.wrong)
            verdict_fail(verdict, "%s", row->verdict.reason);
        all.squared_error += row->squared_error;
        all.squared_size += row->squared_size;
        all.compared += row->compared;
    }
    const double limit = logits->output_type == DG_BF16 ? 2.5e-3 : 1e-3;
    verdict->error = all.squared_size > 0 ? sqrt(all.squared_error / all.squared_size) : 0;
    if (all.compared >= MIN_COMPARED_FOR_L2 && verdict->error > limit)
        verdict_fail(verdict, "the relative L2 error is %.2e, over %.1e", verdict->error, limit);
    mirror_compare(with.output, verdict);
}
