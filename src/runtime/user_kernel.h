/* What is behind a dg_kernel: a filled template. Each GPU's kernel table holds what was loaded from it. */
#pragma once

#include "base/text.h"
#include "dgjit/jit.h"

struct dg_kernel {
    dg_kernel *next;
    const dg_context *context;
    text source;
    uint64_t hash; /* Of the source. */
    char entry[];
};

void user_kernels_free(dg_kernel *first);
