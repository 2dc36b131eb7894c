/* The per-token operators among graphs, other kernels and large buffers. `test_token_process 'small*'` runs a subset
 * that is quick under compute-sanitizer. */
#include "gpu/support/late_writer.h"
#include "gpu/support/token_test.h"
#include "harness/graph.h"
#include "ops/token/common.h"

/* Every template and row layout. */
static const char *const calls[] = {
    "moe_gate tokens=37 experts=160 topk=6 score=softmax groups=8 topk_groups=3",
    "moe_gate tokens=37 experts=33 topk=32 score=sqrtsoftplus",
    "kv_store_mla tokens=37 page=16",
    "kv_store_mla tokens=1111 page=16 indices=int64",
    "kv_store_indexer tokens=37 page=2",
    "kv_store_indexer tokens=1111 page=64",
    "quantize tokens=37 k=300",
    "quantize tokens=133 k=140 block=128x1",
    "quantize tokens=133 k=140 block=128x128",
    "swiglu_quantize tokens=37 inter=136 out=e2m1 block=1x32 scales=ue8m0x4",
    "swiglu_quantize tokens=21 inter=136 rows=masked groups=6 row_weights=1",
    "swiglu_quantize tokens=133 inter=136 rows=prefix_sums groups=4 alignment=16",
    "transform_scales tokens=133 blocks=11 out=ue8m0x4 repeat=128",
};

static void small_calls_stay_inside_their_tensors(void **state) {
    (void)state;
    gpu_allocate_separately(test_gpu(), true);
    for (int i = 0; i < COUNT_OF(calls); i++)
        assert_right_in_both_layouts("%s", calls[i]);
    gpu_allocate_separately(test_gpu(), false);
}

static void repeats_beside_other_kernels(void **state) {
    (void)state;
    for (int i = 0; i < COUNT_OF(calls); i++) {
        op_trial *trial = start_call((token_variation){0}, "%s", calls[i]);
        const token_state *tensors = trial->state;
        memory_range buffers[TOKEN_MAX_TENSORS];
        for (int t = 0; t < tensors->mirror_count; t++)
            buffers[t] = (memory_range){tensors->mirrors[t].tensor.data, tensors->mirrors[t].bytes};
        assert_true(repeats_give_the_same_bits(trial, NULL, buffers, tensors->mirror_count));
    }
}

static void replays_read_indices_and_layouts_anew(void **state) {
    (void)state;
    for (int i = 0; i < COUNT_OF(calls); i++) {
        op_trial *trial = start_call((token_variation){0}, "%s", calls[i]);
        trial->queue.flags = DG_QUEUE_PDL;
        trial_call call = {trial, NULL};
        const trial_peer launcher = peer_of(&call);
        call_graph graph;
        assert_ok(graph_capture(trial->gpu, &launcher, 3, 1, &graph));
        for (int replay = 0; replay < 2; replay++) {
            trial->workload->reset(trial);
            assert_ok(graph_launch(trial->gpu, &graph));
            assert_true(outputs_are_right(trial));
            if (mirror_find(trial, "indices"))
                set_integers(trial, "indices", (const int64_t[]){0, -1, -1}, 3);
            if (mirror_find(trial, "layout"))
                set_integers(trial, "layout", (const int64_t[]){3, 17, 32, 40}, 4);
        }
        graph_destroy(trial->gpu, &graph);
    }
}

/* The tensor of the trial's arguments that `view` mirrors. They follow each other after `size` and `flags`. */
static dg_tensor *argument_of(const op_trial *trial, const mirror *view) {
    dg_tensor *tensor = (dg_tensor *)((char *)&((token_state *)trial->state)->args + offsetof(dg_quantize_args, input));
    while (tensor->data != view->tensor.data)
        tensor++;
    return tensor;
}

enum { FAR_STEP_UNIT = 8 << 20, FAR_TENSOR_BYTES = 1 << 20 };
static const int64_t FAR_SPAN = INT64_C(9) << 29;

/* Copies a tensor's outermost slices to or from `far`, spread over FAR_SPAN, and points its argument there. */
static void move_slices(const op_trial *trial, const mirror *view, char *far, bool back) {
    const int64_t slices = view->tensor.shape[0], near_step = stride_bytes(&view->tensor, 0);
    const int64_t far_step = FAR_SPAN / (slices - 1) / FAR_STEP_UNIT * FAR_STEP_UNIT;
    for (int64_t slice = 0; slice < slices; slice++) {
        char *near_slice = (char *)view->tensor.data + slice * near_step, *far_slice = far + slice * far_step;
        gpu_copy(trial->gpu, back ? near_slice : far_slice, back ? far_slice : near_slice, (size_t)near_step);
    }
    if (back)
        return;
    dg_tensor *argument = argument_of(trial, view);
    argument->data = far;
    argument->stride[0] = far_step / dtype_bytes(argument->dtype);
}

/* The tensors interleave in one buffer: each has its own part of every FAR_STEP_UNIT. */
static void move_tensors(const op_trial *trial, char *far, bool back) {
    const token_state *tensors = trial->state;
    for (int64_t i = 0; i < tensors->mirror_count; i++)
        if (tensors->mirrors[i].tensor.ndim > 1)
            move_slices(trial, &tensors->mirrors[i], far + i * FAR_TENSOR_BYTES, back);
}

/* Each slice must be contiguous, which for some scales takes `flip_scales`. */
static void expect_right_when_spread_out(const char *call, bool flip_scales) {
    op_trial *trial = start_call((token_variation){.flip_scales = flip_scales}, "%s", call);
    char *far = gpu_alloc(trial->gpu, (size_t)FAR_SPAN + FAR_STEP_UNIT);
    assert_non_null(far);
    move_tensors(trial, far, false);
    assert_ok(trial_launch(trial, 0, NULL));
    move_tensors(trial, far, true);
    assert_true(outputs_are_right(trial));
}

static void offsets_past_32_bits(void **state) {
    (void)state;
    expect_right_when_spread_out("moe_gate tokens=9 experts=33 topk=32 score=sqrtsoftplus", false);
    expect_right_when_spread_out("kv_store_mla tokens=9 page=4", false);
    expect_right_when_spread_out("quantize tokens=9 k=300", true);
    expect_right_when_spread_out("quantize tokens=129 k=140 block=128x1", false);
    expect_right_when_spread_out("swiglu_quantize tokens=20 inter=136 rows=masked groups=5 row_weights=1", false);
    expect_right_when_spread_out("transform_scales tokens=8 blocks=11 groups=3", false);
}

static const struct CMUnitTest tests[] = {
    cmocka_unit_test(small_calls_stay_inside_their_tensors),
    cmocka_unit_test(repeats_beside_other_kernels),
    cmocka_unit_test(replays_read_indices_and_layouts_anew),
    cmocka_unit_test(offsets_past_32_bits),
};
GPU_TEST_MAIN(tests)
