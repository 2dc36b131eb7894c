/* The shape of a symmetric buffer, its rules and its layout. */
#pragma once

#include "dgjit/moe.h"
#include "moe/params.h"
#include "ops/operator.h"

enum { MOE_MAX_EXPERTS = MOE_ROUTE_THREADS, MOE_MAX_TOPK = 32, MOE_MAX_TOKENS = 1 << 20, MOE_MAX_WIDTH = 1 << 16 };

/* A token is whole groups of MXFP4. Up rows start at a multiple of 8, the fewest that wgmma lets have their own scale.
 */
enum { MOE_HIDDEN_MULTIPLE = 32, MOE_INTER_MULTIPLE = 8, MOE_16_BIT_HIDDEN_MULTIPLE = 8 };

/* From one row of the pool to the next. */
static inline int64_t moe_pool_row_bytes(int64_t channels) {
    return 128 * MOE_SCALE_BLOCKS(channels);
}

/* dg_moe_shape, as a problem holds it. */
typedef struct {
    int64_t ranks, experts, max_tokens, topk, hidden, inter;
    int64_t mx;         /* MXFP4 weights, and so a UE8M0 scale for each 32 values of a token. */
    int64_t token_type; /* DG_NONE: E4M3, for dg_mega_moe. Otherwise 16 bits, for dg_moe_dispatch, and `inter` is 0. */
} moe_shape;

/* Both name the member that breaks a rule: as the struct does, and as a call's text does. */
dg_status moe_shape_read(const dg_moe_shape *given, moe_shape *shape);
dg_status moe_shape_check(const moe_shape *shape);
dg_moe_shape moe_shape_for_api(const moe_shape *shape);

/* These take a shape that has passed. */
MoeLayout moe_lay_out(const moe_shape *shape);
uint32_t moe_fingerprint(const moe_shape *shape);

/* For a call's text that gives no max_tokens. */
int64_t moe_default_max_tokens(int64_t tokens);
dg_status moe_expect_tokens(const char *name, int64_t tokens, const moe_shape *shape);
dg_status moe_expect_buffer(const char *name, const void *buffer);
