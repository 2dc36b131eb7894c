#include "model/weights.h"

#include "base/error.h"
#include "model/notes.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_RULES = 8192,
    MAX_REGEXES = 1024,
    MAX_COMPARISONS = 1 << 20,
    REGEX_COMPARISONS = 8, /* About what matching one costs. */
    LATEST_RULES = 32      /* Those among which a repeat is looked for, such as the same matrix of the next expert. */
};

static scheme_set only(int scheme) {
    return (scheme_set)1 << scheme;
}

static int add_scheme(field_reader *reader, model_weights *weights, weight_scheme scheme) {
    for (int i = 0; i < weights->scheme_count; i++)
        if (same_scheme(&weights->schemes[i], &scheme))
            return i;
    if (weights->scheme_count == MAX_SCHEMES) {
        FIELDS_FAIL(reader, reader->file->root, "weights may have at most %d formats", MAX_SCHEMES);
        return PLAIN_SCHEME;
    }
    weights->schemes[weights->scheme_count] = scheme;
    return weights->scheme_count++;
}

static bool repeats_a_rule(const model_weights *weights, const weight_rule *rule) {
    for (int i = weights->rule_count - 1; i >= 0 && i >= weights->rule_count - LATEST_RULES; i--) {
        const weight_rule *earlier = &weights->rules[i];
        if (rule->pattern.kind == PATTERN_NAME && earlier->pattern.kind == PATTERN_NAME &&
            strcmp(earlier->pattern.plain, rule->pattern.plain) == 0)
            return true;
    }
    return false;
}

static void add_rule(field_reader *reader, model_weights *weights, const cJSON *place, const char *source,
                     bool is_regex, int scheme) {
    if (weights->rule_count == MAX_RULES || (weights->regex_count += is_regex) > MAX_REGEXES)
        FIELDS_FAIL(reader, place, "a quantization may have at most %d patterns of modules, and %d regular expressions",
                    MAX_RULES, MAX_REGEXES);
    if (reader->status == DG_OK && !weights->rules && !(weights->rules = calloc(MAX_RULES, sizeof *weights->rules)))
        reader->status = FAIL(DG_OUT_OF_MEMORY, "out of memory");
    if (reader->status != DG_OK)
        return;
    weight_rule *rule = &weights->rules[weights->rule_count];
    rule->scheme = scheme;
    reader->status = pattern_compile(source, is_regex, &rule->pattern);
    if (rule->pattern.kind == PATTERN_OF_TOWER || repeats_a_rule(weights, rule))
        pattern_free(&rule->pattern);
    else
        weights->rule_count++;
}

static void add_listed_rule(field_reader *reader, model_weights *weights, const cJSON *list, const cJSON *item,
                            int scheme) {
    const char *source = fields_item_string(reader, list, item);
    const bool is_regex = starts_with(source, "re:");
    add_rule(reader, weights, item, source + (is_regex ? strlen("re:") : 0), is_regex, scheme);
}

static void add_exclusions(field_reader *reader, model_weights *weights, const char *const *keys) {
    for (; *keys; keys++) {
        const cJSON *list = fields_list(reader, KEYS(*keys)), *item = NULL;
        cJSON_ArrayForEach(item, list) {
            add_listed_rule(reader, weights, list, item, PLAIN_SCHEME);
        }
    }
}

static void set_defaults(model_weights *weights, int scheme) {
    weights->defaults[MODULE_LINEAR] = weights->defaults[MODULE_EXPERTS] = scheme;
}

/* A target is a pattern of modules, or the name of their class. The first group for a class counts. */
static void read_groups(field_reader *reader, const cJSON *groups, model_weights *weights) {
    int linears = -1, experts = -1;
    for (const cJSON *member = groups->child; member && reader->status == DG_OK; member = member->next) {
        if (cJSON_IsNull(member))
            continue;
        field_reader group = fields_of(reader, member);
        const int scheme = add_scheme(&group, weights, scheme_of_group(&group, &weights->schemes[PLAIN_SCHEME]));
        const cJSON *targets = fields_list(&group, KEYS("targets")), *item = NULL;
        bool takes_linears = !targets;
        cJSON_ArrayForEach(item, targets) {
            const char *target = fields_item_string(&group, targets, item);
            if (strcmp(target, "Linear") == 0)
                takes_linears = true;
            else if (isupper((unsigned char)*target) && (strcasestr(target, "moe") || strstr(target, "Experts")))
                experts = experts < 0 ? scheme : experts;
            else
                add_listed_rule(&group, weights, targets, item, scheme);
        }
        linears = takes_linears && linears < 0 ? scheme : linears;
        fields_join(reader, &group);
    }
    if (linears >= 0)
        set_defaults(weights, linears);
    if (experts >= 0)
        weights->defaults[MODULE_EXPERTS] = experts;
}

/* ModelOpt's FP8 has static scales for its tokens. */
static int add_algorithm(field_reader *reader, model_weights *weights, const char *algorithm) {
    weight_scheme scheme = scheme_of_method(reader, algorithm);
    if (is(algorithm, "fp8") && scheme.stored.scale_block == SCALE_TENSOR)
        scheme.tokens = TOKENS_BY_TENSOR;
    return add_scheme(reader, weights, scheme);
}

/* ModelOpt's mixed precision: an algorithm for each module. */
static void read_quantized_layers(field_reader *reader, const cJSON *layers, model_weights *weights) {
    for (const cJSON *member = layers->child; member && reader->status == DG_OK; member = member->next) {
        field_reader layer = fields_of(reader, member);
        const int scheme = add_algorithm(&layer, weights, fields_string(&layer, KEYS("quant_algo")));
        add_rule(&layer, weights, member, member->string, false, scheme);
        fields_join(reader, &layer);
    }
}

/* A member whose own keys are data. Null if it is absent or empty. */
static const cJSON *find_map(field_reader *reader, const char *key) {
    const cJSON *map = fields_find(reader, KEYS(key));
    if (map && !cJSON_IsObject(map))
        FIELDS_FAIL(reader, map, "\"%s\" must be an object, {...}", key);
    return reader->status == DG_OK && map && map->child ? map : NULL;
}

/* GPTQ's "dynamic" maps "-:REGEX" to no quantization, and "+:REGEX" to fields that replace the usual ones. */
static void read_overrides(field_reader *reader, const char *method, model_weights *weights) {
    const cJSON *overrides = find_map(reader, "dynamic");
    for (const cJSON *member = overrides ? overrides->child : NULL; member && reader->status == DG_OK;
         member = member->next) {
        const bool excludes = starts_with(member->string, "-:");
        const bool has_sign = excludes || starts_with(member->string, "+:");
        field_reader override = *reader;
        fields_enter(&override, excludes ? NULL : member);
        const int scheme =
            excludes ? PLAIN_SCHEME : add_scheme(&override, weights, scheme_of_method(&override, method));
        add_rule(&override, weights, member, member->string + (has_sign ? 2 : 0), true, scheme);
        fields_join(reader, &override);
    }
}

/* A method with one scheme. GPTQ may list the only modules that have it, alone or in lists. */
static void read_method(field_reader *reader, const char *method, model_weights *weights) {
    const int scheme = add_scheme(reader, weights, scheme_of_method(reader, method));
    if (strcasestr(method, "gptq"))
        read_overrides(reader, method, weights);
    if (fields_flag(reader, KEYS("lm_head"), false))
        weights->defaults[MODULE_HEAD] = scheme;
    const cJSON *modules = fields_list(reader, KEYS("modules_in_block_to_quantize")), *item = NULL;
    if (!modules || !modules->child)
        set_defaults(weights, scheme);
    cJSON_ArrayForEach(item, modules) {
        if (!cJSON_IsArray(item))
            add_listed_rule(reader, weights, modules, item, scheme);
        for (const cJSON *inner = cJSON_IsArray(item) ? item->child : NULL; inner; inner = inner->next)
            add_listed_rule(reader, weights, modules, inner, scheme);
    }
}

/* DeepSeek's experts may be narrower than its other weights, and ModelOpt may have converted them again. */
static void read_expert_type(field_reader *model, field_reader *quantization, model_weights *weights) {
    const char *type = fields_string(model, KEYS("expert_dtype"));
    if (!*type)
        type = fields_string(quantization, KEYS("expert_dtype"));
    if (!*type && quantization->scope_count > 0)
        type = fields_string(model, KEYS("implied_expert_dtype"));
    if (*type && !is(type, "fp8"))
        weights->defaults[MODULE_EXPERTS] = add_scheme(model, weights, scheme_of_expert_type(type));
    const char *algorithm = fields_string(quantization, KEYS("moe_quant_algo"));
    if (*algorithm && !find_map(quantization, "quantized_layers"))
        weights->defaults[MODULE_EXPERTS] = add_algorithm(quantization, weights, algorithm);
}

/* The files that AutoAWQ and AutoGPTQ write beside a config may name no method. */
static const char *method_of(field_reader *reader) {
    const char *method = fields_string(reader, KEYS("quant_method", "qformat_weight"));
    if (*method)
        return method;
    return fields_find(reader, KEYS("w_bit")) ? "awq" : fields_find(reader, KEYS("desc_act")) ? "gptq" : "";
}

static void read_quantization(field_reader *model, field_reader *reader, model_weights *weights) {
    const char *method = method_of(reader), *algorithm = fields_string(reader, KEYS("quant_algo"));
    const cJSON *layers = find_map(reader, "quantized_layers"), *groups = find_map(reader, "config_groups");
    const bool is_modelopt = strcasestr(method, "modelopt") ||
                             (!*method && (*algorithm || fields_find(reader, KEYS("kv_cache_quant_algo", "producer"))));
    const bool is_compressed = is(method, "compressed-tensors") || is(method, "compressed_tensors");
    /* Where ModelOpt converted parts of an FP8 checkpoint, what it ignored is still FP8. */
    const bool ignores_conversion = is(method, "fp8") && *algorithm;
    add_exclusions(reader, weights, KEYS("modules_to_not_convert", "ignored_layers"));
    if (ignores_conversion)
        fields_find(reader, KEYS("ignore", "exclude_modules"));
    else
        add_exclusions(reader, weights, KEYS("ignore", "exclude_modules"));
    if (layers)
        read_quantized_layers(reader, layers, weights);

    if (is_modelopt && *algorithm && !layers && !(groups && is(algorithm, "mixed_precision")))
        set_defaults(weights, add_algorithm(reader, weights, algorithm));
    else if ((is_modelopt || is_compressed) && groups && !layers)
        read_groups(reader, groups, weights);
    else if (!is_modelopt && !is_compressed) /* Without groups or an algorithm, those quantize only the KV cache. */
        read_method(reader, method, weights);
    if (is(method, "fp8"))
        read_expert_type(model, reader, weights);
    if (is(method, "w4afp8")) /* Its other weights are FP8. */
        weights->defaults[MODULE_EXPERTS] = add_scheme(reader, weights, scheme_of_method(reader, "w4a8_awq"));
    weights->power_of_two_scales = fields_flag(reader, KEYS("use_ue8m0_for_qscales"), false);
    weights->power_of_two_scales |= is(fields_string(reader, KEYS("scale_fmt")), "ue8m0");
}

const cJSON *model_quantization(field_reader *model) {
    const cJSON *section = fields_find(model, KEYS("quantization_config", "compression_config", "quantization"));
    return cJSON_IsObject(section) && !section->child ? NULL : section;
}

void model_weights_read(field_reader *model, field_reader *quantization, model_weights *weights) {
    /* Engines run FP32 checkpoints in BF16. */
    const char *type = fields_string(model, KEYS("dtype", "torch_dtype"));
    weights->plain_type = is(type, "float16") || is(type, "half") ? DG_FP16 : DG_BF16;
    weights->file = quantization->file;
    add_scheme(model, weights, plain_scheme(weights->plain_type));
    if (quantization->scope_count > 0)
        read_quantization(model, quantization, weights);
    else
        read_expert_type(model, quantization, weights);
    fields_join(model, quantization);
    const weight_scheme *linears = &weights->schemes[weights->defaults[MODULE_LINEAR]];
    if (fields_flag(model, KEYS("implied_mxfp4_experts_only"), false) && same_format(&linears->stored, &mxfp4_weights))
        weights->defaults[MODULE_LINEAR] = PLAIN_SCHEME;
}

void model_weights_free(model_weights *weights) {
    for (int i = 0; i < weights->rule_count; i++)
        pattern_free(&weights->rules[i].pattern);
    free(weights->rules);
}

/* A pattern that cannot be read may match, so its scheme counts beside the next rule's. */
static scheme_set schemes_of_matrix(model_weights *weights, module_class kind, const module_name *module) {
    scheme_set found = 0, possible = 0;
    for (int i = 0; i < weights->rule_count; i++) {
        weight_rule *rule = &weights->rules[i];
        if ((rule->pattern.layer != NO_LAYER && rule->pattern.layer != module->layer) || (found && rule->matched))
            continue;
        weights->comparisons += rule->pattern.kind == PATTERN_REGEX ? REGEX_COMPARISONS : 1;
        if (rule->pattern.kind == PATTERN_UNREADABLE && !found && kind != MODULE_HEAD)
            possible |= only(rule->scheme);
        if (pattern_matches(&rule->pattern, module)) {
            rule->matched = true;
            found = found ? found : only(rule->scheme);
        }
    }
    return possible | (found ? found : only(weights->defaults[kind]));
}

dg_status model_weights_of(model_weights *weights, module_class kind, module_name module, scheme_set *schemes) {
    *schemes = 0;
    for (const char *leaf = module.leaf; leaf; leaf = strchr(leaf, ' ')) {
        module.leaf = leaf += *leaf == ' ';
        *schemes |= schemes_of_matrix(weights, kind, &module);
    }
    if (weights->comparisons > MAX_COMPARISONS)
        return JSON_FAIL(
            weights->file, weights->file->root,
            "its patterns of modules need over %d comparisons, where a regular expression counts as %d. Record a manifest for this model",
            MAX_COMPARISONS, REGEX_COMPARISONS);
    return DG_OK;
}

void model_weights_note_unused(const model_weights *weights, text *skipped) {
    name_list unreadable = {0}, unused = {0};
    for (int i = 0; i < weights->rule_count; i++) {
        const weight_rule *rule = &weights->rules[i];
        if (rule->pattern.kind == PATTERN_UNREADABLE)
            name_list_add(&unreadable, rule->pattern.source);
        else if (!rule->matched && !pattern_is_for_other_modules(&rule->pattern))
            name_list_add(&unused, rule->pattern.source);
    }
    if (*unreadable.text)
        notes_add(skipped, "unknown patterns", "layers are warmed both as if they matched and as if not: %s",
                  unreadable.text);
    if (*unused.text)
        notes_add(skipped, "unknown modules", "the quantization names %s, which fit no layer that was read",
                  unused.text);
}
