// The BLoader for weights in panels, which weights/panels.h describes. A stage holds one unit of each of the tile's
// panels, as it lies in memory, so plain bulk copies serve and no tensor map is needed.
#pragma once
#include "gemm/stages.cuh"
#include "weights/panels.h"

constexpr int UNIT_BYTES = PANEL_ROWS * B_ROW_BYTES;

struct PanelLoad {
    using Params = PanelParams;
    static constexpr int COMMITS = 1;
    static_assert(STAGE_K == PANEL_UNIT_K && TILE_N % PANEL_ROWS == 0);

    const Params &p;
    const int panels, k_count, sharers;
    // Blocks that share B each bring their part of every unit.
    const u32 part_bytes, part_offset, ranks;
    const char *next;

    static __forceinline__ void set_up(const Params &) {}

    __forceinline__ PanelLoad(const Params &p, const ClusterPlace &place, const Tile &tile)
        : p(p), panels(uniform(ceil_div(tile.columns, PANEL_ROWS))), k_count(uniform(tile.k_count)),
          sharers(1 + place.shares_b(tile)), part_bytes(UNIT_BYTES >> (sharers - 1)),
          part_offset(place.m * (UNIT_BYTES - part_bytes)), ranks(p.sharers << (place.group_first + place.n)),
          next(p.data + uniform(tile.b_batch) * p.batch_bytes + uniform(tile.column / PANEL_ROWS) * p.panel_bytes +
               i64{uniform(tile.k_first)} * UNIT_BYTES) {}

    // Calls visit(offset in B's part of a stage, address) for the next unit of each panel.
    template <class Visit>
    __forceinline__ void for_each_panel(Visit visit) const {
#pragma unroll
        for (int panel = 0; panel < TILE_N / PANEL_ROWS; panel++)
            if (panel < panels)
                visit(panel * UNIT_BYTES, next + panel * p.panel_bytes);
    }

    __forceinline__ void load(StageWriter &stages) {
        const u64 policy = p.streams ? L2_EVICT_FIRST : L2_EVICT_NORMAL;
#pragma unroll 1
        for (int left = k_count; left > 0; left--, next += UNIT_BYTES) {
            const Stage stage = stages.acquire();
            if (!elect_one())
                continue;
            StageRing::commit_bytes(stage.slot, panels * UNIT_BYTES);
            const u32 to = stage.operands() + B_OFFSET + part_offset;
            if (sharers > 1)
                for_each_panel([&](u32 offset, const char *from) {
                    multicast_bytes(to + offset, from + part_offset, part_bytes, stage.full(), ranks, policy);
                });
            else
                for_each_panel([&](u32 offset, const char *from) {
                    copy_bytes(to + offset, from, UNIT_BYTES, stage.full(), policy);
                });
        }
    }

    __forceinline__ void prefetch() const {
        const u32 bytes = min(p.prefetch_blocks, k_count) * UNIT_BYTES;
        if (bytes > 0 && elect_one())
            for_each_panel([&](u32, const char *from) { prefetch_bytes_to_l2(from, bytes, L2_EVICT_NORMAL); });
    }
};
