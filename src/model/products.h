/* Which GEMMs serve a format of weights, as gemm_formats says, and how their calls are written. */
#pragma once

#include "model/schemes.h"
#include "ops/gemm/problem.h"

/* One way to multiply a layer's tokens, A, by its weights, B. */
typedef struct {
    const gemm_format *format;
    operand_format a, b;
    uint32_t kinds; /* A bit for each gemm_kind that takes it. */
    bool reordered;
} product;

enum { MAX_PRODUCTS = 64 };

typedef struct {
    product items[MAX_PRODUCTS];
    int count;
} product_list;

/* Adds each way in which engines run `weights` in a model whose activations have the dtype `plain_type`. Returns
 * whether there is one. */
bool products_add(product_list *list, const weight_scheme *weights, int64_t plain_type);

/* Whether dg_pack_weights can shard its weights at multiples of `share`. */
bool product_takes_cut(const product *of, cut_axis axis, int64_t share);
/* The operator for a dense, contiguous or masked call, or null if the product has none. */
const op_definition *product_operator(const product *of, gemm_kind kind);
/* Appends " key=value" for each of the operator's fields that describes an operand, or D as the dtype `out`. */
void product_append_keys(const product *of, const op_definition *op, int64_t out, text *line);
