/* A decoding step as an engine runs it: store the keys, score them and select, back to back with PDL. */
#include "gpu/support/token_test.h"
#include "harness/indexer/state.h"
#include "harness/token/reference.h"

#include <math.h>
#include <string.h>

enum { BATCH = 5, CONTEXT = 6000, DIM = 128, K = 2048 };

static const int64_t sequence_lengths[BATCH] = {CONTEXT, 4097, 0, 100, 2500};

static void *on_gpu(gpu_rig *gpu, const void *values, size_t bytes) {
    void *copy = gpu_alloc(gpu, bytes);
    gpu_upload(gpu, copy, values, bytes);
    return copy;
}

/* The sequences' pages interleave, backwards. */
static int64_t page_of(const logits_problem *logits, int64_t sequence, int64_t index) {
    return logits->pages - 1 - (index * BATCH + sequence);
}

static void lay_out_sequences(op_trial *trial, const logits_problem *logits) {
    const mirror *table = mirror_find(trial, "block_table"), *lengths = mirror_find(trial, "lengths");
    for (int64_t sequence = 0; sequence < BATCH; sequence++) {
        for (int64_t index = 0; index < logits->table_stride; index++)
            set_integer(table, sequence, index, page_of(logits, sequence, index));
        for (int64_t token = 0; token < logits->tokens; token++)
            set_integer(lengths, sequence, token, sequence_lengths[sequence] - (logits->tokens - 1 - token));
    }
    mirror_upload(trial, table);
    mirror_upload(trial, lengths);
}

/* Poisons the GPU's cache, which only the returned call then fills. The host's copy is filled by the reference. */
static dg_kv_store_args make_keys(op_trial *trial, const logits_problem *logits) {
    static float keys[BATCH * CONTEXT][DIM];
    static int32_t slots[BATCH * CONTEXT];
    const mirror *cache = mirror_find(trial, "cache");
    memset(cache->host, POISON_BYTE, cache->bytes);
    mirror_upload(trial, cache);
    uint64_t random = 1;
    int64_t count = 0;
    for (int64_t sequence = 0; sequence < BATCH; sequence++) {
        for (int64_t position = 0; position < sequence_lengths[sequence]; position++, count++) {
            const int64_t page = page_of(logits, sequence, position / logits->page_size);
            const int64_t offset = position % logits->page_size;
            for (int i = 0; i < DIM; i++)
                keys[count][i] = sample_normal(&random) * (float)(1 + position % 3);
            slots[count] = (int32_t)(page * logits->page_size + offset);
            reference_store_row(DG_KV_INDEXER, logits->page_size, keys[count],
                                cache->host + mirror_offset(cache, 0, page, 0), offset);
        }
    }
    return (dg_kv_store_args){.size = sizeof(dg_kv_store_args),
                              .input = PACKED_TENSOR(on_gpu(trial->gpu, keys, sizeof keys), DG_FP32, count, DIM),
                              .indices = PACKED_TENSOR(on_gpu(trial->gpu, slots, sizeof slots), DG_INT32, count),
                              .cache = cache->tensor,
                              .format = DG_KV_INDEXER,
                              .page_size = (int32_t)logits->page_size};
}

/* In float64, no key that was left out beats a selected one by more than the logits' error allows. */
static void expect_the_best(const op_trial *trial, int64_t row, const int32_t *positions) {
    static double exact[CONTEXT];
    const int64_t length = logits_exact_row(trial, row, exact).end;
    double worst_taken = INFINITY, best_left = -INFINITY, largest = 0;
    int64_t taken = 0;
    for (int64_t key = 0; key < length; key++) {
        const bool selected = taken < K && positions[taken] == key;
        taken += selected;
        worst_taken = selected ? fmin(worst_taken, exact[key]) : worst_taken;
        best_left = selected ? best_left : fmax(best_left, exact[key]);
        largest = fmax(largest, fabs(exact[key]));
    }
    assert_int_equal(taken, min64(length, K));
    assert_true(best_left <= worst_taken + 2e-4 * largest);
    for (; taken < K; taken++)
        assert_true(positions[taken] == -1);
}

static void run_step(int next_n, int page_size) {
    op_trial *trial =
        start_call((token_variation){0}, "paged_mqa_logits batch=%d next_n=%d context=%d heads=64 dim=%d page=%d",
                   BATCH, next_n, CONTEXT, DIM, page_size);
    const logits_problem *logits = (const logits_problem *)&trial->call.problem;
    const dg_paged_mqa_logits_args *score = trial->workload->arguments(trial, 0);
    const int64_t rows = BATCH * logits->tokens;
    const size_t position_bytes = (size_t)rows * K * sizeof(int32_t);
    lay_out_sequences(trial, logits);
    const dg_kv_store_args store = make_keys(trial, logits);
    const dg_topk_logits_args select = {.size = sizeof select,
                                        .logits = score->logits,
                                        .ends = PACKED_TENSOR(score->lengths.data, DG_INT32, rows),
                                        .positions =
                                            PACKED_TENSOR(gpu_alloc(trial->gpu, position_bytes), DG_INT32, rows, K)};
    const dg_queue queue = {.size = sizeof queue, .flags = DG_QUEUE_PDL, .stream = gpu_stream(trial->gpu)};
    /* With nothing left to compile, the three launches follow each other closely. */
    assert_ok(dg_prepare(trial->context, DG_FN_PAGED_MQA_LOGITS, score, BATCH, BATCH));
    assert_ok(dg_prepare(trial->context, DG_FN_TOPK_LOGITS, &select, rows, rows));
    assert_ok(dg_kv_store(trial->context, &store, &queue));
    assert_ok(dg_paged_mqa_logits(trial->context, score, &queue));
    assert_ok(dg_topk_logits(trial->context, &select, &queue));

    assert_true(outputs_are_right(trial));
    int32_t *positions = gpu_alloc_host(trial->gpu, position_bytes);
    assert_non_null(positions);
    gpu_download(trial->gpu, positions, select.positions.data, position_bytes);
    for (int64_t row = 0; row < rows; row++)
        expect_the_best(trial, row, positions + row * K);
}

static void store_logits_and_top_k_against_float64(void **state) {
    (void)state;
    run_step(1, 64);
    run_step(4, 32);
}

static const struct CMUnitTest tests[] = {cmocka_unit_test(store_logits_and_top_k_against_float64)};
GPU_TEST_MAIN(tests)
