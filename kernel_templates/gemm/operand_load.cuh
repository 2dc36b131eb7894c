// Loads a tile's rows of A or of B, one K block at a time. Each operand has a warp of its own, because with narrow
// tiles the time to issue a stage bounds the kernel.
#pragma once
#include "gemm/ring.cuh"
#include "ptx/copy.cuh"

enum Operand { OPERAND_A, OPERAND_B };

// Only boxes that hold valid rows are loaded. The rest of a stage keeps old bytes, which reach only results that are
// never stored. Blocks that share the operand take turns at its boxes.
template <Operand OPERAND>
struct OperandLoad {
    static constexpr bool IS_A = OPERAND == OPERAND_A, MN_MAJOR = IS_A ? A_MN_MAJOR : B_MN_MAJOR;
    static constexpr int BYTES_IN_ROW = IS_A ? ROW_BYTES : B_ROW_BYTES, BLOCK_K = BYTES_IN_ROW / ELEMENT_BYTES;
    const GemmParams &p;
    const TensorMap *map;
    const Divisor &box = IS_A ? p.a_box_rows : p.b_box_rows;
    const int box_rows = box.value, sharers = IS_A ? p.cluster_n : p.cluster_m;
    int first_row, own_row, rows, batch, k, k_count;
    int gap;
    int tail_row; // From `first_row`. Negative if the tile has no tail box.
    u32 ranks, bytes;

    __forceinline__ OperandLoad(const GemmParams &p, const ClusterPlace &place, const TensorMap *map, const Tile &tile)
        : p(p), map(map), first_row(uniform(IS_A ? tile.row : tile.column)),
          own_row((IS_A ? place.n : place.m) * box_rows), rows(uniform(IS_A ? tile.rows : tile.columns)),
          batch(uniform(IS_A ? tile.a_batch : tile.b_batch)), k(uniform(tile.k_first) * BLOCK_K),
          k_count(uniform(tile.k_count)), bytes(uniform((rows + box_rows - 1u) / box * box_rows * BYTES_IN_ROW)) {
        gap = B_HAS_GAP ? uniform(tile.b_gap) : 0;
        tail_row = p.tail_rows[OPERAND] > 0 ? p.tail_rows[OPERAND] - first_row : -1;
        if (u32(tail_row) < u32(rows))
            bytes = rows * BYTES_IN_ROW;
        ranks = uniform(IS_A ? ((1 << p.cluster_n) - 1) << (place.plane_first + place.m * p.cluster_n)
                             : p.b_sharers << (place.plane_first + place.n));
    }

    // Otherwise it is small or has just been written, and so is in L2.
    __forceinline__ bool comes_from_memory() const { return !IS_A || (ELEMENT_BYTES == 2 && p.reduces); }

    __forceinline__ const TensorMap *map_at(int row) const { return row == tail_row ? &p.tail_maps[OPERAND] : map; }

    __forceinline__ Coordinates box_at(int row) const {
        if (!IS_A && B_HAS_GAP && row >= TILE_N / 2)
            row += gap;
        return MN_MAJOR ? Coordinates{first_row + row, k, batch} : Coordinates{k, first_row + row, batch};
    }

    // A batch-reduced product, which is always BF16, walks on into the next batch.
    __forceinline__ void advance() {
        k += BLOCK_K;
        if (ELEMENT_BYTES == 2 && k == p.k_blocks * BLOCK_K)
            k = 0, batch++;
    }

    template <class Visit>
    __forceinline__ void for_each_box(Visit visit) const {
#pragma unroll 1
        for (int row = own_row; row < rows; row += sharers * box_rows)
            visit(row);
    }

    template <class Issue>
    __forceinline__ void fill_stages(StageWriter &stages, Issue issue) {
#pragma unroll 1
        for (int left = k_count; left > 0; left--, advance()) {
            const Stage stage = stages.acquire();
            if (elect_one()) {
                barrier_arrive_expecting(stage.full(), bytes);
                issue(stage.operands() + (IS_A ? 0 : B_OFFSET), stage.full());
            }
        }
    }

    __forceinline__ void load(StageWriter &stages) {
        const u64 policy = comes_from_memory() && p.b_streams ? L2_EVICT_FIRST : L2_EVICT_NORMAL;
        if (sharers > 1)
            fill_stages(stages, [&](u32 to, u32 full) {
                for_each_box([&](int row) {
                    multicast_box(to + row * BYTES_IN_ROW, map_at(row), box_at(row), full, ranks, policy);
                });
            });
        else if (rows > 0 && rows <= box_rows)
            fill_stages(stages,
                        [&, only = map_at(0)](u32 to, u32 full) { load_box(to, only, box_at(0), full, policy); });
        else
            fill_stages(stages, [&](u32 to, u32 full) {
                for_each_box(
                    [&](int row) { load_box(to + row * BYTES_IN_ROW, map_at(row), box_at(row), full, policy); });
            });
    }

    __forceinline__ void prefetch() const {
        OperandLoad ahead = *this;
#pragma unroll 1
        for (int left = comes_from_memory() ? min(p.prefetch_blocks, k_count) : 0; left > 0; left--, ahead.advance())
            if (elect_one())
                ahead.for_each_box([&](int row) { prefetch_box_to_l2(map_at(row), ahead.box_at(row)); });
    }
};
