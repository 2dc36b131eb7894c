// Every wait for another block or rank ends. The first that runs out of time writes a failure into all ranks' buffers,
// which ends the others, and turns this call and all later ones into ones that only write NaN.
#pragma once
#include "moe/buffer.cuh"
#include "ptx/ordering.cuh"

__forceinline__ bool has_failed(const MoeCall &call) {
    return load_across_gpus(&header(call)->failure.bits) != 0;
}

__forceinline__ void fail(const MoeCall &call, u32 kind, u32 culprit) {
    const u64 failure = kind | call.rank << 8 | culprit << 16 | u64{header(call)->calls} << 32;
#pragma unroll 1
    for (int rank = 0; rank < RANKS; rank++)
        store_if_zero_across_gpus(&of_rank<MoeHeader>(call, rank, 0)->failure.bits, failure);
    fence_across_gpus();
}

// False after a failure.
template <class Ready>
__forceinline__ bool wait_until(const MoeCall &call, u32 kind, u32 culprit, Ready ready) {
    constexpr int POLLS_FOR_EACH_CHECK = 16;
    if (ready())
        return true;
    for (const i64 deadline = nanoseconds() + call.timeout_ns;;) {
        const bool late = nanoseconds() > deadline; // Before the polls, as the GPU may serve another process meanwhile.
#pragma unroll 1
        for (int poll = 0; poll < POLLS_FOR_EACH_CHECK; poll++)
            if (ready())
                return true;
        if (late)
            fail(call, kind, culprit);
        if (has_failed(call))
            return false;
    }
}

// A rank cannot come to a meeting of its next call before all have passed that of this one: other meetings lie between.
struct Meeting {
    const MoeCall &call;
    int point;
    u32 number; // Of the call.

    // The whole block calls both. This releases what it wrote before.
    __forceinline__ void arrive() const {
        __syncthreads();
        if (threadIdx.x < RANKS)
            store_release_across_gpus(&of_rank<MoeHeader>(call, threadIdx.x, 0)->arrivals[point][call.rank],
                                      u64{number} << 32 | call.fingerprint);
    }

    // False after a failure.
    __forceinline__ bool wait() const {
        bool met = true;
        if (const int rank = threadIdx.x; rank < RANKS) {
            u64 arrival;
            met = wait_until(call, point == MEET_COUNTED ? RANK_ABSENT : RANK_STALLED, rank, [&] {
                arrival = load_acquire_across_gpus(&header(call)->arrivals[point][rank]);
                return arrival >> 32 == number;
            });
            if (met && u32(arrival) != call.fingerprint) {
                fail(call, SHAPES_DIFFER, rank);
                met = false;
            }
        }
        return __syncthreads_and(met);
    }
};
