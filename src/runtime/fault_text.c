#include "runtime/fault_text.h"

#include "base/arith.h"
#include "moe/params.h"

#include <string.h>

void moe_failure_describe(uint64_t bits, text *out) {
    static const char *const causes[] = {
        [RANK_ABSENT] = "did not start it within timeout_ms",
        [RANK_STALLED] = "started it, but did not finish within timeout_ms",
        [BLOCKS_STALLED] = "waited longer than timeout_ms for its own blocks, as if something else wrote its buffer",
        [SHAPES_DIFFER] = "has another dg_moe_shape, or another version of this library"};
    const MoeFailure failure = {bits};
    if (failure.is.kind == NO_FAILURE || failure.is.kind >= COUNT_OF(causes))
        text_printf(out, "the buffer was never zeroed, or its header was overwritten");
    else
        text_printf(out, "call %u of rank %d failed: rank %d %s. Every rank needs dg_moe_reset", failure.is.call,
                    failure.is.reporter, failure.is.culprit, causes[failure.is.kind]);
}

static double float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

void fault_describe(int kind, const Fault *fault, text *out) {
    const unsigned long long *values = fault->values;
    const unsigned row = (unsigned)(values[2] >> 32), column = (unsigned)values[2];
    if (kind == FAULT_KV_SLOT) {
        text_printf(out,
                    "dg_kv_store: indices[%llu] = %llu: must be below the cache's %llu slots, or negative. The token "
                    "was not stored",
                    values[2], values[0], values[1]);
    } else if (kind == FAULT_PAGE) {
        text_printf(out,
                    "dg_paged_mqa_logits: block_table[%u, %u] = %llu: must be below the cache's %llu pages, or "
                    "negative. The page was read as zeros",
                    row, column, values[0], values[1]);
    } else if (kind == FAULT_SCALE) {
        text_printf(out,
                    "dg_transform_scales: input[%u, %u] = %.9g, in group %llu: must be 0 or a positive power of two to "
                    "become UE8M0, unless rounding up is asked for. It became NaN",
                    row, column, float_of((uint32_t)values[0]), values[1]);
    } else if (kind == FAULT_GROUP_INDEX) {
        text_printf(out,
                    "dg_pack_weights: group_index[%u] = %lld, in matrix %u: must be from 0 to below the scales' %llu "
                    "groups. That matrix's scales became NaN",
                    column, (long long)values[0], row, values[1]);
    } else if (kind == FAULT_GROUP_SIZE) {
        text_printf(out,
                    "dg_pack_weights: group_index puts %llu columns in group %u, in matrix %u: must put %llu there. "
                    "That matrix's scales became NaN",
                    values[0], column, row, values[1]);
    } else if (kind == FAULT_ROUTE && column == 0) {
        text_printf(out,
                    "dg_moe_router: token_ids[%u] = %llu: must be below expert_table's %llu rows, or negative. The "
                    "token got no routed experts",
                    row, values[0], values[1]);
    } else if (kind == FAULT_ROUTE) {
        text_printf(out,
                    "dg_moe_router: expert_table[%u, %u] = %llu: must be below the %llu experts, or negative. The "
                    "slot got the id -1",
                    row, column - 1, values[0], values[1]);
    } else {
        text_printf(out, "dg_mega_moe: y is NaN on rank %llu, since ", values[2]);
        moe_failure_describe(values[0], out);
    }
}
