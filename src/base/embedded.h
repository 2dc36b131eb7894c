/* Files that the build puts inside the library. */
#pragma once

#include <stddef.h>

typedef struct {
    const char *name; /* Relative to its folder, such as "ptx/tma.cuh". */
    const char *data; /* Null-terminated. */
    size_t length;
} embedded_file;

/* Each list ends with a null name. */
extern const embedded_file embedded_templates[];       /* kernel_templates/ */
extern const embedded_file embedded_device_profiles[]; /* cache/devices/ */
