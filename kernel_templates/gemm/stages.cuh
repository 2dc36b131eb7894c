// The block's warps and shared memory, and the two rings between them: stages of operands, and the tiles that those
// belong to. Shared memory holds the barriers and tiles, each stage's scales, each stage's operands, then scratch.
#pragma once
#include "common/ring.cuh"
#include "gemm/tile.cuh"

// The consumer warpgroups come first, then one warpgroup of producers.
enum { B_WARP = CONSUMER_WARPS, A_WARP, SCALE_WARP, STORE_WARP, WARPS };

// A stage holds STAGE_K of the tile's rows of A, then of B. TMA swizzles rows of at most 128 bytes, so longer ones lie
// as several strips, each with all the rows.
constexpr int STRIP_BYTES = 128;
constexpr int B_OFFSET = TILE_M * A_ROW_BYTES, OPERAND_BYTES = (B_OFFSET + TILE_N * B_ROW_BYTES + 1023) & -1024;
constexpr int X_OFFSET = SWAPPED ? B_OFFSET : 0, Y_OFFSET = SWAPPED ? 0 : B_OFFSET;

constexpr int TILE_SLOTS = 6;
using StageRing = Ring<0, GEMM_MAX_STAGES>;
using TileRing = Ring<StageRing::END, TILE_SLOTS>;

enum : u32 {
    RING_RETIRED = TileRing::END,
    PARTIALS_ARRIVED = RING_RETIRED + BARRIER_BYTES,
    EPILOGUE_BARRIERS = PARTIALS_ARRIVED + BARRIER_BYTES,
    TILES = EPILOGUE_BARRIERS + 8 * BARRIER_BYTES
};
static_assert(TILES % alignof(Tile) == 0 && TILES + TILE_SLOTS * sizeof(Tile) <= GEMM_CONTROL_BYTES);

struct Stage {
    u32 slot, ring_address, ring_descriptor;

    __forceinline__ u32 operands() const { return ring_address + slot * OPERAND_BYTES; }
    // For wgmma: the rows from `row` on, of the strip that holds byte `offset` of the stage.
    __forceinline__ u64 descriptor(u32 offset, u32 row = 0) const {
        return matrix_descriptor(ring_descriptor + slot * (OPERAND_BYTES >> 4) + row * (STRIP_BYTES >> 4) +
                                 (offset >> 4));
    }
    __forceinline__ u32 scales_offset() const { return GEMM_CONTROL_BYTES + slot * SCALE_BYTES; }
    __forceinline__ u32 full() const { return StageRing::full(slot); }
};

// For a Math that has no use for the scale warp.
struct NoScaleLoad {
    static constexpr int COMMITS = 0;
    const NoParams &p;
    const Tile &tile;

    __forceinline__ void fill(const Stage &) {}
};

// Broadcast with __shfl_sync, so that ptxas keeps these in registers and does not compute them again before each wgmma.
struct StageAddresses {
    const u32 ring_address, ring_descriptor;

    __forceinline__ explicit StageAddresses(const PipelineParams &p)
        : ring_address(uniform(shared_address(p.ring_offset))),
          ring_descriptor(uniform(descriptor_start(ring_address))) {}

    __forceinline__ Stage of(u32 slot) const { return {slot, ring_address, ring_descriptor}; }
};

__forceinline__ bool lends_stage(const PipelineParams &p) {
    return MAY_LEND && p.lends_stage;
}

struct StageWriter {
    StageRing::Producer ring;
    const StageAddresses addresses;

    __forceinline__ explicit StageWriter(const PipelineParams &p) : ring{u32(p.stages)}, addresses(p) {}
    __forceinline__ Stage acquire() { return addresses.of(ring.acquire()); }

    // After each tile: passes the next stage on as it is, if one is lent, in place of the warp's so many commits.
    __forceinline__ void lend(const PipelineParams &p, u32 commits) {
        if (!lends_stage(p))
            return;
        const u32 slot = ring.acquire();
        __syncwarp(); // Every lane has seen this phase before the next can end.
        if (elect_one())
            barrier_arrive(StageRing::full(slot), commits);
    }
};

// Peers multicast into this block's stages, so a warp releases a stage in every block of its multicast group, one from
// each lane. Only operands come that way, and by then their reads are [done].
struct StageReader {
    StageRing::Consumer ring;
    const PipelineParams &shape;
    const StageAddresses addresses;
    const bool lane_releases;
    const u32 peer_empty;
    bool next_is_full = false;

    // Warpgroups that take turns each keep to their own slots, and so miss no phase of those.
    __forceinline__ StageReader(const ClusterPlace &place, u32 turn)
        : ring{u32(place.shape.stages), {turn}}, shape(place.shape), addresses(place.shape),
          lane_releases(computed_once(lane_index() < place.group_size)),
          peer_empty(computed_once(
              peer_address(StageRing::empty(0), place.group_first + (lane_releases ? lane_index() : 0)))) {}

    // Tests the next stage's barrier. Called while a wgmma runs, it takes that latency off the way to the next one.
    __forceinline__ void look_ahead() { next_is_full = ring.is_full(); }

    // For reading ahead with no branch: the next stage if `look_ahead` found it full, or else one still held.
    __forceinline__ Stage next_or(const Stage &held) const {
        return addresses.of(next_is_full ? ring.at.slot : held.slot);
    }

    // Waits for the next stage, which stays the next.
    __forceinline__ Stage peek() {
        if (!next_is_full)
            ring.wait();
        next_is_full = true;
        return addresses.of(ring.at.slot);
    }

    __forceinline__ Stage take_peeked() {
        // wgmma will read what lanes wrote: [proxy].
        if constexpr (A_IS_GATHERED)
            fence_proxy_async();
        next_is_full = false;
        const Stage stage = addresses.of(ring.at.slot);
        ring.at.advance<K_WARPGROUPS>(ring.slots);
        return stage;
    }

    __forceinline__ Stage take() {
        peek();
        return take_peeked();
    }

    __forceinline__ void release(const Stage &stage) const {
        StageRing::release(stage.slot);
        __syncwarp();
        if (lane_releases)
            barrier_arrive_at_peer(peer_empty + stage.slot * BARRIER_BYTES);
    }
};

// For a whole warp, in place of all the consumers. Every access to the stage must be [done]. A block needs no bytes
// from its peer to finish with a lent stage, so the peer's barrier may still lack a last arrival of the phase before.
// Single arrivals then only change places, where one for several would overdraw that phase, and fault.
__forceinline__ void release_for_consumers(const ClusterPlace &place, u32 slot) {
    barrier_arrive(StageRing::empty(slot), TILE_WARPS);
    __syncwarp();
#pragma unroll 1
    for (int left = lane_index() < place.group_size ? TILE_WARPS : 0; left > 0; left--)
        barrier_arrive_at_peer(peer_address(StageRing::empty(slot), place.group_first + lane_index()));
    __syncwarp();
}

// A tile stays in shared memory, so its members take no registers until they are needed.
struct TileReader {
    TileRing::Consumer ring;

    __forceinline__ TileSize wait() const {
        ring.wait();
        const int4 words = *shared_pointer<int4>(TILES + ring.at.slot * sizeof(Tile));
        return {uniform(words.x), uniform(words.y), uniform(words.z), uniform(words.w)};
    }

    __forceinline__ const Tile &tile() const { return shared_pointer<Tile>(TILES)[ring.at.slot]; }

    // The block's earlier tiles, modulo 4. Places in shorter rings follow from that, and so take no registers.
    __forceinline__ u32 count() const {
        static_assert(TILE_SLOTS % 2 == 0);
        return (ring.at.slot + TILE_SLOTS * ring.at.parity) % 4;
    }

    // The next tile is published once this one's B has been requested, at the latest.
    __forceinline__ TileReader next() const {
        TileReader ahead = *this;
        ahead.ring.advance();
        return ahead;
    }

    __forceinline__ void release() {
        TileRing::release(ring.at.slot);
        ring.advance();
    }
};

template <class Visit>
__forceinline__ void for_each_tile(Visit visit) {
    for (TileReader tiles; tiles.wait().exists; tiles.release())
        visit(tiles.tile());
}
