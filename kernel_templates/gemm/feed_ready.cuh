// Feed for an A that earlier kernels have finished.
#pragma once
#include "gemm/tile.cuh"

struct Feed {
    using Params = GemmParams;
    static constexpr bool BRINGS_ROWS = false;

    // Before the block and its cluster first meet.
    static __forceinline__ void set_up(const Params &, int) {}
    static __forceinline__ void bring_first_rows(const Params &, MathWarp) {}
    static __forceinline__ void bring_other_rows(const Params &) {}
    // Returns once the tile's rows of A and their scales may be read.
    static __forceinline__ void await(const Params &, const Tile &) { wait_for_earlier_kernels(); }
    static __forceinline__ const GemmParams &scales(const Params &p, const Tile &) { return p; }
};
