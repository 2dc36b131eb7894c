// Rows that start at any element, moved in chunks of 16 bytes. A chunk that is aligned on one side of a copy is cut
// from two aligned ones on the other. A row's ends go element by element, so no byte outside it is touched.
#pragma once
#include "ptx/global_memory.cuh"

constexpr int CHUNK_BYTES = 16;

// The bytes from `address` to the next multiple of 16.
__forceinline__ int bytes_to_alignment(const void *address) {
    return -u32(u64(address)) % CHUNK_BYTES;
}

// The chunk that starts `skipped` bytes into `low`, and runs on into `high`.
template <int ELEMENT_BYTES>
__forceinline__ uint4 cut_chunk(uint4 low, uint4 high, u32 skipped) {
    u32 words[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < 6; i++)
        words[i] = skipped & 8 ? words[i + 2] : words[i];
#pragma unroll
    for (int i = 0; i < 5; i++)
        words[i] = skipped & 4 ? words[i + 1] : words[i];
#pragma unroll
    for (int i = 0; i < (ELEMENT_BYTES < 4 ? 4 : 0); i++)
        words[i] = __funnelshift_r(words[i], words[i + 1], 8 * skipped);
    return {words[0], words[1], words[2], words[3]};
}

// The chunk whose elements are element(0), element(1) and so on.
template <int ELEMENT_BYTES, class Element>
__forceinline__ uint4 chunk_of(Element element) {
    constexpr int COUNT = CHUNK_BYTES / ELEMENT_BYTES;
    u32 elements[COUNT], words[4] = {};
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        elements[i] = element(i);
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        words[i * ELEMENT_BYTES / 4] |= elements[i] << i * ELEMENT_BYTES % 4 * 8;
    return {words[0], words[1], words[2], words[3]};
}

// The chunk at `column` of a row in global memory. What lies past the row's `columns` is zero.
template <int ELEMENT_BYTES>
__forceinline__ uint4 load_chunk(const char *row, int column, int columns) {
    const char *from = row + i64{column} * ELEMENT_BYTES;
    const int skipped = u64(from) % CHUNK_BYTES, before = skipped / ELEMENT_BYTES;
    const bool is_inside = column >= before && column - before + 2 * CHUNK_BYTES / ELEMENT_BYTES <= columns;
    // Nothing uses these loads until the others have started, so a warp with a row's end waits for memory only once.
    uint4 low = {}, high = {};
    if (is_inside) {
        load_global<CHUNK_BYTES>(from - skipped, &low.x);
        load_global<CHUNK_BYTES>(from - skipped + CHUNK_BYTES, &high.x);
    }
    uint4 end = {};
    if (!is_inside)
        end = chunk_of<ELEMENT_BYTES>(
            [&](int i) { return column + i < columns ? load_global<ELEMENT_BYTES>(from + i * ELEMENT_BYTES) : 0; });
    const uint4 cut = cut_chunk<ELEMENT_BYTES>(low, high, skipped);
    return {cut.x | end.x, cut.y | end.y, cut.z | end.z, cut.w | end.w};
}
