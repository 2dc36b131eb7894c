/* The public JIT and the runtime's use of CUDA contexts, on a real driver. */
#include "dgjit/jit.h"
#include "gpu/support/gpu_test.h"
#include "runtime/gpu_state.h"
#include "support/scratch.h"

#include <pthread.h>
#include <stdio.h>

enum { ROWS = 37, COLUMNS = 30, ROW_STRIDE = 36, BOX_ROWS = 8, BOX_COLUMNS = 32, BLOCKS = 16 };
enum { PADDED_ROWS = BLOCKS * BOX_ROWS, SHARED_BYTES = 200 << 10 };

/* Each block loads a swizzled box, and writes it times SCALE, plus its rank in the cluster. */
static const char template_text[] =
    "struct alignas(64) Map { char bytes[128]; };\n"
    "extern \"C\" __global__ void KERNEL_NAME(const __grid_constant__ Map map, float *out) {\n"
    "    extern __shared__ __align__(1024) float box[];\n"
    "    const unsigned to = __cvta_generic_to_shared(box), barrier = to + BARRIER_OFFSET;\n"
    "    asm volatile(\"griddepcontrol.wait;\" ::: \"memory\");\n"
    "    if (threadIdx.x == 0)\n"
    "        asm volatile(\"mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;\"\n"
    "                     \"mbarrier.arrive.expect_tx.shared.b64 _, [%0], 1024;\"\n"
    "                     \"cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes\"\n"
    "                     \" [%1], [%2, {%3, %4}], [%0];\"\n"
    "                     :: \"r\"(barrier), \"r\"(to), \"l\"(&map), \"r\"(0), \"r\"(blockIdx.x * 8) : \"memory\");\n"
    "    __syncthreads();\n"
    "    for (unsigned done = 0; !done;)\n"
    "        asm volatile(\"{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }\"\n"
    "                     : \"=r\"(done) : \"r\"(barrier) : \"memory\");\n"
    "    unsigned rank;\n"
    "    asm(\"mov.u32 %0, %%cluster_ctarank;\" : \"=r\"(rank));\n"
    "    const int row = threadIdx.x / 32, column = threadIdx.x % 32;\n"
    "    out[blockIdx.x * 256 + threadIdx.x] = float(SCALE) * box[row * 32 + (column ^ row * 4)] + rank;\n"
    "}\n";

#define TEST_FUNCTIONS(X)                                                                                              \
    X(cuCtxCreate, 11040)                                                                                              \
    X(cuCtxDestroy, 4000)                                                                                              \
    X(cuCtxSynchronize, 2000)                                                                                          \
    X(cuStreamBeginCapture, 10010)                                                                                     \
    X(cuStreamEndCapture, 10000)                                                                                       \
    X(cuGraphInstantiateWithFlags, 11040)                                                                              \
    X(cuGraphLaunch, 10000)                                                                                            \
    X(cuGraphExecDestroy, 10000)                                                                                       \
    X(cuGraphDestroy, 10000)
static struct { TEST_FUNCTIONS(DRIVER_MEMBER) } cuda;
#define assert_cuda(...) assert_ok(DRIVER_CALL(&cuda, __VA_ARGS__))

static gpu_rig *card;
static dg_context *context;
static float input[ROWS][ROW_STRIDE];
static void *in, *out;

static int set_up(void **state) {
    const int failed = scratch_setup(state);
#define RESOLVE(name, version) {#name, version, &cuda.name},
    const driver_symbol symbols[] = {TEST_FUNCTIONS(RESOLVE)};
#undef RESOLVE
    assert_ok(driver_resolve(symbols, COUNT_OF(symbols)));
    card = test_gpu();
    assert_ok(dg_context_create(NULL, &context));
    for (int row = 0; row < ROWS; row++)
        for (int column = 0; column < ROW_STRIDE; column++)
            input[row][column] = (float)(1 + row * ROW_STRIDE + column);
    gpu_reset(card);
    in = gpu_alloc(card, sizeof input);
    out = gpu_alloc(card, sizeof(float[PADDED_ROWS][BOX_COLUMNS]));
    gpu_upload(card, in, input, sizeof input);
    assert_ok(gpu_finish(card));
    return failed;
}

static int tear_down(void **state) {
    dg_context_destroy(context);
    return scratch_teardown(state);
}

static void start(const char *name) {
    test_announce("%s", name);
    if (gpu_device(card)->capability != HOPPER_CAPABILITY)
        skip();
}

static dg_status run(uint32_t cluster, int param_count, const dg_queue *queue) {
    const dg_constant constants[] = {{"SCALE", DG_CONSTANT_REAL, .real = 0.25},
                                     {"BARRIER_OFFSET", DG_CONSTANT_INTEGER, .integer = SHARED_BYTES - 8}};
    const dg_kernel_args source = {sizeof source, 0, template_text, "load_boxes", constants, COUNT_OF(constants), 0};
    const dg_tensor_map_args boxes = {sizeof boxes, .tensor = {in, DG_FP32, 2, {ROWS, COLUMNS}, {ROW_STRIDE, 1}},
                                      .box = {BOX_ROWS, BOX_COLUMNS}, .swizzle_bytes = 128};
    dg_tensor_map map;
    const dg_param params[] = {{&map, sizeof map}, {&out, sizeof out}};
    dg_launch_args launch = {sizeof launch,
                             .grid = {BLOCKS},
                             .block = {BOX_ROWS * BOX_COLUMNS},
                             .cluster = {cluster},
                             .shared_bytes = SHARED_BYTES,
                             .params = params,
                             .param_count = param_count};
    TRY(dg_kernel_get(context, &source, &launch.kernel));
    TRY(dg_tensor_map_encode(context, &boxes, &map));
    return dg_launch(context, &launch, queue);
}

static void assert_output(uint32_t cluster) {
    static float result[PADDED_ROWS][BOX_COLUMNS];
    gpu_download(card, result, out, sizeof result);
    gpu_set_bytes(card, out, POISON_BYTE, sizeof result);
    assert_int_equal(gpu_count_damaged_guards(card), 0);
    assert_ok(gpu_finish(card));
    for (int row = 0; row < PADDED_ROWS; row++)
        for (int column = 0; column < BOX_COLUMNS; column++) {
            const uint32_t rank = (uint32_t)row / BOX_ROWS % cluster;
            const float expected = (row < ROWS && column < COLUMNS ? input[row][column] / 4 : 0) + (float)rank;
            if (result[row][column] != expected)
                fail_test("[%d][%d] is %g, not %g", row, column, result[row][column], expected);
        }
}

static void one_kernel_serves_every_cluster_size(void **state) {
    (void)state;
    start(__func__);
    for (uint32_t cluster = 1; cluster <= BLOCKS; cluster *= 2)
        for (uint32_t flags = 0; flags <= DG_QUEUE_PDL; flags++) {
            assert_ok(run(cluster, 2, &(dg_queue){sizeof(dg_queue), flags, .stream = gpu_stream(card)}));
            assert_output(cluster);
        }
}

/* Writes through memory from the pool that operators use when they get no workspace. */
static dg_status run_through_pool(gpu_state *gpu, void *stream) {
    const size_t bytes = sizeof(float[PADDED_ROWS][BOX_COLUMNS]);
    void *result = out;
    CUdeviceptr borrowed = 0;
    TRY(gpu_state_allocate(gpu, bytes, stream, &borrowed));
    out = (void *)borrowed;
    const dg_status status = run(2, 2, &(dg_queue){sizeof(dg_queue), .stream = stream});
    gpu_copy(card, result, out, bytes);
    out = result;
    TRY(driver_status(gpu_state_release(gpu, borrowed, stream), "cuMemFreeAsync"));
    return status;
}

static void *run_on_thread(void *status) {
    *(dg_status *)status = with_gpu_state(context, gpu_stream(card), run_through_pool, gpu_stream(card));
    if (*(dg_status *)status != DG_OK)
        fprintf(stderr, "%s\n", dg_last_error());
    return NULL;
}

static void first_call_in_a_capture_on_a_new_small_thread(void **state) {
    (void)state;
    start(__func__);
    pthread_attr_t attributes;
    pthread_t thread;
    dg_status status = DG_INVALID;
    CUgraph graph = NULL;
    CUgraphExec executable = NULL;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, (size_t)64 << 10);
    assert_cuda(cuStreamBeginCapture, gpu_stream(card), CU_STREAM_CAPTURE_MODE_GLOBAL);
    assert_int_equal(pthread_create(&thread, &attributes, run_on_thread, &status), 0);
    pthread_join(thread, NULL);
    pthread_attr_destroy(&attributes);
    assert_cuda(cuStreamEndCapture, gpu_stream(card), &graph);
    assert_int_equal(status, DG_OK);
    assert_cuda(cuGraphInstantiateWithFlags, &executable, graph, 0);
    for (int replay = 0; replay < 2; replay++) {
        assert_cuda(cuGraphLaunch, executable, gpu_stream(card));
        assert_output(2);
    }
    assert_cuda(cuGraphExecDestroy, executable);
    assert_cuda(cuGraphDestroy, graph);
    assert_ok(with_gpu_state(context, NULL, run_through_pool, gpu_stream(card)));
    assert_output(2);
}

static dg_status use_pool(gpu_state *gpu, void *stream) {
    CUdeviceptr borrowed = 0;
    TRY(gpu_state_allocate(gpu, 256, stream, &borrowed));
    return driver_status(gpu_state_release(gpu, borrowed, stream), "cuMemFreeAsync");
}

static void other_cuda_contexts_come_and_go(void **state) {
    (void)state;
    start(__func__);
    for (int round = 0; round < 2; round++) {
        CUcontext other = NULL;
        dg_launch_args launch = {sizeof launch, .grid = {1}, .block = {1}};
        const dg_kernel_args source = {sizeof source, .source = "extern \"C\" __global__ void idle() {}",
                                       .entry = "idle"};
        assert_ok(dg_kernel_get(context, &source, &launch.kernel));
        assert_cuda(cuCtxCreate, &other, NULL, 0, 0, 0);
        assert_ok(dg_launch(context, &launch, NULL));
        assert_ok(with_gpu_state(context, NULL, use_pool, NULL));
        assert_ok(driver_status(cuda.cuCtxSynchronize(), "cuCtxSynchronize"));
        assert_cuda(cuCtxDestroy, other);
        assert_ok(run(1, 2, &(dg_queue){sizeof(dg_queue), .stream = gpu_stream(card)}));
        assert_output(1);
    }
}

static void mistakes_are_named(void **state) {
    (void)state;
    start(__func__);
    const cuda_driver *driver = NULL;
    assert_ok(driver_open(&driver));
    if (driver->cuFuncGetParamInfo != NULL)
        assert_fails(run(1, 1, NULL), DG_INVALID, "param_count = 1: load_boxes takes 2");

    dg_context_destroy(context);
    assert_ok(
        dg_context_create(&(dg_context_options){sizeof(dg_context_options), .flags = DG_CONTEXT_DEBUG}, &context));
    assert_ok(run(1, 2, &(dg_queue){sizeof(dg_queue), .stream = gpu_stream(card)}));
    assert_output(1);
    in = aligned_alloc(256, 256);
    assert_fails(run(1, 2, NULL), DG_INVALID, "is host memory");
    free(in);
}

#define jit_test(function) cmocka_unit_test_setup_teardown(function, set_up, tear_down)
static const struct CMUnitTest tests[] = {
    jit_test(first_call_in_a_capture_on_a_new_small_thread),
    jit_test(one_kernel_serves_every_cluster_size),
    jit_test(other_cuda_contexts_come_and_go),
    jit_test(mistakes_are_named),
};
GPU_TEST_MAIN(tests)
