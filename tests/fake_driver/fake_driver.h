/* A libcuda.so.1 that runs nothing. It checks what the real one documents, and records what it was asked.
 * It takes no lock, so it hides no race from ThreadSanitizer. */
#pragma once

#include <cuda.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

enum {
    FAKE_GPUS = 2,
    FAKE_SM_COUNT = 132,
    FAKE_SHARED_BYTES = 232448,
    FAKE_STATIC_SHARED_BYTES = 1024, /* Of every kernel. */
    FAKE_MAX_THREADS = 512,          /* Of every kernel. */
    FAKE_MAX_PARAMS = 4,
    FAKE_KEPT_LAUNCHES = 4
};

/* A stream is only its context: see fake_stream. */
struct CUctx_st {
    unsigned long long id;
    CUdevice device;
    bool active; /* Primary contexts only. */
};

/* A part of GPU 0, whose stream is fake_green_stream. */
struct CUgreenCtx_st {
    unsigned sm_count, coscheduled_sms;
    bool is_current; /* In every thread, so that default streams are its own too. */
};

typedef struct {
    /* What a test may set. */
    int version;
    bool initialized;
    int capability[FAKE_GPUS];
    struct CUctx_st primary[FAKE_GPUS];
    struct CUgreenCtx_st green;
    size_t param_bytes[FAKE_MAX_PARAMS + 1]; /* Of every kernel's parameters. Ends with 0. */
    bool lean_kernels;                       /* They have no static shared memory, and allow 1024 threads. */
    const char *missing_symbol;
    CUresult load_result, launch_result, allocation_result, pinning_result;
    bool capturing; /* In global mode: set-up calls fail in a thread whose mode is not relaxed. */

    /* What happened. */
    atomic_int calls, init_calls, loads, unloads, launches, encodes, allocations, frees, live_pools, param_queries;
    atomic_int pinnings;
} fake_driver_state;

extern fake_driver_state fake_driver;

typedef struct {
    char kernel[64];
    unsigned long long context_id;
    CUstream stream;
    unsigned grid[3], block[3], cluster[3] /* Zeros without the attribute. */, shared_bytes;
    bool overlaps;
    int carveout;               /* In percent. 0 without the attribute. */
    unsigned char params[4096]; /* One after another, without padding. */
} fake_launch;

/* What a CUtensorMap holds here. */
typedef struct {
    void *address;
    uint64_t extent[5], stride_bytes[4];
    uint16_t box[5];
    uint8_t type, rank, swizzle, promotion;
} fake_tensor_map;

/* Two initialized H100s. GPU 0's primary context is active, and current on this thread. */
void fake_reset(void);
/* One of this thread's launches: 0 is the latest. */
const fake_launch *fake_recent_launch(int age);
/* The latest stream-ordered allocation of this thread. */
CUdeviceptr fake_recent_allocation(size_t *bytes);

/* An address that the fake takes for memory of that GPU. Any other is host memory. */
static inline void *fake_memory(int gpu, uint64_t offset) {
    return (void *)(((uintptr_t)(gpu + 1) << 48) + offset);
}

static inline CUstream fake_green_stream(void) {
    return (CUstream)&fake_driver.green;
}

static inline CUstream fake_stream(CUcontext context) {
    return (CUstream)context;
}
