/* Your own CUDA kernels, through the cache, tensor maps and launch that the operators use.
 * docs/custom-kernels.md has an example and the limits. */
#ifndef DGJIT_JIT_H
#define DGJIT_JIT_H

#include "dgjit/core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Values of dg_constant.kind, with the type that the template sees. */
enum {
    DG_CONSTANT_INTEGER = 0, /* int, or long long if the value needs it. */
    DG_CONSTANT_BOOLEAN = 1, /* bool, from `integer`: 0 or 1. */
    DG_CONSTANT_REAL = 2     /* double, from `real`, bit for bit. */
};

/* Becomes `constexpr TYPE name = value;` ahead of the template. */
typedef struct dg_constant {
    const char *name; /* A C identifier. */
    int32_t kind, reserved;
    int64_t integer;
    double real;
} dg_constant;

typedef struct dg_kernel_args {
    uint32_t size, flags;
    const char *source; /* CUDA C++ that includes no header. */
    const char *entry;  /* The name of an extern "C" __global__ function in it. */
    const dg_constant *constants;
    int32_t constant_count, reserved;
} dg_kernel_args;

/* Belongs to its context and lasts as long. It serves every thread and GPU. */
typedef struct dg_kernel dg_kernel;

/* Fills the template, compiles it unless it is cached, and loads it. Equal arguments give the same kernel.
 * In a context made for a device profile it only fills the cache. */
DG_API dg_status dg_kernel_get(dg_context *context, const dg_kernel_args *args, dg_kernel **kernel);

/* The bytes of a CUtensorMap. A kernel takes it as a `const __grid_constant__` struct, 64-byte aligned. */
typedef struct dg_tensor_map {
    uint64_t opaque[16];
} dg_tensor_map;

typedef struct dg_tensor_map_args {
    uint32_t size, flags;
    dg_tensor tensor;           /* The last dimension has stride 1, and is TMA's first coordinate. */
    int32_t box[4];             /* The elements that one copy moves along each of the tensor's dimensions: 1 to 256. */
    int32_t swizzle_bytes;      /* 0, 32, 64 or 128. */
    int32_t l2_promotion_bytes; /* 0, 64, 128 or 256. */
} dg_tensor_map_args;

/* Makes a tiled TMA tensor map, whose reads out of bounds give zeros. Needs compute capability 9.0 or later. */
DG_API dg_status dg_tensor_map_encode(dg_context *context, const dg_tensor_map_args *args, dg_tensor_map *map);

/* One kernel parameter, in host memory. It is copied during the launch. */
typedef struct dg_param {
    const void *value;
    uint64_t bytes;
} dg_param;

typedef struct dg_launch_args {
    uint32_t size, flags;
    dg_kernel *kernel;
    uint32_t grid[3], block[3]; /* The first of each is required. In the others, 0 means 1. */
    uint32_t cluster[3];        /* 0 means 1. All 0: as the kernel declares, if it does. */
    uint32_t shared_bytes;      /* Dynamic shared memory, up to all that the GPU has. */
    const dg_param *params;
    int32_t param_count, reserved;
} dg_launch_args;

/* Uses the queue's stream and flags. Under DG_QUEUE_PDL the kernel must run griddepcontrol.wait before it touches
 * global memory. */
DG_API dg_status dg_launch(dg_context *context, const dg_launch_args *args, const dg_queue *queue);

#ifdef __cplusplus
}
#endif

#endif
