/* Each disturbed call is queued as:
 *
 *   the trial's stream   compare the last results, refill -> junk in all shared memory -> late writer -> the call
 *   a neighbour stream                                                                 \-> noise
 *
 * The host waits only between rounds, so the GPU is never idle. */
#include "harness/stress.h"

#include "base/arith.h"
#include "harness/gpu_internal.h"
#include "harness/watchdog.h"

#include <inttypes.h>

enum {
    CHUNK_BYTES = 16,
    NEIGHBOURS = 2,
    ROUND_CALLS = 256,
    NOISE_BYTES = 128 << 20, /* Over twice L2. */
    LONGEST_NOISE_NS = 60000,
    LONGEST_DELAY_NS = 8000,
    REFILL_BLOCKS_PER_SM = 4,
    LATE_WRITER_BLOCKS = 64, /* Few, which leaves SMs for the call to start on. */
    NONE = -1
};

_Static_assert((int)REFILL_MAX_SPANS > (int)CALL_MAX_ADDRESSES, "a span for each argument, and the workspace");

/* An allocation that the call uses. */
typedef struct {
    const char *name;
    memory_range range; /* In whole chunks. */
    char *before;       /* What the call starts from. Null for the workspace, which starts as junk. */
    char *after;        /* What the quiet run left. Null unless that is a result. */
    bool is_written;
} stressed_tensor;

typedef struct {
    op_trial *trial;
    const op_config *config;
    const stress_options *options;
    stressed_tensor tensors[REFILL_MAX_SPANS];
    int tensor_count;
    char *memory; /* Holds the noise's buffer, the tally, and each tensor's copies. */
    stress_tally *tally;
    CUstream neighbours[NEIGHBOURS];
    CUevent starting;
} stress_run;

/* What one call meets. It follows from the call's number alone, so a mismatch can be described afterwards. */
typedef struct {
    bool pdl, jitter;
    int late; /* The tensor that holds junk until just before the call's predecessor ends, or NONE. */
    uint64_t random;
} conditions;

static conditions conditions_of(const stress_run *run, int64_t call) {
    conditions drawn = {.random = (uint64_t)call, .late = NONE};
    drawn.pdl = random_below(&drawn.random, 4) != 0;
    drawn.jitter = random_below(&drawn.random, 4) == 0 && run->options->jittery;
    if (random_below(&drawn.random, 2) == 0 && run->tensor_count > 0)
        drawn.late = (int)random_below(&drawn.random, run->tensor_count);
    for (int i = 0; i < COUNT_OF(run->trial->constants); i++) {
        const void *const constant = run->trial->constants[i];
        if (drawn.late != NONE && constant &&
            run->tensors[drawn.late].range.start == gpu_allocation_of(run->trial->gpu, constant).start)
            drawn.late = NONE;
    }
    return drawn;
}

static void add_tensor(stress_run *run, const char *name, memory_range range) {
    for (int i = 0; i < run->tensor_count; i++)
        if (run->tensors[i].range.start == range.start)
            return;
    range.bytes = (size_t)round_up((int64_t)range.bytes, CHUNK_BYTES);
    if (range.bytes > 0)
        run->tensors[run->tensor_count++] = (stressed_tensor){name, range};
}

/* Finds the arguments' allocations, and copies what they hold now. */
static dg_status set_up(stress_run *run) {
    op_trial *trial = run->trial;
    gpu_rig *gpu = trial->gpu;
    op_call call;
    TRY(trial_describe(trial, &call));
    const char *const *names = op_find_function(trial->function)->address_names;
    for (int slot = 0; names[slot]; slot++)
        add_tensor(run, names[slot], gpu_allocation_of(gpu, call.addresses[slot]));

    const size_t tally_bytes = (size_t)round_up(sizeof(stress_tally), CHUNK_BYTES);
    size_t bytes = NOISE_BYTES + tally_bytes;
    for (int i = 0; i < run->tensor_count; i++)
        bytes += 2 * run->tensors[i].range.bytes;
    run->memory = gpu_alloc_unmanaged(gpu, bytes);
    TRY(gpu_finish(gpu));
    gpu_set_bytes(gpu, run->memory, 0, NOISE_BYTES + tally_bytes);
    run->tally = (stress_tally *)(run->memory + NOISE_BYTES);
    char *copies = run->memory + NOISE_BYTES + tally_bytes;
    for (stressed_tensor *tensor = run->tensors; tensor < run->tensors + run->tensor_count; tensor++) {
        tensor->before = copies;
        copies += 2 * tensor->range.bytes;
        gpu_copy(gpu, tensor->before, tensor->range.start, tensor->range.bytes);
    }
    add_tensor(run, "the workspace", (memory_range){trial->queue.workspace, trial->queue.workspace_bytes});

    for (int i = 0; i < NEIGHBOURS; i++)
        (void)GPU_CALL(gpu, cuStreamCreate, &run->neighbours[i], CU_STREAM_NON_BLOCKING);
    (void)GPU_CALL(gpu, cuEventCreate, &run->starting, CU_EVENT_DISABLE_TIMING);
    return gpu_finish(gpu);
}

static void clean_up(const stress_run *run) {
    gpu_rig *gpu = run->trial->gpu;
    gpu->cuda.cuStreamSynchronize(gpu->stream);
    for (int i = 0; i < NEIGHBOURS && run->neighbours[i]; i++) {
        gpu->cuda.cuStreamSynchronize(run->neighbours[i]);
        gpu->cuda.cuStreamDestroy(run->neighbours[i]);
    }
    if (run->starting)
        gpu->cuda.cuEventDestroy(run->starting);
    if (run->memory)
        gpu->cuda.cuMemFree(device_address(run->memory));
}

/* What it changes is a result, unless the workload says that it is scratch. */
static dg_status run_quietly(stress_run *run, trial_verdict *verdict) {
    op_trial *trial = run->trial;
    TRY(trial_launch(trial, 0, run->config));
    for (stressed_tensor *tensor = run->tensors; tensor < run->tensors + run->tensor_count; tensor++) {
        const memory_range range = tensor->range;
        tensor->is_written =
            !tensor->before || gpu_count_different_bytes(trial->gpu, range.start, tensor->before, range.bytes) > 0;
        if (tensor->is_written && tensor->before && range.start != trial->scratch) {
            tensor->after = tensor->before + range.bytes;
            gpu_copy(trial->gpu, tensor->after, range.start, range.bytes);
        }
    }
    return trial_verify(trial, verdict);
}

static refill_span span_of(const stress_run *run, int index, const void *expected, const void *contents) {
    const memory_range *range = &run->tensors[index].range;
    return (refill_span){range->start, expected, contents, (long long)(range->bytes / CHUNK_BYTES), index};
}

/* Judges the call before `call`, the quiet one at first, and puts back what that one wrote. */
static void compare_and_refill(const stress_run *run, int64_t call, int late) {
    gpu_rig *gpu = run->trial->gpu;
    refill_params job = {.tally = run->tally, .call = (unsigned)call};
    for (int i = 0; i < run->tensor_count; i++) {
        const stressed_tensor *tensor = &run->tensors[i];
        if (tensor->is_written || i == late)
            job.spans[job.span_count++] = span_of(run, i, tensor->after, i == late ? NULL : tensor->before);
    }
    gpu_launch(gpu, KERNEL_REFILL, (int64_t)gpu->device.sm_count * REFILL_BLOCKS_PER_SM, 1, 1, &job);
}

static void disturb(const stress_run *run, CUstream stream, int64_t blocks, disturb_params job, int64_t call) {
    job.memory = run->memory;
    job.tally = run->tally;
    job.call = (unsigned)call;
    gpu_rig *gpu = run->trial->gpu;
    (void)GPU_CALL(gpu, cuLaunchKernel, gpu->kernels[KERNEL_DISTURB], (unsigned)blocks, 1, 1, DISTURB_THREADS, 1, 1,
                   (unsigned)job.shared_bytes, stream, (void *[]){&job}, NULL);
}

/* Starts on a neighbour stream just as the call is about to. */
static void make_noise(const stress_run *run, int64_t call, uint64_t *random) {
    enum { SATURATES_MEMORY, MISSES_L1, CLOGS_L1, TAKES_SMS, KINDS };
    enum { ALL_CHUNKS = NOISE_BYTES / CHUNK_BYTES - 1, CHUNKS_IN_L1 = 1023, SCATTERING_STRIDE = 0x9E3779B };
    gpu_rig *gpu = run->trial->gpu;
    const int64_t kind = random_below(random, KINDS), sms = gpu->device.sm_count;
    /* Scattered accesses back up an SM's load and store pipeline, and so delay the call's own loads of shared memory.
     */
    const disturb_params job = {.nanoseconds = random_below(random, LONGEST_NOISE_NS),
                                .stride = kind == MISSES_L1 || kind == CLOGS_L1 ? SCATTERING_STRIDE : 1,
                                .mask = kind == CLOGS_L1 ? CHUNKS_IN_L1 : ALL_CHUNKS,
                                .shared_bytes = kind == TAKES_SMS ? gpu->device.shared_bytes_per_block : 0};
    CUstream stream = run->neighbours[call % NEIGHBOURS];
    (void)GPU_CALL(gpu, cuEventRecord, run->starting, gpu->stream);
    (void)GPU_CALL(gpu, cuStreamWaitEvent, stream, run->starting, 0);
    disturb(run, stream, 1 + random_below(random, kind == TAKES_SMS || random_below(random, 2) == 0 ? sms : 4 * sms),
            job, call);
}

static dg_status queue_call(const stress_run *run, int64_t call) {
    op_trial trial = *run->trial;
    gpu_rig *gpu = trial.gpu;
    conditions met = conditions_of(run, call);
    compare_and_refill(run, call, met.late);
    /* Otherwise a stage that is read too early would hold what the last call left there: the right values. */
    disturb(run, gpu->stream, gpu->device.sm_count,
            (disturb_params){.shared_bytes = gpu->device.shared_bytes_per_block}, call);
    make_noise(run, call, &met.random);
    if (met.late != NONE)
        gpu_launch(gpu, KERNEL_REFILL, LATE_WRITER_BLOCKS, 1, 1,
                   &(refill_params){.spans = {span_of(run, met.late, NULL, run->tensors[met.late].before)},
                                    .span_count = 1,
                                    .delay_ns = random_below(&met.random, LONGEST_DELAY_NS),
                                    .tally = run->tally,
                                    .call = (unsigned)call});
    trial.context = met.jitter ? run->options->jittery : trial.context;
    trial.queue.flags = (trial.queue.flags & ~DG_QUEUE_PDL) | (met.pdl ? DG_QUEUE_PDL : 0);
    return trial_launch(&trial, 0, run->config);
}

static dg_status run_disturbed(const stress_run *run, stress_result *result) {
    gpu_rig *gpu = run->trial->gpu;
    while (result->calls < run->options->calls) {
        TRY(queue_call(run, ++result->calls));
        if (result->calls % ROUND_CALLS == 0) {
            TRY(gpu_finish(gpu));
            watchdog_restart();
        }
    }
    compare_and_refill(run, result->calls + 1, NONE);
    stress_tally tally = {0};
    gpu_download(gpu, &tally, run->tally, sizeof tally);
    result->mismatches = tally.mismatches;
    if (tally.mismatches > 0) {
        const conditions met = conditions_of(run, tally.first_call);
        verdict_fail(&result->verdict,
                     "%" PRId64 " of %" PRId64 " calls differ from the quiet run. The first is call %u, in %s near "
                     "byte %lld, with PDL %s, jitter %s and %s written late",
                     result->mismatches, result->calls, tally.first_call, run->tensors[tally.first_span].name,
                     tally.first_offset, met.pdl ? "on" : "off", met.jitter ? "on" : "off",
                     met.late == NONE ? "nothing" : run->tensors[met.late].name);
    }
    trial_check_guards(run->trial, &result->verdict);
    return gpu_finish(gpu);
}

dg_status stress_trial(op_trial *trial, const op_config *config, const stress_options *options, stress_result *result) {
    stress_run run = {trial, config, options};
    *result = (stress_result){0};
    TRY(trial_fit_workspace(trial, config));
    trial->workload->reset(trial);
    dg_status status = set_up(&run);
    if (status == DG_OK)
        status = run_quietly(&run, &result->verdict);
    if (status == DG_OK && !result->verdict.wrong) {
        other_processes_set_busy(options->others, true);
        status = run_disturbed(&run, result);
        other_processes_set_busy(options->others, false);
    }
    clean_up(&run);
    return status;
}
