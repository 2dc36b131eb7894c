/* The public JIT, on the fake driver. */
#include "dgjit/jit.h"
#include "fake_driver/toy_operator.h"
#include "support/test.h"

#include <string.h>

static const dg_constant constants[] = {{"WIDTH", DG_CONSTANT_INTEGER, .integer = -7},
                                        {"HUGE", DG_CONSTANT_INTEGER, .integer = INT64_C(1) << 40},
                                        {"FAST", DG_CONSTANT_BOOLEAN, .integer = 1},
                                        {"SCALE", DG_CONSTANT_REAL, .real = 0.1}};
static const dg_kernel_args good_source = {
    sizeof good_source,
    .source = "static_assert(WIDTH == -7 && sizeof(WIDTH) == 4 && HUGE == 1LL << 40, \"integers\");\n"
              "static_assert(FAST && sizeof(FAST) == 1 && SCALE == 0.1, \"others\");\n"
              "extern \"C\" __global__ void mine(float *out, int count) {}\n",
    .entry = "mine", .constants = constants, .constant_count = 4};

static dg_launch_args good_launch(void) {
    static void *out = &out;
    static const int count = 5;
    static const dg_param params[] = {{&out, sizeof out}, {&count, sizeof count}};
    fake_driver.param_bytes[0] = sizeof out;
    fake_driver.param_bytes[1] = sizeof count;
    dg_launch_args launch = {sizeof launch, .grid = {8, 2}, .block = {64}, .params = params, .param_count = 2};
    assert_ok(dg_kernel_get(toy_context, &good_source, &launch.kernel));
    return launch;
}

static void launches_a_users_kernel(void **state) {
    (void)state;
    dg_launch_args args = good_launch();
    args.cluster[0] = 4;
    args.shared_bytes = FAKE_SHARED_BYTES - FAKE_STATIC_SHARED_BYTES;
    const dg_queue queue = {sizeof queue, DG_QUEUE_PDL, .stream = fake_stream(&fake_driver.primary[0])};
    assert_ok(dg_launch(toy_context, &args, &queue));
    const fake_launch *launch = fake_recent_launch(0);
    assert_string_equal(launch->kernel, "mine");
    assert_memory_equal(launch->grid, ((unsigned[]){8, 2, 1}), sizeof launch->grid);
    assert_memory_equal(launch->block, ((unsigned[]){64, 1, 1}), sizeof launch->block);
    assert_memory_equal(launch->cluster, ((unsigned[]){4, 1, 1}), sizeof launch->cluster);
    assert_int_equal(launch->shared_bytes, args.shared_bytes);
    assert_ptr_equal(launch->stream, queue.stream);
    assert_true(launch->overlaps);
    assert_memory_equal(launch->params, args.params[0].value, sizeof(void *));
    assert_memory_equal(launch->params + sizeof(void *), args.params[1].value, sizeof(int));
}

static void a_kernel_is_shared_and_follows_the_gpu(void **state) {
    (void)state;
    dg_launch_args args = good_launch();
    assert_ptr_equal(good_launch().kernel, args.kernel);
    assert_int_equal(fake_driver.loads, 1);

    fake_driver.capability[1] = 89;
    cuCtxSetCurrent(&fake_driver.primary[1]);
    assert_ok(dg_launch(toy_context, &args, &(dg_queue){sizeof(dg_queue), .flags = DG_QUEUE_PDL}));
    assert_int_equal(fake_recent_launch(0)->context_id, fake_driver.primary[1].id);
    assert_int_equal(fake_driver.loads, 2);
    args.cluster[0] = 2;
    assert_fails(dg_launch(toy_context, &args, NULL), DG_UNSUPPORTED, "clusters need compute capability 9.0");
}

/* compute-sanitizer counts a query past the last parameter as an error. */
static void asks_only_for_parameters_that_exist(void **state) {
    (void)state;
    good_launch();
    assert_int_equal(fake_driver.param_queries, 2);
    const dg_kernel_args large = {sizeof large,
                                  .source = "struct Large { char bytes[5000]; };\n"
                                            "extern \"C\" __global__ void large_too(int, int, int) {}\n"
                                            "extern \"C\" __global__ void large(Large) {}\n",
                                  .entry = "large"};
    dg_kernel *kernel = NULL;
    assert_ok(dg_kernel_get(toy_context, &large, &kernel));
    assert_int_equal(fake_driver.param_queries, 3);
}

static void a_profile_precompiles(void **state) {
    (void)state;
    toy_new_context(0, "h100");
    dg_launch_args args = good_launch();
    assert_fails(dg_launch(toy_context, &args, NULL), DG_UNAVAILABLE, "only fills the cache");
    assert_int_equal(fake_driver.calls, 0);

    toy_new_context(DG_CONTEXT_NO_COMPILE, NULL);
    args = good_launch();
    assert_ok(dg_launch(toy_context, &args, NULL));
    dg_kernel_args other = good_source;
    other.constant_count = 3;
    assert_fails(dg_kernel_get(toy_context, &other, &args.kernel), DG_UNAVAILABLE, "mine");
    assert_null(args.kernel);
}

/* With one member of the good `args` changed, `call` fails. */
#define assert_refused(change, call, status, words)                                                                    \
    do {                                                                                                               \
        args = good;                                                                                                   \
        (change);                                                                                                      \
        assert_fails(call, status, words);                                                                             \
    } while (0)

static void bad_sources_are_refused(void **state) {
    (void)state;
    const dg_kernel_args good = good_source;
    dg_kernel_args args;
    dg_kernel *kernel = NULL;
#define REFUSED(change, status, words) assert_refused(change, dg_kernel_get(toy_context, &args, &kernel), status, words)
    REFUSED(args.size = 0, DG_INVALID, "dg_kernel_get: args.size = 0");
    REFUSED(args.flags = 1, DG_UNSUPPORTED, "args.flags = 0x1");
    REFUSED(args.reserved = 1, DG_INVALID, "args.reserved = 1");
    REFUSED(args.source = NULL, DG_INVALID, "null");
    REFUSED(args.entry = NULL, DG_INVALID, "null");
    REFUSED(args.entry = "../mine", DG_INVALID, "identifier");
    REFUSED(args.entry = "min", DG_COMPILE_FAILED, "extern \"C\" __global__ void min`");
    REFUSED(args.source = "\n\nnot code", DG_COMPILE_FAILED, "(3)");
    REFUSED(args.constant_count = -1, DG_INVALID, "constant_count = -1");
    REFUSED(args.constant_count = 1025, DG_INVALID, "constant_count = 1025");
    REFUSED(args.constants = NULL, DG_INVALID, "constants is null");
#define REFUSED_CONSTANT(words, ...)                                                                                   \
    REFUSED((args.constant_count = 1, args.constants = &(dg_constant){__VA_ARGS__}), DG_INVALID, words)
    REFUSED_CONSTANT("identifier", .name = "X = 1; int Y");
    REFUSED_CONSTANT("constants[0].kind = 3", "X", .kind = 3);
    REFUSED_CONSTANT("constants[0].reserved = 1", "X", .reserved = 1);
    REFUSED_CONSTANT("a boolean must be 0 or 1", "X", DG_CONSTANT_BOOLEAN, .integer = 2);
    REFUSED_CONSTANT("constants[0].real = 0.5", "X", .real = 0.5);
    REFUSED_CONSTANT("constants[0].integer = 2", "X", DG_CONSTANT_REAL, .integer = 2);
#undef REFUSED
    assert_fails(dg_kernel_get(toy_context, &good, NULL), DG_INVALID, "kernel is null");
    assert_fails(dg_kernel_get(NULL, &good, &kernel), DG_INVALID, "context is null");
    assert_int_equal(fake_driver.loads, 0);
}

static void bad_launches_are_refused(void **state) {
    (void)state;
    const dg_launch_args good = good_launch();
    dg_launch_args args;
#define REFUSED(change, words) assert_refused(change, dg_launch(toy_context, &args, NULL), DG_INVALID, words)
    REFUSED(args.kernel = NULL, "dg_launch: kernel is null");
    REFUSED(args.reserved = 2, "args.reserved = 2");
    REFUSED(args.grid[0] = 0, "grid[0] = 0");
    REFUSED(args.grid[1] = 65536, "grid[1] = 65536: must be at most 65535");
    REFUSED(args.block[0] = 0, "block[0] = 0");
    REFUSED(args.block[1] = 9, "block has 576 threads: mine allows at most 512");
    REFUSED(args.cluster[0] = 3, "grid[0] = 8: must be a multiple of cluster[0] = 3");
    REFUSED(args.cluster[0] = args.cluster[1] = 8, "cluster has 64 blocks");
    REFUSED(args.shared_bytes = FAKE_SHARED_BYTES, "shared_bytes = 232448: mine can have at most 231424");
    REFUSED(args.param_count = 1, "param_count = 1: mine takes 2");
    REFUSED(args.param_count = 65, "param_count = 65");
    REFUSED(args.params = NULL, "params is null");
    REFUSED(args.params = ((dg_param[]){{&args, 8}, {NULL, 4}}), "params[1].value is null");
    REFUSED(args.params = ((dg_param[]){{&args, 8}, {&args, 8}}), "params[1].bytes = 8: that parameter of mine has 4");
#undef REFUSED
    dg_context *other = NULL;
    assert_ok(dg_context_create(NULL, &other));
    assert_fails(dg_launch(other, &good, NULL), DG_INVALID, "belongs to another dg_context");
    dg_context_destroy(other);
    assert_int_equal(fake_driver.launches, 0);
}

static dg_tensor_map_args good_map(void) {
    return (dg_tensor_map_args){sizeof(dg_tensor_map_args),
                                .tensor = {fake_memory(0, 0x100), DG_FP16, 3, {3, 100, 72}, {8000, 80, 1}},
                                .box = {1, 8, 32}, .swizzle_bytes = 64, .l2_promotion_bytes = 256};
}

static void encodes_from_the_innermost_dimension(void **state) {
    (void)state;
    dg_tensor_map_args args = good_map();
    dg_tensor_map maps[2];
    dg_tensor_map *unaligned = (dg_tensor_map *)&maps[0].opaque[1];
    assert_ok(dg_tensor_map_encode(toy_context, &args, unaligned));
    fake_tensor_map map;
    memcpy(&map, unaligned, sizeof map);
    assert_ptr_equal(map.address, args.tensor.data);
    assert_memory_equal(map.extent, ((uint64_t[]){72, 100, 3, 0, 0}), sizeof map.extent);
    assert_memory_equal(map.stride_bytes, ((uint64_t[]){160, 16000, 0, 0}), sizeof map.stride_bytes);
    assert_memory_equal(map.box, ((uint16_t[]){32, 8, 1, 0, 0}), sizeof map.box);
    assert_int_equal(map.type, CU_TENSOR_MAP_DATA_TYPE_FLOAT16);
    assert_int_equal(map.swizzle, CU_TENSOR_MAP_SWIZZLE_64B);
    assert_int_equal(map.promotion, CU_TENSOR_MAP_L2_PROMOTION_L2_256B);

    args.tensor.shape[0] = 1;
    args.tensor.stride[0] = -3;
    assert_ok(dg_tensor_map_encode(toy_context, &args, maps));
}

static void bad_tensor_maps_are_refused(void **state) {
    (void)state;
    const dg_tensor_map_args good = good_map();
    dg_tensor_map_args args;
    dg_tensor_map map = {{42}};
#define REFUSED(change, words) assert_refused(change, dg_tensor_map_encode(toy_context, &args, &map), DG_INVALID, words)
    REFUSED(args.tensor.dtype = DG_NONE, "dg_tensor_map_encode: tensor.dtype = 0");
    REFUSED(args.tensor.ndim = 5, "tensor.ndim = 5");
    REFUSED(args.tensor.data = NULL, "null");
    REFUSED(args.tensor.data = fake_memory(0, 8), "16");
    REFUSED(args.tensor.shape[1] = 0, "tensor.shape[1] = 0");
    REFUSED(args.tensor.shape[0] = (INT64_C(1) << 32) + 1, "must be 1 to 2^32");
    REFUSED(args.tensor.stride[2] = 2, "tensor.stride[2] = 2: the last must be 1");
    REFUSED(args.tensor.stride[1] = 76, "tensor.stride[1] = 76 elements");
    REFUSED(args.tensor.stride[1] = -80, "tensor.stride[1] = -80");
    REFUSED(args.tensor.stride[0] = INT64_C(1) << 39, "below 2^40");
    REFUSED(args.tensor.stride[0] = INT64_MAX, "below 2^40");
    REFUSED(args.box[0] = 0, "box[0] = 0");
    REFUSED(args.box[1] = 257, "box[1] = 257");
    REFUSED(args.box[2] = 4, "box[2] = 4, or 8 bytes: the last must be a multiple of 16");
    REFUSED(args.box[2] = 64, "must not exceed swizzle_bytes = 64");
    REFUSED(args.box[0] = args.box[1] = 256, "the box has 4194304 bytes");
    REFUSED(args.swizzle_bytes = 16, "swizzle_bytes = 16");
    REFUSED(args.l2_promotion_bytes = 32, "l2_promotion_bytes = 32");
    toy_new_context(DG_CONTEXT_DEBUG, NULL);
    REFUSED(args.tensor.data = fake_memory(1, 0), "on GPU 1: must be on GPU 0");
#undef REFUSED
    assert_fails(dg_tensor_map_encode(toy_context, &good, NULL), DG_INVALID, "map is null");
    fake_driver.capability[0] = 89;
    toy_new_context(0, NULL);
    assert_fails(dg_tensor_map_encode(toy_context, &good, &map), DG_UNSUPPORTED, "compute capability 9.0");
    assert_int_equal(map.opaque[0], 42);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        toy_test(launches_a_users_kernel),
        toy_test(a_kernel_is_shared_and_follows_the_gpu),
        toy_test(asks_only_for_parameters_that_exist),
        toy_test(a_profile_precompiles),
        toy_test(bad_sources_are_refused),
        toy_test(bad_launches_are_refused),
        toy_test(encodes_from_the_innermost_dimension),
        toy_test(bad_tensor_maps_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
