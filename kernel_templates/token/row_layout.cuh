// Which rows of a quantizer's input are in use, by the grouped GEMMs' layouts, and their weights.
#pragma once

#include "token/run.cuh"

inline int load_layout(const quantize_params &p, u32 group) {
    return static_cast<int>(load_global(p.layout + group * p.layout_stride));
}

inline u32 masked_row_count(const quantize_params &p) {
    return min(static_cast<u32>(max(load_layout(p, blockIdx.y), 0)), p.rows);
}

// Whether a row belongs to a group and is not padding, by binary search for the first group that ends after it. Ends
// that are out of order can change the answer, but a `group` that is found is always one of the layout's.
inline bool find_group(const quantize_params &p, int row, u32 &group) {
    u32 low = 0, high = p.layout_groups, previous_end = 0;
    while (low < high) {
        const u32 middle = (low + high) / 2;
        const int end = load_layout(p, middle);
        if (end > row) {
            high = middle;
        } else {
            low = middle + 1;
            previous_end = max(end, 0);
        }
    }
    group = low;
    return low < p.layout_groups && row - row % p.alignment >= previous_end;
}

// 1 where none is `wanted`.
inline float load_row_weight(const quantize_params &p, u32 row, bool wanted) {
    const char *const address = p.row_weights + blockIdx.y * p.weight_strides[0] + row * p.weight_strides[1];
    return wanted ? __uint_as_float(load_global(address)) : 1.0F;
}
