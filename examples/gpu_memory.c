#include "gpu_memory.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

static void *driver;

void *require_symbol(void *library, const char *name) {
    void *symbol = dlsym(library, name);
    if (symbol == NULL) {
        fprintf(stderr, "%s\n", dlerror());
        exit(EXIT_FAILURE);
    }
    return symbol;
}

static void check(int result, const char *what) {
    if (result != 0) {
        fprintf(stderr, "cannot %s: CUDA error %d\n", what, result);
        exit(EXIT_FAILURE);
    }
}

bool gpu_start(void) {
    return gpu_start_on(0);
}

bool gpu_start_on(int ordinal) {
    driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (driver == NULL)
        return false;
    int (*init)(unsigned) = require_symbol(driver, "cuInit");
    int (*count_devices)(int *) = require_symbol(driver, "cuDeviceGetCount");
    int (*get_device)(int *, int) = require_symbol(driver, "cuDeviceGet");
    int (*retain_context)(void **, int) = require_symbol(driver, "cuDevicePrimaryCtxRetain");
    int (*set_context)(void *) = require_symbol(driver, "cuCtxSetCurrent");
    int count = 0, device = 0;
    void *context = NULL;
    if (init(0) != 0 || count_devices(&count) != 0 || count == 0 || get_device(&device, ordinal % count) != 0)
        return false;
    check(retain_context(&context, device), "make a CUDA context");
    check(set_context(context), "use the CUDA context");
    return true;
}

void *gpu_buffer(const void *host, size_t bytes) {
    int (*allocate)(void **, size_t) = require_symbol(driver, "cuMemAlloc_v2");
    int (*copy)(void *, const void *, size_t) = require_symbol(driver, "cuMemcpyHtoD_v2");
    void *buffer = NULL;
    check(allocate(&buffer, bytes), "allocate GPU memory");
    if (host != NULL)
        check(copy(buffer, host, bytes), "copy to the GPU");
    return buffer;
}

void gpu_read(void *host, const void *buffer, size_t bytes) {
    int (*copy)(void *, const void *, size_t) = require_symbol(driver, "cuMemcpyDtoH_v2");
    check(copy(host, buffer, bytes), "copy from the GPU");
}
