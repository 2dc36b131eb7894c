/* Where NVRTC may be, in order of preference. */
#pragma once

#include "jit/settings.h"

/* Gets a name or path and extra flags for dlopen. Returns true to end the search. */
typedef bool nvrtc_visitor(void *context, const char *path, int flags);

/* Visits DG_JIT_NVRTC_LIBRARY alone if it is set. Otherwise: a copy that is already loaded, the loader's path,
 * CUDA_HOME, /usr/local/cuda and pip's packages. Returns whether a visit ended the search. */
bool nvrtc_search(const jit_settings *settings, nvrtc_visitor *visit, void *context);
