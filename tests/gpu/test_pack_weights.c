/* dg_pack_weights against the harness's unpacker, which also sees every byte of padding. */
#include "gpu/support/gpu_test.h"
#include "harness/weights/checkpoint.h"
#include "ops/tensor.h"
#include "ops/weights/layout.h"
#include "support/checkpoints.h"
#include "weights/panels.h"

#include <math.h>
#include <string.h>
#include <xxhash.h>

typedef struct {
    const char *keys;
    int n_cut, k_cut; /* Shards start and end at multiples of these. */
    bool takes_order;
} format_case;

static const format_case formats[] = {
    {"codes=bf16", 1, 1},
    {"codes=fp16", 1, 1},
    {"codes=e4m3 scales=bf16", 1, 1},
    {"codes=e4m3 scales=fp16 block_n=-1", 1, 1},
    {"codes=e4m3 scales=fp32 block_n=128", 32, 32},
    {"codes=e4m3 scales=ue8m0 block_n=128", 64, 64},
    {"codes=e4m3 scales=fp32 block_n=64", 64, 64},
    {"codes=e4m3 scales=ue8m0 block_n=32", 32, 32},
    {"codes=e4m3 scales=ue8m0", 1, 32},
    {"codes=e2m1 scales=ue8m0 activations=e4m3", 1, 32},
    {"codes=e2m1 scales=ue8m0", 1, 1, true},
    {"codes=e2m1 scales=e4m3", 1, 1, true},
    {"codes=int4 scales=bf16 block_k=32 zero_points=1", 1, 1, true},
    {"codes=int4 scales=fp16 block_k=64", 1, 1, true},
    {"codes=int4 scales=bf16 block_k=-1 zero_points=1", 1, 1, true},
    {"codes=int4 scales=bf16 activations=e4m3", 1, 1, true},
    {"codes=int4 scales=bf16 block_k=32 layout=compressed_tensors", 1, 1, true},
    {"codes=int4 scales=fp16 block_k=-1 layout=compressed_tensors zero_points=1", 1, 1, true},
    {"codes=int4 scales=fp16 block_k=256 layout=compressed_tensors activations=e4m3", 1, 1, true},
    {"codes=int4 scales=fp16 layout=awq zero_points=1", 1, 1, true},
    {"codes=int4 scales=bf16 block_k=96 layout=awq", 1, 1, true},
    {"codes=int4 scales=fp16 layout=gptq zero_points=1", 1, 1, true},
    {"codes=int4 scales=bf16 block_k=384 layout=gptq", 1, 1, true},
    {"codes=int4 scales=bf16 block_k=64 layout=gptq_v2 zero_points=1", 1, 1, true},
};

static op_trial trial;

static pack_state *start(const dg_pack_weights_args *args, int offset, uint64_t seed) {
    static pack_variation variation;
    variation = (pack_variation){args, offset};
    assert_ok(trial_create_from_text(test_gpu(), "pack_weights n=1 k=1 codes=bf16",
                                     &(trial_options){.seed = seed, .variation = &variation}, &trial));
    return trial.state;
}

static void pack(const pack_state *state) {
    assert_true(is_ok(dg_pack_weights(trial.context, &state->args, &trial.queue)));
}

static void assert_packed_right(const dg_pack_weights_args *args, int offset, uint64_t seed) {
    pack(start(args, offset, seed));
    assert_true(outputs_are_right(&trial));
}

static void every_format_whole(void **state) {
    (void)state;
    static const int sizes[][2] = {{128, 1024}, {77, 601}, {1, 1}};
    for (int i = 0; i < COUNT_OF(formats); i++)
        for (int size = 0; size < COUNT_OF(sizes); size++) {
            char call[200];
            snprintf(call, sizeof call, "pack_weights n=%d k=%d %s", sizes[size][0], sizes[size][1], formats[i].keys);
            assert_call_right(call, NULL);
        }
}

/* Rows get gaps, or the matrices are stored transposed. */
static void scatter(dg_tensor *tensor, uint64_t *random) {
    if (tensor->ndim < 2)
        return;
    const int flipped = (int)random_below(random, 2), inner = tensor->ndim - 1 - flipped,
              outer = tensor->ndim - 2 + flipped;
    tensor->stride[inner] = 1 + (random_below(random, 4) == 0);
    tensor->stride[outer] = tensor->shape[inner] * tensor->stride[inner] + random_below(random, 5);
    if (tensor->ndim == 3)
        tensor->stride[0] = tensor->shape[outer] * tensor->stride[outer] + random_below(random, 3);
}

/* Half of the shards that may start anywhere start where a lead serves. */
static void draw_shard(int64_t size, int64_t cut, uint64_t *random, int64_t *first, int64_t *count) {
    cut = random_below(random, 2) ? max64(cut, 8) : cut;
    *first = random_below(random, 3) ? cut * random_below(random, (size + cut - 1) / cut) : 0;
    *count = random_below(random, 3) ? cut * random_below(random, (size - *first) / cut + 1) : 0;
}

static dg_pack_weights_args draw_layer(const format_case *format, uint64_t *random) {
    char keys[160];
    snprintf(keys, sizeof keys, "%s groups=%d group_index=%d", format->keys, 1 + (int)random_below(random, 2),
             format->takes_order && random_below(random, 3) == 0);
    const int k =
        random_below(random, 2) ? 64 * (1 + (int)random_below(random, 12)) : 1 + (int)random_below(random, 700);
    const int parts = 1 + (int)random_below(random, 3);
    dg_pack_weights_args args = checkpoint_args(1, k, keys);
    args.part_count = parts;
    draw_shard(k, format->k_cut, random, &args.first_k, &args.k);
    for (dg_weights_part *part = args.parts; part < args.parts + parts; part++) {
        const int rows = 1 + (int)random_below(random, 150);
        const int n = part + 1 < args.parts + parts ? (int)round_up(rows, format->n_cut) : rows;
        *part = checkpoint_args(n, k, keys).parts[0];
        draw_shard(n, format->n_cut, random, &part->first_row, &part->rows);
        if (random_below(random, 8) == 0)
            part->zero_points = (dg_tensor){0};
        if (random_below(random, 3) == 0) {
            scatter(&part->codes, random);
            scatter(&part->scales, random);
            scatter(&part->zero_points, random);
        }
    }
    if (random_below(random, 2) && strstr(keys, "int4") && !strstr(keys, "zero_points"))
        args.flags |= DG_PACK_SIGNED_CODES;
    if (random_below(random, 2) && strstr(keys, "scales=e4m3"))
        args.flags |= DG_PACK_TENSOR_SCALE_DIVIDES;
    return args;
}

static void fused_parts_in_shards_at_any_strides(void **state) {
    (void)state;
    enum { DRAWS = 20 };
    uint64_t random = 1;
    for (int i = 0; i < COUNT_OF(formats); i++)
        for (int draw = 0; draw < DRAWS; draw++) {
            test_announce("%s, draw %d", formats[i].keys, draw);
            const dg_pack_weights_args args = draw_layer(&formats[i], &random);
            assert_packed_right(&args, draw % 3 == 0 ? draw / 3 : 0, random);
        }
}

static void channel_scales_fuse_with_one_for_each_expert_or_for_all(void **state) {
    (void)state;
    const char *keys = "codes=e4m3 scales=fp32 groups=3";
    dg_pack_weights_args args = checkpoint_args(40, 88, keys);
    add_part(&args, checkpoint_args(7, 88, keys));
    add_part(&args, checkpoint_args(9, 88, keys));
    args.parts[0].scales.ndim = 2;
    args.parts[1].scales = (dg_tensor){NULL, DG_FP32, 1, {3}, {1}};
    args.parts[2].scales = (dg_tensor){NULL, DG_FP32, 0};
    test_announce("%s, fused", keys);
    assert_packed_right(&args, 0, 0);
}

static void codes_already_cut_along_k_use_the_whole_layers_scales(void **state) {
    (void)state;
    const char *keys = "codes=int4 scales=fp16 block_k=32 layout=gptq zero_points=1 group_index=1";
    /* With 4096 groups, one warp sorts all. */
    for (int all_k = 1024; all_k <= 32 * 4096; all_k *= 128) {
        dg_pack_weights_args args = checkpoint_args(24, all_k, keys);
        args.parts[0].codes.shape[0] = 256 / 8;
        args.group_index.shape[0] = 256;
        test_announce("%s, 256 columns of %d", keys, all_k);
        assert_packed_right(&args, 0, 0);
    }
}

static void empty_sizes(void **state) {
    (void)state;
    assert_call_right("pack_weights n=0 k=256 codes=int4 scales=bf16 group_index=1", NULL);
    assert_call_right("pack_weights n=70 k=0 codes=int4 scales=bf16 group_index=1", NULL);
    assert_call_right("pack_weights n=70 k=0 codes=e4m3 scales=ue8m0", NULL);
    assert_call_right("pack_weights n=70 k=64 codes=bf16 groups=0", NULL);
}

/* Spoils one index of the second expert of two. */
static void assert_index_refused(int32_t (*spoil)(int32_t), const char *words) {
    const char *keys = "codes=int4 scales=fp16 layout=gptq group_index=1 groups=2";
    dg_pack_weights_args args = checkpoint_args(40, 512, keys);
    add_part(&args, checkpoint_args(24, 512, keys));
    test_announce("%s", words);
    const pack_state *state = start(&args, 0, 0);
    const int32_t index = spoil(((const int32_t *)state->host.group_index.data)[512 + 300]);
    gpu_upload(trial.gpu, (int32_t *)state->args.group_index.data + 512 + 300, &index, sizeof index);
    pack(state);
    assert_ok(gpu_finish(trial.gpu));
    assert_fails(dg_pack_weights(trial.context, &state->args, &trial.queue), DG_EARLIER_FAILURE, words);

    trial_verdict verdict = {0};
    trial_check_guards(&trial, &verdict);
    gpu_download(trial.gpu, state->seen, state->args.output.data, (size_t)state->matrix_bytes);
    verify_packed_matrix(&trial, 0, &verdict);
    assert_false(verdict.wrong);
    gpu_download(trial.gpu, state->seen, (char *)state->args.output.data + state->output_stride,
                 (size_t)state->matrix_bytes);
    const weights_layout layout = weights_layout_of(&state->format);
    for (int row = 0; row < PANEL_ROWS; row++) {
        assert_true(isnan(((const float *)(state->seen + layout.channel_scales))[row]));
        for (int unit = 0; unit < 512 / PANEL_UNIT_K; unit++)
            assert_int_equal(((const uint16_t *)(state->seen + unit * layout.unit_bytes + PANEL_CODE_BYTES))[row],
                             0x7fff);
    }
    for (int column = 0; column < 512; column++)
        assert_int_equal(((const int32_t *)(state->seen + layout.order))[column], -1);
}

static int32_t below_zero(int32_t index) {
    return index - 4;
}

static int32_t past_the_last(int32_t index) {
    (void)index;
    return 4;
}

static int32_t another_group(int32_t index) {
    return index ^ 1;
}

static void bad_group_indices_are_reported_and_give_nan(void **state) {
    (void)state;
    assert_index_refused(below_zero, "group_index[300] = -");
    assert_index_refused(past_the_last, "group_index[300] = 4, in matrix 1");
    assert_index_refused(another_group, "in matrix 1: must put 128 there");
}

static void repeats_give_the_same_bytes(void **state) {
    (void)state;
    const char *call = "pack_weights n=200 k=2048 first_k=1024 codes=int4 scales=bf16 layout=gptq group_index=1";
    test_announce("%s", call);
    assert_ok(trial_create_from_text(test_gpu(), call, NULL, &trial));
    assert_true(repeats_give_the_same_bits(&trial, NULL));
}

/* Byte i is the top of 2654435761 i^2, within `mask`. */
static void fill_pattern(const dg_tensor *tensor, uint8_t mask) {
    if (!tensor_present(tensor))
        return;
    const size_t bytes = tensor_span_bytes(tensor);
    uint8_t *values = gpu_alloc_host(trial.gpu, bytes);
    for (uint32_t i = 0; i < bytes; i++)
        values[i] = (uint8_t)(i * i * 2654435761U >> 24) & mask;
    gpu_upload(trial.gpu, tensor->data, values, bytes);
}

/* Users store these bytes, so no hash may ever change. */
static void bytes_are_those_of_version_1(void **state) {
    (void)state;
    enum { N = 72, K = 384 };
    static const struct {
        const char *keys;
        int first_k;
        uint64_t hash;
    } pinned[] = {
        {"codes=bf16", 3, 0x9d25932fbc80bf0d},
        {"codes=e4m3 scales=fp32", 0, 0x44f3457a1c43b6c8},
        {"codes=e4m3 scales=fp32 block_n=128", 64, 0xb3f79cb242f17ba6},
        {"codes=e4m3 scales=ue8m0", 32, 0x0676340fdc5485b4},
        {"codes=e2m1 scales=ue8m0 activations=e4m3", 32, 0x69cae9ad3978cb14},
        {"codes=e2m1 scales=ue8m0", 40, 0x0f6b380091e26821},
        {"codes=e2m1 scales=e4m3", 4, 0x431711eacf7af7cf},
        {"codes=int4 scales=bf16 block_k=32 layout=compressed_tensors", 0, 0x6468625d7cf4cc60},
        {"codes=int4 scales=fp16 block_k=64 layout=awq zero_points=1", 8, 0x8555d4decc2a804a},
        {"codes=int4 scales=bf16 layout=gptq_v2 zero_points=1 group_index=1", 128, 0x6b54426e128625fd},
        {"codes=int4 scales=fp16 activations=e4m3", 16, 0x2c24701ceb77e394},
    };
    int32_t groups[K];
    for (int column = 0; column < K; column++)
        groups[column] = column * 37 % K / 128;
    for (int i = 0; i < COUNT_OF(pinned); i++) {
        test_announce("%s", pinned[i].keys);
        dg_pack_weights_args args = checkpoint_args(N, K, pinned[i].keys);
        args.first_k = pinned[i].first_k;
        const pack_state *layer = start(&args, 0, 0);
        const dg_weights_part *part = layer->args.parts;
        fill_pattern(&part->codes, 0xff);
        fill_pattern(&part->scales, 0xbb); /* No type then has a NaN, whose bits arithmetic need not keep. */
        fill_pattern(&part->zero_points, 0xff);
        if (tensor_present(&part->tensor_scale))
            gpu_upload(trial.gpu, part->tensor_scale.data, &(float){0.3F}, sizeof(float));
        if (tensor_present(&args.group_index))
            gpu_upload(trial.gpu, layer->args.group_index.data, groups, sizeof groups);
        pack(layer);
        gpu_download(trial.gpu, layer->seen, layer->args.output.data, (size_t)layer->matrix_bytes);
        assert_int_equal(XXH64(layer->seen, (size_t)layer->matrix_bytes, 0), pinned[i].hash);
    }
}

static const struct CMUnitTest tests[] = {
    cmocka_unit_test(every_format_whole),
    cmocka_unit_test(fused_parts_in_shards_at_any_strides),
    cmocka_unit_test(channel_scales_fuse_with_one_for_each_expert_or_for_all),
    cmocka_unit_test(codes_already_cut_along_k_use_the_whole_layers_scales),
    cmocka_unit_test(empty_sizes),
    cmocka_unit_test(bad_group_indices_are_reported_and_give_nan),
    cmocka_unit_test(bytes_are_those_of_version_1),
    cmocka_unit_test(repeats_give_the_same_bytes),
};
GPU_TEST_MAIN(tests)
