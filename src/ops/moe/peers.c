#include "ops/moe/peers.h"

#include "base/error.h"
#include "ops/moe/problems.h"
#include "ops/tensor.h"

#include <inttypes.h>
#include <stdio.h>

__attribute__((cold)) static dg_status refuse_buffer(void *const *buffers, int rank) {
    char name[32];
    snprintf(name, sizeof name, "buffers[%d]", rank);
    return moe_expect_buffer(name, buffers[rank]);
}

dg_status moe_read_buffers(void *const *buffers, int64_t ranks, int64_t own_rank, int64_t distances[MOE_MAX_RANKS]) {
    if (buffers == NULL)
        return FAIL(DG_INVALID, "buffers is null");
    for (int rank = 0; rank < ranks; rank++) {
        if (moe_expect_buffer("", buffers[rank]) != DG_OK)
            return refuse_buffer(buffers, rank);
        for (int other = 0; other < rank; other++)
            if (buffers[other] == buffers[rank])
                return FAIL(DG_INVALID, "buffers[%d] = %p: must differ from buffers[%d]", rank, buffers[rank], other);
        distances[rank] = (int64_t)((uintptr_t)buffers[rank] - (uintptr_t)buffers[own_rank]);
    }
    return DG_OK;
}

dg_status moe_expect_peers(const moe_shape *shape, int32_t rank, int32_t first_expert, int32_t timeout_ms) {
    if (rank < 0 || rank >= shape->ranks)
        return FAIL(DG_INVALID, "rank = %d: must be from 0 to %" PRId64, rank, shape->ranks - 1);
    if (first_expert < 0)
        return FAIL(DG_INVALID, "first_expert = %d: must not be negative", first_expert);
    if (timeout_ms < 0)
        return FAIL(DG_INVALID, "timeout_ms = %d: must not be negative", timeout_ms);
    return DG_OK;
}

dg_status moe_expect_received(const moe_shape *shape, const dg_tensor *received) {
    if (!tensor_present(received))
        return DG_OK;
    TRY(tensor_expect("received", received, DTYPE_BIT(DG_INT32), 1));
    TRY(tensor_expect_extent("received", received, 0, shape->experts / shape->ranks, "E / R"));
    return tensor_expect_strides("received", received, 0, sizeof(int32_t));
}

void moe_add_buffer(plan_step *step, const moe_shape *shape, size_t call_offset) {
    step_add_constant(step, "RANKS", shape->ranks);
    step_add_constant(step, "EXPERTS", shape->experts);
    step_add_constant(step, "TOPK", shape->topk);
    step_add_constant(step, "HIDDEN", shape->hidden);
    step_bind_address(step, call_offset + offsetof(MoeCall, buffer), MOE_BUFFER, 0);
}
