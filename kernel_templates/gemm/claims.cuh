// Hands out work to clusters from an atomic counter, so that those with short tiles simply take more, and tiles that
// share operands run at the same time.
//
// A cluster's first block claims, and posts the number to a mailbox in the second block's shared memory. That block
// lags by at most the ring of stages and one tile, and knows a new post by its being larger than any before. Posts are
// relaxed: the word is all that they carry, and the second block frees stages only after it has acted on one, so its
// read is [done].
#pragma once
#include "gemm/tile.cuh"
#include "ptx/ordering.cuh"

struct Claims {
    static_assert(GEMM_MAILBOX_SLOTS == 32 && GEMM_MAILBOX_SLOTS > GEMM_MAX_STAGES + 2);
    const ClaimParams &p;
    const ClusterPlace &place;
    int unit = -1;
    u32 taken = 0, requested = 0;

    // Empties the mailbox.
    static __forceinline__ void set_up(const ClaimParams &p, int warp) {
        if (warp == 0 && cluster_rank() != 0) {
            shared_pointer<int>(p.mailbox_offset)[lane_index()] = -1;
            fence_in_cluster();
        }
    }

    __forceinline__ void request() {
        if (cluster_rank() == 0 && lane_index() == 0)
            requested = take_ticket(p.counter);
    }

    // Sets `unit` to what was requested.
    __forceinline__ void take() {
        const u32 mailbox = shared_address(p.mailbox_offset + 4 * (taken++ % GEMM_MAILBOX_SLOTS));
        if (cluster_rank() == 0) {
            unit = uniform(requested);
            if (place.group_size > 1 && lane_index() == 0)
                post_to_peer(peer_address(mailbox, 1), unit);
        } else {
            int posted;
            while ((posted = uniform(read_post(mailbox))) <= unit) {
            }
            unit = posted;
        }
    }
};
