#include "ops/moe/layout.h"

#include "base/arith.h"
#include "base/error.h"
#include "base/sized_struct.h"
#include "ops/tensor.h"

#include <inttypes.h>
#include <string.h>
#include <xxhash.h>

_Static_assert((int)MOE_MAX_RANKS == DG_MOE_MAX_RANKS && (int)RANK_ABSENT == DG_MOE_RANK_ABSENT &&
                   (int)RANK_STALLED == DG_MOE_RANK_STALLED && (int)BLOCKS_STALLED == DG_MOE_BLOCKS_STALLED &&
                   (int)SHAPES_DIFFER == DG_MOE_SHAPES_DIFFER,
               "the templates number failures as the API does");

enum {
    PROTOCOL_VERSION = 1,       /* Grows when ranks of two library versions could no longer work together. */
    PADDING_FOR_AN_EXPERT = 191 /* Enough for any token tile. */
};

/* Keeps the count of tiles within 31 bits. */
#define MAX_BUFFER_BYTES (INT64_C(1) << 38)

/* Appends a region to the buffer, and returns its offset. After an overflow, `bytes` stays at INT64_MAX. */
static long long reserve(long long *bytes, int64_t rows, int64_t row_bytes) {
    const long long start = *bytes;
    long long size = 0;
    if (__builtin_mul_overflow(rows, row_bytes, &size) || __builtin_add_overflow(start, size, bytes) ||
        *bytes > INT64_MAX - DG_MOE_BUFFER_ALIGNMENT)
        *bytes = INT64_MAX;
    else
        *bytes = round_up(*bytes, DG_MOE_BUFFER_ALIGNMENT);
    return start;
}

static MoeLayout lay_out_exchange(const moe_shape *shape) {
    const int64_t tokens = shape->max_tokens, pool = shape->ranks * tokens;
    MoeLayout layout = {.pool_tokens = (int)pool, .max_tokens = (int)tokens};
    long long *end = &layout.end;
    reserve(end, 1, sizeof(MoeHeader));
    layout.x = reserve(end, tokens, 2 * shape->hidden);
    layout.topk_idx = reserve(end, tokens * shape->topk, sizeof(int64_t));
    layout.topk_weights = reserve(end, tokens * shape->topk, sizeof(float));
    layout.l1_acts = reserve(end, pool, 2 * shape->hidden);
    layout.pool_idx = reserve(end, pool * shape->topk, sizeof(int32_t));
    layout.pool_weights = reserve(end, pool * shape->topk, sizeof(float));
    layout.expert_map = reserve(end, shape->experts, sizeof(int32_t));
    return layout;
}

MoeLayout moe_lay_out(const moe_shape *shape) {
    if (shape->token_type != DG_NONE)
        return lay_out_exchange(shape);
    const int64_t tokens = shape->max_tokens, pairs = tokens * shape->topk;
    const int64_t pool = round_up(shape->ranks * pairs + PADDING_FOR_AN_EXPERT * (shape->experts / shape->ranks),
                                  DG_MOE_TOKEN_ALIGNMENT);
    const int64_t x_scale_bytes = MOE_SCALE_BLOCKS(shape->hidden) * 4,
                  h_scale_bytes = MOE_SCALE_BLOCKS(shape->inter) * 4;
    MoeLayout layout = {.pool_tokens = (int)pool, .max_tokens = (int)tokens};
    long long *end = &layout.end;
    reserve(end, 1, sizeof(MoeHeader));
    layout.sent = reserve(end, shape->experts, sizeof(int));
    /* Spare rows follow the sources, since an epilogue reads up to a tile's height past the last. */
    layout.sources = reserve(end, pool + DG_MOE_TOKEN_ALIGNMENT, sizeof(PoolRow));
    layout.tiles = reserve(end, pool / MOE_BLOCK_ROWS, sizeof(RowTile));
    layout.counts = reserve(end, pool / MOE_BLOCK_ROWS, sizeof(BlockCounts));
    layout.x = reserve(end, tokens, shape->hidden);
    layout.x_sf = reserve(end, tokens, x_scale_bytes);
    layout.topk_idx = reserve(end, pairs, sizeof(int64_t));
    layout.topk_weights = reserve(end, pairs, sizeof(float));
    layout.l1_acts = reserve(end, pool, moe_pool_row_bytes(shape->hidden));
    layout.l1_acts_sf = reserve(end, pool, x_scale_bytes);
    layout.l2_acts = reserve(end, pool, moe_pool_row_bytes(shape->inter));
    layout.l2_acts_sf = reserve(end, pool, h_scale_bytes);
    layout.slots = reserve(end, pairs, 2 * shape->hidden);
    return layout;
}

uint32_t moe_fingerprint(const moe_shape *shape) {
    return (uint32_t)XXH3_64bits_withSeed(shape, sizeof *shape, PROTOCOL_VERSION);
}

static dg_status check_shape(const moe_shape *shape, const char *prefix, const char *inter_name) {
    const bool is_fused = shape->token_type == DG_NONE;
    const struct {
        const char *name;
        int64_t value, unit, max;
    } members[] = {
        {"ranks", shape->ranks, 1, MOE_MAX_RANKS},
        {"experts", shape->experts, 1, MOE_MAX_EXPERTS},
        {"max_tokens", shape->max_tokens, 1, MOE_MAX_TOKENS},
        {"topk", shape->topk, 1, MOE_MAX_TOPK},
        {"hidden", shape->hidden, is_fused ? MOE_HIDDEN_MULTIPLE : MOE_16_BIT_HIDDEN_MULTIPLE, MOE_MAX_WIDTH},
        {inter_name, shape->inter, MOE_INTER_MULTIPLE, MOE_MAX_WIDTH}};
    for (int i = 0; i < COUNT_OF(members) - !is_fused; i++) {
        if (members[i].value < members[i].unit || members[i].value > members[i].max)
            return FAIL(size_refusal(members[i].value), "%s%s = %" PRId64 ": must be from %" PRId64 " to %" PRId64,
                        prefix, members[i].name, members[i].value, members[i].unit, members[i].max);
        if (members[i].value % members[i].unit != 0)
            return FAIL(DG_UNSUPPORTED, "%s%s = %" PRId64 ": must be a multiple of %" PRId64, prefix, members[i].name,
                        members[i].value, members[i].unit);
    }
    if (shape->experts % shape->ranks != 0)
        return FAIL(DG_UNSUPPORTED, "%sexperts = %" PRId64 ": must be a multiple of the %" PRId64 " ranks", prefix,
                    shape->experts, shape->ranks);
    const long long bytes = moe_lay_out(shape).end;
    if (bytes > MAX_BUFFER_BYTES)
        return FAIL(DG_UNSUPPORTED, "%smax_tokens = %" PRId64 ": the buffer would have %lld bytes, and may have 2^38",
                    prefix, shape->max_tokens, bytes);
    return DG_OK;
}

dg_status moe_shape_check(const moe_shape *shape) {
    return check_shape(shape, "", "inter");
}

dg_status moe_shape_read(const dg_moe_shape *given, moe_shape *shape) {
    if (given == NULL)
        return FAIL(DG_INVALID, "shape is null");
    const bool mx = given->weight_type == DG_E2M1X2 || given->weight_type == DG_E2M1X2_PACKED;
    const bool is_16_bit = given->weight_type == DG_BF16 || given->weight_type == DG_FP16;
    if (!mx && !is_16_bit && given->weight_type != DG_E4M3)
        return FAIL(dtype_bytes(given->weight_type) > 0 ? DG_UNSUPPORTED : DG_INVALID,
                    "shape.weight_type = %d: must be DG_E4M3 or DG_E2M1X2, or the tokens' DG_BF16 or DG_FP16",
                    given->weight_type);
    TRY(sized_struct_expect_reserved("shape", given->reserved));
    *shape = (moe_shape){given->ranks,
                         given->experts,
                         given->max_tokens,
                         given->topk,
                         given->hidden,
                         is_16_bit ? 0 : given->intermediate,
                         mx,
                         is_16_bit ? given->weight_type : DG_NONE};
    return check_shape(shape, "shape.", "intermediate");
}

dg_moe_shape moe_shape_for_api(const moe_shape *shape) {
    return (dg_moe_shape){.ranks = (int32_t)shape->ranks,
                          .experts = (int32_t)shape->experts,
                          .max_tokens = (int32_t)shape->max_tokens,
                          .topk = (int32_t)shape->topk,
                          .hidden = (int32_t)shape->hidden,
                          .intermediate = (int32_t)shape->inter,
                          .weight_type = shape->token_type ? (int32_t)shape->token_type
                                         : shape->mx       ? DG_E2M1X2
                                                           : DG_E4M3};
}

int64_t moe_default_max_tokens(int64_t tokens) {
    return min64(round_up(max64(tokens, 1), DG_MOE_TOKEN_ALIGNMENT), MOE_MAX_TOKENS);
}

dg_status moe_expect_tokens(const char *name, int64_t tokens, const moe_shape *shape) {
    if (tokens < 0 || tokens > shape->max_tokens)
        return FAIL(DG_INVALID, "%s = %" PRId64 ": must be from 0 to max_tokens = %" PRId64, name, tokens,
                    shape->max_tokens);
    return DG_OK;
}

dg_status moe_expect_buffer(const char *name, const void *buffer) {
    if (buffer == NULL)
        return FAIL(DG_INVALID, "%s is null", name);
    if ((uintptr_t)buffer % DG_MOE_BUFFER_ALIGNMENT != 0)
        return FAIL(DG_INVALID, "%s = %p: must be aligned to %d bytes", name, buffer, DG_MOE_BUFFER_ALIGNMENT);
    return DG_OK;
}

static dg_moe_view by_rows(long long offset, int32_t dtype, int64_t rows, int64_t columns) {
    return (dg_moe_view){(uint64_t)offset, dtype, .shape = {rows, columns}, .stride = {columns, 1}};
}

static dg_moe_view pool_values(long long offset, int64_t pool, int64_t channels) {
    return (dg_moe_view){(uint64_t)offset, DG_E4M3, .shape = {pool, channels},
                         .stride = {moe_pool_row_bytes(channels), 1}};
}

static dg_moe_view pool_scales(long long offset, int64_t pool, int64_t channels) {
    return (dg_moe_view){(uint64_t)offset, DG_FP32, .shape = {pool, MOE_SCALE_BLOCKS(channels)}, .stride = {1, pool}};
}

static dg_moe_layout views_of(const moe_shape *shape) {
    const MoeLayout at = moe_lay_out(shape);
    const int64_t tokens = shape->max_tokens, pool = at.pool_tokens;
    const int32_t type = shape->token_type ? (int32_t)shape->token_type : DG_E4M3;
    dg_moe_layout views = {.bytes = (uint64_t)at.end,
                           .pool_tokens = pool,
                           .x = by_rows(at.x, type, tokens, shape->hidden),
                           .topk_idx = by_rows(at.topk_idx, DG_INT64, tokens, shape->topk),
                           .topk_weights = by_rows(at.topk_weights, DG_FP32, tokens, shape->topk)};
    if (shape->token_type != DG_NONE) {
        views.l1_acts = by_rows(at.l1_acts, type, pool, shape->hidden);
        views.pool_idx = by_rows(at.pool_idx, DG_INT32, pool, shape->topk);
        views.pool_weights = by_rows(at.pool_weights, DG_FP32, pool, shape->topk);
        views.expert_map = by_rows(at.expert_map, DG_INT32, 1, shape->experts);
    } else {
        views.x_sf = by_rows(at.x_sf, shape->mx ? DG_UE8M0X4 : DG_FP32, tokens, MOE_SCALE_BLOCKS(shape->hidden));
        views.l1_acts = pool_values(at.l1_acts, pool, shape->hidden);
        views.l1_acts_sf = pool_scales(at.l1_acts_sf, pool, shape->hidden);
        views.l2_acts = pool_values(at.l2_acts, pool, shape->inter);
        views.l2_acts_sf = pool_scales(at.l2_acts_sf, pool, shape->inter);
    }
    return views;
}

static dg_status describe_layout(const dg_moe_shape *given, dg_moe_layout *layout) {
    static const struct_format format = {"layout", SIZE_THROUGH(dg_moe_layout, l2_acts_sf), sizeof(dg_moe_layout), 0};
    moe_shape shape;
    dg_moe_layout views;
    TRY(moe_shape_read(given, &shape));
    TRY(sized_struct_read(&format, layout, &views));
    views = views_of(&shape);
    views.size = layout->size;
    memcpy(layout, &views, (size_t)min64(views.size, sizeof views));
    return DG_OK;
}

dg_status dg_moe_buffer_layout(const dg_moe_shape *shape, dg_moe_layout *layout) {
    const dg_status status = describe_layout(shape, layout);
    return status == DG_OK ? DG_OK : FAIL(status, "%s: %s", __func__, error_text());
}
