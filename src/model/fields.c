#include "model/fields.h"

#include "base/arith.h"
#include "manifest/number.h"

#include <float.h>
#include <inttypes.h>
#include <string.h>

static const cJSON *find_in(field_reader *reader, const cJSON *object, const char *key) {
    const cJSON *member = NULL;
    if (reader->status == DG_OK)
        reader->status = json_find(reader->file, object, key, &member);
    return reader->status == DG_OK ? member : NULL;
}

static void enter(field_reader *reader, const cJSON *object) {
    if (cJSON_IsObject(object))
        reader->scopes[reader->scope_count++] = object;
    else if (object)
        FIELDS_FAIL(reader, object, "\"%.64s\" must be an object, {...}",
                    object->string ? object->string : "each item");
}

field_reader fields_of_model(const json_file *file) {
    static const char *const nests[][4] = {{"thinker_config"}, {"llm_config", "language_config"}, {"text_config"}};
    field_reader reader = {.file = file, .scopes = {file->root}, .scope_count = 1};
    for (int depth = 0; depth < COUNT_OF(nests); depth++)
        enter(&reader, fields_find(&reader, nests[depth]));
    return reader;
}

field_reader fields_within(field_reader *parent, const char *key) {
    field_reader reader = *parent;
    enter(&reader, fields_find(&reader, KEYS(key)));
    return reader;
}

field_reader fields_of(field_reader *parent, const cJSON *object) {
    field_reader reader = {.file = parent->file, .status = parent->status};
    enter(&reader, object);
    return reader;
}

void fields_join(field_reader *parent, const field_reader *child) {
    if (parent->status == DG_OK)
        parent->status = child->status;
}

/* Also sets `scope` to the object that holds it. */
static const cJSON *find_with_scope(field_reader *reader, const char *const *keys, const cJSON **scope) {
    for (int i = reader->scope_count - 1; i >= 0; i--) {
        *scope = reader->scopes[i];
        for (const char *const *key = keys; *key; key++) {
            const cJSON *member = find_in(reader, *scope, *key);
            if (member)
                return member;
        }
    }
    return NULL;
}

const cJSON *fields_find(field_reader *reader, const char *const *keys) {
    const cJSON *scope = NULL;
    return find_with_scope(reader, keys, &scope);
}

const cJSON *fields_list(field_reader *reader, const char *const *keys) {
    const cJSON *member = fields_find(reader, keys);
    if (!member || cJSON_IsArray(member))
        return member;
    FIELDS_FAIL(reader, member, "\"%s\" must be a list, [...]", member->string);
    return NULL;
}

/* Some families give a size once for each layer. */
static int64_t read_integer(field_reader *reader, const cJSON *member, int64_t min) {
    int64_t value = 0;
    if (!cJSON_IsArray(member) || !member->child) {
        reader->status = json_integer(reader->file, member, min, FIELD_MAX_SIZE, &value);
        return value;
    }
    const cJSON *item = NULL;
    cJSON_ArrayForEach(item, member) {
        const int64_t layers = fields_item_size(reader, member, item);
        if (layers > 0 && value > 0 && layers != value)
            FIELDS_FAIL(reader, item,
                        "%s gives both %" PRId64 " and %" PRId64
                        ": layers must agree. Record a manifest for this model",
                        member->string, value, layers);
        value = layers > 0 ? layers : value;
    }
    if (value < min)
        FIELDS_FAIL(reader, member, "%s is 0 in every layer", member->string);
    return value;
}

static model_size read_size(field_reader *reader, const char *const *keys, int64_t min) {
    const cJSON *scope = NULL;
    model_size size = {0};
    if (!find_with_scope(reader, keys, &scope))
        return size;
    for (const char *const *key = keys; *key; key++) {
        model_size spelled = {.source = find_in(reader, scope, *key)};
        if (!spelled.source)
            continue;
        spelled.value = read_integer(reader, spelled.source, min);
        if (!size.source)
            size = spelled;
        else if (spelled.value != size.value)
            FIELDS_FAIL(reader, spelled.source, "%s = %" PRId64 ": contradicts %s = %" PRId64, *key, spelled.value,
                        size.source->string, size.value);
    }
    return reader->status == DG_OK ? size : (model_size){0};
}

model_size fields_size(field_reader *reader, const char *const *keys) {
    return read_size(reader, keys, 0);
}

model_size fields_required_size(field_reader *reader, const char *const *keys) {
    const model_size size = read_size(reader, keys, 1);
    if (!size.source)
        FIELDS_FAIL(reader, reader->scopes[reader->scope_count - 1], "\"%s\" is missing", keys[0]);
    return size;
}

const char *fields_string(field_reader *reader, const char *const *keys) {
    const cJSON *member = fields_find(reader, keys);
    const char *value = "";
    if (member)
        reader->status = json_string(reader->file, member, &value);
    return value;
}

/* Appends the field as text, and returns it, or null if it is absent or no single value. */
static const cJSON *read_scalar(field_reader *reader, const char *const *keys, text *value) {
    const cJSON *member = fields_find(reader, keys);
    if (member)
        reader->status = json_scalar(reader->file, member, value);
    return reader->status == DG_OK ? member : NULL;
}

bool fields_flag(field_reader *reader, const char *const *keys, bool fallback) {
    text value = {0};
    bool flag = fallback;
    const cJSON *member = read_scalar(reader, keys, &value);
    if (member && !number_parse_flag(text_string(&value), &flag))
        FIELDS_FAIL(reader, member, "%s = '%.64s': must be true or false", member->string, text_string(&value));
    text_free(&value);
    return flag;
}

double fields_real(field_reader *reader, const char *const *keys, double fallback) {
    text value = {0};
    double real = fallback;
    const cJSON *member = read_scalar(reader, keys, &value);
    if (member && !(number_parse_real(text_string(&value), &real) && real >= 0 && real <= FLT_MAX))
        FIELDS_FAIL(reader, member, "%s = '%.64s': must be a number from 0 to the largest in FP32", member->string,
                    text_string(&value));
    text_free(&value);
    return real;
}

int64_t fields_item_size(field_reader *reader, const cJSON *list, const cJSON *item) {
    cJSON named = *item;
    named.string = list->string; /* For the error. */
    int64_t value = 0;
    if (reader->status == DG_OK)
        reader->status = json_integer(reader->file, &named, 0, FIELD_MAX_SIZE, &value);
    return reader->status == DG_OK ? value : 0;
}

const char *fields_item_string(field_reader *reader, const cJSON *list, const cJSON *item) {
    if (cJSON_IsString(item))
        return item->valuestring;
    FIELDS_FAIL(reader, item, "\"%s\" must hold strings", list->string);
    return "";
}
