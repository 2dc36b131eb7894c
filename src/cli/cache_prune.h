/* Removing files from a cache folder. An engine loads from bytes that it has read, so it never minds. */
#pragma once

#include "cli/cache_folder.h"

typedef struct {
    int64_t max_bytes, max_age_seconds; /* INT64_MAX: no limit. */
    bool outdated, dry_run;
} prune_rules;

/* Prints what goes and a summary. Goes on past a file that cannot be removed, and then fails. */
dg_status cache_prune(const char *path, const cache_folder *folder, const prune_rules *rules);
