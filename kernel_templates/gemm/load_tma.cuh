// Loads a tile's rows of A or of B by TMA, one stage at a time. Each operand has a warp of its own, because with narrow
// tiles the time to issue a stage bounds the kernel.
#pragma once
#include "gemm/interleaved_rows.cuh"
#include "gemm/stages.cuh"
#include "ptx/tensor_map.cuh"

enum Operand { OPERAND_A, OPERAND_B };

__forceinline__ void prefetch_tensor_maps(const TmaParams &p) {
    if (!elect_one())
        return;
    prefetch_tensor_map(&p.map);
    if (p.tail_row > 0)
        prefetch_tensor_map(&p.tail_map);
}

// Only boxes that hold valid rows are loaded. The rest of a stage keeps old bytes, which reach only results that are
// never stored. Blocks that share the operand take turns at its boxes.
template <Operand OPERAND>
struct TmaLoad {
    using Params = TmaParams;
    static constexpr int COMMITS = 1;
    static constexpr bool IS_A = OPERAND == OPERAND_A, MN_MAJOR = IS_A ? A_MN_MAJOR : B_MN_MAJOR;
    static constexpr int ROW_BYTES = IS_A ? A_ROW_BYTES : B_ROW_BYTES, STRIPS = ceil_div(ROW_BYTES, STRIP_BYTES);
    static constexpr int BOX_ROW_BYTES = ROW_BYTES / STRIPS, STRIP_STRIDE = (IS_A ? TILE_M : TILE_N) * BOX_ROW_BYTES;
    // A stage's depth in the tensor map's elements, which for 4-bit values are bytes.
    static constexpr int DEPTH = ROW_BYTES / type_bytes(IS_A ? A_TYPE : B_TYPE);
    // Only such operands are ever batch-reduced.
    static constexpr bool BOTH_16_BIT = type_bytes(B_TYPE) == 2;
    static_assert(!MN_MAJOR || STRIPS == 1);

    const TmaParams &p;
    const TensorMap *map;
    const int box_rows = p.box_rows.value;
    int sharers;
    int first_row, own_row, rows, batch, k, k_count;
    int tail_row; // From `first_row`. Negative if the tile has no tail box.
    u32 ranks, bytes;
    bool interleaved;

    static __forceinline__ void set_up(const Params &p) { prefetch_tensor_maps(p); }

    __forceinline__ TmaLoad(const TmaParams &p, const ClusterPlace &place, const Tile &tile)
        : p(p), map(map_for(p, tile)), sharers(IS_A ? place.shape.cluster_n : 1 + place.shares_b(tile)),
          first_row(uniform(IS_A ? tile.row : tile.column)),
          own_row((IS_A ? place.n : place.m & (sharers - 1)) * box_rows),
          rows(uniform(IS_A ? tile.rows : tile.columns)), batch(uniform(IS_A ? tile.a_batch : tile.b_batch)),
          k(uniform(tile.k_first) * DEPTH - (IS_A && B_IN_PANELS ? p.k_lead : 0)), k_count(uniform(tile.k_count)),
          bytes(uniform((rows + box_rows - 1u) / p.box_rows * box_rows * ROW_BYTES)),
          interleaved(!IS_A && has_interleaved_rows(tile)) {
        tail_row = p.tail_row > 0 ? p.tail_row - first_row : -1;
        if (u32(tail_row) < u32(rows))
            bytes = rows * ROW_BYTES;
        ranks = uniform(p.sharers << (place.group_first + (IS_A ? place.m * place.shape.cluster_n : place.n)));
    }

    // A 16-bit slice of K whose first block is not 0 lies on whole blocks of the call's own map, which needs no fence.
    // The warp that published the tile had waited for the kernel that wrote the others.
    static __forceinline__ const TensorMap *map_for(const TmaParams &p, const Tile &tile) {
        if (!HAS_GROUP_MAPS || uniform(tile.k_count == 0 || (BOTH_16_BIT && tile.k_first > 0)))
            return &p.map;
        const TensorMap *own = p.group_maps + 2 * uniform(tile.d_batch);
        acquire_tensor_map(own);
        return own;
    }

    // Otherwise it is small or has just been written, and so is in L2.
    static constexpr bool MAY_COME_FROM_MEMORY = !IS_A || BOTH_16_BIT;

    __forceinline__ const TensorMap *map_at(int row) const { return row == tail_row ? &p.tail_map : map; }

    __forceinline__ Coordinates box_at(int row, int strip) const {
        if (!IS_A && B_HAS_GAP && row >= TILE_N / 2)
            row += p.gap;
        const int own_k = k + strip * (DEPTH / STRIPS);
        if (!IS_A && B_UP_ROW != 0 && interleaved)
            return interleaved_box(own_k, first_row + row, batch);
        return MN_MAJOR ? Coordinates{first_row + row, own_k, batch} : Coordinates{own_k, first_row + row, batch};
    }

    // A batch-reduced product walks on into the next batch.
    __forceinline__ void advance() {
        k += DEPTH;
        if (BOTH_16_BIT && k == p.k_blocks * DEPTH)
            k = 0, batch += 1 + p.skipped_batches;
    }

    // Calls visit(offset in the operand's part of a stage, coordinates) for each strip of a box of rows.
    template <class Visit>
    __forceinline__ void for_each_strip(int row, Visit visit) const {
#pragma unroll
        for (int strip = 0; strip < STRIPS; strip++)
            visit(strip * STRIP_STRIDE + row * BOX_ROW_BYTES, box_at(row, strip));
    }

    // The same for all of this block's boxes, with the map of each.
    template <class Visit>
    __forceinline__ void for_each_box(Visit visit) const {
#pragma unroll 1
        for (int row = own_row; row < rows; row += sharers * box_rows)
            for_each_strip(row, [&](u32 offset, Coordinates at) { visit(offset, map_at(row), at); });
    }

    template <class Issue>
    __forceinline__ void fill_stages(StageWriter &stages, Issue issue) {
#pragma unroll 1
        for (int left = k_count; left > 0; left--, advance()) {
            const Stage stage = stages.acquire();
            if (elect_one()) {
                StageRing::commit_bytes(stage.slot, bytes);
                issue(stage.operands() + (IS_A ? 0 : B_OFFSET), stage.full());
            }
        }
    }

    // Three loops, so that none decides anything between a stage's release and its copy.
    __forceinline__ void load(StageWriter &stages) {
        const u64 policy = MAY_COME_FROM_MEMORY && p.streams ? L2_EVICT_FIRST : L2_EVICT_NORMAL;
        if (sharers > 1)
            fill_stages(stages, [&](u32 to, u32 full) {
                for_each_box([&](u32 offset, const TensorMap *from, Coordinates at) {
                    multicast_box(to + offset, from, at, full, ranks, policy);
                });
            });
        else if (rows > 0 && rows <= box_rows)
            fill_stages(stages, [&, only = map_at(0)](u32 to, u32 full) {
                for_each_strip(0, [&](u32 offset, Coordinates at) { load_box(to + offset, only, at, full, policy); });
            });
        else
            fill_stages(stages, [&](u32 to, u32 full) {
                for_each_box([&](u32 offset, const TensorMap *from, Coordinates at) {
                    load_box(to + offset, from, at, full, policy);
                });
            });
    }

    __forceinline__ void prefetch() const {
        TmaLoad ahead = *this;
#pragma unroll 1
        for (int left = min(p.prefetch_blocks, k_count); left > 0; left--, ahead.advance())
            if (elect_one())
                ahead.for_each_box([](u32, const TensorMap *from, Coordinates at) { prefetch_box_to_l2(from, at); });
    }
};

using TmaBLoader = TmaLoad<OPERAND_B>;

// The ALoader for an A that earlier kernels have finished.
struct TmaALoader {
    using Params = TmaParams;
    static constexpr int COMMITS = TmaLoad<OPERAND_A>::COMMITS;
    static constexpr bool USES_STORE_WARP = false;

    static __forceinline__ void set_up(const Params &p) { prefetch_tensor_maps(p); }
    static __forceinline__ void await(const Params &, const Tile &) { wait_for_earlier_kernels(); }
    static __forceinline__ void start_in_consumer(const Params &, ConsumerWarp) {}
    static __forceinline__ void run_in_store_warp(const Params &) {}

    static __forceinline__ void load(const Params &p, const ClusterPlace &place, const Tile &tile, StageWriter &stages,
                                     bool is_first) {
        TmaLoad<OPERAND_A> a(p, place, tile);
        if constexpr (a.MAY_COME_FROM_MEMORY)
            if (is_first)
                a.prefetch();
        await(p, tile);
        a.load(stages);
    }
};
