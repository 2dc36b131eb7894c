#include "runtime/cubin_params.h"

#include <elf.h>
#include <string.h>

/* A cubin is an ELF file. Its section ".nv.info.KERNEL" is a run of records, as `cuobjdump -elf` shows them. */
#define INFO_PREFIX ".nv.info."
typedef struct {
    uint8_t format, attribute;
    uint16_t value; /* In FORMAT_SIZED, the bytes that follow. */
} info_record;

enum { FORMAT_SIZED = 4, ATTRIBUTE_PARAM = 0x17, ATTRIBUTE_LARGE_PARAM = 0x45 };

static Elf64_Shdr section_at(const char *file, const Elf64_Ehdr *header, size_t index) {
    Elf64_Shdr section;
    memcpy(&section, file + header->e_shoff + index * header->e_shentsize, sizeof section);
    return section;
}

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
    const char *file = cubin;
    Elf64_Ehdr header;
    memcpy(&header, file, sizeof header);
    if (memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 || header.e_shstrndx >= header.e_shnum)
        return 0;
    const char *names = file + section_at(file, &header, header.e_shstrndx).sh_offset;
    const size_t prefix_length = strlen(INFO_PREFIX);
    for (size_t i = 0; i < header.e_shnum; i++) {
        const Elf64_Shdr section = section_at(file, &header, i);
        const char *name = names + section.sh_name;
        if (strncmp(name, INFO_PREFIX, prefix_length) == 0 && strcmp(name + prefix_length, kernel_name) == 0)
            return count_param_records(file + section.sh_offset, section.sh_size);
    }
    return 0;
}
