/* The workload of mqa_logits and paged_mqa_logits. */
#include "base/arith.h"
#include "base/error.h"
#include "harness/indexer/state.h"

enum { FP8_DEVIATION = 128, TIMED_DISTINCT_PAGES = 61 };

static const char *const operators[] = {"mqa_logits", "paged_mqa_logits", NULL};

static void bench_cases(text *lines) {
    static const int paged[][3] = {{8, 1, 8192}, {64, 1, 32768}, {64, 2, 32768}, {256, 1, 8192}};
    for (int keys = 8192; keys <= 65536; keys *= 8)
        text_printf(lines, "mqa_logits q=2048 kv=%d heads=64 dim=128\n", keys);
    for (int i = 0; i < COUNT_OF(paged); i++)
        text_printf(lines, "paged_mqa_logits batch=%d next_n=%d context=%d heads=64 dim=128\n", paged[i][0],
                    paged[i][1], paged[i][2]);
}

static void check_cases(text *lines) {
    text_printf(lines, "mqa_logits q=133 kv=4100 heads=64 dim=128 clean=1\n"
                       "mqa_logits q=37 kv=1000 heads=32 dim=64 out=bf16 max_seqlen=300\n"
                       "mqa_logits q=37 kv=1001 heads=64 dim=128 out=fp16 clean=1\n"
                       "mqa_logits q=37 kv=1001 heads=16 dim=128\n"
                       "paged_mqa_logits batch=9 next_n=1 context=3000 heads=16 dim=128 page=16\n"
                       "paged_mqa_logits batch=5 next_n=3 context=999 heads=101 dim=128 page=192\n"
                       "paged_mqa_logits batch=37 next_n=1 context=5000 heads=64 dim=128\n"
                       "paged_mqa_logits batch=9 next_n=2 context=3000 heads=64 dim=128 clean=1\n"
                       "paged_mqa_logits batch=5 next_n=7 context=999 heads=32 dim=128 page=32 out=bf16\n"
                       "paged_mqa_logits batch=9 next_n=1 context=999 heads=64 dim=128 out=fp16 clean=1\n");
}

static void fill_scales(op_trial *trial, void *scales, int64_t count) {
    indexer_state *state = trial->state;
    if (count > 0)
        gpu_fill_uniform(trial->gpu, scales, DG_FP32, count, 0.001F, 0.02F, random_next(&state->tensors.random));
}

typedef struct {
    dg_tensor q, weights, logits;
} row_tensors;

static row_tensors add_rows(op_trial *trial, const logits_problem *logits) {
    const int64_t rows = logits->batch * logits->tokens;
    const mirror *q = mirror_add(trial, (mirror_spec){"q", DG_E4M3, 3, rows, logits->heads, logits->dim, 16});
    const mirror *weights =
        mirror_add(trial, (mirror_spec){"weights", DG_FP32, 2, .rows = rows, .columns = logits->heads});
    const mirror *output = mirror_add(trial, (mirror_spec){"logits", logits->output_type, 2, .rows = rows,
                                                           .columns = logits->columns, .output = true});
    mirror_fill_normal_as(trial, q, DG_E4M3, FP8_DEVIATION);
    /* Smaller weights for FP16, which the largest logits would otherwise overflow. */
    mirror_fill_normal_as(trial, weights, DG_FP32, logits->output_type == DG_FP16 ? 0x1p-6F : 1);
    fetch_input(trial, q);
    fetch_input(trial, weights);
    return (row_tensors){q->tensor, weights->tensor, output->tensor};
}

/* Adds the keys and the rows' ranges. Timed rows are causal, and the last has all keys. */
static dg_status create_ragged(op_trial *trial, const logits_problem *logits, row_tensors rows) {
    const bool strided = token_variation_of(trial).gap != 0;
    const mirror *k = mirror_add(
        trial, (mirror_spec){"k", DG_E4M3, 2, .rows = logits->keys, .columns = logits->dim, .alignment = 16});
    const mirror *scales = mirror_add(trial, (mirror_spec){"k_scale", DG_FP32, 1, .columns = logits->keys, 4});
    const mirror *starts =
        mirror_add(trial, (mirror_spec){"starts", DG_INT32, 1, .columns = logits->tokens, .column_major = strided});
    const mirror *ends = mirror_add(trial, (mirror_spec){"ends", DG_INT32, 1, .columns = logits->tokens});
    TRY(gpu_finish(trial->gpu));
    mirror_fill_normal_as(trial, k, DG_E4M3, FP8_DEVIATION);
    fill_scales(trial, scales->tensor.data, logits->keys);
    fetch_input(trial, k);
    fetch_input(trial, scales);
    sample_ranges(trial, starts, ends, logits->keys);
    double count = 0;
    for (int64_t row = 0; trial->options.timed && row < logits->tokens; row++) {
        const int64_t end = max64(logits->keys - logits->tokens + row + 1, 0);
        set_integer(starts, 0, row, 0);
        set_integer(ends, 0, row, end);
        count += (double)min64(end, logits->columns);
    }
    mirror_upload(trial, starts);
    mirror_upload(trial, ends);
    ((indexer_state *)trial->state)->args.ragged = (dg_mqa_logits_args){
        .size = sizeof(dg_mqa_logits_args),
        .flags = (logits->clean ? DG_LOGITS_CLEAN : 0) | (logits->max_seqlen ? DG_LOGITS_FROM_START : 0),
        .q = rows.q,
        .k = k->tensor,
        .k_scale = scales->tensor,
        .weights = rows.weights,
        .starts = starts->tensor,
        .ends = ends->tensor,
        .logits = rows.logits};
    trial->flops = 2 * count * (double)(logits->heads * logits->dim);
    trial->bytes = (double)(k->bytes + scales->bytes) + count * (logits->output_type == DG_FP32 ? 4 : 2);
    return DG_OK;
}

/* Fills the pages with keys and scales. A timed cache is large, so it repeats a few pages. */
static void fill_cache(op_trial *trial, const mirror *cache, const logits_problem *logits) {
    char *const pages = cache->tensor.data;
    const int64_t stride = cache->tensor.stride[0];
    const int64_t distinct = trial->options.timed ? min64(logits->pages, TIMED_DISTINCT_PAGES) : logits->pages;
    mirror_fill_normal_as(trial, cache, DG_E4M3, FP8_DEVIATION);
    for (int64_t page = 0; page < distinct; page++)
        fill_scales(trial, pages + page * stride + logits->page_size * logits->dim, logits->page_size);
    for (int64_t done = distinct * stride; done < (int64_t)cache->bytes; done *= 2)
        gpu_copy(trial->gpu, pages + done, pages, (size_t)min64(done, (int64_t)cache->bytes - done));
    fetch_input(trial, cache);
}

/* Distinct pages in random order. A checked trial also lists some negative ones. */
static void sample_table(op_trial *trial, const mirror *table, int64_t pages) {
    uint64_t *random = &((indexer_state *)trial->state)->tensors.random;
    const int64_t width = table->tensor.shape[1], count = table->tensor.shape[0] * width;
    const int64_t padding[] = {-1, -pages, INT32_MIN};
    for (int64_t i = 0; i < count; i++) {
        const int64_t other = random_below(random, i + 1);
        set_integer(table, i / width, i % width, integer_at(table, other / width, other % width));
        const int64_t pick = trial->options.timed || i == 0 ? COUNT_OF(padding) : random_below(random, 100);
        set_integer(table, other / width, other % width, pick < COUNT_OF(padding) ? padding[pick] : i);
    }
    mirror_upload(trial, table);
}

/* Timed sequences, and the first of a checked trial, fill the context. */
static void sample_lengths(op_trial *trial, const mirror *lengths, const logits_problem *logits) {
    uint64_t *random = &((indexer_state *)trial->state)->tensors.random;
    const int64_t odd[] = {0, 1, -3, logits->columns + 1, INT32_MAX, INT32_MIN};
    const bool for_each_token = lengths->tensor.ndim == 2;
    for (int64_t sequence = 0; sequence < logits->batch; sequence++) {
        const bool full = trial->options.timed || sequence == 0;
        const int64_t last = full ? logits->columns : random_below(random, logits->columns + 1);
        for (int64_t token = for_each_token ? 0 : logits->tokens - 1; token < logits->tokens; token++) {
            const int64_t pick = full ? COUNT_OF(odd) : random_below(random, 30);
            const int64_t length = pick < COUNT_OF(odd) ? odd[pick] : last - (logits->tokens - 1 - token);
            set_integer(lengths, sequence, for_each_token ? token : sequence, length);
        }
    }
    mirror_upload(trial, lengths);
}

/* Adds the cache, block table and lengths. The variation with gaps has one length for each sequence, not each token. */
static dg_status create_paged(op_trial *trial, const logits_problem *logits, row_tensors rows) {
    indexer_state *state = trial->state;
    const mirror *cache = mirror_add(
        trial, (mirror_spec){"cache", DG_UINT8, 2, .rows = logits->pages, .columns = logits->key_stride, 16});
    const mirror *lengths = mirror_add(
        trial, token_variation_of(trial).gap
                   ? (mirror_spec){"lengths", DG_INT32, 1, .columns = logits->batch, .column_major = true}
                   : (mirror_spec){"lengths", DG_INT32, 2, .rows = logits->batch, .columns = logits->tokens});
    const mirror *table = mirror_add(
        trial, (mirror_spec){"block_table", DG_INT32, 2, .rows = logits->batch, .columns = logits->table_stride});
    TRY(gpu_finish(trial->gpu));
    fill_cache(trial, cache, logits);
    sample_table(trial, table, logits->pages);
    sample_lengths(trial, lengths, logits);
    const int64_t *stride = rows.q.stride;
    state->args.paged = (dg_paged_mqa_logits_args){.size = sizeof(dg_paged_mqa_logits_args),
                                                   .flags = logits->clean ? DG_LOGITS_CLEAN : 0,
                                                   .q = {rows.q.data,
                                                         DG_E4M3,
                                                         4,
                                                         {logits->batch, logits->tokens, logits->heads, logits->dim},
                                                         {logits->tokens * stride[0], stride[0], stride[1], 1}},
                                                   .cache = cache->tensor,
                                                   .weights = rows.weights,
                                                   .lengths = lengths->tensor,
                                                   .block_table = table->tensor,
                                                   .logits = rows.logits,
                                                   .page_size = (int32_t)logits->page_size};
    indexer_rotate(trial, cache, &state->args.paged.cache);
    trial->flops =
        2 * (double)(logits->batch * logits->tokens * logits->columns) * (double)(logits->heads * logits->dim);
    trial->bytes = (double)cache->bytes;
    return DG_OK;
}

static dg_status create(op_trial *trial) {
    const logits_problem *logits = (const logits_problem *)&trial->call.problem;
    const bool paged = logits->page_size != 0;
    if (!indexer_begin(trial, paged ? DG_FN_PAGED_MQA_LOGITS : DG_FN_MQA_LOGITS))
        return gpu_finish(trial->gpu);
    trial->computes_in_fp8 = true;
    return (paged ? create_paged : create_ragged)(trial, logits, add_rows(trial, logits));
}

const workload logits_workload = {.operators = operators,
                                  .bench_cases = bench_cases,
                                  .check_cases = check_cases,
                                  .create = create,
                                  .arguments = indexer_arguments,
                                  .reset = token_reset,
                                  .verify = logits_verify};
