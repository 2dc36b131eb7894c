/* The text of a tuned table. docs/tuning.md has the format. */
#pragma once

#include "manifest/json.h"
#include "tuning/table.h"

enum { TUNED_TABLE_VERSION = 1 };

/* Refuses a table that is damaged or was made for another card. After a failure `table` is empty. */
dg_status tuned_table_read_json(const json_file *file, const device_info *device, tuned_table *table);
/* Appends the file's text, with an entry on each line. */
void tuned_table_format(const tuned_table *table, const device_info *device, text *out);
