/* A buffer of 16-bit tokens without a GPU: its layout, and the rules of dg_moe_dispatch and dg_moe_combine. */
#include "base/arith.h"
#include "support/arguments.h"

static _Alignas(DG_MOE_BUFFER_ALIGNMENT) char memory[2][DG_MOE_BUFFER_ALIGNMENT];
static const dg_moe_shape shape = {2, 8, 100, 3, 776, 0, DG_BF16};

static void the_pool_has_a_row_for_each_token_of_every_rank(void **state) {
    (void)state;
    dg_moe_layout layout = {.size = sizeof layout};
    assert_ok(dg_moe_buffer_layout(&shape, &layout));
    const dg_moe_view views[] = {layout.x,        layout.topk_idx,     layout.topk_weights, layout.l1_acts,
                                 layout.pool_idx, layout.pool_weights, layout.expert_map};
    const int64_t rows[] = {100, 100, 100, 200, 200, 200, 1}, row_bytes[] = {1552, 24, 12, 1552, 12, 12, 32};
    for (int i = 0; i < COUNT_OF(views); i++) {
        assert_int_equal(views[i].shape[0], rows[i]);
        assert_int_equal(views[i].offset % DG_MOE_BUFFER_ALIGNMENT, 0);
        assert_true(views[i].offset + (uint64_t)(rows[i] * row_bytes[i]) <=
                    (i + 1 < COUNT_OF(views) ? views[i + 1].offset : layout.bytes));
    }
    assert_int_equal(layout.x_sf.dtype, DG_NONE);
    assert_int_equal(layout.l2_acts.dtype, DG_NONE);
}

static void a_shorter_layout_is_not_overrun(void **state) {
    (void)state;
    dg_moe_layout layout = {.size = offsetof(dg_moe_layout, pool_idx), .pool_idx.offset = 77};
    assert_ok(dg_moe_buffer_layout(&(dg_moe_shape){1, 8, 1, 1, 128, 128, DG_E4M3}, &layout));
    assert_int_equal(layout.size, offsetof(dg_moe_layout, pool_idx));
    assert_int_equal(layout.l2_acts_sf.dtype, DG_FP32);
    assert_int_equal(layout.pool_idx.offset, 77);
}

static void both_calls_have_the_same_rules(void **state) {
    (void)state;
    const dg_moe_exchange_args good = {.size = sizeof good,
                                       .shape = shape,
                                       .buffers = (void *[]){memory[0], memory[1]},
                                       .rank = 1,
                                       .y = TENSOR(DG_BF16, 9, 776)};
    dg_moe_exchange_args args;
    for (dg_function function = DG_FN_MOE_DISPATCH; function <= DG_FN_MOE_COMBINE; function++) {
        ACCEPTED(1, args.most_tokens = 9, args.received = TENSOR(DG_INT32, 4));
        ACCEPTED(1, args.y.shape[0] = 0, args.y.data = NULL); /* The other ranks still wait for it. */
        ACCEPTED(1, args.shared = args.y, args.shared_gate = TENSOR(DG_BF16, 776));
        REFUSED("must be the tokens' type", args.shape.weight_type = DG_E4M3, args.shape.hidden = 768,
                args.shape.intermediate = 128);
        REFUSED("y.shape[0] = 9: may be at most most_tokens = 8", args.most_tokens = 8);
        REFUSED("most_tokens = 101", args.most_tokens = 101);
        REFUSED("y.shape[1] = 768", args.y.shape[1] = 768);
        REFUSED("rank = 2", args.rank = 2);
        REFUSED("needs shared", args.shared_gate = TENSOR(DG_BF16, 776));
        REFUSED("shared.shape[0] = 8", args.shared = TENSOR(DG_BF16, 8, 776));
        REFUSED("buffers is null", args.buffers = NULL);
        UNSERVED("y.dtype", args.y.dtype = DG_FP16);
        UNSERVED("y.stride[0] = 780", args.y.stride[0] = 780);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_pool_has_a_row_for_each_token_of_every_rank),
                                       cmocka_unit_test(a_shorter_layout_is_not_overrun),
                                       cmocka_unit_test(both_calls_have_the_same_rules)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
