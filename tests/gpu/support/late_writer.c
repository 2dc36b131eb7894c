#include "gpu/support/late_writer.h"

#include "dgjit/jit.h"

enum { REPEATS = 1000, BUFFERS = LATE_WRITER_MAX_BUFFERS };

/* It lets the next kernel start at once, and only later writes: poison, or the contents of `from`. */
static const char late_writer_source[] =
    "struct Job { unsigned *to[7]; const unsigned *from[7]; long long words[7], poisons, delay; };\n"
    "extern \"C\" __global__ void late_writer(const __grid_constant__ Job job) {\n"
    "    asm volatile(\"griddepcontrol.launch_dependents;\");\n"
    "    for (const long long start = clock64(); clock64() - start < job.delay;) {}\n"
    "    for (int b = 0; b < 7; ++b)\n"
    "        for (long long i = blockIdx.x * 256 + threadIdx.x; i < job.words[b]; i += gridDim.x * 256)\n"
    "            job.to[b][i] = job.poisons ? ~0u : job.from[b][i];\n"
    "}\n";

typedef struct {
    void *to[BUFFERS];
    const void *from[BUFFERS];
    long long words[BUFFERS], poisons, delay_cycles;
} writer_job;

static dg_status launch_writer(const writer_job *job, void *stream, uint32_t shared_bytes) {
    static dg_kernel *kernel;
    dg_context *context = gpu_context(test_gpu());
    const dg_kernel_args source = {.size = sizeof source, .source = late_writer_source, .entry = "late_writer"};
    if (!kernel)
        TRY(dg_kernel_get(context, &source, &kernel));
    const dg_launch_args launch = {.size = sizeof launch,
                                   .kernel = kernel,
                                   .grid = {shared_bytes ? 40 : 128},
                                   .block = {256},
                                   .shared_bytes = shared_bytes,
                                   .params = &(dg_param){job, sizeof *job},
                                   .param_count = 1};
    return dg_launch(context, &launch, &(dg_queue){.size = sizeof(dg_queue), .stream = stream});
}

static const void *snapshot(gpu_rig *gpu, memory_range buffer) {
    void *copy = gpu_alloc(gpu, buffer.bytes);
    gpu_copy(gpu, copy, buffer.start, buffer.bytes);
    return copy;
}

/* Every tensor holds poison until just before the writer ends, and a neighbour keeps taking whole SMs away. */
static dg_status repeat(op_trial *trial, const op_config *config, const memory_range *buffers, int count,
                        CUstream neighbour) {
    const void *expected[BUFFERS];
    for (int i = 0; i < count; ++i)
        expected[i] = snapshot(trial->gpu, buffers[i]);
    trial->workload->reset(trial);
    writer_job restore = {.delay_cycles = 10000};
    for (int i = 0; i < count; ++i) {
        restore.to[i] = buffers[i].start;
        restore.from[i] = snapshot(trial->gpu, buffers[i]);
        restore.words[i] = (long long)buffers[i].bytes / 4;
    }
    writer_job poison = restore;
    poison.poisons = 1;
    poison.delay_cycles = 0;
    for (int run = 0; run < REPEATS; ++run) {
        trial->queue.flags = run % 4 ? DG_QUEUE_PDL : 0;
        if (run % 3 == 0)
            TRY(launch_writer(&(writer_job){.delay_cycles = 50000}, neighbour, 200 << 10));
        TRY(launch_writer(&poison, trial->queue.stream, 0));
        TRY(launch_writer(&restore, trial->queue.stream, 0));
        TRY(trial_launch(trial, 0, config));
        for (int i = 0; i < count; ++i)
            gpu_queue_comparison(trial->gpu, buffers[i].start, expected[i], buffers[i].bytes);
    }
    const int64_t different = gpu_take_differences(trial->gpu, NULL);
    TRY(gpu_finish(trial->gpu));
    return different ? FAIL(DG_CUDA_FAILED, "%lld bytes differed over the repeats", (long long)different) : DG_OK;
}

bool repeats_give_the_same_bits(op_trial *trial, const op_config *config, const memory_range *buffers, int count) {
    gpu_rig *gpu = trial->gpu;
    CUstream neighbour = NULL;
    trial->workload->reset(trial);
    if (!is_ok(trial_launch(trial, 0, config)) || !outputs_are_right(trial) ||
        !is_ok(DRIVER_CALL(&gpu->cuda, cuStreamCreate, &neighbour, CU_STREAM_NON_BLOCKING)))
        return false;
    const bool same = is_ok(repeat(trial, config, buffers, count, neighbour));
    gpu->cuda.cuStreamSynchronize(neighbour);
    gpu->cuda.cuStreamDestroy(neighbour);
    return same;
}
