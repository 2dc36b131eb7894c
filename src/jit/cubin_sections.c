#include "jit/cubin_sections.h"

#include "base/text.h"

#include <elf.h>
#include <string.h>

static Elf64_Shdr section_at(const char *file, const Elf64_Ehdr *header, size_t index) {
    Elf64_Shdr section;
    memcpy(&section, file + header->e_shoff + index * header->e_shentsize, sizeof section);
    return section;
}

cubin_section cubin_find_section(const void *cubin, const char *prefix, const char *kernel_name) {
    const char *file = cubin;
    Elf64_Ehdr header;
    memcpy(&header, file, sizeof header);
    if (memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 || header.e_shstrndx >= header.e_shnum)
        return (cubin_section){0};
    const char *names = file + section_at(file, &header, header.e_shstrndx).sh_offset;
    for (size_t i = 0; i < header.e_shnum; i++) {
        const Elf64_Shdr section = section_at(file, &header, i);
        const char *name = names + section.sh_name;
        if (starts_with(name, prefix) && strcmp(name + strlen(prefix), kernel_name) == 0)
            return (cubin_section){section.sh_offset, section.sh_size};
    }
    return (cubin_section){0};
}
