// For a kernel that runs beside the GEMM before it, on SMs which that leaves free, and takes its results as
// gemm/progress.cuh reports them. Its blocks start only once all the GEMM's have, and so hold nothing that it waits
// for.
#pragma once
#include "ptx/ordering.cuh"

// One thread acquires the elements, [flag], and passes them on, [barrier].
inline void await_progress(const u32 *counter, u32 elements) {
    if (threadIdx.x == 0) {
        while (load_acquire(counter) != elements)
            __nanosleep(200);
    }
    sync_block();
}

// One block still waits for the GEMM to end, so that [grid] carries down the chain.
inline void end_following() {
    if (threadIdx.x == 0 && blockIdx.x + 1 == gridDim.x && blockIdx.y + 1 == gridDim.y)
        wait_for_earlier_kernels();
}
