/* For tests that edit a cache entry's bytes. The offsets are those of docs/cache.md. */
#pragma once

#include <stddef.h>
#include <string.h>
#include <xxhash.h>

enum { ENTRY_CHECKSUM_AT = 8, ENTRY_FORMAT_AT = 24, ENTRY_LIBRARY_VERSION_AT = 48, ENTRY_HEADER_BYTES = 64 };

/* Makes the checksum right again. */
static inline void entry_seal(unsigned char *file, size_t length) {
    XXH128_canonical_t sum;
    XXH128_canonicalFromHash(&sum, XXH3_128bits(file + ENTRY_FORMAT_AT, length - ENTRY_FORMAT_AT));
    memcpy(file + ENTRY_CHECKSUM_AT, &sum, sizeof sum);
}
