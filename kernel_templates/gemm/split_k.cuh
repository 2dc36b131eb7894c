// Adds up the sums of the blocks, and of their warpgroups, that split one tile's K.
#pragma once
#include "gemm/stages.cuh"

// The block with this block's tile and the given part of K.
__forceinline__ u32 rank_of_part(const PipelineParams &p, int part) {
    const int group_size = p.cluster_n * p.cluster_m;
    return part * group_size + (cluster_rank() & (group_size - 1));
}

// With a single tile for each block, the ring's memory serves as scratch once no warp that may write there reads it.
// Every copy into it has been waited for, [bytes], and every read is [done].
__forceinline__ void retire_ring(const PipelineParams &p) {
    barrier_arrive(barrier_at(RING_RETIRED));
    __syncwarp();
    if (lane_index() < p.split)
        barrier_arrive_at_peer(peer_address(barrier_at(RING_RETIRED), rank_of_part(p, lane_index())));
    __syncwarp(); // If lanes may reach the wait apart, NVRTC 12.6 makes the main loops up to 30% longer.
    barrier_wait(barrier_at(RING_RETIRED), 0);
}

// A vector store fixes its registers' order. In wgmma's order each sum would share a register bank with the product
// that is added to it, which slows the main loop. So fragments travel with their neighbours swapped.
__forceinline__ float4 swap_neighbours(float4 fragment) {
    return {fragment.y, fragment.x, fragment.w, fragment.z};
}

// Runs of SPLIT_RUN fragments are dealt to the blocks in turn. A lane holds a piece of each, and on the way the pieces
// are regrouped so that it gets neighbours: the stores then fill whole sectors. This is the place, in float4s, of a
// receiving lane's piece. Neither side has bank conflicts.
__forceinline__ u32 place_in_run(u32 lane, u32 piece) {
    return piece * 32 + (lane ^ piece * (8 / SPLIT_RUN));
}

// Each warp sends its sums to their owners, which add them in a fixed order, so the result does not depend on timing.
// Peers' sums come by [bytes] and the block's own by [barrier]. It waits for all, so it outlives the stores to it.
template <class Epilogue>
__forceinline__ void reduce_split(const PipelineParams &p, const typename Epilogue::Params &output,
                                  const ClusterPlace &place, const Tile &tile, ConsumerWarp warp,
                                  const Accumulator &sum) {
    constexpr int WARP_RUNS = X_PASSES * Y_FRAGMENTS / SPLIT_RUN, RUN_BYTES = SPLIT_RUN * 32 * sizeof(float4);
    static_assert(Y_FRAGMENTS % SPLIT_RUN == 0);
    const typename Epilogue::FragmentWriter write{output, tile};
    const u32 lane = lane_index(), arrived = barrier_at(PARTIALS_ARRIVED);
    const u32 inbox = p.scratch_offset + place_in_run(lane / SPLIT_RUN, lane % SPLIT_RUN) * sizeof(float4);
    const int reciprocal = 0xffff / p.split + 1; // Exact for dividends below 2^16 / split.
    const int part_count = p.split * K_WARPGROUPS;
#pragma unroll
    for (int i = 0; i < X_PASSES * Y_FRAGMENTS; i++) {
        const int run = i / SPLIT_RUN * TILE_WARPS + warp.index();
        const int round_first = (run * reciprocal >> 16) * p.split, owner = run - round_first;
        const u32 offset = inbox + ((round_first + place.k) * K_WARPGROUPS + warp.turn) * RUN_BYTES;
        const u32 in_run = i % SPLIT_RUN * 32 / SPLIT_RUN * sizeof(float4), rank = rank_of_part(p, owner);
        const float4 value = swap_neighbours(sum.fragment(i / Y_FRAGMENTS, i % Y_FRAGMENTS));
        if (owner == place.k)
            *shared_pointer<float4>(offset + in_run) = value;
        else
            store_to_peer(peer_address(shared_address(offset), rank) + in_run, value, peer_address(arrived, rank));
    }
    const int owned = (TILE_WARPS * WARP_RUNS - place.k + p.split - 1) * reciprocal >> 16;
    barrier_arrive_expecting(arrived, threadIdx.x == 0 ? owned * (part_count - K_WARPGROUPS) * RUN_BYTES : 0);
    barrier_wait_for_peers(arrived, 0);

#pragma unroll 1
    for (int round = warp.turn * TILE_WARPS + warp.index(); round < owned; round += CONSUMER_WARPS) {
        const float4 *parts = shared_pointer<float4>(p.scratch_offset + round * part_count * RUN_BYTES);
        float4 totals[SPLIT_RUN];
#pragma unroll
        for (int piece = 0; piece < SPLIT_RUN; piece++)
            totals[piece] = swap_neighbours(parts[place_in_run(lane, piece)]);
#pragma unroll 4
        for (int part = 1; part < part_count; part++)
#pragma unroll
            for (int piece = 0; piece < SPLIT_RUN; piece++)
                totals[piece] =
                    totals[piece] + swap_neighbours(parts[part * SPLIT_RUN * 32 + place_in_run(lane, piece)]);
        // Where its first piece came from: a warp, one of its fragments, and a lane.
        const u32 run = round * p.split + place.k, sender = run % TILE_WARPS;
        const u32 i = run / TILE_WARPS * SPLIT_RUN + lane * SPLIT_RUN / 32, from = lane * SPLIT_RUN % 32;
        const ConsumerWarp holder{int(sender / 4), int(sender % 4)};
        write(holder.lane_x(i / Y_FRAGMENTS, from), holder.lane_y(i % Y_FRAGMENTS, from), totals);
    }
}
