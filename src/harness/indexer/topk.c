/* The workload of topk_logits. The reference sorts each row. */
#include "base/arith.h"
#include "base/error.h"
#include "base/parallel.h"
#include "harness/indexer/state.h"
#include "harness/token/reference.h"

#include <math.h>
#include <stdlib.h>

static const char *const operators[] = {"topk_logits", NULL};

static void bench_cases(text *lines) {
    text_printf(lines, "topk_logits rows=1 columns=8192 k=2048\n"
                       "topk_logits rows=1 columns=131072 k=2048\n"
                       "topk_logits rows=16 columns=131072 k=2048\n"
                       "topk_logits rows=64 columns=32768 k=2048\n"
                       "topk_logits rows=256 columns=8192 k=2048\n"
                       "topk_logits rows=2048 columns=8192 k=2048\n"
                       "topk_logits rows=2048 columns=65536 k=2048\n");
}

static void check_cases(text *lines) {
    text_printf(lines, "topk_logits rows=64 columns=32768 k=2048\n"
                       "topk_logits rows=133 columns=3001 k=512 type=bf16 ranges=1 relative=1\n"
                       "topk_logits rows=133 columns=3001 k=512 type=fp16 ranges=1 page=48\n"
                       "topk_logits rows=37 columns=140000 k=2048 ranges=1 page=64\n");
}

/* Rows differ in character: ordinary, a few distinct values, neighbours in the type, all equal, mostly special,
 * subnormal, heavy-tailed, or rising along the row. */
static float sample_logit(int64_t dtype, int64_t row, int64_t column, uint64_t *random) {
    const float least = reference_decode(dtype, 1);
    const float special[] = {NAN, -NAN, INFINITY, -INFINITY, 0.0F, -0.0F, least, -least};
    switch (row % 6) {
    case 1:
        return (float)random_below(random, 7) - 3;
    case 2:
        return reference_decode(dtype, reference_encode(dtype, -1) + (uint32_t)random_below(random, 3000));
    case 3:
        return row % 12 == 3 ? 2.5F : NAN;
    case 4:
        return random_below(random, 10) ? -INFINITY : special[random_below(random, COUNT_OF(special))];
    case 5:
        return row % 12 == 5 ? least * (float)(random_below(random, 255) - 127) : sample_normal(random);
    default:
        return row % 18 == 0   ? sample_normal(random)
               : row % 18 == 6 ? expf(2 * sample_normal(random))
                               : (float)column / 1000 + sample_normal(random);
    }
}

/* A table for each two rows, which is an entry short. Some pages are negative or too high, and so are some sequences.
 */
static dg_status add_lookup(op_trial *trial, const topk_problem *topk) {
    indexer_state *state = trial->state;
    const int64_t batch = ceil_div(topk->rows, 2), entries = max64(topk->table_columns - 1, 0);
    const mirror *table =
        mirror_add(trial, (mirror_spec){"block_table", DG_INT32, 2, .rows = batch, .columns = entries});
    const mirror *sequences = mirror_add(trial, (mirror_spec){"sequences", DG_INT32, 1, .columns = topk->rows});
    const mirror *slots =
        mirror_add(trial, (mirror_spec){"slots", DG_INT32, 2, .rows = topk->rows, .columns = topk->k, .output = true});
    TRY(gpu_finish(trial->gpu));
    uint64_t *random = &state->tensors.random;
    for (int64_t i = 0; i < batch * entries; i++)
        set_integer(table, i / entries, i % entries,
                    random_below(random, 50) ? random_below(random, 2000) - 9 : INT32_MAX);
    for (int64_t row = 0; row < topk->rows; row++)
        set_integer(sequences, 0, row, topk->rows % 2 ? random_below(random, batch + 2) - 1 : row / 2);
    mirror_upload(trial, table);
    mirror_upload(trial, sequences);
    dg_topk_logits_args *args = &state->args.topk;
    args->slots = slots->tensor;
    args->block_table = table->tensor;
    args->sequences = topk->rows % 2 ? sequences->tensor : (dg_tensor){0};
    args->page_size = (int32_t)topk->page_size;
    return DG_OK;
}

static dg_status create(op_trial *trial) {
    const topk_problem *topk = (const topk_problem *)&trial->call.problem;
    indexer_state *state = indexer_begin(trial, DG_FN_TOPK_LOGITS);
    if (!state)
        return gpu_finish(trial->gpu);
    const mirror *logits =
        mirror_add(trial, (mirror_spec){"logits", topk->input_type, 2, .rows = topk->rows, .columns = topk->columns});
    const mirror *starts = mirror_add(trial, (mirror_spec){"starts", DG_INT32, 1, .columns = topk->rows});
    const mirror *ends = mirror_add(trial, (mirror_spec){"ends", DG_INT32, 1, .columns = topk->rows,
                                                         .column_major = token_variation_of(trial).gap != 0});
    const mirror *positions = mirror_add(
        trial, (mirror_spec){"positions", DG_INT32, 2, .rows = topk->rows, .columns = topk->k, .output = true});
    TRY(gpu_finish(trial->gpu));
    state->args.topk = (dg_topk_logits_args){.size = sizeof(dg_topk_logits_args),
                                             .flags = topk->relative ? DG_TOPK_RELATIVE : 0,
                                             .logits = logits->tensor,
                                             .starts = topk->ranges ? starts->tensor : (dg_tensor){0},
                                             .ends = topk->ranges ? ends->tensor : (dg_tensor){0},
                                             .positions = positions->tensor};
    trial->bytes = (double)(logits->bytes + positions->bytes);
    if (topk->page_size)
        TRY(add_lookup(trial, topk));
    for (int64_t row = 0; row < topk->rows; row++) {
        set_integer(starts, 0, row, 0);
        set_integer(ends, 0, row, topk->columns);
    }
    if (trial->options.timed) {
        mirror_upload(trial, starts);
        mirror_upload(trial, ends);
        mirror_fill_normal(trial, logits);
        return DG_OK;
    }
    for (int64_t row = 0; row < topk->rows; row++)
        for (int64_t column = 0; column < topk->columns; column++)
            write_real(logits, logits->host + mirror_offset(logits, 0, row, column),
                       sample_logit(topk->input_type, row, column, &state->tensors.random));
    mirror_upload(trial, logits);
    if (topk->ranges)
        sample_ranges(trial, starts, ends, topk->columns);
    return DG_OK;
}

typedef struct {
    float logit;
    int32_t position;
} entry;

static int by_position(const void *left, const void *right) {
    return ((const entry *)left)->position - ((const entry *)right)->position;
}

static int best_first(const void *left, const void *right) {
    const float a = ((const entry *)left)->logit, b = ((const entry *)right)->logit;
    if (!isnan(a) != !isnan(b))
        return isnan(a) ? 1 : -1;
    return a > b ? -1 : a < b ? 1 : by_position(left, right);
}

typedef struct {
    const topk_problem *topk;
    const mirror *logits, *starts, *ends, *positions, *table, *sequences, *slots;
    entry *entries; /* [rows, columns] */
} selection;

static int64_t slot_of(const selection *from, int64_t row, int64_t position) {
    const int64_t *shape = from->table->tensor.shape, sequence = integer_at(from->sequences, 0, row);
    const int64_t page_size = from->topk->page_size;
    if (position < 0 || sequence < 0 || sequence >= shape[0] || position / page_size >= shape[1])
        return -1;
    const int64_t slot = integer_at(from->table, sequence, position / page_size) * page_size + position % page_size;
    return slot < 0 || slot > INT32_MAX ? -1 : slot;
}

static void select_row(void *context, int row) {
    const selection *from = context;
    const key_range range = range_at(from->starts, from->ends, row, from->topk->columns);
    const int64_t length = range.end - range.start, count = min64(length, from->topk->k);
    entry *entries = from->entries + row * from->topk->columns;
    for (int64_t i = 0; i < length; i++) {
        const uint8_t *logit = from->logits->host + mirror_offset(from->logits, 0, row, range.start + i);
        entries[i] = (entry){read_real(from->logits, logit), (int32_t)(from->topk->relative ? i : range.start + i)};
    }
    qsort(entries, (size_t)length, sizeof *entries, best_first);
    qsort(entries, (size_t)count, sizeof *entries, by_position);
    for (int64_t i = 0; i < from->topk->k; i++) {
        const int64_t position = i < count ? entries[i].position : -1;
        set_integer(from->positions, row, i, position);
        if (from->slots)
            set_integer(from->slots, row, i, slot_of(from, row, position));
    }
}

/* Fills a result with 0x80 bytes, since the usual poison reads as -1, which would pass for padding. */
static void poison_result(op_trial *trial, const mirror *result) {
    for (int64_t row = 0; result && row < result->tensor.shape[0]; row++)
        gpu_set_bytes(trial->gpu, (char *)result->tensor.data + mirror_offset(result, 0, row, 0), 0x80,
                      (size_t)result->tensor.shape[1] * sizeof(int32_t));
}

static void reset(op_trial *trial) {
    token_reset(trial);
    poison_result(trial, mirror_find(trial, "positions"));
    poison_result(trial, mirror_find(trial, "slots"));
}

static void verify(op_trial *trial, trial_verdict *verdict) {
    const topk_problem *topk = (const topk_problem *)&trial->call.problem;
    selection from = {topk,
                      mirror_find(trial, "logits"),
                      mirror_find(trial, "starts"),
                      mirror_find(trial, "ends"),
                      mirror_find(trial, "positions"),
                      mirror_find(trial, "block_table"),
                      mirror_find(trial, "sequences"),
                      mirror_find(trial, "slots"),
                      gpu_alloc_host(trial->gpu, (size_t)(topk->rows * topk->columns + 1) * sizeof(entry))};
    if (!from.entries)
        return;
    token_download_outputs(trial);
    parallel_for((int)topk->rows, 0, select_row, &from);
    token_compare_outputs(trial, verdict);
}

const workload topk_workload = {.operators = operators,
                                .bench_cases = bench_cases,
                                .check_cases = check_cases,
                                .create = create,
                                .arguments = indexer_arguments,
                                .reset = reset,
                                .verify = verify};
