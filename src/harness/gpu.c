#include "base/arith.h"
#include "harness/gpu_internal.h"

#include <stdio.h>
#include <stdlib.h>

enum { OLDEST_CAPABILITY = 89 }; /* The first that converts to E4M3. */

static dg_status start(gpu_rig *gpu) {
    TRY(driver_start(&gpu->driver));
#define RESOLVE(name, version) {#name, version, (void *)&gpu->cuda.name},
    const driver_symbol symbols[] = {HARNESS_DRIVER_FUNCTIONS(RESOLVE)};
#undef RESOLVE
    TRY(driver_resolve(symbols, COUNT_OF(symbols)));
    CUcontext current = NULL;
    TRY(DRIVER_CALL(gpu->driver, cuCtxGetCurrent, &current));
    TRY(current ? DRIVER_CALL(gpu->driver, cuCtxGetDevice, &gpu->ordinal)
                : DRIVER_CALL(gpu->driver, cuDeviceGet, &gpu->ordinal, 0));
    TRY(driver_read_device(gpu->driver, gpu->ordinal, &gpu->device));
    if (gpu->device.capability < OLDEST_CAPABILITY)
        return FAIL(DG_UNAVAILABLE, "%s has compute capability %d.%d: no operator runs below 8.9", gpu->device.name,
                    gpu->device.capability / 10, gpu->device.capability % 10);
    TRY(dg_context_create(NULL, &gpu->context));
    if (!current) {
        TRY(DRIVER_CALL(gpu->driver, cuDevicePrimaryCtxRetain, &gpu->retained, gpu->ordinal));
        TRY(DRIVER_CALL(gpu->driver, cuCtxSetCurrent, gpu->retained));
    }
    TRY(DRIVER_CALL(&gpu->cuda, cuStreamCreate, &gpu->stream, CU_STREAM_NON_BLOCKING));
    TRY(DRIVER_CALL(&gpu->cuda, cuEventCreate, &gpu->start, CU_EVENT_DEFAULT));
    TRY(DRIVER_CALL(&gpu->cuda, cuEventCreate, &gpu->stop, CU_EVENT_DEFAULT));
    TRY(gpu_load_harness_kernels(gpu));
    gpu->differences = gpu_alloc_unmanaged(gpu, sizeof *gpu->differences);
    gpu_set_bytes(gpu, gpu->differences, 0, sizeof *gpu->differences);
    return gpu_finish(gpu);
}

dg_status gpu_open(gpu_rig **opened) {
    *opened = calloc(1, sizeof **opened);
    if (!*opened)
        return FAIL(DG_OUT_OF_MEMORY, "out of host memory");
    const dg_status status = start(*opened);
    if (status != DG_OK) {
        gpu_close(*opened);
        *opened = NULL;
    }
    return status;
}

void gpu_close(gpu_rig *gpu) {
    if (!gpu)
        return;
    if (gpu->stream) {
        gpu_free_arena(gpu);
        gpu->cuda.cuStreamDestroy(gpu->stream);
    }
    if (gpu->differences)
        gpu->cuda.cuMemFree(device_address(gpu->differences));
    if (gpu->module)
        gpu->cuda.cuModuleUnload(gpu->module);
    if (gpu->start)
        gpu->cuda.cuEventDestroy(gpu->start);
    if (gpu->stop)
        gpu->cuda.cuEventDestroy(gpu->stop);
    dg_context_destroy(gpu->context);
    if (gpu->retained) {
        gpu->driver->cuCtxSetCurrent(NULL);
        gpu->driver->cuDevicePrimaryCtxRelease(gpu->ordinal);
    }
    free(gpu);
}

dg_context *gpu_context(const gpu_rig *gpu) {
    return gpu->context;
}

const device_info *gpu_device(const gpu_rig *gpu) {
    return &gpu->device;
}

void *gpu_stream(const gpu_rig *gpu) {
    return gpu->stream;
}

bool gpu_note(gpu_rig *gpu, dg_status status) {
    if (gpu->status == DG_OK && status != DG_OK) {
        gpu->status = status;
        (void)snprintf(gpu->error, sizeof gpu->error, "%s", error_text());
    }
    return gpu->status == DG_OK;
}

dg_status gpu_finish(gpu_rig *gpu) {
    return GPU_CALL(gpu, cuStreamSynchronize, gpu->stream) ? DG_OK : FAIL(gpu->status, "%s", gpu->error);
}

bool gpu_is_lost(gpu_rig *gpu) {
    return gpu->cuda.cuStreamSynchronize(gpu->stream) != CUDA_SUCCESS;
}

void gpu_set_bytes(gpu_rig *gpu, void *to, int byte, size_t bytes) {
    if (bytes)
        (void)GPU_CALL(gpu, cuMemsetD8Async, device_address(to), (unsigned char)byte, bytes, gpu->stream);
}

/* With unified addressing, the driver tells host memory from the GPU's. */
void gpu_copy(gpu_rig *gpu, void *to, const void *from, size_t bytes) {
    if (bytes)
        (void)GPU_CALL(gpu, cuMemcpyAsync, device_address(to), device_address(from), bytes, gpu->stream);
}

void gpu_upload(gpu_rig *gpu, void *to, const void *from_host, size_t bytes) {
    gpu_copy(gpu, to, from_host, bytes);
    (void)GPU_CALL(gpu, cuStreamSynchronize, gpu->stream);
}

void gpu_download(gpu_rig *gpu, void *to_host, const void *from, size_t bytes) {
    gpu_upload(gpu, to_host, from, bytes);
}
