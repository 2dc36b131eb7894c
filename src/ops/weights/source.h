/* A layer's tensors as a checkpoint has them, once the arguments of dg_pack_weights have been checked. */
#pragma once

#include "dgjit/weights.h"

#include <stdbool.h>

enum { PACK_MAX_EXPERTS = 65535 /* The grid's y. */, PACK_NAME_BYTES = 32 };

/* In bytes, from an element to the next along G, N and K, whichever order the layout has them in. */
typedef struct {
    int64_t expert, row, column;
} pack_strides;

typedef struct {
    int64_t all_rows, first_row, rows;
    dg_scale_block block; /* Those that share a scale. */
    pack_strides codes, scales, zero_points, tensor_scale;
} source_part;

typedef struct {
    const dg_pack_weights_args *args;
    int part_count;
    bool has_experts;
    int64_t experts;
    int32_t code_type, scale_type;
    int64_t codes_per_element; /* Along K. */
    int64_t all_k, first_k, k;
    int64_t groups; /* The scales of a row of 4-bit codes. */
    source_part parts[DG_MAX_WEIGHTS_PARTS];
    pack_strides group_index;
} weights_source;

/* Checks all but `output` and addresses. */
dg_status weights_read_source(const dg_pack_weights_args *args, weights_source *source);

/* What follows is for source.c and source_scales.c. */

static inline bool layout_is_transposed(int64_t layout) {
    return layout >= DG_LAYOUT_AWQ;
}

static inline bool is_4_bit(int64_t code_type) {
    return code_type == DG_E2M1X2 || code_type == DG_UINT4X2;
}

/* Such as "parts[1].scales". */
typedef struct {
    char text[PACK_NAME_BYTES];
} part_name;
part_name name_in_part(int part, const char *member);

/* The dimension of a part's tensors that runs along N, and the one along K. */
static inline int row_dim(const weights_source *source) {
    return source->has_experts + layout_is_transposed(source->args->layout);
}

static inline int column_dim(const weights_source *source) {
    return source->has_experts + !layout_is_transposed(source->args->layout);
}

/* Checks the type, and any leading G, of a tensor that has `ndim` dimensions after that. */
dg_status expect_per_expert(const weights_source *source, const char *name, const dg_tensor *tensor, uint32_t dtypes,
                            int ndim);
/* A dimension that the tensor lacks has the stride 0. */
pack_strides strides_in_layout(const weights_source *source, const dg_tensor *tensor);
/* `name` must be left out. `reason` follows "as". */
dg_status expect_absent(const char *name, const dg_tensor *tensor, const char *reason);

/* Finds each part's block, and checks its scales, zero points and tensor scale. */
dg_status read_source_scales(weights_source *source);
