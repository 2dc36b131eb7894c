/* Collects a model's calls. After a failure nothing more is added, so callers look at `status` once. */
#pragma once

#include "model/config.h"
#include "model/model.h"
#include "model/products.h"
#include "model/weights.h"

#include <inttypes.h>

typedef struct {
    const json_file *file;
    const model_config *model;
    model_weights *weights;
    model_options options;
    const device_info *device;
    manifest *list;
    int first_call; /* Earlier ones are not the model's. */
    text *skipped;
    int layer_index; /* Or NO_LAYER. */
    layer_config layer;
    const char *part;   /* What the next calls belong to. */
    const char *parent; /* Its name in checkpoints, as in module_name. */
    bool part_noted;
    scheme_set schemes;    /* Of the module in use. */
    product_list products; /* For those. */
    /* What the module's GEMMs may also do, which engines may as well do apart. */
    bool biased;
    const char *activation;                     /* The name of the GEMMs' own, or null. */
    bool uses_block_scales, uses_mxfp4;         /* Anywhere so far. */
    bool packs_rows, packs_panels, packs_order; /* Likewise: what dg_pack_weights may make. */
    dg_status status;
} model_calls;

/* The spellings of a layer's parts in checkpoints. */
#define ATTENTION_NAMES "self_attn|attn|attention|self_attention|mixer"
#define MLP_NAMES "mlp|ffn|feed_forward|block_sparse_moe|moe|mixer"

// NOLINTBEGIN(bugprone-macro-parentheses): `each` is a name
#define FOR_EACH_PRODUCT(each, calls)                                                                                  \
    for (const product *each = (calls)->products.items; each < (calls)->products.items + (calls)->products.count;      \
         each++)
// NOLINTEND(bugprone-macro-parentheses)

/* Starts a part of a layer, with unquantized weights in use. `parent` is needed only for calls_use. */
void calls_begin(model_calls *calls, const char *part, const char *parent);
/* Uses the weights of the part's module `leaf`, as for model_weights_of, and notes those that no operator takes. */
void calls_use(model_calls *calls, module_class kind, const char *leaf);
/* Also uses those weights as they are once fused, or sharded among several `ranks`, at multiples of `share`. Notes and
 * drops those that no shard can hold. */
void calls_cut(model_calls *calls, cut_axis axis, int64_t share, int64_t ranks);
/* Notes the part, unless that was done. */
__attribute__((format(printf, 2, 3))) void calls_skip(model_calls *calls, const char *format, ...);

/* Adds "OP key=value ..." with its row count anywhere from 1 to `max_rows`, or notes why the operator refuses it. */
__attribute__((format(printf, 3, 4))) void calls_add_rows(model_calls *calls, int64_t max_rows, const char *format,
                                                          ...);
/* The same with a row for each token. */
#define calls_add(calls, ...) calls_add_rows(calls, (calls)->options.max_tokens, __VA_ARGS__)
/* As calls_add, but it notes nothing, and returns whether the operator takes the call. */
__attribute__((format(printf, 2, 3))) bool calls_try(model_calls *calls, const char *format, ...);
/* As calls_add_rows, for an operator that quantizes activations, with each kind of scale that the layer's GEMMs take.
 */
__attribute__((format(printf, 3, 4))) void calls_add_quantizer(model_calls *calls, int64_t max_rows, const char *format,
                                                               ...);
/* The same for a GEMM operator with keys such as "n=8 k=128", to which the product's are added. D has the dtype `out`,
 * or if that is DG_NONE the model's. */
__attribute__((format(printf, 6, 7))) void calls_add_product(model_calls *calls, const product *of,
                                                             const op_definition *op, int64_t out, int64_t max_rows,
                                                             const char *format, ...);
/* The same for each of the layer's products, as a dense, contiguous or masked call. */
__attribute__((format(printf, 5, 6))) void calls_add_gemm(model_calls *calls, gemm_kind kind, int64_t out,
                                                          int64_t max_rows, const char *format, ...);

typedef struct {
    char text[64];
} real_key;

/* " name=value", or "" for the operator's default. */
real_key key_unless(const char *name, double value, double usual);
/* How a call names the type of the model's activations: "bf16" or "fp16", as its GEMM format is named. */
const char *calls_plain_type(const model_calls *calls);
/* Of unquantized weights. */
product calls_plain_product(const model_calls *calls);

/* What an engine may do to a layer's MXFP4 weights as it loads them. */
void calls_add_packer(model_calls *calls, int64_t groups, int64_t n, int64_t k);
/* A norm of rows of K values, with a 16-bit result and no residual, if the model's norms are RMSNorm. */
void calls_add_norm(model_calls *calls, int64_t max_rows, int64_t k);
/* A linear layer with weights of N x K on this rank: in one call, and as a GEMM after a norm and a quantizer. */
void calls_add_linear(model_calls *calls, int64_t n, int64_t k);
/* calls_use, then calls_add_linear. */
void calls_add_module(model_calls *calls, const char *leaf, int64_t n, int64_t k);
/* The same for a module whose K is split by --tp. */
void calls_add_row_parallel(model_calls *calls, const char *leaf, int64_t n, int64_t k);
/* An unquantized one whose result stays in FP32. */
void calls_add_fp32_linear(model_calls *calls, int64_t n, int64_t k);

/* A rank's share of `size` among `ranks`, whose number comes from `option`. An uneven share is the failure. */
int64_t calls_split(model_calls *calls, model_size size, int64_t ranks, const char *option);
int64_t calls_split_by_tp(model_calls *calls, model_size size);
/* The same, but where there are more ranks than heads, several hold each. */
int64_t calls_split_or_replicate(model_calls *calls, model_size heads);

/* Each is defined in the file of its name. */
void add_attention(model_calls *calls);
void add_recurrent(model_calls *calls);
void add_mlp(model_calls *calls);
