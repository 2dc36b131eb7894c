// Memory is idle while the router runs, and the shared experts' weights do not depend on its result. So a layer's first
// kernel asks L2 for them before it waits.
#pragma once
#include "layer/params.h"
#include "ptx/copy.cuh"

// For one thread of each block.
inline void prefetch_shared_experts(const shared_prefetch &p) {
#pragma unroll
    for (int i = 0; i < 2; i++)
        if (p.part_bytes[i] > 0)
            prefetch_bytes_to_l2(p.matrices[i] + (blockIdx.y * gridDim.x + blockIdx.x) * p.part_bytes[i],
                                 p.part_bytes[i], L2_EVICT_NORMAL);
}
