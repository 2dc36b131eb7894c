/* pack_weights as text has it. */
#include "ops/weights/pack.h"

#include "base/arith.h"
#include "base/error.h"
#include "ops/token/common.h"
#include "ops/weights/layout.h"
#include "weights/pack_params.h"

#include <string.h>

typedef pack_problem problem;

static const field_choice layout_choices[] = {
    {"rows", DG_LAYOUT_ROWS},       {"compressed_tensors", DG_LAYOUT_COMPRESSED_TENSORS},
    {"awq", DG_LAYOUT_AWQ},         {"gptq", DG_LAYOUT_GPTQ},
    {"gptq_v2", DG_LAYOUT_GPTQ_V2}, {0}};
static const field_choice code_choices[] = {{"int4", DG_UINT4X2}, {"e2m1", DG_E2M1X2}, {"e4m3", DG_E4M3},
                                            {"bf16", DG_BF16},    {"fp16", DG_FP16},   {0}};
static const field_choice scale_choices[] = {{"none", DG_NONE},
                                             {"bf16", DG_BF16},
                                             {"fp16", DG_FP16},
                                             {"fp32", DG_FP32},
                                             {"e4m3", DG_E4M3},
                                             {"ue8m0", DG_UE8M0},
                                             {0}};
static const field_choice activation_choices[] = {{"16_bit", DG_BF16}, {"e4m3", DG_E4M3}, {0}};

static const op_field fields[] = {
    {FIELD_AT("n", rows, "rows of a matrix"), .required = true, .max = TENSOR_MAX_EXTENT},
    {FIELD_AT("k", k, "weights in a row"), .required = true, .max = TENSOR_MAX_EXTENT},
    {FIELD_AT("codes", code_type, "the weights' type"), .required = true, CHOICE_OF(code_choices, 0)},
    {FIELD_AT("scales", scale_type, "the scales' type"), CHOICE_OF(scale_choices, DG_NONE)},
    {FIELD_AT("block_n", block_rows, "rows that share a scale; -1: all"), .fallback = 1, .min = DG_WHOLE, .max = 128},
    {FIELD_AT("block_k", block_k, "columns that share a scale; -1: all; 0: as is usual for the types"), .min = DG_WHOLE,
     .max = TENSOR_MAX_EXTENT},
    {FIELD_AT("layout", layout, "how the checkpoint has them"), CHOICE_OF(layout_choices, DG_LAYOUT_ROWS)},
    {FIELD_AT("zero_points", has_zero_points, "INT4 groups have zero points"), .kind = FIELD_FLAG},
    {FIELD_AT("group_index", is_indexed, "the columns are in activation order"), .kind = FIELD_FLAG},
    {FIELD_AT("activations", activations, "the type of A that 4-bit codes are packed for"),
     CHOICE_OF(activation_choices, DG_BF16)},
    {FIELD_AT("first_k", first_k, "columns before this shard"), .max = TENSOR_MAX_EXTENT},
    {FIELD_AT("groups", experts, "experts"), .fallback = 1, .max = PACK_MAX_EXPERTS},
    {0}};

static dg_tensor example_tensor(const problem *pack, int64_t dtype, int64_t rows, int64_t columns) {
    const bool transposed = layout_is_transposed(pack->layout);
    const int64_t outer = transposed ? columns : rows, inner = transposed ? rows : columns;
    if (pack->experts == 1)
        return (dg_tensor){NULL, (int32_t)dtype, 2, {outer, inner}, {inner, 1}};
    return (dg_tensor){NULL, (int32_t)dtype, 3, {pack->experts, outer, inner}, {outer * inner, inner, 1}};
}

static dg_scale_block example_block(const problem *pack) {
    if (pack->scale_type == DG_NONE && pack->block_k == 0)
        return (dg_scale_block){0};
    int64_t usual = pack->scale_type == DG_E4M3 ? 16 : pack->scale_type == DG_UE8M0 ? 32 : 128;
    if (pack->block_rows != 1)
        usual = pack->block_rows;
    else if (pack->code_type == DG_E4M3 && pack->scale_type != DG_UE8M0)
        usual = DG_WHOLE;
    return (dg_scale_block){(int32_t)pack->block_rows, (int32_t)(pack->block_k ? pack->block_k : usual)};
}

void pack_example(const problem *pack, dg_pack_weights_args *args) {
    const bool in_words = pack->layout != DG_LAYOUT_ROWS, is_awq = pack->layout == DG_LAYOUT_AWQ;
    const int64_t per_element = is_awq || !is_4_bit(pack->code_type) ? 1 : in_words ? 8 : 2;
    const int64_t n = pack->rows, k = round_up(pack->first_k + pack->k, per_element);
    const dg_scale_block block = example_block(pack);
    const int64_t groups = block.k > 0 ? ceil_div(k, block.k) : 1;
    *args = (dg_pack_weights_args){.size = sizeof *args,
                                   .layout = (int32_t)pack->layout,
                                   .first_k = pack->first_k,
                                   .k = pack->k,
                                   .block = block,
                                   .activations = (int32_t)pack->activations};
    dg_weights_part *part = args->parts;
    part->codes = example_tensor(pack, in_words && pack->code_type == DG_UINT4X2 ? DG_INT32 : pack->code_type,
                                 is_awq ? ceil_div(n, 8) : n, k / per_element);
    if (pack->scale_type != DG_NONE)
        part->scales = example_tensor(pack, pack->scale_type, block.rows > 0 ? ceil_div(n, block.rows) : 1, groups);
    if (pack->has_zero_points)
        part->zero_points = example_tensor(pack, in_words ? DG_INT32 : DG_UINT8, in_words ? ceil_div(n, 8) : n, groups);
    if (pack->scale_type == DG_E4M3)
        part->tensor_scale = (dg_tensor){NULL, DG_FP32, 1, {pack->experts}, {1}};
    if (pack->is_indexed)
        args->group_index = pack->experts == 1 ? (dg_tensor){NULL, DG_INT32, 1, {k}, {1}}
                                               : (dg_tensor){NULL, DG_INT32, 2, {pack->experts, k}, {k, 1}};
}

/* The rules are written once, for the arguments, so the fields are turned into arguments. */
static dg_status describe_example(const problem *pack, problem *described) {
    dg_pack_weights_args args;
    weights_source source;
    weights_packing packing;
    pack_example(pack, &args);
    TRY(weights_read_source(&args, &source));
    TRY(weights_choose_packing(&source, &packing));
    *described = pack_problem_of(&source, &packing, 0);
    described->output_stride = weights_layout_of(&packing.format).bytes;
    return DG_OK;
}

static void derive(op_problem *any) {
    problem *pack = (problem *)any, described;
    const size_t at = offsetof(problem, format);
    if (describe_example(pack, &described) == DG_OK) /* Otherwise `check` says why not. */
        memcpy((char *)pack + at, (char *)&described + at, sizeof described - at);
}

static dg_status check(const op_problem *any, const device_info *device) {
    const problem *pack = (const problem *)any;
    problem described;
    if (pack->format.version == 0)
        TRY(describe_example(pack, &described));
    return expect_capability(device);
}

static void candidates(const op_problem *any, const device_info *device, config_sink *sink) {
    (void)any;
    (void)device;
    sink->add(sink, &(op_config){{PACK_THREADS}}, 0);
}

const op_definition pack_weights_op = {.name = "pack_weights",
                                       .summary = "Packs a checkpoint's weights and scales for the GEMMs",
                                       .fields = fields,
                                       .config_names = (const char *const[]){"threads", NULL},
                                       .derive = derive,
                                       .check = check,
                                       .candidates = candidates,
                                       .plan = pack_plan};
