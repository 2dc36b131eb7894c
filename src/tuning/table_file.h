/* Where tuned tables are kept: DG_JIT_TUNED_TABLE, or else tuned-CARD.json in a cache folder. */
#pragma once

#include "jit/settings.h"
#include "tuning/table.h"

/* Reads the first table that suits the card, or leaves `table` empty. One that cannot be used is a warning on stderr.
 */
void tuned_table_open(const jit_settings *settings, const device_info *device, tuned_table *table);

/* Appends the path that tuned_table_open tries first, and creates its cache folder. */
dg_status tuned_table_choose_path(const jit_settings *settings, const device_info *device, text *path);

/* Adds `result` to the table at `path`, which is created if need be and replaced whole. Processes take turns. A file
 * that is not a table for this card is refused and left alone. With a null result it only tests all that. */
dg_status tuned_table_update(const char *path, const device_info *device, const tuning_result *result, int *entries);
