/* The formats of weights, as each quantization tool describes one. */
#pragma once

#include "model/fields.h"
#include "ops/gemm/formats.h"

/* How the tokens that multiply the weights may come: in 16 bits, or as E4M3 with such scales. */
enum { TOKENS_PLAIN = 1, TOKENS_IN_BLOCKS = 2, TOKENS_BY_ROW = 4, TOKENS_BY_TENSOR = 8 };

enum { SCHEME_NAME_BYTES = 112 };

/* Whether an operator takes it is for products.h to say. */
typedef struct {
    operand_format stored; /* Its type is DG_NONE if it cannot describe the weights. INT4's scales are FP16 here. */
    uint32_t tokens;
    bool scales_may_be_fp16;      /* INT4's, as well as of the model's type. */
    bool reordered;               /* Packed, 4-bit weights hold an order of K. */
    char name[SCHEME_NAME_BYTES]; /* Follows "weights are". */
} weight_scheme;

/* As checkpoints store them. */
extern const operand_format fp8_block_weights, mxfp4_weights;

bool same_format(const operand_format *one, const operand_format *other);
bool same_scheme(const weight_scheme *one, const weight_scheme *other);

weight_scheme plain_scheme(int64_t plain_type);
/* For a "quant_method" or a "quant_algo" of ModelOpt, with the fields beside it. */
weight_scheme scheme_of_method(field_reader *reader, const char *method);
/* For one of the "config_groups" of compressed-tensors. `plain` if it leaves the weights alone. */
weight_scheme scheme_of_group(field_reader *group, const weight_scheme *plain);
/* For an "expert_dtype". */
weight_scheme scheme_of_expert_type(const char *type);

typedef enum { CUT_ALONG_N, CUT_ALONG_K } cut_axis;
/* What dg_pack_weights makes of weights that are sharded or fused at multiples of `share`. */
weight_scheme scheme_after_cut(const weight_scheme *scheme, cut_axis axis, int64_t share);
