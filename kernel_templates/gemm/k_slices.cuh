// Groups along K. Sizes come from GPU memory: negative ones count as 0, others are rounded down to a multiple of 128,
// and slices stop at the end of K.
#pragma once
#include "ptx/basics.cuh"

// Counts slices in units of 128, as a whole warp, for groups in rising order.
struct KSlices {
    const int *sizes;
    int total;
    int passed = 0, first = 0;

    __forceinline__ int size(int group) const { return clamp(sizes[group] / 128, 0, total); }

    // Sets `first` to the group's start, and returns its length.
    __forceinline__ int seek(int group) {
        while (passed < group) {
            const int index = passed + lane_index();
            first = min(first + __reduce_add_sync(ALL_LANES, index < group ? size(index) : 0), total);
            passed = min(passed + 32, group);
        }
        return min(size(group), total - first);
    }
};
