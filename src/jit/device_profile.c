#include "jit/device_profile.h"

#include "base/arith.h"
#include "base/embedded.h"
#include "base/error.h"
#include "manifest/json.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { PROFILE_VERSION = 1 };

static const struct {
    const char *key;
    size_t offset;
    int min, max;
} NUMBERS[] = {
    {"capability", offsetof(device_info, capability), 50, 999},
    {"sm_count", offsetof(device_info, sm_count), 1, 1024},
    {"shared_bytes_per_block", offsetof(device_info, shared_bytes_per_block), 48 << 10, 1 << 20},
    {"shared_bytes_per_sm", offsetof(device_info, shared_bytes_per_sm), 48 << 10, 1 << 20},
    {"l2_bytes", offsetof(device_info, l2_bytes), 1 << 16, 1 << 30},
    {"memory_gb_per_s", offsetof(device_info, memory_gb_per_s), 1, 1000000},
};

static dg_status read_name(const json_file *file, device_info *device) {
    const cJSON *member = NULL;
    const char *name = NULL;
    TRY(json_require(file, file->root, "name", &member));
    TRY(json_string(file, member, &name));
    if (snprintf(device->name, sizeof device->name, "%s", name) >= (int)sizeof device->name)
        return JSON_FAIL(file, member, "\"name\" is longer than %zu bytes", sizeof device->name - 1);
    for (const char *at = name; *at; at++)
        if ((unsigned char)*at < ' ')
            return JSON_FAIL(file, member, "\"name\" holds a control character");
    return DG_OK;
}

static dg_status read_profile(const json_file *file, device_info *device) {
    const char *keys[COUNT_OF(NUMBERS) + 3] = {"version", "name"};
    for (int i = 0; i < COUNT_OF(NUMBERS); i++)
        keys[i + 2] = NUMBERS[i].key;
    TRY(json_expect_version(file, "device profile", PROFILE_VERSION));
    TRY(json_expect_keys(file, file->root, keys));

    device_info read = {0};
    TRY(read_name(file, &read));
    for (int i = 0; i < COUNT_OF(NUMBERS); i++) {
        const cJSON *member = NULL;
        int64_t value = 0;
        TRY(json_require(file, file->root, NUMBERS[i].key, &member));
        TRY(json_integer(file, member, NUMBERS[i].min, NUMBERS[i].max, &value));
        *(int *)((char *)&read + NUMBERS[i].offset) = (int)value;
    }
    if (read.shared_bytes_per_block > read.shared_bytes_per_sm)
        return JSON_FAIL(file, file->root, "shared_bytes_per_block = %d: must not exceed shared_bytes_per_sm = %d",
                         read.shared_bytes_per_block, read.shared_bytes_per_sm);
    read.sm_budget = read.sm_count;
    *device = read;
    return DG_OK;
}

static size_t stem_length(const embedded_file *profile) {
    return strcspn(profile->name, ".");
}

static dg_status open_profile(const char *name, json_file *file) {
    for (const embedded_file *profile = embedded_device_profiles; profile->name; profile++)
        if (strlen(name) == stem_length(profile) && strncasecmp(name, profile->name, strlen(name)) == 0)
            return json_parse(profile->name, profile->data, profile->length, file);
    if (access(name, F_OK) == 0 || errno != ENOENT)
        return json_read(name, file);
    text names = {0};
    device_profile_list(&names);
    error_set("device '%s' is neither a built-in profile (%s) nor a file", name, text_string(&names));
    text_free(&names);
    return DG_INVALID;
}

dg_status device_profile_load(const char *name, device_info *device) {
    json_file file;
    TRY(open_profile(name, &file));
    const dg_status status = read_profile(&file, device);
    json_free(&file);
    return status;
}

void device_profile_format(const device_info *device, text *out) {
    cJSON *root = cJSON_CreateObject();
    bool complete = cJSON_AddNumberToObject(root, "version", PROFILE_VERSION) &&
                    cJSON_AddStringToObject(root, "name", device->name);
    for (int i = 0; i < COUNT_OF(NUMBERS); i++)
        complete = complete && cJSON_AddNumberToObject(root, NUMBERS[i].key,
                                                       *(const int *)((const char *)device + NUMBERS[i].offset));
    json_append(out, root, true);
    text_printf(out, "\n");
    out->failed |= !complete;
}

void device_profile_list(text *out) {
    for (const embedded_file *profile = embedded_device_profiles; profile->name; profile++)
        text_printf(out, "%s%.*s", profile == embedded_device_profiles ? "" : ", ", (int)stem_length(profile),
                    profile->name);
}
