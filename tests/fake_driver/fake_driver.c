#include "fake_driver/fake_driver.h"

#include "runtime/driver.h"

#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* One record is the library, its only kernel, and that kernel's function in the context that asked for it. */
typedef struct {
    char name[64];
    unsigned long long context_id;
    int max_shared_bytes;
    bool allows_large_clusters;
} fake_kernel;

fake_driver_state fake_driver = {.version = 13000, .capability = {90, 90}};

static _Thread_local CUcontext current;
static _Thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
static _Thread_local fake_launch launches[FAKE_KEPT_LAUNCHES];
static _Thread_local unsigned launch_count;
static _Thread_local CUdeviceptr allocation;
static _Thread_local size_t allocation_bytes;

static int tally(atomic_int *counter, int change) {
    return atomic_fetch_add_explicit(counter, change, memory_order_relaxed);
}

void fake_reset(void) {
    fake_driver = (fake_driver_state){.version = 13000,
                                      .initialized = true,
                                      .capability = {90, 90},
                                      .primary = {{.id = 1, .device = 0, .active = true}, {.id = 2, .device = 1}}};
    current = &fake_driver.primary[0];
}

const fake_launch *fake_recent_launch(int age) {
    return &launches[(launch_count - 1 - (unsigned)age) % FAKE_KEPT_LAUNCHES];
}

CUdeviceptr fake_recent_allocation(size_t *bytes) {
    *bytes = allocation_bytes;
    return allocation;
}

static int max_threads(void) {
    return fake_driver.lean_kernels ? 1024 : FAKE_MAX_THREADS;
}

static int static_shared_bytes(void) {
    return fake_driver.lean_kernels ? 0 : FAKE_STATIC_SHARED_BYTES;
}

static bool refused_by_capture(void) {
    return fake_driver.capturing && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED;
}

CUresult cuInit(unsigned Flags) {
    tally(&fake_driver.init_calls, 1);
    fake_driver.initialized = Flags == 0;
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *driverVersion) {
    tally(&fake_driver.calls, 1);
    *driverVersion = fake_driver.version;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **pStr) {
    *pStr = error == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR_FAKE";
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **pStr) {
    *pStr = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "refused by the fake driver";
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    *device = ordinal;
    return ordinal >= 0 && ordinal < FAKE_GPUS ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetCount(int *count) {
    *count = FAKE_GPUS;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int len, CUdevice dev) {
    snprintf(name, (size_t)len, "Fake GPU %d", dev);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *pi, CUdevice_attribute attrib, CUdevice dev) {
    const int values[CU_DEVICE_ATTRIBUTE_MAX] = {
        [CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR] = fake_driver.capability[dev] / 10,
        [CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR] = fake_driver.capability[dev] % 10,
        [CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT] = FAKE_SM_COUNT,
        [CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN] = FAKE_SHARED_BYTES,
        [CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR] = FAKE_SHARED_BYTES + 1024,
        [CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE] = 50 << 20,
        [CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE] = 2619000,
        [CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH] = 5120};
    *pi = values[attrib];
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice dev, unsigned *flags, int *active) {
    *flags = 0;
    *active = fake_driver.primary[dev].active;
    return CUDA_SUCCESS;
}

/* The library must never be the one that activates a context. */
CUresult cuDevicePrimaryCtxRetain(CUcontext *pctx, CUdevice dev) {
    *pctx = &fake_driver.primary[dev];
    return (*pctx)->active ? CUDA_SUCCESS : CUDA_ERROR_NOT_PERMITTED;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice dev) {
    return fake_driver.primary[dev].active ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxGetId(CUcontext ctx, unsigned long long *ctxId) {
    *ctxId = ctx->id;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    if (current == NULL)
        return CUDA_ERROR_INVALID_CONTEXT;
    *device = current->device;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *pctx) {
    tally(&fake_driver.calls, 1);
    *pctx = current;
    return fake_driver.initialized ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuCtxSetCurrent(CUcontext ctx) {
    current = ctx;
    return CUDA_SUCCESS;
}

static bool is_default(CUstream stream) {
    return stream == NULL || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

CUresult cuStreamGetCtx(CUstream hStream, CUcontext *pctx) {
    *pctx = is_default(hStream)              ? current
            : hStream == fake_green_stream() ? &fake_driver.primary[0]
                                             : (CUcontext)hStream;
    return *pctx != NULL ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

static bool is_green(CUstream stream) {
    return stream == fake_green_stream() || (is_default(stream) && fake_driver.green.is_current);
}

static CUresult get_green_context(CUstream stream, struct CUgreenCtx_st **green) {
    *green = is_green(stream) ? &fake_driver.green : NULL;
    return CUDA_SUCCESS;
}

#if CUDA_VERSION >= 13000
_Static_assert(sizeof(sm_resource) == sizeof(CUdevResource) && SM_RESOURCE_TYPE == (int)CU_DEV_RESOURCE_TYPE_SM &&
                   offsetof(sm_resource, sm_count) == offsetof(CUdevResource, sm.smCount) &&
                   offsetof(sm_resource, coscheduled_sms) == offsetof(CUdevResource, sm.smCoscheduledAlignment),
               "sm_resource is laid out as the driver's struct");
#endif

static CUresult get_green_resource(struct CUgreenCtx_st *green, sm_resource *resource, int type) {
    *resource = (sm_resource){.type = type, .sm_count = green->sm_count, .coscheduled_sms = green->coscheduled_sms};
    return type == SM_RESOURCE_TYPE ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuStreamIsCapturing(CUstream hStream, CUstreamCaptureStatus *captureStatus) {
    (void)hStream;
    *captureStatus = fake_driver.capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    const CUstreamCaptureMode previous = capture_mode;
    capture_mode = *mode;
    *mode = previous;
    return CUDA_SUCCESS;
}

// NOLINTBEGIN(readability-non-const-parameter): cuda.h fixes the signatures
CUresult cuLibraryLoadData(CUlibrary *library, const void *code, CUjit_option *jitOptions, void **jitOptionsValues,
                           unsigned numJitOptions, CUlibraryOption *libraryOptions, void **libraryOptionValues,
                           unsigned numLibraryOptions) {
    if (jitOptions || jitOptionsValues || numJitOptions || libraryOptions || libraryOptionValues || numLibraryOptions)
        return CUDA_ERROR_NOT_SUPPORTED;
    if (memcmp(code, "\177ELF", 4) != 0)
        return CUDA_ERROR_INVALID_IMAGE;
    if (refused_by_capture())
        return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    if (fake_driver.load_result != CUDA_SUCCESS)
        return fake_driver.load_result;
    fake_kernel *kernel = calloc(1, sizeof *kernel);
    *library = (CUlibrary)kernel;
    tally(&fake_driver.loads, 1);
    return *library != NULL ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuPointerGetAttributes(unsigned numAttributes, CUpointer_attribute *attributes, void **data, CUdeviceptr ptr) {
    const int gpu = (int)(ptr >> 48) - 1;
    for (unsigned i = 0; i < numAttributes; i++) {
        int *value = data[i];
        *value = 0;
        if (attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE && gpu >= 0)
            *value = CU_MEMORYTYPE_DEVICE;
        if (attributes[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
            *value = gpu;
    }
    return CUDA_SUCCESS;
}
// NOLINTEND(readability-non-const-parameter)

CUresult cuLibraryUnload(CUlibrary library) {
    free(library);
    tally(&fake_driver.unloads, 1);
    return CUDA_SUCCESS;
}

CUresult cuLibraryGetKernel(CUkernel *pKernel, CUlibrary library, const char *name) {
    fake_kernel *kernel = (fake_kernel *)library;
    snprintf(kernel->name, sizeof kernel->name, "%s", name);
    *pKernel = (CUkernel)kernel;
    return CUDA_SUCCESS;
}

CUresult cuKernelGetFunction(CUfunction *pFunc, CUkernel kernel) {
    if (current == NULL)
        return CUDA_ERROR_INVALID_CONTEXT;
    ((fake_kernel *)kernel)->context_id = current->id;
    ((fake_kernel *)kernel)->max_shared_bytes = (48 << 10) - static_shared_bytes();
    *pFunc = (CUfunction)kernel;
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *pi, CUfunction_attribute attrib, CUfunction hfunc) {
    *pi = attrib == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES ? static_shared_bytes() : max_threads();
    return hfunc != NULL ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuFuncSetAttribute(CUfunction hfunc, CUfunction_attribute attrib, int value) {
    fake_kernel *kernel = (fake_kernel *)hfunc;
    if (attrib == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED)
        kernel->allows_large_clusters = value;
    else if (attrib == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES &&
             value + static_shared_bytes() <= FAKE_SHARED_BYTES)
        kernel->max_shared_bytes = value;
    else
        return CUDA_ERROR_INVALID_VALUE;
    return CUDA_SUCCESS;
}

CUresult cuFuncGetParamInfo(CUfunction func, size_t paramIndex, size_t *paramOffset, size_t *paramSize) {
    tally(&fake_driver.param_queries, 1);
    *paramOffset = 0;
    *paramSize = fake_driver.param_bytes[paramIndex];
    return func != NULL && *paramSize != 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

static bool launch_is_legal(const fake_launch *launch, const fake_kernel *kernel) {
    const unsigned threads = launch->block[0] * launch->block[1] * launch->block[2];
    const unsigned cluster_blocks = launch->cluster[0] * launch->cluster[1] * launch->cluster[2];
    bool legal = threads >= 1 && threads <= (unsigned)max_threads() &&
                 launch->shared_bytes <= (unsigned)kernel->max_shared_bytes &&
                 cluster_blocks <= (kernel->allows_large_clusters ? 16 : 8);
    for (int axis = 0; axis < 3; axis++)
        legal = legal && launch->grid[axis] >= 1 && launch->grid[axis] <= (axis == 0 ? INT32_MAX : UINT16_MAX) &&
                (cluster_blocks == 0 || launch->grid[axis] % launch->cluster[axis] == 0);
    return legal;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction f, void **kernelParams, void **extra) {
    const fake_kernel *kernel = (const fake_kernel *)f;
    CUcontext stream_context = NULL;
    if (current == NULL || cuStreamGetCtx(config->hStream, &stream_context) != CUDA_SUCCESS)
        return CUDA_ERROR_INVALID_CONTEXT;
    if (kernel->context_id != current->id || stream_context != current)
        return CUDA_ERROR_INVALID_HANDLE;
    if (extra != NULL || (config->numAttrs > 0 && fake_driver.capability[current->device] < 90))
        return CUDA_ERROR_NOT_SUPPORTED;
    if (fake_driver.launch_result != CUDA_SUCCESS)
        return fake_driver.launch_result;

    fake_launch launch = {.context_id = current->id,
                          .stream = config->hStream,
                          .grid = {config->gridDimX, config->gridDimY, config->gridDimZ},
                          .block = {config->blockDimX, config->blockDimY, config->blockDimZ},
                          .shared_bytes = config->sharedMemBytes};
    memcpy(launch.kernel, kernel->name, sizeof launch.kernel);
    for (const CUlaunchAttribute *attribute = config->attrs; attribute < config->attrs + config->numAttrs; attribute++)
        if (attribute->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
            memcpy(launch.cluster, &attribute->value.clusterDim, sizeof launch.cluster);
        else if (attribute->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
            launch.overlaps = attribute->value.programmaticStreamSerializationAllowed;
        else if ((int)attribute->id == CARVEOUT_ATTRIBUTE && fake_driver.version >= CARVEOUT_DRIVER)
            memcpy(&launch.carveout, &attribute->value, sizeof launch.carveout);
        else
            return CUDA_ERROR_INVALID_VALUE;
    if (!launch_is_legal(&launch, kernel))
        return CUDA_ERROR_INVALID_VALUE;
    if (is_green(config->hStream) && launch.cluster[0] > fake_driver.green.coscheduled_sms)
        return CUDA_ERROR_INVALID_CLUSTER_SIZE;
    if (launch.overlaps && fake_driver.capturing && fake_driver.version < 12030)
        return CUDA_ERROR_NOT_SUPPORTED;
    unsigned char *param = launch.params;
    for (int i = 0; fake_driver.param_bytes[i] != 0; param += fake_driver.param_bytes[i++])
        memcpy(param, kernelParams[i], fake_driver.param_bytes[i]);
    launches[launch_count++ % FAKE_KEPT_LAUNCHES] = launch;
    tally(&fake_driver.launches, 1);
    return CUDA_SUCCESS;
}

CUresult cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *poolProps) {
    if (refused_by_capture())
        return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    *pool = fake_memory(poolProps->location.id, UINT64_C(1) << 40);
    tally(&fake_driver.live_pools, 1);
    return CUDA_SUCCESS;
}

CUresult cuMemPoolDestroy(CUmemoryPool pool) {
    tally(&fake_driver.live_pools, -1);
    return pool != NULL ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attr, void *value) {
    return pool != NULL && attr == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD && value != NULL ? CUDA_SUCCESS
                                                                                      : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *dptr, size_t bytesize, CUmemoryPool pool, CUstream hStream) {
    (void)hStream;
    if (refused_by_capture())
        return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    if (fake_driver.allocation_result != CUDA_SUCCESS)
        return fake_driver.allocation_result;
    *dptr = allocation = (CUdeviceptr)pool + 256ULL * (unsigned)tally(&fake_driver.allocations, 1);
    allocation_bytes = bytesize;
    return CUDA_SUCCESS;
}

CUresult cuMemFreeAsync(CUdeviceptr dptr, CUstream hStream) {
    (void)hStream;
    if (refused_by_capture())
        return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    tally(&fake_driver.frees, 1);
    return dptr == allocation ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemHostRegister(void *p, size_t bytesize, unsigned Flags) {
    if (refused_by_capture())
        return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    if (current == NULL || p == NULL || bytesize == 0 || (Flags & CU_MEMHOSTREGISTER_DEVICEMAP) == 0)
        return CUDA_ERROR_INVALID_VALUE;
    if (fake_driver.pinning_result == CUDA_SUCCESS)
        tally(&fake_driver.pinnings, 1);
    return fake_driver.pinning_result;
}

/* The same address, so a test can play a kernel with what it finds in a launch's parameters. */
CUresult cuMemHostGetDevicePointer(CUdeviceptr *pdptr, void *p, unsigned Flags) {
    *pdptr = (CUdeviceptr)p;
    return Flags == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetProcAddress(const char *symbol, void **pfn, int cudaVersion, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *symbolStatus) {
#define ENTRY(name, version) {#name, (void *)(name)},
    static const struct {
        const char *name;
        void *address;
    } entries[] = {DRIVER_FUNCTIONS(ENTRY)
                       ENTRY(cuFuncGetParamInfo, 12040){"cuStreamGetGreenCtx", (void *)get_green_context},
                   {"cuGreenCtxGetDevResource", (void *)get_green_resource}};
#undef ENTRY
    if (cudaVersion > fake_driver.version || flags != CU_GET_PROC_ADDRESS_LEGACY_STREAM)
        return CUDA_ERROR_INVALID_VALUE;
    *pfn = NULL;
    const bool hidden = fake_driver.missing_symbol != NULL && strcmp(symbol, fake_driver.missing_symbol) == 0;
    for (size_t i = 0; i < sizeof entries / sizeof entries[0]; i++)
        if (!hidden && strcmp(symbol, entries[i].name) == 0)
            *pfn = entries[i].address;
    if (symbolStatus != NULL)
        *symbolStatus = *pfn != NULL ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}
