/* Lets other warps in between a kernel's FP32 multiplications.
 *
 * A warp keeps its scheduler until it stalls, or an instruction yields. One that scales a product's 64 sums without
 * yielding holds up the other warpgroup's next wgmma, and the tensor cores idle. NVRTC 12.6 never yields there, and
 * 13.0 only between FFMAs. PTX cannot ask for it, so the hint is set in the machine code. */
#pragma once

/* For sm_90 only. Of any two FMULs or FFMAs that follow each other, one then yields. No result changes. */
void cubin_add_yields(void *cubin, const char *kernel_name);
