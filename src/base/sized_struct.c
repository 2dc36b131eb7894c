#include "base/sized_struct.h"

#include "base/error.h"

#include <string.h>

dg_status sized_struct_read(const struct_format *format, const void *given, void *copy) {
    if (given == NULL)
        return FAIL(DG_INVALID, "%s is null", format->name);
    const uint32_t *header = given;
    const uint32_t size = header[0];
    if (size < format->first_bytes || size > SIZED_STRUCT_MAX_BYTES)
        return FAIL(DG_INVALID, "%s.size = %u: must be the struct's sizeof, %zu in this version", format->name, size,
                    format->bytes);
    if ((header[1] & ~format->known_flags) != 0)
        return FAIL(DG_UNSUPPORTED, "%s.flags = 0x%x: this version knows only the bits 0x%x", format->name, header[1],
                    format->known_flags);
    for (size_t i = format->bytes; i < size; i++)
        if (((const unsigned char *)given)[i] != 0)
            return FAIL(DG_UNSUPPORTED,
                        "%s sets byte %zu, in a member newer than the %zu bytes that this version knows", format->name,
                        i, format->bytes);
    if (size < format->bytes)
        memset(copy, 0, format->bytes);
    memcpy(copy, given, size < format->bytes ? size : format->bytes);
    return DG_OK;
}

dg_status sized_struct_expect_reserved(const char *name, int32_t reserved) {
    return reserved == 0 ? DG_OK : FAIL(DG_INVALID, "%s.reserved = %d: must be 0", name, reserved);
}
