/* What every call across ranks takes, and tells its kernels. */
#pragma once

#include "ops/moe/layout.h"

enum { MOE_DEFAULT_TIMEOUT_MS = 5 * 60 * 1000 };

dg_status moe_expect_peers(const moe_shape *shape, int32_t rank, int32_t first_expert, int32_t timeout_ms);
/* It may be absent. */
dg_status moe_expect_received(const moe_shape *shape, const dg_tensor *received);
/* Checks each rank's buffer, and sets the bytes to it from this rank's. */
dg_status moe_read_buffers(void *const *buffers, int64_t ranks, int64_t own_rank, int64_t distances[MOE_MAX_RANKS]);

/* Adds the constants that moe/buffer.cuh needs, and binds the buffer, which is in address slot 0. */
void moe_add_buffer(plan_step *step, const moe_shape *shape, size_t call_offset);
