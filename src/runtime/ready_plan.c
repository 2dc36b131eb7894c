#include "runtime/ready_plan.h"

#include "base/arith.h"
#include "runtime/gpu_state.h"
#include "runtime/tensor_map.h"

#include <inttypes.h>
#include <string.h>

enum { RING_BYTES = 32 << 10, BRIEF_THREADS_PER_SM = 1024 };

static int pool_used(const ready_plan *ready) {
    if (ready->step_count == 0)
        return 0;
    const ready_step *last = &ready->steps[ready->step_count - 1];
    return last->holes_at + last->hole_count;
}

size_t ready_plan_bytes(const ready_plan *ready) {
    return offsetof(ready_plan, pool) + sizeof(plan_address) * (size_t)pool_used(ready);
}

static unsigned char *params_of(ready_plan *ready, const ready_step *step) {
    return (unsigned char *)&ready->pool[step->params_at];
}

/* An SM changes how it divides shared memory and L1 only when it is idle. Left to itself the driver picks a division
 * for each kernel, and the next kernel's blocks then cannot start beside this one's, and crowd onto the idle SMs. So
 * all ask for the same, but for those that stream much data through L1. */
static bool wants_most_shared(const plan_step *step, const device_info *device) {
    const double threads = (double)step->grid[0] * step->grid[1] * step->grid[2] * step->threads;
    return step->shared_bytes >= RING_BYTES || (!step->needs_l1 && threads <= BRIEF_THREADS_PER_SM * device->sm_count);
}

static dg_status add_step(gpu_state *gpu, const plan_step *step, ready_plan *ready) {
    const int64_t params_at = round_up(pool_used(ready), alignof(CUtensorMap) / sizeof(plan_address));
    const int64_t holes_at = params_at + ceil_div(step->param_bytes, sizeof(plan_address));
    if (holes_at + step->map_count + step->address_count > COUNT_OF(ready->pool))
        return FAIL(DG_UNSUPPORTED, "the plan exceeds READY_POOL_BYTES at kernel %s, which is a defect of dgjit",
                    step->kernel.name);
    ready_step *added = &ready->steps[ready->step_count++];
    *added = (ready_step){.shape = {.grid = {step->grid[0], step->grid[1], step->grid[2]},
                                    .block = {step->threads, 1, 1},
                                    .cluster = {step->cluster > 1 ? step->cluster : 1, 1, 1},
                                    .shared_bytes = step->shared_bytes,
                                    .wants_most_shared = wants_most_shared(step, &gpu->device)},
                          .map_count = (uint16_t)step->map_count,
                          .hole_count = (uint16_t)step->map_count,
                          .params_at = (uint16_t)params_at,
                          .holes_at = (uint16_t)holes_at};
    TRY(kernel_table_get(gpu, &step->kernel, &added->kernel));
    unsigned char *params = memcpy(params_of(ready, added), step->params, step->param_bytes);
    plan_address *holes = &ready->pool[added->holes_at];
    for (int i = 0; i < step->map_count; i++) {
        /* Encoding reads nothing at the address, and every call replaces it. */
        static alignas(CUtensorMap) char placeholder;
        holes[i] = step->maps[i].base;
        TRY(tensor_map_encode(gpu, &step->maps[i].layout, &placeholder,
                              (CUtensorMap *)(params + holes[i].param_offset)));
    }
    for (const plan_address *address = step->addresses; address < step->addresses + step->address_count; address++) {
        if (address->slot != SLOT_FAULT_BOARD) {
            holes[added->hole_count++] = *address;
            continue;
        }
        /* The board never moves, so a call has nothing to fill in. */
        TRY(gpu_state_open_faults(gpu));
        memcpy(params + address->param_offset, &gpu->faults->board_on_gpu, sizeof(CUdeviceptr));
    }
    return DG_OK;
}

dg_status ready_plan_make(gpu_state *gpu, const op_plan *plan, ready_plan *ready) {
    ready->workspace_bytes = plan->workspace_bytes;
    ready->only_sized = false;
    ready->step_count = 0;
    ready->passes = plan->passes;
    for (int i = 0; i < plan->step_count; i++)
        TRY(add_step(gpu, &plan->steps[i], ready));
    return DG_OK;
}

/* What the slots stand for that are no arguments. */
typedef struct {
    uintptr_t workspace, pass;
} run_slots;

static uintptr_t slot_value(const op_call *call, run_slots run, uint32_t slot) {
    return slot < SLOT_WORKSPACE ? (uintptr_t)call->addresses[slot] : slot == SLOT_PASS ? run.pass : run.workspace;
}

/* Only what the plan uses: an empty tensor may have any address. */
static dg_status expect_resident(const gpu_state *gpu, const ready_plan *ready, const op_call *call,
                                 const char *const *address_names, const dg_queue *queue) {
    for (const ready_step *step = ready->steps; step < ready->steps + ready->step_count; step++)
        for (int i = 0; i < step->hole_count; i++) {
            const uint32_t slot = ready->pool[step->holes_at + i].slot;
            const void *address = slot < SLOT_WORKSPACE    ? call->addresses[slot]
                                  : slot == SLOT_WORKSPACE ? queue->workspace
                                                           : NULL;
            if (address != NULL)
                TRY(gpu_state_expect_resident(gpu, slot == SLOT_WORKSPACE ? "queue.workspace" : address_names[slot],
                                              address));
        }
    return DG_OK;
}

static dg_status bind_step(const cuda_driver *driver, ready_plan *ready, const ready_step *step, const op_call *call,
                           run_slots run) {
    for (int i = 0; i < step->hole_count; i++) {
        const plan_address *hole = &ready->pool[step->holes_at + i];
        const uintptr_t base = slot_value(call, run, hole->slot);
        void *address = (void *)(base + hole->byte_offset); // NOLINT(performance-no-int-to-ptr): a GPU address
        void *param = params_of(ready, step) + hole->param_offset;
        if (i < step->map_count)
            TRY(DRIVER_CALL(driver, cuTensorMapReplaceAddress, param, address));
        else
            memcpy(param, &address, sizeof address);
    }
    return DG_OK;
}

static dg_status launch_pass(const gpu_state *gpu, ready_plan *ready, const op_call *call, const dg_queue *queue,
                             run_slots run) {
    /* Whatever can refuse the call comes before the first launch. */
    for (int i = 0; i < ready->step_count; i++)
        TRY(bind_step(gpu->driver, ready, &ready->steps[i], call, run));
    for (int i = 0; i < ready->step_count; i++) {
        const ready_step *step = &ready->steps[i];
        void *params = params_of(ready, step);
        const bool overlap = i > 0 || run.pass > 0 || (queue->flags & DG_QUEUE_PDL) != 0;
        TRY(launch_kernel(gpu, step->kernel, &step->shape, queue->stream, overlap, &params));
    }
    return DG_OK;
}

static dg_status bind_and_launch(const gpu_state *gpu, ready_plan *ready, const op_call *call, const dg_queue *queue,
                                 uintptr_t workspace) {
    for (int pass = 0; pass < ready->passes; pass++)
        TRY(launch_pass(gpu, ready, call, queue, (run_slots){workspace, (uintptr_t)pass}));
    return DG_OK;
}

dg_status ready_plan_run(gpu_state *gpu, ready_plan *ready, const op_call *call, const char *const *address_names,
                         const dg_queue *queue) {
    if (queue->workspace != NULL && queue->workspace_bytes < ready->workspace_bytes)
        return FAIL(DG_INVALID,
                    "queue.workspace_bytes = %" PRIu64 ": this call needs %" PRIu64 " (see dg_workspace_size)",
                    queue->workspace_bytes, ready->workspace_bytes);
    if (gpu->context->settings.debug)
        TRY(expect_resident(gpu, ready, call, address_names, queue));
    if (queue->workspace != NULL || ready->workspace_bytes == 0)
        return bind_and_launch(gpu, ready, call, queue, (uintptr_t)queue->workspace);

    CUdeviceptr workspace = 0;
    TRY(gpu_state_allocate(gpu, ready->workspace_bytes, queue->stream, &workspace));
    const dg_status status = bind_and_launch(gpu, ready, call, queue, workspace);
    const CUresult released = gpu_state_release(gpu, workspace, queue->stream);
    return status != DG_OK ? status : driver_status(released, "cuMemFreeAsync");
}
