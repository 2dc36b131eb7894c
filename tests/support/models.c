#include "support/models.h"

#include "support/planning.h"
#include "support/scratch.h"
#include "support/test.h"

#include <string.h>

const char *json_of(const char *members) {
    char *json = (char *)scratch_format("{%s}", members);
    for (char *quote = strchr(json, '\''); quote; quote = strchr(quote, '\''))
        *quote = '"';
    return json;
}

dg_status derive_model(const char *members, model_options options, manifest *list, text *skipped) {
    const model_options filled = {options.tp ? options.tp : 1, options.ep ? options.ep : 1,
                                  options.max_tokens ? options.max_tokens : MODEL_DEFAULT_TOKENS,
                                  options.redundant_experts};
    const char *content = json_of(members);
    const device_info device = h100();
    json_file file;
    assert_ok(json_parse("config.json", content, strlen(content), &file));
    const dg_status status = model_add_json(list, &file, NULL, &filled, &device, skipped);
    json_free(&file);
    return status;
}

const char *derived_with(const char *members, model_options options) {
    manifest list = {0};
    text skipped = {0}, lines = {0};
    assert_ok(derive_model(members, options, &list, &skipped));
    text_printf(&lines, "\n");
    for (int i = 0; i < list.count; i++) {
        call_format(&list.calls[i], &lines);
        text_printf(&lines, "\n");
    }
    const char *result = scratch_format("%s%s%s", lines.data, skipped.length ? "skipped " : "", text_string(&skipped));
    text_free(&lines);
    text_free(&skipped);
    manifest_free(&list);
    return result;
}

const char *without_linear(const char *calls) {
    char *rest = (char *)scratch_format("%s", calls);
    for (char *line = strstr(rest, "\nlinear "); line; line = strstr(line, "\nlinear ")) {
        const char *next = strchr(line + 1, '\n');
        memmove(line, next, strlen(next) + 1);
    }
    return rest;
}
