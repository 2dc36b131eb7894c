/* The operator pack_weights. One call of it packs one part, as a call has too few addresses for all of them. */
#pragma once

#include "ops/operator.h"
#include "ops/weights/packing.h"

enum { PACK_CODES, PACK_SCALES, PACK_ZERO_POINTS, PACK_TENSOR_SCALE, PACK_GROUP_INDEX, PACK_OUTPUT };

typedef struct {
    /* The fields. Sizes are those of the shard, and the block is the checkpoint's. */
    int64_t rows, k, first_k, experts, layout, code_type, scale_type, block_rows, block_k;
    int64_t has_zero_points, is_indexed, activations;

    dg_weights_format format;
    dg_scale_block block; /* As the fields, but never left to a default. */
    int64_t flags, has_tensor_scale, first_row, first_packed_row, is_last, lead, is_ragged, groups;
    int64_t code_bytes, output_stride;
    pack_strides codes, scales, zero_points, tensor_scale, group_index;
} pack_problem;

_Static_assert(sizeof(pack_problem) <= sizeof(op_problem), "a problem fits");

extern const op_definition pack_weights_op;
/* It checks all parts and describes the first, which needs every kernel that the others do. */
extern const op_function pack_weights_function;

/* Checks all arguments. */
dg_status pack_read_call(const dg_pack_weights_args *args, bool check_addresses, weights_source *source,
                         weights_packing *packing);

/* The arguments of pack_part_function, which describes any part of a call that has been read. */
typedef struct {
    uint32_t size, flags;
    const weights_source *source;
    const weights_packing *packing;
    int part;
} pack_part_args;
extern const op_function pack_part_function;

pack_problem pack_problem_of(const weights_source *source, const weights_packing *packing, int part);
/* The arguments that a problem's fields stand for: one part with no gaps, and neither addresses nor `output`. */
void pack_example(const pack_problem *pack, dg_pack_weights_args *args);

void pack_plan(const op_problem *any, const device_info *device, const op_config *config, op_plan *plan);
