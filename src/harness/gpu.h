/* The GPU as `dgjit check`, `dgjit bench` and the GPU tests use it: one context, one stream and an arena.
 *
 * Work is queued on the stream. After a failure every call does nothing, and gpu_finish returns that first failure,
 * so callers look once, at the end. */
#pragma once

#include "dgjit/core.h"
#include "ops/device.h"

#include <stdbool.h>
#include <stddef.h>

/* As NaN in every floating-point type, and as -1 in integers. */
enum { POISON_BYTE = 0xFF };

typedef struct gpu_rig gpu_rig;

typedef struct {
    char *start;
    size_t bytes;
} memory_range;

/* DG_UNAVAILABLE without a driver or a GPU. Uses the current CUDA context, or else the first GPU's primary one. */
dg_status gpu_open(gpu_rig **opened);
void gpu_close(gpu_rig *gpu);

dg_context *gpu_context(const gpu_rig *gpu);
const device_info *gpu_device(const gpu_rig *gpu);
void *gpu_stream(const gpu_rig *gpu);

/* Waits for the stream, and returns the first failure since gpu_reset with its error text. */
dg_status gpu_finish(gpu_rig *gpu);
/* Waits for the stream. After a kernel's fault, CUDA serves this process no more. */
bool gpu_is_lost(gpu_rig *gpu);
/* Takes back all GPU and host memory that was handed out, and forgets a failure. */
void gpu_reset(gpu_rig *gpu);

/* Poisoned GPU memory, 256-byte aligned, between two poisoned guard bands. Null after a failure. */
void *gpu_alloc(gpu_rig *gpu, size_t bytes);
/* Zeroed host memory that lives until gpu_reset. Null, and a failure, if there is none. */
void *gpu_alloc_host(gpu_rig *gpu, size_t bytes);
/* While on, each gpu_alloc is an allocation of its own without guard bands, whose ends compute-sanitizer sees. */
void gpu_allocate_separately(gpu_rig *gpu, bool separately);
/* Counts the changed bytes in all guard bands, and poisons them again. Waits for the stream. */
int64_t gpu_count_damaged_guards(gpu_rig *gpu);

void gpu_set_bytes(gpu_rig *gpu, void *to, int byte, size_t bytes);
void gpu_copy(gpu_rig *gpu, void *to, const void *from, size_t bytes);
/* Both wait for the stream. */
void gpu_upload(gpu_rig *gpu, void *to, const void *from_host, size_t bytes);
void gpu_download(gpu_rig *gpu, void *to_host, const void *from, size_t bytes);
/* Waits for the stream. */
int64_t gpu_count_different_bytes(gpu_rig *gpu, const void *a, const void *b, size_t bytes);

/* Seeded values for `count` packed elements of FP32, BF16, FP16 or E4M3, which saturates. */
void gpu_fill_normal(gpu_rig *gpu, void *to, int dtype, int64_t count, float deviation, uint64_t seed);
void gpu_fill_uniform(gpu_rig *gpu, void *to, int dtype, int64_t count, float low, float high, uint64_t seed);
