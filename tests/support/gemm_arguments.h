/* What the tests of dense and of grouped GEMM arguments share. */
#pragma once

#include "support/arguments.h"

#include "base/sized_struct.h"
#include "manifest/call.h"
#include "ops/weights/layout.h"
#include "support/planning.h"

enum { M = 40, N = 264, K = 400, K_BLOCKS = 4, N_BLOCKS = 3, G = 5 };

/* The arguments are the call `words`, and a cache warmed with those words has their kernels. */
#define BECOMES(words, ...) (assert_ok(OUTCOME(__VA_ARGS__)), expect_planned(function, &args, words))

static inline void expect_planned(dg_function function, const void *args, const char *words) {
    op_call call;
    text written = {0};
    assert_ok(op_describe(op_find_function(function), args, true, &call));
    call_format_one(&call, &written);
    assert_string_equal(text_string(&written), words);
    text_free(&written);

    const call_range range = parsed_range(words);
    const device_info device = h100();
    kernel_set warmed = {0};
    assert_ok(kernel_set_add_call(&warmed, &range.call, range.min_rows, range.max_rows, &device));
    assert_true(plan.step_count > 0);
    for (int step = 0; step < plan.step_count; step++)
        assert_int_equal(count_kernel(&warmed, &plan.steps[step].kernel), 1);
    kernel_set_free(&warmed);
}

/* The same shape, with stride 1 along the last dimension but one. */
static inline dg_tensor transposed(dg_tensor tensor) {
    tensor.stride[tensor.ndim - 2] = 1;
    tensor.stride[tensor.ndim - 1] = tensor.shape[tensor.ndim - 2];
    return tensor;
}

enum { QUANT_K = 416 };

static inline dg_weights packed(int32_t codes, int32_t scales, int32_t block_rows, int32_t block_k, int32_t flags) {
    const dg_weights_format format = {DG_WEIGHTS_VERSION,    flags, N,      QUANT_K, codes, scales,
                                      {block_rows, block_k}, 0,     QUANT_K};
    return (dg_weights){TENSOR(DG_UINT8, weights_layout_of(&format).bytes), format};
}

/* What follows `reserved` is not the program's, and may hold anything. */
#define AS_RELEASED(type)                                                                                              \
    (args.size = SIZE_THROUGH(type, reserved), memset((char *)&args + args.size, 0xFF, sizeof args - args.size))
