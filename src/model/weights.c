#include "model/weights.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { FP8_BLOCK = 128, FP4_BLOCK = 32 };

#define SET_UNSERVED(part, ...) snprintf((part)->unserved, sizeof(part)->unserved, __VA_ARGS__)

static bool is(const char *value, const char *word) {
    return strcasecmp(value, word) == 0;
}

/* Engines run FP32 checkpoints in 16 bits. */
static void read_plain_format(field_reader *reader, part_weights *format) {
    const char *type = fields_string(reader, KEYS("dtype", "torch_dtype"));
    if (is(type, "float16") || is(type, "half"))
        SET_UNSERVED(format, "FP16");
    else
        format->has[WEIGHTS_BF16] = true;
}

static void read_fp8_blocks(field_reader *reader, const char *key, part_weights *format) {
    const cJSON *block = fields_list(reader, KEYS(key));
    if (cJSON_GetArraySize(block) != 2) {
        SET_UNSERVED(format, "FP8 without block scales");
        return;
    }
    const int64_t rows = fields_item_size(reader, block, block->child);
    const int64_t columns = fields_item_size(reader, block, block->child->next);
    if (rows == FP8_BLOCK && columns == FP8_BLOCK)
        format->has[WEIGHTS_FP8] = true;
    else
        SET_UNSERVED(format, "FP8 in blocks of %" PRId64 "x%" PRId64, rows, columns);
}

/* One of the "config_groups" of compressed-tensors. */
static void read_group(field_reader *parent, const cJSON *group, part_weights *format) {
    field_reader outer = fields_of(parent, group);
    field_reader reader = fields_of(&outer, fields_find(&outer, KEYS("weights")));
    const char *type = fields_string(&reader, KEYS("type"));
    const int64_t bits = fields_size(&reader, KEYS("num_bits")).value;
    const bool floating = is(type, "float");
    if (floating && bits == 8)
        read_fp8_blocks(&reader, "block_structure", format);
    else if (floating && bits == 4 && fields_real(&reader, KEYS("group_size"), 0) == FP4_BLOCK)
        format->has[WEIGHTS_FP4] = true;
    else if (floating && bits == 4)
        SET_UNSERVED(format, "FP4 that is not MXFP4");
    else if (bits > 0)
        SET_UNSERVED(format, "%s%" PRId64, floating ? "FP" : "INT", bits);
    fields_join(parent, &reader);
}

static void read_quantized_format(field_reader *reader, part_weights *format) {
    const char *method = fields_string(reader, KEYS("quant_method", "quant_algo"));
    if (is(method, "fp8")) {
        const char *element = fields_string(reader, KEYS("fmt"));
        if (*element && strncasecmp(element, "e4m3", strlen("e4m3")) != 0)
            SET_UNSERVED(format, "FP8 as %.32s", element);
        else
            read_fp8_blocks(reader, "weight_block_size", format);
    } else if (is(method, "mxfp4")) {
        format->has[WEIGHTS_FP4] = true;
    } else if (is(method, "compressed-tensors")) {
        const cJSON *groups = fields_find(reader, KEYS("config_groups")), *group = NULL;
        cJSON_ArrayForEach(group, groups) {
            if (!cJSON_IsNull(group))
                read_group(reader, group, format);
        }
    }
    if (!format->has[WEIGHTS_FP8] && !format->has[WEIGHTS_FP4] && !*format->unserved)
        SET_UNSERVED(format, "quantized by '%.64s'", method);
}

/* An exclusion is a module's name, a glob or a regular expression, so the words in it tell its part. Whatever lies
 * outside the four quantized parts is PART_UNQUANTIZED. */
static model_part part_named_by(const char *pattern) {
    static const char *const other_modules[] = {"norm", "indexer", "visual", "vision", "audio", "expert_gate", NULL};
    for (const char *const *word = other_modules; *word; word++)
        if (strstr(pattern, *word))
            return PART_UNQUANTIZED;
    if (strstr(pattern, "shared_expert"))
        return PART_SHARED_EXPERTS;
    if (strstr(pattern, "experts"))
        return PART_ROUTED_EXPERTS;
    if (strstr(pattern, "self_attn"))
        return PART_ATTENTION;
    return strstr(pattern, "mlp") && strstr(pattern, "proj") ? PART_DENSE_MLP : PART_UNQUANTIZED;
}

/* False for a pattern that picks layers by number, or only some of the part's projections. */
static bool names_whole_part(const char *pattern, model_part part) {
    if (strpbrk(pattern, "0123456789"))
        return false;
    return !strstr(pattern, "proj") || (part != PART_ATTENTION && strstr(pattern, "up") && strstr(pattern, "down"));
}

static void apply_exclusions(field_reader *reader, const char *key, model_weights *weights) {
    const part_weights *plain = &weights->parts[PART_UNQUANTIZED];
    const cJSON *patterns = fields_list(reader, KEYS(key)), *item = NULL;
    cJSON_ArrayForEach(item, patterns) {
        const char *pattern = fields_item_string(reader, patterns, item);
        const model_part part = part_named_by(pattern);
        if (names_whole_part(pattern, part))
            weights->parts[part] = *plain;
        else
            weights->parts[part].has[WEIGHTS_BF16] |= plain->has[WEIGHTS_BF16];
    }
}

void model_weights_read(field_reader *reader, model_weights *weights) {
    *weights = (model_weights){0};
    read_plain_format(reader, &weights->parts[PART_UNQUANTIZED]);
    const cJSON *section = fields_find(reader, KEYS("quantization_config", "compression_config"));
    field_reader quantization = fields_of(reader, section);
    part_weights format = {0};
    if (section && section->child)
        read_quantized_format(&quantization, &format);
    else
        format = weights->parts[PART_UNQUANTIZED];
    for (int part = 0; part < PART_UNQUANTIZED; part++)
        weights->parts[part] = format;
    weights->power_of_two_scales = is(fields_string(&quantization, KEYS("scale_fmt")), "ue8m0");
    for (const char *const *key = KEYS("modules_to_not_convert", "ignored_layers", "ignore"); *key; key++)
        apply_exclusions(&quantization, *key, weights);
    fields_join(reader, &quantization);

    const char *expert_type = fields_string(reader, KEYS("expert_dtype"));
    part_weights *experts = &weights->parts[PART_ROUTED_EXPERTS];
    if (is(expert_type, "fp4")) {
        *experts = (part_weights){.has[WEIGHTS_FP4] = true};
    } else if (*expert_type && !is(expert_type, "fp8")) {
        *experts = (part_weights){0};
        SET_UNSERVED(experts, "of type '%.64s'", expert_type);
    }
}
