/* The paged KV-cache stores. The whole cache is compared, and every sampled call of eight tokens or more has the
 * indices -1, 0, last, and four far below 0. test_fault_reports.c has those past the end. */
#include "gpu/support/token_test.h"

static const char *const operators[] = {"kv_store_mla", "kv_store_indexer"};
static const int token_counts[] = {67, 1111}; /* One of each size class. */

static void every_input_and_index_type(void **state) {
    (void)state;
    static const char *const types[] = {"bf16", "fp16", "fp32"};
    for (int op = 0; op < COUNT_OF(operators); op++)
        for (int type = 0; type < COUNT_OF(types); type++)
            for (int bits = 32; bits <= 64; bits *= 2)
                for (int i = 0; i < COUNT_OF(token_counts); i++)
                    assert_right_in_both_layouts("%s tokens=%d page=64 type=%s indices=int%d", operators[op],
                                                 token_counts[i], types[type], bits);
}

static void every_page_size(void **state) {
    (void)state;
    for (int op = 0; op < COUNT_OF(operators); op++) {
        for (int page = 1; page <= 1 << 12; page += page < 4 ? 1 : page / 2 + page % 3)
            for (int i = 0; i < COUNT_OF(token_counts); i++)
                assert_right_in_both_layouts("%s tokens=%d page=%d", operators[op], token_counts[i], page);
    }
    assert_trial_right(start_call((token_variation){0}, "kv_store_indexer tokens=67 page=1048576"), NULL);
}

static void every_format_with_and_without_rope(void **state) {
    (void)state;
    static const char *const formats[] = {"flashmla",           "v32", "v41", "v41_fp4", "v41_interleaved",
                                          "v41_fp4_interleaved"};
    static const char *const types[] = {"bf16", "fp16", "fp32"};
    for (int i = 0; i < 2 * COUNT_OF(formats); i++)
        assert_right_in_both_layouts("kv_store_mla tokens=%d page=%d format=%s rope=%d type=%s",
                                     token_counts[i / 3 % 2], i % 2 ? 64 : 37, formats[i / 2], i % 2, types[i % 3]);
    assert_right_in_both_layouts("kv_store_indexer tokens=67 page=48 rope=1");
}

static void the_tail_and_the_cache_as_engines_hold_them(void **state) {
    (void)state;
    op_trial *trial = start_call((token_variation){.gap = 1}, "kv_store_mla tokens=67 page=64 format=v32 rope=1");
    dg_kv_store_args *args = &((token_state *)trial->state)->args.store;
    args->tail = args->input;
    args->tail.data = (uint16_t *)args->input.data + 512;
    args->tail.shape[1] = 64;
    args->input.shape[1] = 512;
    args->cache = (dg_tensor){
        args->cache.data, DG_UINT8, 4, {args->cache.shape[0], 64, 1, 656}, {args->cache.stride[0], 656, 656, 1}};
    assert_trial_right(trial, NULL);
}

static void a_zero_row_has_scale_byte_105(void **state) {
    (void)state;
    op_trial *trial = start_call((token_variation){0}, "kv_store_mla tokens=1 page=64");
    set_reals(trial, "input", 0, (const float[512]){0}, 512);
    set_integers(trial, "indices", (const int64_t[]){65}, 1);
    assert_trial_right(trial, NULL);
    const uint8_t expected[] = {105, 105, 105, 105, 105, 105, 105, POISON_BYTE};
    assert_memory_equal(seen_at(trial, "cache", 1, 576 * 64 + 8), expected, sizeof expected);
}

static void repeated_indices_affect_only_their_slot(void **state) {
    (void)state;
    for (int op = 0; op < COUNT_OF(operators); op++) {
        op_trial *trial = start_call((token_variation){0}, "%s tokens=8 page=1", operators[op]);
        set_integers(trial, "indices", (const int64_t[]){3, 4, 4, 5, 4, 4, 4, 4}, 8);
        assert_ok(trial_launch(trial, 0, NULL));
        /* Once the contested slot is poison again, the cache must be as if those tokens had been skipped. */
        const mirror *cache = mirror_find(trial, "cache");
        gpu_set_bytes(trial->gpu, (char *)cache->tensor.data + mirror_offset(cache, 0, 4, 0), POISON_BYTE,
                      op ? 132 : 583);
        set_integers(trial, "indices", (const int64_t[]){3, -1, -1, 5, -1, -1, -1, -1}, 8);
        assert_true(outputs_are_right(trial));
    }
}

static const struct CMUnitTest tests[] = {
    cmocka_unit_test(every_input_and_index_type),         cmocka_unit_test(every_page_size),
    cmocka_unit_test(every_format_with_and_without_rope), cmocka_unit_test(the_tail_and_the_cache_as_engines_hold_them),
    cmocka_unit_test(a_zero_row_has_scale_byte_105),      cmocka_unit_test(repeated_indices_affect_only_their_slot),
};
GPU_TEST_MAIN(tests)
