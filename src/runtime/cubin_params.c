#include "runtime/cubin_params.h"

#include "jit/cubin_sections.h"

#include <stdint.h>
#include <string.h>

/* A kernel's section ".nv.info." is a run of these. */
typedef struct {
    uint8_t format, attribute;
    uint16_t value; /* In FORMAT_SIZED, the bytes that follow. */
} info_record;

enum { FORMAT_SIZED = 4, ATTRIBUTE_PARAM = 0x17, ATTRIBUTE_LARGE_PARAM = 0x45 };

static int count_param_records(const char *records, size_t bytes) {
    int count = 0;
    for (size_t at = 0; at + sizeof(info_record) <= bytes;) {
        info_record record;
        memcpy(&record, records + at, sizeof record);
        count += record.attribute == ATTRIBUTE_PARAM || record.attribute == ATTRIBUTE_LARGE_PARAM;
        at += sizeof record + (record.format == FORMAT_SIZED ? record.value : 0);
    }
    return count;
}

int cubin_param_count(const void *cubin, const char *kernel_name) {
    const cubin_section info = cubin_find_section(cubin, ".nv.info.", kernel_name);
    return count_param_records((const char *)cubin + info.offset, info.bytes);
}
