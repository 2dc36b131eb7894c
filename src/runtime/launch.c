#include "runtime/launch.h"

#include "base/sized_struct.h"
#include "runtime/gpu_state.h"

#include <inttypes.h>

enum { WORKSPACE_ALIGNMENT = 256, PDL_IN_GRAPHS_DRIVER = 12030 };

static dg_status expect_aligned(const char *name, const void *workspace) {
    if ((uintptr_t)workspace % WORKSPACE_ALIGNMENT != 0)
        return FAIL(DG_INVALID, "%s = %p: must be %d-byte aligned", name, workspace, WORKSPACE_ALIGNMENT);
    return DG_OK;
}

dg_status queue_read(const dg_queue *given, dg_queue *queue) {
    static const struct_format format = {"queue", SIZE_THROUGH(dg_queue, reserved), sizeof(dg_queue),
                                         DG_QUEUE_PDL | DG_QUEUE_BATCH_INVARIANT};
    if (given == NULL) {
        *queue = (dg_queue){0};
        return DG_OK;
    }
    TRY(sized_struct_read(&format, given, queue));
    if (queue->sm_budget < 0)
        return FAIL(DG_INVALID, "queue.sm_budget = %d: must not be negative", queue->sm_budget);
    TRY(expect_aligned("queue.workspace", queue->workspace));
    return sized_struct_expect_reserved("queue", queue->reserved);
}

dg_status queue_get_workspace(dg_queue *queue, uint64_t bytes) {
    if (bytes == 0 || queue->workspace != NULL || queue->get_workspace == NULL)
        return DG_OK;
    queue->workspace = queue->get_workspace(queue->user, bytes);
    queue->workspace_bytes = bytes;
    if (queue->workspace == NULL)
        return FAIL(DG_OUT_OF_MEMORY, "queue.get_workspace gave no memory for %" PRIu64 " bytes", bytes);
    return expect_aligned("the result of queue.get_workspace", queue->workspace);
}

dg_status launch_kernel(const gpu_state *gpu, const loaded_kernel *kernel, const launch_shape *shape, CUstream stream,
                        bool overlap, void **params) {
    CUlaunchAttribute attributes[3];
    unsigned count = 0;
    const uint32_t *grid = shape->grid;
    const uint32_t *block = shape->block;
    const uint32_t *cluster = shape->cluster;
    const bool is_recent = gpu->device.capability >= HOPPER_CAPABILITY;
    if (cluster[0] > 1 || cluster[1] > 1 || cluster[2] > 1) {
        if (!is_recent)
            return FAIL(DG_UNSUPPORTED, "clusters need compute capability 9.0, which the %s lacks", gpu->device.name);
        attributes[count++] = (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                                                  .value.clusterDim = {cluster[0], cluster[1], cluster[2]}};
    }
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    if (overlap && gpu->driver->version < PDL_IN_GRAPHS_DRIVER)
        TRY(DRIVER_CALL(gpu->driver, cuStreamIsCapturing, stream, &capture));
    if (overlap && is_recent && capture == CU_STREAM_CAPTURE_STATUS_NONE)
        attributes[count++] = (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                                  .value.programmaticStreamSerializationAllowed = 1};
    if (shape->wants_most_shared && is_recent && gpu->driver->version >= CARVEOUT_DRIVER)
        attributes[count++] = (CUlaunchAttribute){.id = (CUlaunchAttributeID)CARVEOUT_ATTRIBUTE,
                                                  .value.pad = {CU_SHAREDMEM_CARVEOUT_MAX_SHARED}};
    const CUlaunchConfig config = {grid[0], grid[1],    grid[2], block[0], block[1], block[2], shape->shared_bytes,
                                   stream,  attributes, count};
    const dg_status status = DRIVER_CALL(gpu->driver, cuLaunchKernelEx, &config, kernel->function, params, NULL);
    if (status != DG_OK)
        return FAIL(status, "kernel %s, grid %ux%ux%u, block %ux%ux%u, cluster %ux%ux%u, %u shared bytes: %s",
                    kernel->name, grid[0], grid[1], grid[2], block[0], block[1], block[2], cluster[0], cluster[1],
                    cluster[2], shape->shared_bytes, error_text());
    return DG_OK;
}
