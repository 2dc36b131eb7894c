/* Any bytes are refused with a place, or are a manifest that can be planned and that survives a round trip. */
#include "manifest/manifest.h"
#include "fuzz/round_trip.h"
#include "jit/device_profile.h"

static dg_status rewrite(const char *bytes, size_t length, text *out) {
    static device_info h100;
    REQUIRE(h100.sm_count > 0 || device_profile_load("h100", &h100) == DG_OK);
    json_file file;
    TRY(json_parse("input", bytes, length, &file));
    manifest list = {0};
    const dg_status status = manifest_add_json(&list, &file, &h100);
    for (int i = 0; i < list.count; i++) {
        op_plan plan;
        const dg_status planned = op_make_plan(&list.calls[i].call, &h100, NULL, NULL, &plan);
        REQUIRE(planned == DG_OK || planned == DG_UNSUPPORTED);
    }
    manifest_merge(&list);
    manifest_format(&list, out);
    manifest_free(&list);
    json_free(&file);
    return status;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    require_round_trip(rewrite, data, size);
    return 0;
}
