#pragma once

#include "base/text.h"
#include "dgjit/core.h"

/* Appends the SASS of a cubin file. Runs cuobjdump, without a shell, from `cuda_home` (which may be null), PATH or
 * /usr/local/cuda. */
dg_status disassemble(const char *cuda_home, const char *cubin_path, text *sass);
