#include "support/tuned_tables.h"

#include "harness/configs.h"
#include "support/scratch.h"
#include "support/test.h"

const char *table_text(const device_info *device, const char *entries) {
    return scratch_format("{\"version\": 1, \"device\": \"%s\", \"sm_count\": %d, \"entries\": [\n%s\n]}", device->name,
                          device->sm_count, entries);
}

const char *entry_text(const char *call, const device_info *device, int rank) {
    return scratch_format("{\"call\": \"%s\", \"config\": \"%s\"}", call,
                          config_text(call, ranked_config(call, device, rank)));
}

op_config ranked_config(const char *call, const device_info *device, int rank) {
    const op_call parsed = parsed_call(call);
    config_list configs;
    assert_ok(configs_select(&parsed, device, (config_request){.sweep = true, .most = rank + 1}, &configs));
    assert_int_equal(configs.count, rank + 1);
    const op_config config = configs.choices[rank].config;
    configs_free(&configs);
    return config;
}

const char *config_text(const char *call, op_config config) {
    text words = {0};
    op_format_config(parsed_call(call).op, &config, &words);
    const char *kept = scratch_format("%s", text_string(&words));
    text_free(&words);
    return kept;
}
