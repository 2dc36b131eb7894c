/* Any bytes are refused with a place, or are a table whose configs can be planned and that survives a round trip. */
#include "fuzz/round_trip.h"
#include "jit/device_profile.h"
#include "tuning/table_json.h"

static void follow(const tuned_table *table, const tuned_entry *entry, device_info device) {
    device.sm_budget = entry->sm_budget ? entry->sm_budget : device.sm_count;
    device.batch_invariant = entry->batch_invariant;
    const op_call call = call_with_rows(&entry->range, entry->range.min_rows);
    op_config config;
    op_plan plan;
    if (tuned_table_find(table, &call, &device, &config))
        REQUIRE(op_make_plan(&call, &device, &config, NULL, &plan) == DG_OK);
}

static dg_status rewrite(const char *bytes, size_t length, text *out) {
    static device_info h100;
    REQUIRE(h100.sm_count > 0 || device_profile_load("h100", &h100) == DG_OK);
    json_file file;
    tuned_table table;
    TRY(json_parse("input", bytes, length, &file));
    const dg_status status = tuned_table_read_json(&file, &h100, &table);
    json_free(&file);
    REQUIRE(status == DG_OK || table.count == 0);
    for (int i = 0; i < table.count; i++)
        if (table.entries[i].range.call.op)
            follow(&table, &table.entries[i], h100);
    tuned_table_format(&table, &h100, out);
    tuned_table_free(&table);
    return status;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    require_round_trip(rewrite, data, size);
    return 0;
}
