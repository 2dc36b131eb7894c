// Makes the tensor maps for E4M3 groups along K, whose rows are as long as their slice. One warp for each group.
#include "gemm/k_slices.cuh"
#include "gemm/params.h"
#include "ptx/tensor_map.cuh"

static_assert(PARAM_BYTES == sizeof(GroupMapsParams));

extern "C" __global__ void __launch_bounds__(32) KERNEL_NAME(const __grid_constant__ GroupMapsParams p) {
    wait_for_earlier_kernels();
    let_next_kernel_start();
    KSlices slices = {p.sizes, p.k_blocks};
    const i64 length = max(slices.seek(blockIdx.x), 1) * 128, first = slices.first * 128;
    if (lane_index() >= 2)
        return;
    const int operand = lane_index();
    TensorMap *map = p.group_maps + 2 * blockIdx.x + operand;
    *map = p.maps[operand];
    // The base moves back by the slice's start, so that K coordinates are the same as for the scales.
    retarget_tensor_map(map, p.data[operand] + first * p.rows[operand] - first, length);
}
