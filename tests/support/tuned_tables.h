/* Tuned tables for tests. For those that use scratch_setup. */
#pragma once

#include "support/planning.h"

/* A table for `device` with `entries`, which is JSON text, between the brackets. */
const char *table_text(const device_info *device, const char *entries);
/* An entry's JSON text, with the call and the config of the given rank. */
const char *entry_text(const char *call, const device_info *device, int rank);

/* A call's candidate of the given rank by predicted cost: 0 is the planner's pick. */
op_config ranked_config(const char *call, const device_info *device, int rank);
const char *config_text(const char *call, op_config config);
