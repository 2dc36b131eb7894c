/* What every operator shares: statuses, tensors, contexts and queues.
 *
 * A struct that starts with `size` is zero-filled by the caller, who then sets `size` to its sizeof.
 * Zero is the default of every member. Such structs only grow at the end. */
#ifndef DGJIT_CORE_H
#define DGJIT_CORE_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define DG_API __attribute__((visibility("default")))

/* Grows when the API does. A library serves every program built for its version or a lower one. */
#define DG_ABI_VERSION 3

typedef int32_t dg_status;
enum {
    DG_OK = 0,
    DG_INVALID = 1,        /* The arguments break a rule. */
    DG_UNSUPPORTED = 2,    /* The call is well formed, but not served on this GPU or by this version: fall back. */
    DG_UNAVAILABLE = 3,    /* No driver, GPU or NVRTC, or a cache miss while compiling is turned off. */
    DG_COMPILE_FAILED = 4, /* The error text holds the compiler's log. */
    DG_CUDA_FAILED = 5,
    DG_OUT_OF_MEMORY = 6,
    /* A kernel of an earlier call met bad data or timed out, as the text says. This call did nothing, and may be
     * repeated. */
    DG_EARLIER_FAILURE = 7
};

DG_API uint32_t dg_abi_version(void);
DG_API const char *dg_version(void);
DG_API const char *dg_status_name(dg_status status);
/* Why this thread's latest failed call failed. Valid until the thread's next call. */
DG_API const char *dg_last_error(void);

/* Levels of log messages. Treat an unknown one as DG_LOG_INFO. */
enum {
    DG_LOG_ERROR = 1,   /* A kernel failed on the GPU. */
    DG_LOG_WARNING = 2, /* Calls still work, but something such as the cache does not. */
    DG_LOG_INFO = 3     /* What a setting such as DG_JIT_DEBUG asked for. */
};

/* `message` is UTF-8, lacks the "dgjit: " and newline that stderr would get, and is valid until this returns.
 * It runs on any thread, one call at a time, under the library's locks. So it must return, must not call dgjit, CUDA,
 * fork or exit, and must not wait for a thread that does, or for a lock that one holds. */
typedef void (*dg_log_callback)(void *user, int32_t level, const char *message);

/* Sends the process's messages to `callback` in place of stderr, or back to stderr if it is null. Once this returns,
 * the previous callback is not running and is never called again. A forked child keeps the callback. exit() drops it,
 * before it runs the exit handlers and destructors that were registered before this call. */
DG_API dg_status dg_set_log_callback(dg_log_callback callback, void *user);

/* Values of dg_tensor.dtype. */
enum {
    DG_NONE = 0, /* An optional tensor that is left out. */
    DG_FP32 = 1,
    DG_BF16 = 2,
    DG_FP16 = 3,
    DG_E4M3 = 4,
    DG_E2M1X2 = 5,  /* A byte with two MXFP4 or NVFP4 codes, the lower k in the low nibble. */
    DG_UE8M0 = 6,   /* A byte b that means 2^(b - 127). */
    DG_UE8M0X4 = 7, /* An int32 with four UE8M0 bytes, the lowest k in the low byte. */
    DG_UINT8 = 8,
    DG_INT32 = 9,
    DG_INT64 = 10,
    DG_E2M1X2_PACKED = 11, /* MXFP4 codes as dg_pack_fp4 orders them. */
    DG_UINT4X2 = 12        /* A byte with two INT4 codes, from 0 to 15, the lower k in the low nibble. */
};

/* A view of GPU memory. Strides count elements; that of a dimension of size 1 is ignored. */
typedef struct dg_tensor {
    void *data;
    int32_t dtype, ndim;
    int64_t shape[4], stride[4];
} dg_tensor;

/* Holds settings, loaded kernels and remembered plans. One context serves any number of threads and GPUs. */
typedef struct dg_context dg_context;

/* Bits of dg_context_options.flags. */
enum {
    DG_CONTEXT_NO_COMPILE = 1, /* As DG_JIT_NO_COMPILE=1. */
    DG_CONTEXT_DEBUG = 2,      /* As DG_JIT_DEBUG=1. */
    DG_CONTEXT_JITTER = 4      /* As DG_JIT_WITH_JITTER=1. */
};

typedef struct dg_context_options {
    uint32_t size, flags;
    const char *cache_dirs; /* Replaces DG_JIT_CACHE_DIR. */
    /* "h100", "h200", "h20", "h800" or a profile file. Such a context never touches CUDA: it fills the cache and
     * cannot launch. */
    const char *device;
} dg_context_options;

/* Reads the DG_* variables and touches no CUDA. `options` may be null. */
DG_API dg_status dg_context_create(const dg_context_options *options, dg_context **context);
/* Unloads the context's kernels, so their launches must have finished and graphs that hold them be dropped. */
DG_API void dg_context_destroy(dg_context *context);

/* Bits of dg_queue.flags. */
enum {
    DG_QUEUE_PDL = 1, /* Programmatic dependent launch: set up while the stream's previous kernel still runs. */
    /* A row's result has the same bits whatever else is in the batch. See docs/batch-invariance.md.
     * DG_BATCH_INVARIANT=1 sets it on every queue. */
    DG_QUEUE_BATCH_INVARIANT = 2
};

/* Where a call runs, in the calling thread's current CUDA context. A null queue means all defaults. */
typedef struct dg_queue {
    uint32_t size, flags;
    void *stream;    /* A CUstream or cudaStream_t. */
    void *workspace; /* Uninitialized GPU memory, 256-byte aligned. Null: get_workspace, or a stream's pool. */
    uint64_t workspace_bytes;
    int32_t sm_budget; /* The most SMs for a GEMM, Mega MoE or logits to occupy. 0: all that the stream has. */
    int32_t reserved;
    /* Optional. With a null `workspace`, a call that needs one asks this for it instead, once, on the calling thread
     * and before it launches anything. The memory stays the caller's. A null result fails the call as DG_OUT_OF_MEMORY.
     */
    void *(*get_workspace)(void *user, uint64_t bytes);
    void *user;
} dg_queue;

/* Names an operator function. Each has a DG_FN_ constant beside its declaration. */
typedef int32_t dg_function;

/* The workspace that `function` needs for `args` on `queue`. Addresses in `args` are ignored. */
DG_API dg_status dg_workspace_size(dg_context *context, dg_function function, const void *args, const dg_queue *queue,
                                   uint64_t *bytes);

/* Compiles, in parallel, and loads every kernel that calls like `args` need, for any SM budget and any count of rows
 * or tokens from `min_rows` to `max_rows`. Addresses in `args` are ignored. */
DG_API dg_status dg_prepare(dg_context *context, dg_function function, const void *args, int64_t min_rows,
                            int64_t max_rows);

#ifdef __cplusplus
}
#endif

#endif
