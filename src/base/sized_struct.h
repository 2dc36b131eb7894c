/* Public structs start with their size and flags, so that programs and libraries of different versions agree. */
#pragma once

#include "dgjit/core.h"

#include <stddef.h>

/* Far above any real struct: a larger size was never set, and reading that far could fault. */
enum { SIZED_STRUCT_MAX_BYTES = 4096 };

typedef struct {
    const char *name;
    size_t first_bytes; /* Its size in the version that introduced it. */
    size_t bytes;
    uint32_t known_flags;
} struct_format;

/* The size of `type` up to and including `member`. */
#define SIZE_THROUGH(type, member) (offsetof(type, member) + sizeof(((type *)NULL)->member))

/* Copies the caller's struct. Members that an older program lacks become zero, and those that only a newer one has
 * must be zero. */
dg_status sized_struct_read(const struct_format *format, const void *given, void *copy);
dg_status sized_struct_expect_reserved(const char *name, int32_t reserved);
