#pragma once

/* How many parameters a kernel in NVRTC's output lists. 0 if it lists none in a form known here. */
int cubin_param_count(const void *cubin, const char *kernel_name);
