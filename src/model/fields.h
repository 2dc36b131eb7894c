/* Looks up a config's fields. After a failure every lookup finds nothing, so callers look at `status` once. */
#pragma once

#include "manifest/json.h"

enum { FIELDS_MAX_SCOPES = 5, FIELD_MAX_SIZE = 1 << 20 };

typedef struct {
    const json_file *file;
    const cJSON *scopes[FIELDS_MAX_SCOPES]; /* The innermost object comes last, and is searched first. */
    int scope_count;
    dg_status status;
} field_reader;

/* A number with its place in the file, for errors. An absent one is 0 and null. */
typedef struct {
    int64_t value;
    const cJSON *source;
} model_size;

/* The spellings of one field. */
#define KEYS(...) ((const char *const[]){__VA_ARGS__, NULL})

/* Reads the language model's fields, which a multimodal config nests. */
field_reader fields_of_model(const json_file *file);
/* Reads the member `key` of the model, if there is one, before the model's own fields. Close it with fields_join. */
field_reader fields_within(field_reader *parent, const char *key);
/* Reads `object` alone, which may be null. Close it with fields_join. */
field_reader fields_of(field_reader *parent, const cJSON *object);
void fields_join(field_reader *parent, const field_reader *child);

/* The first spelling that is there, or null. */
const cJSON *fields_find(field_reader *reader, const char *const *keys);
const cJSON *fields_list(field_reader *reader, const char *const *keys);
/* From 0 to FIELD_MAX_SIZE. Spellings that are there together must agree, as must the layers in a list, zeros aside. */
model_size fields_size(field_reader *reader, const char *const *keys);
/* The same, but at least 1. */
model_size fields_required_size(field_reader *reader, const char *const *keys);
/* "" if it is absent. */
const char *fields_string(field_reader *reader, const char *const *keys);
bool fields_flag(field_reader *reader, const char *const *keys, bool fallback);
/* Finite and not negative. */
double fields_real(field_reader *reader, const char *const *keys, double fallback);

/* For an `item` of `list`. */
int64_t fields_item_size(field_reader *reader, const cJSON *list, const cJSON *item);
const char *fields_item_string(field_reader *reader, const cJSON *list, const cJSON *item);

#define FIELDS_FAIL(reader, item, ...)                                                                                 \
    ((reader)->status = (reader)->status != DG_OK ? (reader)->status : JSON_FAIL((reader)->file, item, __VA_ARGS__))
