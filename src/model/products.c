#include "model/products.h"

#include "ops/tensor.h"

static const scale_option no_scales = {.kinds = UINT32_MAX};

static const scale_option *option_for(const scale_option *options, const operand_format *weights) {
    if (weights->scale_type == DG_NONE)
        return options->types ? NULL : &no_scales;
    return scale_option_for(options, weights);
}

static int lowest_type(uint32_t types) {
    return types ? __builtin_ctz(types) : DG_NONE;
}

static uint32_t kind_of_tokens(const scale_option *tokens) {
    return !tokens->types                  ? TOKENS_PLAIN
           : tokens->block == SCALE_ROW    ? TOKENS_BY_ROW
           : tokens->block == SCALE_TENSOR ? TOKENS_BY_TENSOR
                                           : TOKENS_IN_BLOCKS;
}

/* Engines give tokens fine scales only for weights that have them, and for the same K. */
static bool engines_pair(const product *of) {
    if (of->format->math != MATH_FP8_GROUPS)
        return true;
    const bool same_k = block_k(of->a.scale_block) == block_k(of->b.scale_block);
    return has_fine_scales(&of->b) &&
           (scaled_in_epilogue(&of->a) || (same_k && (of->b.scale_type == DG_FP32 || of->a.scale_type != DG_FP32)));
}

static void add_with_tokens(product_list *list, product base, const scale_option *tokens, uint32_t wanted) {
    base.a.scale_type = lowest_type(tokens->types);
    base.a.scale_block = tokens->block;
    base.kinds &= tokens->kinds;
    if (list->count < MAX_PRODUCTS && kind_of_tokens(tokens) & wanted && engines_pair(&base))
        list->items[list->count++] = base;
}

static void add_for_format(product_list *list, const weight_scheme *scheme, const operand_format *weights,
                           int64_t plain_type) {
    for (const gemm_format *format = gemm_formats; format->name; format++) {
        const scale_option *option = option_for(format->b_scales, weights);
        const bool quantizes_tokens = format->a_scales->types != 0;
        if (!(format->b_types & DTYPE_BIT(weights->type)) || !option ||
            (weights->has_zero_point && !option->takes_zero_points) ||
            !(quantizes_tokens || format->a_types & DTYPE_BIT(plain_type)))
            continue;
        const product base = {format,
                              {quantizes_tokens ? lowest_type(format->a_types) : plain_type},
                              *weights,
                              format->kinds & option->kinds,
                              scheme->reordered && format->in_panels};
        if (!quantizes_tokens)
            add_with_tokens(list, base, &no_scales, scheme->tokens);
        for (const scale_option *tokens = format->a_scales; tokens->types; tokens++)
            add_with_tokens(list, base, tokens, scheme->tokens);
    }
}

bool products_add(product_list *list, const weight_scheme *weights, int64_t plain_type) {
    const int before = list->count;
    /* As it loads them, an engine may repack FP4 codes and MXFP8's scales. INT4's scales mostly have the model's type.
     */
    operand_format loaded = weights->stored;
    if (loaded.type == DG_E2M1X2)
        loaded.type = DG_E2M1X2_PACKED;
    if (loaded.type == DG_E4M3 && loaded.scale_type == DG_UE8M0)
        loaded.scale_type = DG_UE8M0X4;
    if (loaded.type == DG_UINT4X2)
        loaded.scale_type = plain_type;
    add_for_format(list, weights, &loaded, plain_type);
    if (!same_format(&loaded, &weights->stored) && (loaded.type != DG_UINT4X2 || weights->scales_may_be_fp16))
        add_for_format(list, weights, &weights->stored, plain_type);
    return list->count > before;
}

bool product_takes_cut(const product *of, cut_axis axis, int64_t share) {
    const bool cuts_groups = scaled_in_loop(&of->b) && (axis == CUT_ALONG_K || block_rows(of->b.scale_block) > 1);
    return !cuts_groups || of->format->in_panels || share % block_k(SCALE_1X32) == 0;
}

const op_definition *product_operator(const product *of, gemm_kind kind) {
    if (!(of->kinds >> kind & 1))
        return NULL;
    return kind == GEMM_DENSE ? of->format->dense : kind == GEMM_MASKED ? of->format->masked : of->format->contiguous;
}

void product_append_keys(const product *of, const op_definition *op, int64_t out, text *line) {
    op_problem wanted = {0};
    *(gemm_problem *)&wanted = (gemm_problem){.a_format = of->a,
                                              .b_format = of->b,
                                              .reordered = of->reordered,
                                              .weights = gemm_weights_value(&of->b),
                                              .a_scales = gemm_a_scales_value(&of->a, &of->b),
                                              .out = out};
    for (const op_field *field = op->fields; field->name; field++) {
        const int64_t value = *field_integer(&wanted, field);
        if (field->kind == FIELD_FLAG && value)
            text_printf(line, " %s=1", field->name);
        for (const field_choice *choice = field->choices; value != 0 && choice && choice->name; choice++)
            if (choice->value == value)
                text_printf(line, " %s=%s", field->name, choice->name);
    }
}
