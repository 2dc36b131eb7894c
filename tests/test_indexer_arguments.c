/* Bad arguments of the indexer's functions and the pre-norm GEMM are refused by name. */
#include "support/arguments.h"

static void ragged_logits(void **state) {
    (void)state;
    const dg_function function = DG_FN_MQA_LOGITS;
    const dg_mqa_logits_args good = {.size = sizeof good,
                                     .q = TENSOR(DG_E4M3, 5, 64, 128),
                                     .k = TENSOR(DG_E4M3, 99, 128),
                                     .k_scale = TENSOR(DG_FP32, 99),
                                     .weights = TENSOR(DG_FP32, 5, 64),
                                     .starts = TENSOR(DG_INT32, 5),
                                     .ends = TENSOR(DG_INT32, 5),
                                     .logits = TENSOR(DG_BF16, 5, 99)};
    dg_mqa_logits_args args;
    ACCEPTED(1, args.logits.data = somewhere + 2, args.logits.stride[0] = 101, args.ends.stride[0] = 2);
    ACCEPTED(1, args.flags = DG_LOGITS_FROM_START, args.logits.shape[1] = 7);
    ACCEPTED(0, args.q.shape[0] = args.weights.shape[0] = args.logits.shape[0] = 0,
             args.starts.shape[0] = args.ends.shape[0] = 0, args.q.data = args.k.data = args.logits.data = NULL);
    assert_fails(OUTCOME(args.flags = 4), DG_UNSUPPORTED, "flags = 0x4");
    UNSERVED("q.dtype = 2", args.q.dtype = DG_BF16);
    UNSERVED("q.stride[1] = 136", args.q.stride[1] = 136);
    UNSERVED("q.data", args.q.data = somewhere + 8);
    ACCEPTED(1, args.q.shape[1] = args.weights.shape[1] = 16);
    UNSERVED("heads = 129: must be from 1 to 128", args.q.shape[1] = args.weights.shape[1] = 129);
    REFUSED("heads = 0", args.q.shape[1] = args.weights.shape[1] = 0);
    UNSERVED("dim = 96", args.q.shape[2] = args.k.shape[1] = 96);
    REFUSED("k.shape[1] = 64", args.k.shape[1] = 64);
    REFUSED("k.data is null", args.k.data = NULL);
    REFUSED("k_scale.shape[0] = 98", args.k_scale.shape[0] = 98);
    UNSERVED("k_scale.stride[0] = 2", args.k_scale.stride[0] = 2);
    UNSERVED("k_scale.data", args.k_scale.data = somewhere + 4);
    REFUSED("weights.shape[1] = 32", args.weights.shape[1] = 32);
    UNSERVED("starts.dtype = 10", args.starts.dtype = DG_INT64);
    REFUSED("ends.shape[0] = 4", args.ends.shape[0] = 4);
    ACCEPTED_AS("OUTPUT_TYPE", args.logits.dtype, DG_FP16);
    UNSERVED("logits.dtype = 4", args.logits.dtype = DG_E4M3);
    REFUSED("logits.shape[1] = 7", args.logits.shape[1] = 7);
    REFUSED("overlap", args.logits.stride[0] = 98);
}

static void paged_logits(void **state) {
    (void)state;
    const dg_function function = DG_FN_PAGED_MQA_LOGITS;
    const dg_paged_mqa_logits_args good = {.size = sizeof good,
                                           .q = TENSOR(DG_E4M3, 3, 2, 64, 128),
                                           .cache = TENSOR(DG_UINT8, 10, 8448),
                                           .weights = TENSOR(DG_FP32, 6, 64),
                                           .lengths = TENSOR(DG_INT32, 3, 2),
                                           .block_table = TENSOR(DG_INT32, 3, 4),
                                           .logits = TENSOR(DG_FP32, 6, 200),
                                           .page_size = 64};
    dg_paged_mqa_logits_args args;
    ACCEPTED(1, args.lengths = TENSOR(DG_INT32, 3), args.cache.stride[0] = 8464);
    ACCEPTED(1, args.cache.shape[0] = args.block_table.shape[1] = 0, args.cache.data = args.block_table.data = NULL);
    ACCEPTED(0, args.logits.shape[1] = 0, args.logits.data = NULL);
    assert_fails(OUTCOME(args.flags = DG_LOGITS_FROM_START), DG_UNSUPPORTED, "flags = 0x2");
    REFUSED("reserved = 1", args.reserved = 1);
    REFUSED("page_size = 0", args.page_size = 0);
    ACCEPTED(1, args.page_size = 48, args.cache.shape[1] = 6336);
    UNSERVED("page_size = 24: must be a multiple of 16", args.page_size = 24);
    UNSERVED("page_size = 2097152", args.page_size = 1 << 21);
    REFUSED("cache.shape[1] = 8448: must be 4224", args.page_size = 32);
    UNSERVED("cache.stride[0] = 8452", args.cache.stride[0] = 8452);
    UNSERVED("cache.data", args.cache.data = somewhere + 4);
    REFUSED("q.ndim = 3", args.q = TENSOR(DG_E4M3, 6, 64, 128));
    UNSERVED("dim = 64", args.q.shape[3] = 64);
    UNSERVED("next_n = 9", args.q.shape[1] = args.lengths.shape[1] = 9,
             args.weights.shape[0] = args.logits.shape[0] = 27);
    REFUSED("weights.shape[0] = 3", args.weights.shape[0] = 3);
    REFUSED("lengths.shape[0] = 6", args.lengths = TENSOR(DG_INT32, 6));
    REFUSED("lengths.shape[1] = 1", args.lengths.shape[1] = 1);
    REFUSED("lengths.data is null", args.lengths.data = NULL);
    UNSERVED("block_table.dtype = 10", args.block_table.dtype = DG_INT64);
    REFUSED("block_table.shape[0] = 2", args.block_table.shape[0] = 2);
    ACCEPTED_AS("OUTPUT_TYPE", args.logits.dtype, DG_FP16);
    REFUSED("logits.shape[0] = 3", args.logits.shape[0] = 3);
}

static void topk(void **state) {
    (void)state;
    const dg_function function = DG_FN_TOPK_LOGITS;
    const dg_topk_logits_args good = {.size = sizeof good,
                                      .logits = TENSOR(DG_FP32, 5, 99),
                                      .ends = TENSOR(DG_INT32, 5),
                                      .positions = TENSOR(DG_INT32, 5, 2048)};
    dg_topk_logits_args args;
    ACCEPTED(1, args.starts = args.ends, args.ends = (dg_tensor){0});
    ACCEPTED(1, args.logits.shape[1] = 0, args.logits.data = NULL);
    assert_fails(OUTCOME(args.flags = 2), DG_UNSUPPORTED, "flags = 0x2");
    UNSERVED("k = 2049", args.positions = TENSOR(DG_INT32, 5, 2049));
    REFUSED("k = 0", args.positions.shape[1] = 0);
    ACCEPTED_AS("INPUT_TYPE", args.logits.dtype, DG_FP16);
    UNSERVED("logits.dtype = 4", args.logits.dtype = DG_E4M3);
    UNSERVED("logits.stride[1] = 2", args.logits.stride[1] = 2);
    REFUSED("starts.shape[0] = 4", args.starts = TENSOR(DG_INT32, 4));
    REFUSED("ends.data is null", args.ends.data = NULL);
    UNSERVED("positions.dtype = 10", args.positions.dtype = DG_INT64);
    REFUSED("overlap", args.positions.stride[0] = 2047);
    ACCEPTED(1, args.size = 328, args.page_size = -1);
}

static void topk_with_a_block_table(void **state) {
    (void)state;
    const dg_function function = DG_FN_TOPK_LOGITS;
    const dg_topk_logits_args good = {.size = sizeof good,
                                      .logits = TENSOR(DG_FP32, 6, 99),
                                      .slots = TENSOR(DG_INT32, 6, 8),
                                      .block_table = TENSOR(DG_INT32, 3, 4),
                                      .page_size = 48};
    dg_topk_logits_args args;
    ACCEPTED(1, args.positions = args.slots);
    ACCEPTED(1, args.block_table.shape[0] = 4, args.sequences = TENSOR(DG_INT32, 6));
    REFUSED("block_table.shape[0] = 4: must divide the 6 rows", args.block_table.shape[0] = 4);
    REFUSED("sequences.shape[0] = 3", args.sequences = TENSOR(DG_INT32, 3));
    REFUSED("slots.shape[1] = 8: must be 9", args.positions = TENSOR(DG_INT32, 6, 9));
    REFUSED("slots", args.positions = args.slots, args.slots = (dg_tensor){0});
    REFUSED("block_table", args.block_table = (dg_tensor){0});
    REFUSED("page_size = 0", args.page_size = 0);
    UNSERVED("block_table.dtype", args.block_table.dtype = DG_INT64);
}

static void prenorm(void **state) {
    (void)state;
    const dg_function function = DG_FN_HC_PRENORM_GEMM;
    const dg_hc_prenorm_gemm_args good = {.size = sizeof good,
                                          .a = TENSOR(DG_BF16, 5, 64),
                                          .b = TENSOR(DG_FP32, 24, 64),
                                          .d = TENSOR(DG_FP32, 4, 5, 24),
                                          .square_sums = TENSOR(DG_FP32, 4, 5)};
    dg_hc_prenorm_gemm_args args;
    ACCEPTED(1, args.d = TENSOR(DG_FP32, 5, 24), args.square_sums = TENSOR(DG_FP32, 5));
    ACCEPTED(1, args.a.shape[1] = args.b.shape[1] = 0, args.a.data = args.b.data = NULL);
    ACCEPTED(0, args.a.shape[0] = args.d.shape[1] = args.square_sums.shape[1] = 0, args.a.data = args.b.data = NULL);
    assert_fails(OUTCOME(args.flags = 1), DG_UNSUPPORTED, "flags = 0x1");
    ACCEPTED_AS("INPUT_TYPE", args.a.dtype, DG_FP16);
    assert_int_equal(plan.steps[0].maps[0].layout.dtype, DG_FP16);
    UNSERVED("a.dtype = 1", args.a.dtype = DG_FP32);
    UNSERVED("a.stride[0] = 68", args.a.stride[0] = 68);
    UNSERVED("a.data", args.a.data = somewhere + 2);
    REFUSED("b.shape[1] = 56", args.b.shape[1] = 56);
    UNSERVED("k = 60", args.a.shape[1] = args.b.shape[1] = 60);
    UNSERVED("n = 33", args.b.shape[0] = 33, args.d = TENSOR(DG_FP32, 4, 5, 33));
    REFUSED("d.shape[2] = 23", args.d.shape[2] = 23);
    REFUSED("overlap", args.d.stride[0] = 0);
    REFUSED("splits = 0", args.d.shape[0] = args.square_sums.shape[0] = 0);
    REFUSED("square_sums.ndim = 1", args.square_sums = TENSOR(DG_FP32, 5));
    REFUSED("square_sums.shape[0] = 3", args.square_sums.shape[0] = 3);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(ragged_logits), cmocka_unit_test(paged_logits),
                                       cmocka_unit_test(topk), cmocka_unit_test(topk_with_a_block_table),
                                       cmocka_unit_test(prenorm)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
