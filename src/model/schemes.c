#include "model/schemes.h"

#include "base/arith.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

const operand_format fp8_block_weights = {DG_E4M3, DG_FP32, SCALE_128X128};
const operand_format mxfp4_weights = {DG_E2M1X2, DG_UE8M0, SCALE_1X32};

enum { WHOLE_ROW = -1 /* As a group's size. */, USUAL_GROUP = 128, LEAST_GROUP = 32 };

bool same_format(const operand_format *one, const operand_format *other) {
    return memcmp(one, other, sizeof *one) == 0;
}

bool same_scheme(const weight_scheme *one, const weight_scheme *other) {
    return same_format(&one->stored, &other->stored) && one->tokens == other->tokens &&
           one->scales_may_be_fp16 == other->scales_may_be_fp16 && one->reordered == other->reordered &&
           strcmp(one->name, other->name) == 0;
}

__attribute__((format(printf, 3, 4))) static weight_scheme named(operand_format stored, uint32_t tokens,
                                                                 const char *format, ...) {
    weight_scheme scheme = {stored, tokens};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(scheme.name, sizeof scheme.name, format, arguments);
    va_end(arguments);
    return scheme;
}

#define UNKNOWN(...) named((operand_format){DG_NONE}, 0, __VA_ARGS__)

weight_scheme plain_scheme(int64_t plain_type) {
    return named((operand_format){plain_type}, TOKENS_PLAIN, "%s", plain_type == DG_FP16 ? "FP16" : "BF16");
}

static weight_scheme fp8_in_blocks(int64_t rows, int64_t columns, uint32_t tokens) {
    const operand_format stored = {DG_E4M3, DG_FP32, SCALE_BLOCK(rows, columns)};
    return named(rows < WHOLE && columns < WHOLE ? stored : (operand_format){DG_NONE},
                 tokens == TOKENS_PLAIN ? TOKENS_PLAIN : TOKENS_IN_BLOCKS, "FP8 in blocks of %" PRId64 "x%" PRId64,
                 rows, columns);
}

static weight_scheme fp8_in_listed_blocks(field_reader *reader, const cJSON *block, uint32_t tokens) {
    if (cJSON_GetArraySize(block) != 2)
        return UNKNOWN("FP8 in blocks that do not have two sizes");
    const int64_t rows = fields_item_size(reader, block, block->child);
    return fp8_in_blocks(rows, fields_item_size(reader, block, block->child->next), tokens);
}

static weight_scheme fp8_along_k(int64_t scale_block, uint32_t tokens) {
    return named((operand_format){DG_E4M3, DG_FP32, scale_block}, tokens, "FP8 with a scale for each %s",
                 scale_block == SCALE_ROW ? "channel" : "tensor");
}

static weight_scheme mxfp8(uint32_t tokens) {
    return named((operand_format){DG_E4M3, DG_UE8M0, SCALE_1X32},
                 tokens == TOKENS_PLAIN ? TOKENS_PLAIN : TOKENS_IN_BLOCKS, "MXFP8");
}

/* Hopper multiplies no FP4 tokens. Unless a checkpoint asks for FP8 ones, engines differ on whether they quantize. */
static weight_scheme fp4_in_groups(int64_t group, bool wants_fp8_tokens) {
    if (group == block_k(SCALE_1X32))
        return named(mxfp4_weights, TOKENS_IN_BLOCKS | (wants_fp8_tokens ? 0 : TOKENS_PLAIN), "MXFP4");
    if (group != block_k(SCALE_1X16))
        return UNKNOWN("FP4 in groups of %" PRId64, group);
    return named((operand_format){DG_E2M1X2, DG_E4M3, SCALE_1X16}, wants_fp8_tokens ? TOKENS_BY_ROW : TOKENS_PLAIN,
                 "NVFP4%s", wants_fp8_tokens ? " for FP8 activations" : "");
}

static weight_scheme integers(int64_t bits, int64_t group, bool has_zero_point, uint32_t tokens) {
    if (bits != 4)
        return UNKNOWN("INT%" PRId64, bits);
    const char *use = tokens == TOKENS_PLAIN ? "" : " for FP8 activations";
    /* Packing repeats the scales of longer groups. */
    const int64_t packed_group = group == WHOLE_ROW ? USUAL_GROUP : common_power_of_two(group, USUAL_GROUP);
    const operand_format stored = {DG_UINT4X2, DG_FP16, SCALE_BLOCK(1, packed_group), has_zero_point};
    if (group == WHOLE_ROW)
        return named(stored, tokens, "INT4 with a scale for each channel%s", use);
    return named(group > 0 ? stored : (operand_format){DG_NONE}, tokens, "INT4 in groups of %" PRId64 "%s%s", group,
                 has_zero_point && *use ? " with zero points" : "", use);
}

/* Where scales are made while a model runs, engines make one for each token or one for all. */
static uint32_t fp8_tokens(bool dynamic) {
    return TOKENS_BY_TENSOR | (dynamic ? TOKENS_BY_ROW : 0);
}

static weight_scheme read_fp8(field_reader *reader) {
    const char *element = fields_string(reader, KEYS("fmt"));
    const uint32_t tokens = fp8_tokens(!is(fields_string(reader, KEYS("activation_scheme")), "static"));
    const cJSON *block = fields_list(reader, KEYS("weight_block_size"));
    if (*element && !strcasestr(element, "e4m3"))
        return UNKNOWN("FP8 as %.32s", element);
    return block ? fp8_in_listed_blocks(reader, block, tokens) : fp8_along_k(SCALE_TENSOR, tokens);
}

/* Of Mistral's params.json. */
static weight_scheme read_mistral_fp8(field_reader *reader) {
    const char *weights = fields_string(reader, KEYS("qscheme_weight"));
    const uint32_t tokens = fp8_tokens(is(fields_string(reader, KEYS("qscheme_act")), "no_scales"));
    if (!*weights || is(weights, "tensor"))
        return fp8_along_k(SCALE_TENSOR, tokens);
    if (!is(weights, "block"))
        return UNKNOWN("FP8 with the scheme '%.32s'", weights);
    const int64_t rows = fields_required_size(reader, KEYS("block_size_out")).value;
    return fp8_in_blocks(rows, fields_required_size(reader, KEYS("block_size_in")).value, tokens);
}

static weight_scheme read_awq_or_gptq(field_reader *reader, bool is_awq) {
    const int64_t bits = fields_signed(reader, KEYS("bits", "w_bit"), 4);
    const int64_t group = fields_signed(reader, KEYS("group_size", "q_group_size"), USUAL_GROUP);
    const bool symmetric = fields_flag(reader, KEYS("sym"), !is_awq);
    weight_scheme scheme = integers(bits, group, fields_flag(reader, KEYS("zero_point"), !symmetric), TOKENS_PLAIN);
    scheme.scales_may_be_fp16 = true;
    /* Static groups are fixed before the columns are ordered. */
    scheme.reordered = fields_flag(reader, KEYS("desc_act"), false) &&
                       !fields_flag(reader, KEYS("static_groups"), false) && group != WHOLE_ROW;
    return scheme;
}

weight_scheme scheme_of_method(field_reader *reader, const char *method) {
    if (is(method, "fp8"))
        return read_fp8(reader);
    if (is(method, "fp8_e4m3"))
        return read_mistral_fp8(reader);
    if (is(method, "fbgemm_fp8") || is(method, "fp8_per_channel_per_token"))
        return fp8_along_k(SCALE_ROW, TOKENS_BY_ROW);
    if (is(method, "fp8_pb_wo") || is(method, "w4afp8"))
        return fp8_in_blocks(block_rows(SCALE_128X128), block_k(SCALE_128X128), TOKENS_IN_BLOCKS);
    if (is(method, "w8a16_fp8"))
        return fp8_along_k(SCALE_TENSOR, TOKENS_PLAIN);
    if (is(method, "mxfp8"))
        return mxfp8(TOKENS_IN_BLOCKS);
    if (is(method, "mxfp4") || is(method, "w4a8_mxfp4_fp8"))
        return fp4_in_groups(fields_signed(reader, KEYS("group_size"), block_k(SCALE_1X32)), !is(method, "mxfp4"));
    if (is(method, "nvfp4") || is(method, "w4a16_nvfp4") || is(method, "nvfp4_awq"))
        return fp4_in_groups(fields_signed(reader, KEYS("group_size"), block_k(SCALE_1X16)), false);
    if (is(method, "awq") || is(method, "awq_marlin") || is(method, "gptq") || is(method, "gptq_marlin"))
        return read_awq_or_gptq(reader, strcasestr(method, "awq") != NULL);
    if (is(method, "w4a16_awq") || is(method, "w4a8_awq"))
        return integers(4, fields_signed(reader, KEYS("group_size"), USUAL_GROUP),
                        fields_flag(reader, KEYS("has_zero_point"), false),
                        is(method, "w4a8_awq") ? TOKENS_BY_TENSOR : TOKENS_PLAIN);
    return UNKNOWN("quantized by '%.64s'", method);
}

/* The arguments of compressed-tensors, for weights or for activations. */
typedef struct {
    int64_t bits; /* 0 if they are not quantized. */
    int64_t group;
    bool floating, symmetric, dynamic, reordered;
    const char *strategy;
    const cJSON *block;
} quantization_args;

static quantization_args read_args(field_reader *group, const char *key) {
    const cJSON *object = fields_find(group, KEYS(key));
    field_reader reader = fields_of(group, object);
    quantization_args args = {.bits = fields_signed(&reader, KEYS("num_bits"), object ? 8 : 0)};
    args.group = fields_signed(&reader, KEYS("group_size"), 0);
    args.floating = is(fields_string(&reader, KEYS("type")), "float");
    args.symmetric = fields_flag(&reader, KEYS("symmetric"), true);
    const cJSON *dynamic = fields_find(&reader, KEYS("dynamic")); /* It may also be "local". */
    args.dynamic = dynamic && !cJSON_IsFalse(dynamic);
    const cJSON *order = fields_find(&reader, KEYS("actorder")); /* With "weight" or "static", K stays in order. */
    const char *order_name = cJSON_IsString(order) ? order->valuestring : "";
    args.reordered = cJSON_IsTrue(order) || is(order_name, "group") || is(order_name, "dynamic");
    args.block = fields_list(&reader, KEYS("block_structure"));
    args.strategy = fields_string(&reader, KEYS("strategy"));
    if (!*args.strategy)
        args.strategy = args.group > 0 ? "group" : args.group == WHOLE_ROW ? "channel" : "tensor";
    fields_join(group, &reader);
    return args;
}

static uint32_t tokens_of(const quantization_args *inputs) {
    if (inputs->bits != 8)
        return TOKENS_PLAIN;
    if (is(inputs->strategy, "tensor"))
        return fp8_tokens(inputs->dynamic);
    return is(inputs->strategy, "token") ? TOKENS_BY_ROW : TOKENS_IN_BLOCKS;
}

weight_scheme scheme_of_group(field_reader *group, const weight_scheme *plain) {
    const quantization_args weights = read_args(group, "weights"), inputs = read_args(group, "input_activations");
    const uint32_t tokens = tokens_of(&inputs);
    const bool by_channel = is(weights.strategy, "channel"), by_group = is(weights.strategy, "group");
    if (weights.bits == 0)
        return *plain;
    if (inputs.bits > 0 && inputs.bits < 16 && !inputs.floating)
        return UNKNOWN("%s%" PRId64 " for INT%" PRId64 " activations", weights.floating ? "FP" : "INT", weights.bits,
                       inputs.bits);
    if (!weights.floating && (by_channel || by_group || weights.bits != 4)) {
        weight_scheme scheme =
            integers(weights.bits, by_channel ? WHOLE_ROW : weights.group, !weights.symmetric, tokens);
        scheme.reordered = weights.reordered && by_group;
        return scheme;
    }
    if (weights.floating && weights.bits == 4)
        return fp4_in_groups(weights.group, inputs.bits == 8);
    if (weights.floating && weights.bits == 8) {
        if (weights.block)
            return fp8_in_listed_blocks(group, weights.block, tokens);
        if (by_channel || is(weights.strategy, "tensor"))
            return fp8_along_k(by_channel ? SCALE_ROW : SCALE_TENSOR, tokens);
        if (by_group && weights.group > 0)
            return weights.group == block_k(SCALE_1X32) ? mxfp8(tokens) : fp8_in_blocks(1, weights.group, tokens);
    }
    return UNKNOWN("%s%" PRId64 " with the strategy '%.32s'", weights.floating ? "FP" : "INT", weights.bits,
                   weights.strategy);
}

weight_scheme scheme_of_expert_type(const char *type) {
    return is(type, "fp4") ? fp4_in_groups(block_k(SCALE_1X32), true) : UNKNOWN("of type '%.64s'", type);
}

weight_scheme scheme_after_cut(const weight_scheme *scheme, cut_axis axis, int64_t share) {
    weight_scheme cut = *scheme;
    const int64_t block = scheme->stored.scale_block, side = common_power_of_two(block_k(block), share);
    const bool is_square = block_rows(block) == block_k(block) && block != SCALE_TENSOR;
    if (scheme->stored.type == DG_E4M3 && is_square && side >= LEAST_GROUP)
        cut.stored.scale_block = SCALE_BLOCK(side, side);
    if (axis == CUT_ALONG_K && (scheme->stored.type == DG_UINT4X2 || scheme->stored.type == DG_E2M1X2)) {
        const bool plain_tokens = scheme->tokens & TOKENS_PLAIN;
        /* A rank has a few columns of every group, and shorter groups need less padding. */
        if (scheme->reordered && plain_tokens)
            cut.stored.scale_block = SCALE_BLOCK(1, LEAST_GROUP);
        /* TMA cannot start A's columns between multiples of 16 bytes. */
        cut.reordered |= share % (plain_tokens ? 8 : 16) != 0;
    }
    return cut;
}
