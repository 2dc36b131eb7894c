#include "tuning/table_json.h"

#include "base/error.h"
#include "manifest/number.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#define MAX_MICROSECONDS 1e9

static dg_status require_string(const json_file *file, const cJSON *object, const char *key, const cJSON **member,
                                const char **value) {
    TRY(json_require(file, object, key, member));
    return json_string(file, *member, value);
}

static dg_status read_call(const json_file *file, const cJSON *object, tuned_entry *entry) {
    const cJSON *member = NULL;
    const char *words = NULL;
    TRY(require_string(file, object, "call", &member, &words));
    char name[64], after = ' ';
    if (sscanf(words, " %63[a-z0-9_]%c", name, &after) == 2 && after == ' ' && !op_find(name))
        entry->foreign_call = member->valuestring;
    else if (call_parse(words, &entry->range) != DG_OK)
        return JSON_FAIL(file, member, "%s", error_text());
    return DG_OK;
}

static dg_status read_config(const json_file *file, const cJSON *object, tuned_entry *entry) {
    const cJSON *member = NULL;
    const char *words = NULL;
    TRY(require_string(file, object, "config", &member, &words));
    if (config_filter_parse(NULL, words, &(config_filter){0}) != DG_OK)
        return JSON_FAIL(file, member, "%s", error_text());
    entry->config = member->valuestring;
    return DG_OK;
}

static dg_status read_flag(const json_file *file, const cJSON *object, const char *key, bool *flag) {
    const cJSON *member = NULL;
    TRY(json_find(file, object, key, &member));
    if (!member)
        return DG_OK;
    text value = {0};
    dg_status status = json_scalar(file, member, &value);
    if (status == DG_OK && !number_parse_flag(text_string(&value), flag))
        status = JSON_FAIL(file, member, "%s = '%.64s': must be true or false", key, text_string(&value));
    text_free(&value);
    return status;
}

/* Only people read a time, so whatever is not one counts as unknown, which is 0. */
static double read_time(const cJSON *object, const char *key) {
    const cJSON *member = cJSON_GetObjectItemCaseSensitive(object, key);
    double microseconds = cJSON_IsNumber(member) ? member->valuedouble : 0;
    if (cJSON_IsString(member) && !number_parse_real(member->valuestring, &microseconds))
        return 0;
    return microseconds > 0 && microseconds <= MAX_MICROSECONDS ? microseconds : 0;
}

static dg_status read_entry(const json_file *file, const cJSON *object, const device_info *device, tuned_table *table) {
    static const char *const keys[] = {"call", "config", "sm_budget", "batch_invariant", "us", "default_us", NULL};
    if (!cJSON_IsObject(object))
        return JSON_FAIL(file, object, "an entry must be an object, {\"call\": \"...\", \"config\": \"...\"}");
    tuned_entry entry = {0};
    const cJSON *budget = NULL;
    int64_t sms = 0;
    TRY(json_expect_keys(file, object, keys));
    TRY(read_call(file, object, &entry));
    TRY(read_config(file, object, &entry));
    TRY(json_find(file, object, "sm_budget", &budget));
    if (budget)
        TRY(json_integer(file, budget, 0, device->sm_count, &sms));
    entry.sm_budget = sms < device->sm_count ? (int)sms : 0;
    TRY(read_flag(file, object, "batch_invariant", &entry.batch_invariant));
    entry.microseconds = read_time(object, "us");
    entry.default_microseconds = read_time(object, "default_us");
    return tuned_table_add(table, &entry) == DG_OK ? DG_OK : JSON_FAIL(file, object, "%s", error_text());
}

static dg_status expect_card(const json_file *file, const device_info *device) {
    const cJSON *member = NULL, *count = NULL;
    const char *name = NULL;
    int64_t sm_count = 0;
    TRY(require_string(file, file->root, "device", &member, &name));
    TRY(json_require(file, file->root, "sm_count", &count));
    TRY(json_integer(file, count, 1, INT32_MAX, &sm_count));
    if (strcmp(name, device->name) != 0 || sm_count != device->sm_count)
        return JSON_FAIL(file, member, "made for another card, \"%.96s\" with %d SMs, not \"%s\" with %d", name,
                         (int)sm_count, device->name, device->sm_count);
    return DG_OK;
}

static dg_status read_table(const json_file *file, const device_info *device, tuned_table *table) {
    static const char *const keys[] = {"version", "device", "sm_count", "entries", NULL};
    const cJSON *entries = NULL;
    TRY(json_expect_version(file, "tuned table", TUNED_TABLE_VERSION));
    TRY(json_expect_keys(file, file->root, keys));
    TRY(expect_card(file, device));
    TRY(json_require(file, file->root, "entries", &entries));
    if (!cJSON_IsArray(entries))
        return JSON_FAIL(file, entries, "\"entries\" must be a list, [...]");
    for (const cJSON *item = entries->child; item; item = item->next)
        TRY(read_entry(file, item, device, table));
    tuned_table_index(table);
    return DG_OK;
}

dg_status tuned_table_read_json(const json_file *file, const device_info *device, tuned_table *table) {
    *table = (tuned_table){0};
    const dg_status status = read_table(file, device, table);
    if (status != DG_OK)
        tuned_table_free(table);
    return status;
}

static bool add_time(cJSON *object, const char *key, double microseconds) {
    const double rounded = round(microseconds * 100) / 100;
    return rounded == 0 || cJSON_AddNumberToObject(object, key, rounded);
}

static void format_entry(const tuned_entry *entry, text *out) {
    text call = {0};
    if (entry->foreign_call)
        text_printf(&call, "%s", entry->foreign_call);
    else
        call_format(&entry->range, &call);
    cJSON *object = cJSON_CreateObject();
    const bool complete = !call.failed && cJSON_AddStringToObject(object, "call", call.data) &&
                          (!entry->sm_budget || cJSON_AddNumberToObject(object, "sm_budget", entry->sm_budget)) &&
                          (!entry->batch_invariant || cJSON_AddTrueToObject(object, "batch_invariant")) &&
                          add_time(object, "us", entry->microseconds) &&
                          add_time(object, "default_us", entry->default_microseconds) &&
                          cJSON_AddStringToObject(object, "config", entry->config);
    json_append(out, object, false);
    out->failed |= !complete;
    text_free(&call);
}

void tuned_table_format(const tuned_table *table, const device_info *device, text *out) {
    text_printf(out, "{\n  \"version\": %d,\n  \"device\": ", TUNED_TABLE_VERSION);
    json_append(out, cJSON_CreateString(device->name), false);
    text_printf(out, ",\n  \"sm_count\": %d,\n  \"entries\": [", device->sm_count);
    for (int i = 0; i < table->count; i++) {
        text_printf(out, "%s\n    ", i ? "," : "");
        format_entry(&table->entries[i], out);
    }
    text_printf(out, "\n  ]\n}\n");
}
