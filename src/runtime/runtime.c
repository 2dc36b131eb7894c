#include "runtime/runtime.h"

#include "base/log.h"
#include "manifest/call.h"
#include "runtime/gpu_state.h"
#include "runtime/green_context.h"

#include <inttypes.h>
#include <stdlib.h>

typedef struct {
    const op_function *function;
    const op_config *forced;
    op_call call;
    dg_queue queue;
    uint64_t workspace_bytes; /* The answer to a size query. */
} request;

static dg_status read_request(const void *args, const dg_queue *queue, bool check_addresses, request *into) {
    TRY(op_describe(into->function, args, check_addresses, &into->call));
    return queue_read(queue, &into->queue);
}

static dg_status make_key(const gpu_state *gpu, const request *from, memo_key *key) {
    sm_partition partition = {0};
    if (gpu->driver != NULL)
        TRY(green_context_of(gpu->driver, from->queue.stream, &partition));
    const int budget = from->queue.sm_budget;
    const bool is_part = partition.sm_count > 0 && partition.sm_count < gpu->device.sm_count;
    const int sms = is_part ? partition.sm_count : gpu->device.sm_count;
    key->op = from->call.op;
    key->problem = from->call.problem;
    key->sm_budget = (int16_t)(budget > 0 && budget < sms ? budget : sms);
    key->coscheduled_sms = (int16_t)(is_part ? partition.coscheduled_sms : 0);
    key->batch_invariant =
        (int16_t)((from->queue.flags & DG_QUEUE_BATCH_INVARIANT) != 0 || gpu->context->settings.batch_invariant);
    key->is_forced = (int16_t)(from->forced != NULL);
    key->forced = from->forced != NULL ? *from->forced : (op_config){0};
    return DG_OK;
}

typedef struct {
    op_config config;
    bool is_tuned;
    op_plan plan;
} planned_call;

static dg_status make_plan(const gpu_state *gpu, const request *from, const memo_key *key, planned_call *planned) {
    device_info device = gpu->device;
    device.sm_budget = key->sm_budget;
    device.coscheduled_sms = key->coscheduled_sms;
    device.batch_invariant = key->batch_invariant;
    planned->is_tuned = from->forced == NULL && tuned_table_find(&gpu->tuned, &from->call, &device, &planned->config);
    if (planned->is_tuned)
        return op_plan_with(&from->call, &device, &planned->config, &planned->plan);
    return op_make_plan(&from->call, &device, from->forced, &planned->config, &planned->plan);
}

static void print_config(const op_call *call, const memo_key *key, const planned_call *planned) {
    const op_plan *plan = &planned->plan;
    text line = {0};
    call_format_one(call, &line);
    text_printf(&line, " on %d SMs%s%s: ", key->sm_budget, key->batch_invariant ? ", batch-invariant" : "",
                planned->is_tuned ? ", tuned" : "");
    op_format_config(call->op, &planned->config, &line);
    for (int i = 0; i < plan->step_count; i++)
        text_printf(&line, "%s%s", i == 0 ? " -> " : ", ", plan->steps[i].kernel.name);
    log_line("%s", text_string(&line));
    text_free(&line);
}

static dg_status name_the_call(const op_call *call, dg_status status) {
    if (status == DG_OK)
        return DG_OK;
    text name = {0};
    call_format_one(call, &name);
    error_set("%s: %s", text_string(&name), error_text());
    text_free(&name);
    return status;
}

static dg_status load_plan(gpu_state *gpu, const request *from, const memo_key *key, const planned_call *planned,
                           ready_plan *ready) {
    const dg_context *context = gpu->context;
    if (context->settings.debug || context->settings.print_configs)
        print_config(&from->call, key, planned);
    /* Before compiling, so that a run under DG_JIT_NO_COMPILE records what its cache lacks. */
    recorder_add(context->recorder, &from->call);
    return name_the_call(&from->call, ready_plan_make(gpu, &planned->plan, ready));
}

/* Plans a call that the memo lacks, and stores it there. The plan is too large for a small stack beside `ready`. */
__attribute__((noinline)) static dg_status make_ready(gpu_state *gpu, const request *from, const memo_key *key,
                                                      bool only_size, ready_plan *ready) {
    planned_call *planned = malloc(sizeof *planned);
    if (planned == NULL)
        return FAIL(DG_OUT_OF_MEMORY, "no host memory for a plan");
    dg_status status = make_plan(gpu, from, key, planned);
    if (status == DG_OK && only_size) {
        ready->workspace_bytes = planned->plan.workspace_bytes;
        ready->only_sized = true;
        ready->step_count = ready->passes = 0;
    } else if (status == DG_OK) {
        status = load_plan(gpu, from, key, planned, ready);
    }
    free(planned);
    if (status == DG_OK)
        memo_store(&gpu->memo, key, ready);
    return status;
}

static dg_status run_request(gpu_state *gpu, void *argument) {
    request *asked = argument;
    TRY(gpu_state_expect_live(gpu));
    TRY(fault_channel_check(gpu->faults));
    memo_key key;
    ready_plan ready;
    TRY(make_key(gpu, asked, &key));
    if (!memo_find(&gpu->memo, &key, &ready) || ready.only_sized)
        TRY(make_ready(gpu, asked, &key, false, &ready));
    TRY(queue_get_workspace(&asked->queue, ready.workspace_bytes));
    return ready_plan_run(gpu, &ready, &asked->call, asked->function->address_names, &asked->queue);
}

static dg_status size_request(gpu_state *gpu, void *argument) {
    request *asked = argument;
    memo_key key;
    ready_plan ready;
    TRY(make_key(gpu, asked, &key));
    if (!memo_find(&gpu->memo, &key, &ready))
        TRY(make_ready(gpu, asked, &key, true, &ready));
    asked->workspace_bytes = ready.workspace_bytes;
    return DG_OK;
}

dg_status runtime_call(dg_context *context, const op_function *function, const void *args, const dg_queue *queue,
                       const op_config *forced) {
    request asked;
    asked.function = function;
    asked.forced = forced;
    dg_status status = read_request(args, queue, true, &asked);
    if (status == DG_OK)
        status = with_gpu_state(context, asked.queue.stream, run_request, &asked);
    return report(function->name, status);
}

static dg_status workspace_size(dg_context *context, const op_function *function, const void *args,
                                const dg_queue *queue, const op_config *forced, uint64_t *bytes) {
    if (bytes == NULL)
        return FAIL(DG_INVALID, "bytes is null");
    request asked = {.function = function, .forced = forced};
    TRY(read_request(args, queue, false, &asked));
    TRY(with_gpu_state(context, asked.queue.stream, size_request, &asked));
    *bytes = asked.workspace_bytes;
    return DG_OK;
}

dg_status runtime_workspace_size(dg_context *context, const op_function *function, const void *args,
                                 const dg_queue *queue, const op_config *forced, uint64_t *bytes) {
    return report(function->name, workspace_size(context, function, args, queue, forced, bytes));
}

static dg_status load_set(gpu_state *gpu, void *set) {
    /* Pinning memory, like loading, may wait for running kernels, which a prepared call must not. */
    if (gpu->driver != NULL && ((const kernel_set *)set)->reports_faults)
        TRY(gpu_state_open_faults(gpu));
    return kernel_table_get_all(gpu, set);
}

dg_status runtime_load_kernels(dg_context *context, const kernel_set *set) {
    kernel_set view = *set;
    return with_gpu_state(context, NULL, load_set, &view);
}

static dg_status copy_device(gpu_state *gpu, void *device) {
    *(device_info *)device = gpu->device;
    return DG_OK;
}

dg_status runtime_device(dg_context *context, device_info *device) {
    return with_gpu_state(context, NULL, copy_device, device);
}

static dg_status point_to_table(gpu_state *gpu, void *table) {
    *(const tuned_table **)table = &gpu->tuned;
    return DG_OK;
}

dg_status runtime_tuned_table(dg_context *context, const tuned_table **table) {
    return with_gpu_state(context, NULL, point_to_table, (void *)table);
}

static dg_status prepare(dg_context *context, const op_function *function, const void *args, int64_t min_rows,
                         int64_t max_rows) {
    if (min_rows < 0 || min_rows > max_rows)
        return FAIL(DG_INVALID, "min_rows = %" PRId64 ": must be 0 to max_rows = %" PRId64, min_rows, max_rows);
    op_call call;
    device_info device;
    TRY(op_describe(function, args, false, &call));
    TRY(runtime_device(context, &device));
    kernel_set set = {0};
    dg_status status = kernel_set_add_call(&set, &call, min_rows, max_rows, &device);
    if (status == DG_OK) {
        recorder_add_range(context->recorder, &call, min_rows, max_rows, &device);
        status = name_the_call(&call, runtime_load_kernels(context, &set));
    }
    kernel_set_free(&set);
    return status;
}

dg_status runtime_prepare(dg_context *context, const op_function *function, const void *args, int64_t min_rows,
                          int64_t max_rows) {
    return report(function->name, prepare(context, function, args, min_rows, max_rows));
}
