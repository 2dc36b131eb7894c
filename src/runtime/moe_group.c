/* Symmetric buffers for ranks that are processes on one node, shared by CUDA IPC. */
#include "base/arith.h"
#include "ops/moe/layout.h"
#include "runtime/gpu_state.h"

#include <stdio.h>
#include <stdlib.h>

#define GROUP_FUNCTIONS(X)                                                                                             \
    X(cuMemAlloc, 3020)                                                                                                \
    X(cuMemFree, 3020)                                                                                                 \
    X(cuMemsetD8Async, 3020)                                                                                           \
    X(cuStreamSynchronize, 2000)                                                                                       \
    X(cuIpcGetMemHandle, 4010)                                                                                         \
    X(cuIpcOpenMemHandle, 11000)                                                                                       \
    X(cuIpcCloseMemHandle, 4010)

struct dg_moe_group {
    int ranks, rank;
    void *buffers[MOE_MAX_RANKS];
    const cuda_driver *driver;
    CUcontext cuda_context;
    struct {
        GROUP_FUNCTIONS(DRIVER_MEMBER)
    } cuda;
};

/* What ranks tell each other after each step. One that failed still takes part, so that no other is left waiting. */
typedef struct {
    dg_status status;
    int32_t rank;
    uint32_t fingerprint;
    CUipcMemHandle handle;
    char error[256];
} rank_report;

typedef struct {
    dg_moe_group group;
    moe_shape shape;
    dg_all_gather all_gather;
    void *user;
    rank_report own, all[MOE_MAX_RANKS];
} group_setup;

static CUdeviceptr as_address(const void *buffer) {
    return (CUdeviceptr)(uintptr_t)buffer;
}

static void *as_pointer(CUdeviceptr address) {
    return (void *)(uintptr_t)address; // NOLINT(performance-no-int-to-ptr): a GPU address
}

static dg_status allocate(gpu_state *gpu, void *argument) {
    group_setup *setup = argument;
    dg_moe_group *group = &setup->group;
    TRY(gpu_state_expect_live(gpu));
#define RESOLVE(name, version) {#name, version, &group->cuda.name},
    const driver_symbol symbols[] = {GROUP_FUNCTIONS(RESOLVE)};
#undef RESOLVE
    TRY(driver_resolve(symbols, COUNT_OF(symbols)));
    TRY(DRIVER_CALL(gpu->driver, cuCtxGetCurrent, &group->cuda_context));
    group->driver = gpu->driver;

    const size_t bytes = (size_t)moe_lay_out(&setup->shape).end;
    CUdeviceptr buffer = 0;
    TRY(DRIVER_CALL(&group->cuda, cuMemAlloc, &buffer, bytes));
    group->buffers[group->rank] = as_pointer(buffer);
    TRY(DRIVER_CALL(&group->cuda, cuMemsetD8Async, buffer, 0, bytes, CU_STREAM_PER_THREAD));
    TRY(DRIVER_CALL(&group->cuda, cuStreamSynchronize, CU_STREAM_PER_THREAD));
    return group->ranks > 1 ? DRIVER_CALL(&group->cuda, cuIpcGetMemHandle, &setup->own.handle, buffer) : DG_OK;
}

static dg_status map_others(gpu_state *gpu, void *argument) {
    group_setup *setup = argument;
    dg_moe_group *group = &setup->group;
    (void)gpu;
    for (int rank = 0; rank < group->ranks; rank++) {
        if (rank == group->rank)
            continue;
        CUdeviceptr buffer = 0;
        const dg_status status = DRIVER_CALL(&group->cuda, cuIpcOpenMemHandle, &buffer, setup->all[rank].handle,
                                             CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
        if (status != DG_OK)
            return FAIL(status, "rank %d must be another process, on a GPU with peer access to this one: %s", rank,
                        error_text());
        group->buffers[rank] = as_pointer(buffer);
    }
    return DG_OK;
}

/* Tells all ranks how a step went here, and fails if it failed anywhere. */
static dg_status agree(group_setup *setup, dg_status status) {
    if (setup->group.ranks == 1)
        return status;
    setup->own.status = status;
    snprintf(setup->own.error, sizeof setup->own.error, "%.255s", status == DG_OK ? "" : error_text());
    const int gathered = setup->all_gather(setup->user, &setup->own, setup->all, sizeof setup->own);
    if (status != DG_OK)
        return FAIL(status, "%s", setup->own.error);
    if (gathered != 0)
        return FAIL(DG_UNAVAILABLE, "all_gather returned %d", gathered);
    for (int rank = 0; rank < setup->group.ranks; rank++)
        if (setup->all[rank].status != DG_OK)
            return FAIL(setup->all[rank].status, "on rank %d: %.255s", rank, setup->all[rank].error);
    for (int rank = 0; rank < setup->group.ranks; rank++) {
        if (setup->all[rank].rank != rank)
            return FAIL(DG_INVALID, "all_gather put rank %d at place %d: must keep rank order", setup->all[rank].rank,
                        rank);
        if (setup->all[rank].fingerprint != setup->own.fingerprint)
            return FAIL(DG_INVALID, "rank %d has another shape than rank %d", rank, setup->group.rank);
    }
    return DG_OK;
}

static void release(const dg_moe_group *group, dg_all_gather all_gather, void *user) {
    CUcontext previous = NULL;
    const bool in_context = group->driver != NULL && group->driver->cuCtxGetCurrent(&previous) == CUDA_SUCCESS &&
                            group->driver->cuCtxSetCurrent(group->cuda_context) == CUDA_SUCCESS;
    for (int rank = 0; in_context && rank < group->ranks; rank++)
        if (rank != group->rank && group->buffers[rank] != NULL)
            group->cuda.cuIpcCloseMemHandle(as_address(group->buffers[rank]));
    char nothing = 0, from_all[MOE_MAX_RANKS];
    if (all_gather != NULL && group->ranks > 1)
        all_gather(user, &nothing, from_all, sizeof nothing);
    if (!in_context)
        return;
    if (group->buffers[group->rank] != NULL)
        group->cuda.cuMemFree(as_address(group->buffers[group->rank]));
    group->driver->cuCtxSetCurrent(previous);
}

static dg_status start(dg_context *context, const dg_moe_shape *shape, int rank, group_setup *setup) {
    TRY(moe_shape_read(shape, &setup->shape));
    if (rank < 0 || rank >= shape->ranks)
        return FAIL(DG_INVALID, "rank = %d: must be from 0 to %d", rank, shape->ranks - 1);
    setup->own.rank = setup->group.rank = rank;
    setup->own.fingerprint = moe_fingerprint(&setup->shape);
    return with_gpu_state(context, NULL, allocate, setup);
}

static dg_status create(dg_context *context, const dg_moe_shape *shape, int rank, group_setup *setup,
                        dg_moe_group **created) {
    if (created == NULL)
        return FAIL(DG_INVALID, "group is null");
    *created = NULL;
    /* Without a count of ranks, there is no telling the others. */
    if (shape == NULL || shape->ranks < 1 || shape->ranks > MOE_MAX_RANKS)
        return moe_shape_read(shape, &setup->shape);
    if (shape->ranks > 1 && setup->all_gather == NULL)
        return FAIL(DG_INVALID, "all_gather is null: %d ranks need one", shape->ranks);
    setup->group.ranks = shape->ranks;
    dg_moe_group *group = malloc(sizeof *group);
    dg_status status =
        agree(setup, group ? start(context, shape, rank, setup) : FAIL(DG_OUT_OF_MEMORY, "no host memory for a group"));
    const bool mapped = status == DG_OK;
    if (mapped)
        status = agree(setup, with_gpu_state(context, NULL, map_others, setup));
    if (status != DG_OK || group == NULL) {
        release(&setup->group, mapped ? setup->all_gather : NULL, setup->user);
        free(group);
        return status;
    }
    *group = setup->group;
    *created = group;
    return DG_OK;
}

dg_status dg_moe_group_create(dg_context *context, const dg_moe_shape *shape, int32_t rank, dg_all_gather all_gather,
                              void *user, dg_moe_group **group) {
    group_setup setup = {.all_gather = all_gather, .user = user};
    return report(__func__, create(context, shape, rank, &setup, group));
}

void *const *dg_moe_group_buffers(const dg_moe_group *group) {
    return group != NULL ? group->buffers : NULL;
}

void dg_moe_group_destroy(dg_moe_group *group, dg_all_gather all_gather, void *user) {
    if (group != NULL)
        release(group, all_gather, user);
    free(group);
}
