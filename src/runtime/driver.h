/* The CUDA driver, opened on first use. Nothing links to libcuda. */
#pragma once

#include "base/error.h"
#include "ops/device.h"

#include <cuda.h>
#include <cudaTypedefs.h>

/* CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, which older headers lack, and the first driver to take it. */
enum { CARVEOUT_ATTRIBUTE = 14, CARVEOUT_DRIVER = 12050 };

/* X(name, version). The version fixes the signature: it is that of PFN_<name>_v<version> in cudaTypedefs.h. */
#define DRIVER_FUNCTIONS(X)                                                                                            \
    X(cuInit, 2000)                                                                                                    \
    X(cuGetErrorName, 6000)                                                                                            \
    X(cuGetErrorString, 6000)                                                                                          \
    X(cuDeviceGet, 2000)                                                                                               \
    X(cuDeviceGetCount, 2000)                                                                                          \
    X(cuDeviceGetName, 2000)                                                                                           \
    X(cuDeviceGetAttribute, 2000)                                                                                      \
    X(cuDevicePrimaryCtxGetState, 7000)                                                                                \
    X(cuDevicePrimaryCtxRetain, 7000)                                                                                  \
    X(cuDevicePrimaryCtxRelease, 11000)                                                                                \
    X(cuCtxGetId, 12000)                                                                                               \
    X(cuCtxGetDevice, 2000)                                                                                            \
    X(cuCtxGetCurrent, 4000)                                                                                           \
    X(cuCtxSetCurrent, 4000)                                                                                           \
    X(cuStreamGetCtx, 9020)                                                                                            \
    X(cuStreamIsCapturing, 10000)                                                                                      \
    X(cuThreadExchangeStreamCaptureMode, 10010)                                                                        \
    X(cuLibraryLoadData, 12000)                                                                                        \
    X(cuLibraryUnload, 12000)                                                                                          \
    X(cuLibraryGetKernel, 12000)                                                                                       \
    X(cuKernelGetFunction, 12000)                                                                                      \
    X(cuFuncGetAttribute, 2020)                                                                                        \
    X(cuFuncSetAttribute, 9000)                                                                                        \
    X(cuLaunchKernelEx, 11060)                                                                                         \
    X(cuTensorMapEncodeTiled, 12000)                                                                                   \
    X(cuTensorMapReplaceAddress, 12000)                                                                                \
    X(cuMemPoolCreate, 11020)                                                                                          \
    X(cuMemPoolDestroy, 11020)                                                                                         \
    X(cuMemPoolSetAttribute, 11020)                                                                                    \
    X(cuMemAllocFromPoolAsync, 11020)                                                                                  \
    X(cuMemFreeAsync, 11020)                                                                                           \
    X(cuMemHostRegister, 6050)                                                                                         \
    X(cuMemHostGetDevicePointer, 3020)                                                                                 \
    X(cuPointerGetAttributes, 7000)

/* To declare and fill a further table from such a list:
 *   struct { MY_FUNCTIONS(DRIVER_MEMBER) } table;
 *   #define RESOLVE(name, version) {#name, version, &table.name},
 *   const driver_symbol symbols[] = {MY_FUNCTIONS(RESOLVE)};
 *   TRY(driver_resolve(symbols, COUNT_OF(symbols))); */
#define DRIVER_MEMBER(name, version) PFN_##name##_v##version name;

typedef struct {
    const char *name;
    int version;
    void *member; /* The function pointer to set. */
} driver_symbol;

/* A CUdevResource of type CU_DEV_RESOURCE_TYPE_SM, which the oldest headers that build the library lack. */
enum { SM_RESOURCE_TYPE = 1 };
typedef struct {
    int type;
    unsigned char internal[92];
    unsigned sm_count, least_partition, coscheduled_sms; /* The last two from CUDA 13.0. */
    unsigned char reserved[36];
} sm_resource;
struct CUgreenCtx_st;

typedef struct {
    int version; /* 12040 for CUDA 12.4. */
    DRIVER_FUNCTIONS(DRIVER_MEMBER)
    /* Null before CUDA 12.4. */
    CUresult (*cuFuncGetParamInfo)(CUfunction function, size_t index, size_t *offset, size_t *bytes);
    CUresult (*cuStreamGetGreenCtx)(CUstream stream, struct CUgreenCtx_st **green);
    CUresult (*cuGreenCtxGetDevResource)(struct CUgreenCtx_st *green, sm_resource *resource, int type);
} cuda_driver;

/* Opens the driver without calling cuInit, so the process may still fork. DG_UNAVAILABLE says what was tried. */
dg_status driver_open(const cuda_driver **driver);
/* For tools: also calls cuInit, and fails with DG_UNAVAILABLE unless there is a GPU. */
dg_status driver_start(const cuda_driver **driver);
/* Opens the driver and looks up further functions. */
dg_status driver_resolve(const driver_symbol *symbols, int count);

/* Sets the error text to "<what> failed: CUDA_ERROR_... (its meaning)". The driver is open. */
__attribute__((cold)) void driver_set_error(CUresult result, const char *what);

static inline dg_status driver_status(CUresult result, const char *what) {
    if (result == CUDA_SUCCESS)
        return DG_OK;
    driver_set_error(result, what);
    return result == CUDA_ERROR_OUT_OF_MEMORY ? DG_OUT_OF_MEMORY : DG_CUDA_FAILED;
}

/* `TRY(DRIVER_CALL(driver, cuDeviceGet, &device, 0));` Serves further tables too. */
#define DRIVER_CALL(table, name, ...) driver_status((table)->name(__VA_ARGS__), #name)

/* Describes a live GPU, with all its SMs as the budget. Needs cuInit but no CUDA context. */
dg_status driver_read_device(const cuda_driver *driver, CUdevice device, device_info *info);

/* While a stream is being captured, CUDA refuses some calls in every thread, even on other streams. These two bracket
 * such calls where they are harmless. */
static inline CUstreamCaptureMode relax_capture_mode(const cuda_driver *driver) {
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    driver->cuThreadExchangeStreamCaptureMode(&mode);
    return mode;
}

static inline void restore_capture_mode(const cuda_driver *driver, CUstreamCaptureMode mode) {
    driver->cuThreadExchangeStreamCaptureMode(&mode);
}
