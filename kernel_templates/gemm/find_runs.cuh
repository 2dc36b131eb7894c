// Turns a group id for each row into runs of rows. A single block, with a thread for each span of `alignment` rows.
// A span belongs to the group of its first row, and holds that group's rows up to the last one with that id.
#include "gemm/params.h"
#include "ptx/scan.cuh"

static_assert(PARAM_BYTES == sizeof(FindRunsParams));

constexpr int NO_GROUP = -1;

__forceinline__ int group_at(const FindRunsParams &p, int row) {
    const int id = row >= 0 && row < p.m ? p.ids[row] : NO_GROUP;
    return id >= 0 && id < p.groups ? id : NO_GROUP;
}

// One past the span's last row of the group.
__forceinline__ int end_in_span(const FindRunsParams &p, int first, int group) {
    int end = first;
    for (int row = first; row < first + p.alignment; row += 16)
#pragma unroll
        for (int i = 0; i < 16; i++)
            end = p.ids[min(row + i, p.m - 1)] == group ? row + i + 1 : end;
    return min(end, p.m);
}

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL_NAME(const __grid_constant__ FindRunsParams p) {
    __shared__ int warp_starts[32];
    wait_for_earlier_kernels();
    let_next_kernel_start();
    const int warp = threadIdx.x / 32;
    int runs_before = 0;
    for (int base = 0; base < p.m; base += THREADS * p.alignment) {
        const int first = base + threadIdx.x * p.alignment, next = first + p.alignment;
        const int group = group_at(p, first), last = group_at(p, next - 1), after = group_at(p, next);
        const int before = group_at(p, first - p.alignment), before_last = group_at(p, first - 1);
        const bool starts = group != NO_GROUP && (before != group || before_last != group);
        const bool ends = group != NO_GROUP && (last != group || after != group);

        const int started_in_warp = running_sum(starts);
        if (lane_index() == 31)
            warp_starts[warp] = started_in_warp;
        __syncthreads();
        const int lane_starts = lane_index() < THREADS / 32 ? warp_starts[lane_index()] : 0;
        RowRun *run = p.runs + (runs_before + __reduce_add_sync(ALL_LANES, lane_index() < warp ? lane_starts : 0) +
                                started_in_warp - 1);
        runs_before += __reduce_add_sync(ALL_LANES, lane_starts);
        if (starts)
            run->start = first, run->group = group;
        if (ends)
            run->end = last == group ? next : end_in_span(p, first, group);
        __syncthreads();
    }
    if (threadIdx.x == 0)
        *p.run_count = runs_before;
}
