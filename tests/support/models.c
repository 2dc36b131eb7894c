#include "support/models.h"

#include "support/planning.h"
#include "support/scratch.h"
#include "support/test.h"

#include <string.h>

dg_status derive_model(const char *members, model_options options, manifest *list, text *skipped) {
    const model_options filled = {options.tp ? options.tp : 1, options.ep ? options.ep : 1,
                                  options.max_tokens ? options.max_tokens : MODEL_DEFAULT_TOKENS};
    const char *content = scratch_format("{%s}", members);
    const device_info device = h100();
    json_file file;
    assert_ok(json_parse("config.json", content, strlen(content), &file));
    const dg_status status = model_add_json(list, &file, &filled, &device, skipped);
    json_free(&file);
    return status;
}
