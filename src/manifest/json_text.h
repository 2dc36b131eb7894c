/* Turns a file as people save it into JSON that cJSON reads faithfully. Only json.c uses this. */
#pragma once

#include "base/text.h"
#include "dgjit/core.h"

typedef struct {
    text strict; /* UTF-8 with the file's own line numbers, in which Infinity and NaN have become 1e999. */
    text lines;  /* An int for each value, in the order in which they start: its line. */
} json_text;

/* Refuses what cJSON would misread or could not explain. Free both members, after a failure too. */
dg_status json_text_prepare(const char *name, const char *bytes, size_t length, json_text *prepared);
