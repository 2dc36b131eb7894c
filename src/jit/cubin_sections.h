/* A cubin is an ELF file with several sections for each kernel, as `cuobjdump -elf` shows them. */
#pragma once

#include <stddef.h>

typedef struct {
    size_t offset, bytes;
} cubin_section;

/* The section named `prefix` and then `kernel_name`, in NVRTC's output. It has no bytes if there is none. */
cubin_section cubin_find_section(const void *cubin, const char *prefix, const char *kernel_name);
