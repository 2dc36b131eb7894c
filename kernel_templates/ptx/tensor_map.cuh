// Tensor maps that one kernel writes to global memory for a later one.
#pragma once
#include "ptx/basics.cuh"

__forceinline__ void retarget_tensor_map(void *map, const void *address, u64 row_stride_bytes) {
    asm volatile("tensormap.replace.tile.global_address.global.b1024.b64 [%0], %1;"
                 "tensormap.replace.tile.global_stride.global.b1024.b64 [%0], 0, %2;"
                 "fence.proxy.tensormap::generic.release.gpu;"
                 :
                 : "l"(map), "l"(address), "l"(row_stride_bytes)
                 : "memory");
}

// Drops any stale copy that the TMA unit holds.
__forceinline__ void acquire_tensor_map(const void *map) {
    asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(map) : "memory");
}
