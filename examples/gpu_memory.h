/* The little CUDA that the examples need, through dlopen. A real engine has its own. Failures end the program. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* What test runners count as skipped. */
enum { EXIT_NO_GPU = 77 };

/* Makes the first GPU's context current. False if there is no driver or no GPU. */
bool gpu_start(void);
/* The same for the GPU of this number, counting round where there are fewer. */
bool gpu_start_on(int ordinal);
/* New GPU memory, holding a copy of `host` unless that is null. */
void *gpu_buffer(const void *host, size_t bytes);
/* Waits for the default stream. */
void gpu_read(void *host, const void *buffer, size_t bytes);

/* dlsym, for a symbol that must exist. */
void *require_symbol(void *library, const char *name);
