// Writes the order of K of one matrix. With `group_index` that is a stable counting sort of the columns by group: each
// warp counts a segment of them, and then places it after the earlier segments' columns of the same group.
#include "ptx/report_fault.cuh"
#include "ptx/scan.cuh"
#include "weights/pack_groups.cuh"

constexpr int COUNTERS = ORDER_MAX_GROUPS;

// Every part of a call sorts anew. Only the last reports, or the call's own later parts would be refused.
template <class Describe>
__forceinline__ void refuse(const pack_params &p, int kind, bool found, bool &failed, Describe describe) {
    if (found)
        failed = true;
    report_fault(p.faults, kind, found && p.is_last, describe);
}

extern "C" __global__ void __launch_bounds__(ORDER_THREADS) KERNEL_NAME(const __grid_constant__ pack_params p) {
    __shared__ int before[COUNTERS];         // For each segment and group: its columns, then the earlier segments'.
    __shared__ int starts[ORDER_MAX_GROUPS]; // For each group: its columns, then its first packed column.
    __shared__ bool failed;
    int *const order = order_of(p);
    const int warp = threadIdx.x / 32, lane = lane_index();
    wait_for_earlier_kernels();

    for (int i = threadIdx.x; i < p.packed_k; i += ORDER_THREADS)
        order[i] = !p.is_indexed && u32(i - p.lead) < u32(p.k) ? i - p.lead : NONE;
    clear_gap(p, p.order_at + 4 * i64(p.packed_k), p.bytes);
    if (!p.is_indexed || p.k == 0)
        return;
    for (int i = threadIdx.x; i < COUNTERS; i += ORDER_THREADS)
        before[i] = 0;
    if (threadIdx.x == 0)
        failed = false;
    sync_block(); // [barrier]

    const int segments = min(COUNTERS / p.groups, ORDER_THREADS / 32), length = ceil_div(p.k, segments);
    const int first = warp < segments ? warp * length : p.k, end = min(first + length, p.k);
    const u64 expert = u64(blockIdx.y) << 32;
    for (int column = first + lane; column - lane < end; column += 32) {
        const int group = column < end ? group_index_of(p, p.first_k + column) : 0;
        const bool is_known = u32(group) < u32(p.groups);
        if (column < end && is_known)
            atomicAdd(&before[warp * p.groups + group], 1);
        refuse(p, FAULT_GROUP_INDEX, !is_known, failed, [&] {
            return Fault{{u64(i64(group)), u64(p.groups), expert | u32(p.first_k + column)}};
        });
    }
    sync_block(); // [barrier]
    if (failed)
        return;

    for (int group = threadIdx.x; group < p.groups; group += ORDER_THREADS) {
        int count = 0;
        for (int segment = 0; segment < segments; segment++) {
            const int own = before[segment * p.groups + group];
            before[segment * p.groups + group] = count;
            count += own;
        }
        starts[group] = count;
    }
    sync_block(); // [barrier]

    // A group fills whole blocks. Unless they are ragged, `packed_k` has room only for groups of equal size.
    for (int group = lane, filled = 0; warp == 0 && group - lane < p.groups; group += 32) {
        const bool exists = group < p.groups;
        const int count = exists ? starts[group] : 0,
                  due = exists && !p.is_ragged ? min(p.k - group * p.block_k, p.block_k) : count;
        const int room = ceil_div(count, p.packed_block_k) * p.packed_block_k, through = filled + running_sum(room);
        if (exists)
            starts[group] = through - room;
        filled = __shfl_sync(ALL_LANES, through, 31);
        refuse(p, FAULT_GROUP_SIZE, count != due, failed, [&] {
            return Fault{{u64(count), u64(due), expert | u32(group)}};
        });
    }
    sync_block(); // [barrier], also for the writes of NONE above
    if (failed)
        return;

    for (int column = first + lane; column - lane < end; column += 32) {
        const int group = column < end ? group_index_of(p, p.first_k + column) : NONE;
        const u32 peers = __match_any_sync(ALL_LANES, group), earlier = peers & ((1u << lane) - 1);
        if (group != NONE)
            order[starts[group] + before[warp * p.groups + group] + __popc(earlier)] = column;
        __syncwarp(); // [barrier]
        if (group != NONE && earlier == 0)
            before[warp * p.groups + group] += __popc(peers);
        __syncwarp(); // [barrier]
    }
}
