#include "ops/config.h"

#include "base/error.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static const char BLANKS[] = " \t\r\n";

_Static_assert(CONFIG_MAX_VALUES < 32, "each value has a bit");

static dg_status find_name(const op_definition *op, const char *word, int length, int *index) {
    for (*index = 0; op->config_names[*index]; ++*index)
        if (strncmp(op->config_names[*index], word, (size_t)length) == 0 && op->config_names[*index][length] == '\0')
            return DG_OK;
    text names = {0};
    for (const char *const *name = op->config_names; *name; name++)
        text_printf(&names, "%s%s", name == op->config_names ? "" : ", ", *name);
    error_set("config: unknown name '%.*s'; those of %s are %s", length, word, op->name, text_string(&names));
    text_free(&names);
    return DG_INVALID;
}

static dg_status parse_word(const op_definition *op, const char *word, size_t length, config_filter *filter) {
    enum { LONGEST_WORD = 64 };
    const int shown = length < LONGEST_WORD ? (int)length : LONGEST_WORD;
    const char *equals = memchr(word, '=', (size_t)shown);
    if (!equals || equals == word)
        return FAIL(DG_INVALID, "config: '%.*s': expected name=value, with no spaces", shown, word);
    char *end = NULL;
    const long long value = strtoll(equals + 1, &end, 10);
    if (end == equals + 1 || end != word + length || value < 0 || value > INT32_MAX)
        return FAIL(DG_INVALID, "config: '%.*s': the value must be a whole number from 0 to %d", shown, word,
                    INT32_MAX);
    if (!op)
        return DG_OK;
    int index = 0;
    TRY(find_name(op, word, (int)(equals - word), &index));
    if (filter->given & 1U << index)
        return FAIL(DG_INVALID, "config: %s is given twice", op->config_names[index]);
    filter->given |= 1U << index;
    filter->config.values[index] = (int32_t)value;
    return DG_OK;
}

dg_status config_filter_parse(const op_definition *op, const char *words, config_filter *filter) {
    *filter = (config_filter){0};
    for (const char *word = words + strspn(words, BLANKS); *word; word += strspn(word, BLANKS)) {
        const size_t length = strcspn(word, BLANKS);
        TRY(parse_word(op, word, length, filter));
        word += length;
    }
    return DG_OK;
}

config_filter config_filter_of(const op_config *config) {
    return (config_filter){*config, (1U << CONFIG_MAX_VALUES) - 1};
}

static bool first_values_match(const int32_t *values, int count, const config_filter *filter) {
    for (int i = 0; i < count && filter->given >> i; i++)
        if ((filter->given >> i & 1) && values[i] != filter->config.values[i])
            return false;
    return true;
}

bool config_matches(const op_config *config, const config_filter *filter) {
    return first_values_match(config->values, CONFIG_MAX_VALUES, filter);
}

bool config_sink_admits(const config_sink *sink, const int32_t *values, int count) {
    return !sink->filter || first_values_match(values, count, sink->filter);
}

static void keep_cheapest(config_sink *sink, const op_config *config, double cost) {
    cheapest_sink *search = (cheapest_sink *)sink;
    if ((cost >= sink->bound && !isinf(sink->bound)) || !config_matches(config, sink->filter))
        return;
    *search->cheapest = (config_candidate){*config, cost};
    search->found = true;
    sink->bound = cost;
}

cheapest_sink config_cheapest_sink(const config_filter *filter, config_candidate *cheapest) {
    return (cheapest_sink){{keep_cheapest, filter, INFINITY}, cheapest};
}

bool config_find(const op_call *call, const device_info *device, const config_filter *filter, config_candidate *found) {
    cheapest_sink search = config_cheapest_sink(filter, found);
    call->op->candidates(&call->problem, device, &search.sink);
    return search.found;
}

dg_status config_require(const op_call *call, const device_info *device, const config_filter *filter,
                         config_candidate *found) {
    if (config_find(call, device, filter, found))
        return DG_OK;
    config_filter first_values = {.config = filter->config};
    if (!config_find(call, device, &first_values, found))
        return FAIL(DG_UNSUPPORTED, "no kernel fits %s, with %d bytes of shared memory a block", device->name,
                    device->shared_bytes_per_block);
    text values = {0};
    bool some_match = true;
    for (int i = 0; call->op->config_names[i] && some_match; i++) {
        if (!(filter->given & 1U << i))
            continue;
        text_printf(&values, "%s%s=%d", values.length ? " " : "", call->op->config_names[i], filter->config.values[i]);
        first_values.given |= 1U << i;
        some_match = config_find(call, device, &first_values, found);
    }
    text nearest = {0};
    op_format_config(call->op, &found->config, &nearest);
    error_set("config: no candidate of this call has %s; the nearest is %s", text_string(&values),
              text_string(&nearest));
    text_free(&nearest);
    text_free(&values);
    return DG_INVALID;
}
