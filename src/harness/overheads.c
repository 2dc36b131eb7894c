#include "harness/overheads.h"

#include "base/arith.h"
#include "base/clock.h"
#include "harness/gpu_internal.h"
#include "harness/graph.h"
#include "harness/timing.h"
#include "manifest/call.h"

#include <errno.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A batch of launches stays well under the depth of the driver's queue, where a launch would wait for the GPU. */
enum { FRESH_CONTEXTS = 5, ROUNDS = 31, BATCH = 128 };

static const char *const compiled_calls[] = {"fp8_dense m=1 n=2112 k=7168", "fp8_dense m=16 n=4096 k=7168",
                                             "fp8_dense m=128 n=4096 k=7168", "fp8_dense m=512 n=7168 k=2048",
                                             "fp8_dense m=4096 n=4096 k=7168"};
static const char warm_call[] = "fp8_dense m=16 n=576 k=1024";

static dg_status time_compile(gpu_rig *gpu, jit_compiler *compiler, const char *call, double *seconds) {
    call_range range;
    op_plan plan;
    jit_cubin cubin;
    TRY(call_parse(call, &range));
    TRY(op_make_plan(&range.call, &gpu->device, NULL, NULL, &plan));
    const double start = clock_seconds();
    TRY(jit_get_spec_cubin(compiler, &plan.steps[0].kernel, (jit_target){gpu->device.capability, gpu->driver->version},
                           &cubin));
    *seconds = cubin.compiled ? clock_seconds() - start : 0; /* Two calls may share a kernel. */
    jit_cubin_free(&cubin);
    return DG_OK;
}

static dg_status time_compiles(gpu_rig *gpu, const char *empty_cache, overheads *measured) {
    jit_settings settings;
    TRY(settings_read(empty_cache, &settings));
    settings.no_compile = false;
    jit_compiler *compiler = NULL;
    double seconds[COUNT_OF(compiled_calls)] = {0};
    int compiled = 0;
    dg_status status = jit_compiler_create(&settings, &compiler);
    for (int i = 0; i < COUNT_OF(compiled_calls) && status == DG_OK; ++i) {
        status = time_compile(gpu, compiler, compiled_calls[i], &seconds[compiled]);
        compiled += seconds[compiled] > 0;
    }
    jit_compiler_destroy(compiler);
    settings_free(&settings);
    if (status == DG_OK)
        measured->compile_seconds = median(seconds, compiled);
    return status;
}

static int remove_entry(const char *path, const struct stat *about, int kind, struct FTW *place) {
    (void)about, (void)kind, (void)place;
    return remove(path);
}

static dg_status measure_compiles(gpu_rig *gpu, overheads *measured) {
    const char *parent = getenv("TMPDIR");
    char folder[4096];
    snprintf(folder, sizeof folder, "%s/dgjit-bench-XXXXXX", parent && *parent == '/' ? parent : "/tmp");
    if (!mkdtemp(folder))
        return FAIL(DG_UNAVAILABLE, "cannot make the empty cache %s: %s", folder, strerror(errno));
    const dg_status status = time_compiles(gpu, folder, measured);
    nftw(folder, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
    return status;
}

static dg_status measure_first_calls(op_trial *trial, overheads *measured) {
    double milliseconds[FRESH_CONTEXTS];
    for (int i = 0; i < FRESH_CONTEXTS; ++i) {
        TRY(dg_context_create(NULL, &trial->context));
        const double start = clock_seconds();
        const dg_status launched = trial_launch(trial, 0, NULL);
        milliseconds[i] = 1e3 * (clock_seconds() - start);
        const dg_status status = launched == DG_OK ? gpu_finish(trial->gpu) : launched;
        dg_context_destroy(trial->context);
        trial->context = gpu_context(trial->gpu);
        TRY(status);
    }
    measured->ready_milliseconds = median(milliseconds, FRESH_CONTEXTS);
    return DG_OK;
}

typedef struct {
    CUlaunchAttribute cluster;
    CUlaunchConfig config;
    CUDA_KERNEL_NODE_PARAMS node;
} bare_launch;

/* A captured call holds the kernel and its finished parameters. */
static dg_status read_launch(op_trial *trial, const call_graph *graph, bare_launch *bare) {
    gpu_rig *gpu = trial->gpu;
    op_call call;
    op_plan plan;
    TRY(trial_describe(trial, &call));
    TRY(op_make_plan(&call, &gpu->device, NULL, NULL, &plan));
    if (plan.step_count != 1)
        return FAIL(DG_UNSUPPORTED, "%s takes %d launches on this GPU, not one", warm_call, plan.step_count);
    CUgraphNode node = NULL;
    size_t count = 1;
    TRY(DRIVER_CALL(&gpu->cuda, cuGraphGetNodes, graph->graph, &node, &count));
    TRY(DRIVER_CALL(&gpu->cuda, cuGraphKernelNodeGetParams, node, &bare->node));
    const plan_step *step = &plan.steps[0];
    bare->cluster =
        (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, .value.clusterDim = {step->cluster, 1, 1}};
    bare->config = (CUlaunchConfig){.gridDimX = step->grid[0],
                                    .gridDimY = step->grid[1],
                                    .gridDimZ = step->grid[2],
                                    .blockDimX = step->threads,
                                    .blockDimY = 1,
                                    .blockDimZ = 1,
                                    .sharedMemBytes = step->shared_bytes,
                                    .hStream = gpu->stream,
                                    .attrs = &bare->cluster,
                                    .numAttrs = step->cluster > 1};
    return DG_OK;
}

static dg_status measure_warm_calls(op_trial *trial, const call_graph *graph, overheads *measured) {
    gpu_rig *gpu = trial->gpu;
    bare_launch bare = {0};
    TRY(read_launch(trial, graph, &bare));
    CUfunction function = bare.node.func ? bare.node.func : (CUfunction)bare.node.kern;
    double calls[ROUNDS], launches[ROUNDS];
    for (int round = 0; round < ROUNDS; ++round) {
        double start = clock_seconds();
        for (int i = 0; i < BATCH; ++i)
            TRY(trial_launch(trial, i % trial->copies, NULL));
        calls[round] = 1e6 * (clock_seconds() - start) / BATCH;
        TRY(gpu_finish(gpu));

        start = clock_seconds();
        for (int i = 0; i < BATCH; ++i)
            TRY(DRIVER_CALL(gpu->driver, cuLaunchKernelEx, &bare.config, function, bare.node.kernelParams,
                            bare.node.extra));
        launches[round] = 1e6 * (clock_seconds() - start) / BATCH;
        TRY(gpu_finish(gpu));
    }
    measured->call_microseconds = median(calls, ROUNDS);
    measured->launch_microseconds = median(launches, ROUNDS);
    return DG_OK;
}

dg_status overheads_measure(gpu_rig *gpu, overheads *measured) {
    op_trial warm;
    TRY(trial_create_from_text(gpu, warm_call, &(trial_options){.timed = true}, &warm));
    TRY(trial_launch(&warm, 0, NULL));
    TRY(gpu_finish(gpu));
    TRY(measure_first_calls(&warm, measured));

    trial_call call = {&warm, NULL};
    const trial_peer launcher = peer_of(&call);
    call_graph graph;
    TRY(graph_capture(gpu, &launcher, 1, 1, &graph));
    const dg_status status = measure_warm_calls(&warm, &graph, measured);
    graph_destroy(gpu, &graph);
    return status == DG_OK ? measure_compiles(gpu, measured) : status;
}
