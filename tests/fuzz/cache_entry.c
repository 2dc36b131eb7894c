/* Any bytes, also with a right checksum, are refused with a reason or give exactly the cubin that they hold. */
#include "jit/cache_entry.h"
#include "fuzz/fuzz.h"
#include "support/entry_seal.h"

static entry_state parse(const uint8_t *data, size_t size) {
    cache_entry entry;
    const char *problem = NULL;
    const entry_state state = cache_entry_parse(data, size, &entry, &problem);
    if (state == ENTRY_INTACT) {
        REQUIRE(entry.cubin_bytes > 0 && entry.cubin_bytes == size - ENTRY_HEADER_BYTES);
        REQUIRE(memcmp(entry.cubin, data + ENTRY_HEADER_BYTES, entry.cubin_bytes) == 0);
        cache_entry_free(&entry);
    } else {
        REQUIRE(problem != NULL && entry.cubin == NULL);
    }
    return state;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    parse(data, size);
    uint8_t *sealed = size >= ENTRY_FORMAT_AT ? malloc(size) : NULL;
    if (!sealed)
        return 0;
    entry_seal(memcpy(sealed, data, size), size);
    if (parse(sealed, size) == ENTRY_INTACT) {
        sealed[XXH3_64bits(data, size) % size] ^= 1;
        REQUIRE(parse(sealed, size) == ENTRY_DAMAGED);
    }
    free(sealed);
    return 0;
}
