// mbarriers, and the other ways in which warps wait for each other.
#pragma once
#include "ptx/shared.cuh"

constexpr int BARRIER_BYTES = 8;

// Of an array of barriers at the offset `first` in shared memory.
__forceinline__ u32 barrier_at(u32 first, u32 index = 0) {
    return shared_address(first + index * BARRIER_BYTES);
}

// True in one lane of a converged warp, always the same.
__forceinline__ bool elect_one() {
    u32 elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

__forceinline__ void barrier_init(u32 barrier, u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// After this and a block or cluster barrier, TMA and peers may use the barriers that this thread initialized.
__forceinline__ void publish_barriers() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Each lane that used the guarded memory should arrive itself. That costs no more than __syncwarp and one arrival,
// which racecheck would credit to one lane alone.
__forceinline__ void barrier_arrive(u32 barrier) {
    jitter();
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Releases nothing to the peer, so it can stand only for accesses that are [done].
__forceinline__ void barrier_arrive_at_peer(u32 barrier) {
    jitter();
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// As barrier_arrive, for `count` threads at once. The phase must still lack so many.
__forceinline__ void barrier_arrive(u32 barrier, u32 count) {
    jitter();
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(count) : "memory");
}

__forceinline__ void barrier_arrive_expecting(u32 barrier, u32 bytes) {
    jitter();
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Returns once the phase of this parity is complete. On a new barrier, parity 1 returns at once.
__forceinline__ void barrier_wait(u32 barrier, u32 parity) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
        :
        : "r"(barrier), "r"(parity)
        : "memory");
    jitter();
}

__forceinline__ bool barrier_passed(u32 barrier, u32 parity) {
    u32 passed;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(passed)
                 : "r"(barrier), "r"(parity)
                 : "memory");
    return passed;
}

// As barrier_wait, for a barrier that counts bytes stored by peers.
__forceinline__ void barrier_wait_for_peers(u32 barrier, u32 parity) {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], %1;"
                 "@!done bra again; }"
                 :
                 : "r"(barrier), "r"(parity)
                 : "memory");
    jitter();
}

// A position in a ring of barriers.
struct RingCursor {
    u32 slot = 0, parity = 0;

    // `slots` is a multiple of STEP.
    template <u32 STEP = 1>
    __forceinline__ void advance(u32 slots) {
        slot += STEP;
        if (STEP == 1 ? slot == slots : slot >= slots) {
            slot = STEP == 1 ? 0 : slot - slots;
            parity ^= 1;
        }
    }
};

// Barrier 0 belongs to __syncthreads.
__forceinline__ void sync_warpgroup(int warpgroup) {
    asm volatile("bar.sync %0, 128;" ::"r"(1 + warpgroup) : "memory");
    jitter();
}

// Warpgroups 2 * pair and the next, of at most eight.
__forceinline__ void sync_warpgroup_pair(int pair) {
    asm volatile("bar.sync %0, 256;" ::"r"(9 + pair) : "memory");
    jitter();
}

// Once in a kernel, THREADS threads meet: some only announce that they are done, and the others wait for that.
template <int THREADS, bool WAITS>
__forceinline__ void meet_once() {
    jitter();
    if constexpr (WAITS)
        asm volatile("bar.sync 13, %0;" ::"n"(THREADS) : "memory");
    else
        asm volatile("bar.arrive 13, %0;" ::"n"(THREADS) : "memory");
}

// As sync_block, once in a kernel. The first warp does `work` as soon as it has arrived, and holds up no other.
template <int WARPS, class Work>
__forceinline__ void sync_block_around(int warp, Work work) {
    if (warp == 0) {
        asm volatile("bar.arrive 14, %0;" ::"n"(32 * WARPS) : "memory");
        work();
        asm volatile("bar.sync 15, 64;" ::: "memory");
    } else {
        asm volatile("bar.sync 14, %0;" ::"n"(32 * WARPS) : "memory");
        if (warp == 1)
            asm volatile("bar.arrive 15, 64;" ::: "memory");
    }
    jitter();
}

// Orders nothing but publish_barriers.
__forceinline__ void sync_cluster() {
    asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
    jitter();
}
