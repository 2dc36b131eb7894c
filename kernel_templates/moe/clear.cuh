// DG_COMM_KERNEL_DEBUG: zeroes all of the buffer but its header after a call, so that a read of stale data shows.
#include "moe/params.h"
#include "ptx/basics.cuh"

static_assert(PARAM_BYTES == sizeof(ClearParams));

extern "C" __global__ void KERNEL_NAME(const __grid_constant__ ClearParams p) {
    wait_for_earlier_kernels();
    for (i64 chunk = blockIdx.x * blockDim.x + threadIdx.x; chunk < p.bytes / 16; chunk += gridDim.x * blockDim.x)
        ((uint4 *)p.start)[chunk] = {};
}
