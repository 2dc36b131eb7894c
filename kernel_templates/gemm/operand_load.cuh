// Loads a tile's rows of A and B, one K block at a time.
#pragma once
#include "gemm/ring.cuh"
#include "ptx/copy.cuh"

// Only boxes that hold valid rows are loaded. The rest of a stage keeps old bytes, which reach only results that are
// never stored. Blocks that share the operand take turns at its boxes.
template <bool MN_MAJOR>
struct OperandLoad {
    const TensorMap *map;
    int first_row, rows, box_rows;
    int turn, sharers;
    u32 ranks;

    __forceinline__ u32 bytes() const { return ceil_div(rows, box_rows) * box_rows * ROW_BYTES; }

    template <class Visit>
    __forceinline__ void for_each_box(int k_block, int batch, Visit visit) const {
        const int k = k_block * (ROW_BYTES / ELEMENT_BYTES);
#pragma unroll 1
        for (int row = turn * box_rows; row < rows; row += sharers * box_rows)
            visit(row * ROW_BYTES,
                  MN_MAJOR ? Coordinates{first_row + row, k, batch} : Coordinates{k, first_row + row, batch});
    }

    __forceinline__ void load(u32 to, int k_block, int batch, u32 barrier, u64 l2_policy) const {
        for_each_box(k_block, batch, [&](u32 offset, Coordinates at) {
            if (sharers == 1)
                load_box(to + offset, map, at, barrier, l2_policy);
            else
                multicast_box(to + offset, map, at, barrier, ranks, l2_policy);
        });
    }
};

struct TileLoad {
    const GemmParams &p;
    OperandLoad<A_MN_MAJOR> a;
    OperandLoad<B_MN_MAJOR> b;
    u32 bytes;
    int k_block, a_batch, b_batch;

    // `maps` are A's and B's.
    __forceinline__ TileLoad(const GemmParams &p, const ClusterPlace &place, const TensorMap *maps, const Tile &tile)
        : p(p), k_block(tile.k_first), a_batch(tile.a_batch), b_batch(tile.b_batch) {
        const u32 row_ranks = (1 << p.cluster_n) - 1, plane_ranks = (1 << place.plane_size) - 1;
        a = {maps,
             tile.row,
             tile.rows,
             p.a_box_rows,
             place.n,
             p.cluster_n,
             row_ranks << (place.plane_first + place.m * p.cluster_n)};
        b = {maps + 1,
             tile.column,
             tile.columns,
             p.b_box_rows,
             place.m,
             p.cluster_m,
             plane_ranks / row_ranks << (place.plane_first + place.n)};
        bytes = a.bytes() + b.bytes();
    }

    // A batch-reduced product walks on into the next batch.
    __forceinline__ void advance() {
        if (++k_block == p.k_blocks)
            k_block = 0, a_batch++, b_batch++;
    }

    __forceinline__ void load_next(const Stage &stage) {
        if (elect_one()) {
            barrier_arrive_expecting(stage.full(), bytes);
            b.load(stage.operands + B_OFFSET, k_block, b_batch, stage.full(),
                   p.b_streams ? L2_EVICT_FIRST : L2_EVICT_NORMAL);
            a.load(stage.operands, k_block, a_batch, stage.full(), L2_EVICT_NORMAL);
        }
        advance();
    }

    __forceinline__ void prefetch_next() {
        if (elect_one())
            b.for_each_box(k_block, b_batch, [&](u32, Coordinates at) { prefetch_box_to_l2(b.map, at); });
        advance();
    }
};
