// The search for the rank of a row's k-th best logit, a digit in each round. The blocks of a team count their own
// logits, send each other their histograms, and all draw the same conclusion.
#pragma once
#include "indexer/params.h"
#include "indexer/topk_ranks.cuh"
#include "ptx/barrier.cuh"

// Histograms travel as 16-bit counts, capped at a value that exceeds k and that a whole team can add up.
constexpr u32 COUNT_CAP = 0xffff / TOPK_MAX_CLUSTER;
static_assert(COUNT_CAP > TOPK_MAX_K && TOPK_INBOX_BYTES == 2 * sizeof(u16[BINS]));

// Numbers of logits above a threshold and at it.
struct alignas(8) Tally {
    int above, tied;
};

// A round's result. Each count is the whole team's, with that of the blocks before this one in the upper 16 bits.
struct alignas(16) Cut {
    u32 digit, above, tied;
};

// The start of shared memory. The inboxes follow, then a byte for each logit. Warps hand all over by [barrier].
struct alignas(16) Scratch {
    u32 bins[RANK_BITS / 8][BINS];
    int positions[TOPK_MAX_K]; // First those of the candidates, then those of the winners.
    Tally warp_tallies[TOPK_MAX_THREADS / 32];
    u64 barriers[2]; // Of the inboxes, for even and odd rounds.
    Grader grader;
    Cut cut;
    int candidates, places_end;

    template <class T>
    __forceinline__ T *beyond(int offset) {
        return (T *)((char *)this + offset);
    }

    __forceinline__ void clear() {
#pragma unroll 1
        for (int i = threadIdx.x; i < sizeof bins / sizeof(uint4); i += blockDim.x)
            ((uint4 *)bins)[i] = {};
        if (threadIdx.x == 0)
            candidates = 0;
    }
};
static_assert(sizeof(Scratch) <= TOPK_SCRATCH_BYTES);

// The blocks that share a row: 2^shift neighbours in a cluster, the first of which has the rank `leader`.
struct Team {
    int shift, leader, member;
    int lane;      // Of this thread. Reading it from its special register each time would take long.
    u32 &parities; // A bit for each inbox's barrier.
};

// As running_sum, but it waits for three rounds of shuffles, not five.
__forceinline__ u32 quick_running_sum(u32 value, int lane) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 4) {
        const u32 own = value;
#pragma unroll
        for (int from = distance; from < 4 * distance && from < 32; from += distance) {
            const u32 lower = __shfl_up_sync(ALL_LANES, own, from);
            value += lane >= from ? lower : 0;
        }
    }
    return value;
}

// A lane's eight bins, from the worst. Lane 0 has the best eight.
using Counts = u32[8];

// The first round's lowest bin also holds what lies outside the range, so it must never seem to hold only winners.
__forceinline__ void read_own_counts(const Scratch &scratch, int lane, int round, Counts &counts) {
    const uint4 *const bins = (const uint4 *)scratch.bins[round] + 2 * (31 - lane);
    const uint4 low = bins[0], high = bins[1];
    const Counts all = {
        round == 0 && lane == 31 ? COUNT_CAP : low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int bin = 0; bin < 8; bin++)
        counts[bin] = min(all[bin], COUNT_CAP);
}

// Turns the first warp's counts into the team's, in the form of a Cut's. Histograms arrive by [bytes]. A peer refills
// an inbox two rounds later, so only after it has this block's next histogram, by when the reads here are [done].
__forceinline__ void exchange_counts(Scratch &scratch, const Team &team, int warp, int box, Counts &counts) {
    constexpr int MESSAGE = sizeof(u16[BINS]) / sizeof(uint4);
    const int blocks = 1 << team.shift, lane = team.lane;
    const uint4 *const inbox = scratch.beyond<uint4>(TOPK_SCRATCH_BYTES) + MESSAGE * box + lane;
    const u32 barrier = address_of(&scratch.barriers[box]);
    const auto pair = [&](int bin) { return __uint_as_float(counts[bin] | counts[bin + 1] << 16); };
#pragma unroll 1
    for (int peer = team.leader + warp; peer < team.leader + blocks; peer += blockDim.x / 32)
        store_to_peer(peer_address(address_of(inbox + 2 * MESSAGE * team.member), peer),
                      {pair(0), pair(2), pair(4), pair(6)}, peer_address(barrier, peer));
    if (warp > 0)
        return;
    if (lane == 0)
        barrier_arrive_expecting(barrier, blocks * sizeof(u16[BINS]));
    barrier_wait_for_peers(barrier, team.parities >> box & 1);
    team.parities ^= 1 << box;

    u32 all[4] = {}, earlier[4] = {};
#pragma unroll 1
    for (int first = 0; first < blocks; first += 4) {
#pragma unroll
        for (int member = first; member < first + 4; member++) {
            const uint4 got = member < blocks ? inbox[2 * MESSAGE * member] : uint4{};
            const u32 pairs[] = {got.x, got.y, got.z, got.w}, is_earlier = member < team.member;
#pragma unroll
            for (int i = 0; i < 4; i++)
                all[i] += pairs[i], earlier[i] += is_earlier * pairs[i];
        }
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
        asm("min.u16x2 %0, %0, %1;" : "+r"(all[i]) : "r"(COUNT_CAP * 0x10001));
        counts[2 * i] = __byte_perm(all[i], earlier[i], 0x5410);
        counts[2 * i + 1] = __byte_perm(all[i], earlier[i], 0x7632);
    }
}

// One warp finds the bin that holds the `wanted`-th best. The sums' lower halves overflow only in later lanes.
__forceinline__ void post_cut(Cut &cut, int lane, const Counts &counts, u32 wanted) {
    u32 total = 0;
#pragma unroll
    for (const u32 count : counts)
        total += count;
    const u32 through = quick_running_sum(total, lane),
              reached = __ballot_sync(ALL_LANES, (through & 0xffff) >= wanted);
    Cut found = {7, through - total, counts[7]};
    u32 above = found.above;
#pragma unroll
    for (int bin = 6; bin >= 0; bin--) {
        above += counts[bin + 1];
        if ((above & 0xffff) < wanted)
            found = {u32(bin), above, counts[bin]};
    }
    if (reached << (31 - lane) == 1U << 31)
        cut = {found.digit + 8 * (31 - lane), found.above, found.tied};
}

__forceinline__ Cut find_cut(Scratch &scratch, const Team &team, int warp, int round, int wanted) {
    sync_block();
    if (warp >> team.shift == 0) {
        Counts counts;
        read_own_counts(scratch, team.lane, round, counts);
        if (team.shift > 0)
            exchange_counts(scratch, team, warp, round % 2, counts);
        if (warp == 0)
            post_cut(scratch.cut, team.lane, counts, wanted);
    }
    sync_block();
    return scratch.cut;
}

// The winners are the ranks whose bits from `shift` up exceed `prefix`, and the first `ties` whose bits equal it.
struct Threshold {
    u64 prefix;
    int shift, ties;
    Tally earlier; // Of the team's blocks before this one.
    bool is_final;

    __forceinline__ bool is_above(u64 rank) const { return rank >> shift > prefix; }
    __forceinline__ bool is_tied(u64 rank) const { return rank >> shift == prefix; }

    __forceinline__ void count_if_tied(u32 (&bins)[BINS], u64 rank) const {
        if (is_tied(rank))
            atomicAdd(&bins[rank >> (shift - 8) & (BINS - 1)], 1);
    }

    __forceinline__ void narrow(const Cut &cut) {
        prefix = prefix << 8 | cut.digit;
        shift -= 8;
        ties -= cut.above & 0xffff;
        earlier = {earlier.above + int(cut.above >> 16), int(cut.tied >> 16)};
        is_final = shift == 0 || ties == (cut.tied & 0xffff);
    }
};
