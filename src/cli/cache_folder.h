/* The files that dgjit wrote in one cache folder, known by their names. All others are invisible here. */
#pragma once

#include "dgjit/core.h"
#include "jit/cache_entry.h"

#include <stdbool.h>
#include <time.h>

typedef enum {
    CACHE_FILE_ENTRY,    /* NAME-KEY.dgk */
    CACHE_FILE_DUMP,     /* Source, PTX, cubin or SASS, beside an entry. */
    CACHE_FILE_TEMPORARY /* Either of them, half written. */
} cache_file_kind;

typedef struct {
    char *path;
    const char *name; /* Within `path`. */
    int name_length;  /* Of NAME, which "-KEY" follows. */
    cache_file_kind kind;
    bool is_link; /* Engines follow a symbolic link, but dgjit never makes one. */
    int64_t bytes;
    struct timespec read_at;
    time_t used_at; /* When it was last read or written. */
} cache_file;

enum { CACHE_KEY_DIGITS = 2 * sizeof(cache_key) };

typedef struct {
    bool exists;
    cache_file *files; /* In order of name. */
    int count;
    int64_t bytes;
} cache_folder;

/* A folder that does not exist is empty. After a failure there is nothing to free. */
dg_status cache_folder_scan(const char *path, cache_folder *folder);
void cache_folder_free(cache_folder *folder);

/* cache_entry_read that keeps no cubin, and does not count as a use of the entry. */
entry_state cache_file_inspect(const cache_file *file, cache_entry *entry, const char **problem);
/* Whether cache_file_inspect found a sound entry from an older release of dgjit, or in another format. */
bool cache_entry_outdated(entry_state state, const cache_entry *entry);
