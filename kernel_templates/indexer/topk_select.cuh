// One team's selection in one row. The first digit leaves a few candidates, which threads hold in registers through
// the later rounds. A block with too many, or with more logits than it can keep digits of, reads its part again
// instead. Every warp then puts its winners at offsets from a prefix sum.
#pragma once
#include "indexer/topk_slice.cuh"
#include "token/run.cuh"

constexpr int THREAD_CANDIDATES = 2;
static_assert(THREAD_CANDIDATES * TOPK_MAX_THREADS <= TOPK_MAX_K);
constexpr int TAG_SHIFT = 20; // A listed candidate has its warp above this bit.

// Which places of the row's result a block has filled in Scratch::positions.
struct Places {
    int first, end;
};

// Writes `first` plus the number of each of the 16 `bits` that is set, in rising order, so that they end at the address
// `end`. If the warp has `many`, trying every bit is quicker than searching for them.
__forceinline__ void list_bits(u32 bits, int first, u32 end, bool many) {
    if (many) {
#pragma unroll
        for (int bit = 15; bit >= 0; bit--)
            asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p st.shared.u32 [%0 + -4], %2; @p sub.u32 %0, %0, 4; }"
                         : "+r"(end)
                         : "r"(bits & 1 << bit), "r"(first + bit)
                         : "memory");
        return;
    }
#pragma unroll 1
    for (int *to = pointer_to_shared<int>(end); bits;) {
        const int bit = 31 - __clz(bits);
        *--to = first + bit;
        bits ^= 1 << bit;
    }
}

struct Selection {
    Scratch &scratch;
    const Team &team;
    Slice slice;
    int warp, warp_logits;
    Grader grader;
    u32 grade_mask;
    Threshold threshold;

    __forceinline__ u64 rank_of(u32 logit) const { return grader.rank_of(logit, grade_mask); }

    __forceinline__ void find_first_digit(int k) {
        const int length = slice.high - slice.low;
        const int sampled = slice.low + sample_position(length);
        begin_kernel();
        const u32 sample = warp == 0 ? slice.load_logit(sampled) : 0;
        Quad quads[4];
        slice.load_group(slice.first, quads);
        const u32 edge = slice.edge_index() >= 0 ? slice.load_logit(slice.edge_index()) : 0;
        if (warp == 0) {
            const Grader fitted = fit_grader(sample, k * reciprocal_approx(length));
            if (team.lane == 0)
                scratch.grader = fitted;
        }
        sync_block();
        grader = scratch.grader;
        slice.count_first_digits(quads, edge, grader, scratch.bins[0]);
        threshold = {.shift = RANK_BITS, .ties = k};
        threshold.narrow(find_cut(scratch, team, warp, 0, k));
    }

    // Grades end in the outer bins, so there the key comes next.
    __forceinline__ void skip_useless_digits() {
        grade_mask = (1 << GRADE_BITS) - 1;
        if (threshold.prefix == 0 || threshold.prefix == BINS - 1) {
            grade_mask = (BINS - 1) << (GRADE_BITS - 8);
            threshold.prefix <<= GRADE_BITS - 8;
            threshold.shift = KEY_BITS;
        }
    }

    // Returns how many candidates the block has listed, or -1 if it cannot list them all.
    __forceinline__ int list_candidates() {
        if (!slice.keeps || threshold.prefix == 0)
            return -1;
        const int room = THREAD_CANDIDATES * blockDim.x;
        const int above = slice.mark_by_first_digit(threshold.prefix, scratch, room, warp << TAG_SHIFT);
        if (team.lane == 0)
            scratch.warp_tallies[warp] = {above, 0};
        sync_block();
        return scratch.candidates <= room ? scratch.candidates : -1;
    }

    __forceinline__ void count_from_memory(u32 (&bins)[BINS]) const {
#pragma unroll 1
        for (int group = slice.first; group < slice.end; group += TOPK_GROUP)
            slice.revisit(group, [&](int, u32 logit, bool inside) {
                if (inside)
                    threshold.count_if_tied(bins, rank_of(logit));
            });
    }

    __forceinline__ Marks marks_from_memory(int group) const {
        Marks marks = 0;
        slice.revisit(group, [&](int step, u32 logit, bool inside) {
            const u64 rank = rank_of(logit);
            const u32 above = __ballot_sync(ALL_LANES, inside && threshold.is_above(rank));
            const u32 tied = __ballot_sync(ALL_LANES, inside && threshold.is_tied(rank));
            if (step == team.lane / 2)
                marks = __byte_perm(above, tied, team.lane % 2 ? 0x7632 : 0x5410);
        });
        return marks;
    }

    __forceinline__ void mark_from_memory() const {
        Tally own = {};
#pragma unroll 1
        for (int group = slice.first; group < slice.end; group += TOPK_GROUP) {
            const Marks marks = marks_from_memory(group);
            own = {own.above + __popc(marks & 0xffff), own.tied + __popc(marks >> 16)};
            if (slice.keeps)
                slice.kept_marks(group) = marks;
        }
        own = {__reduce_add_sync(ALL_LANES, own.above), __reduce_add_sync(ALL_LANES, own.tied)};
        if (team.lane == 0)
            scratch.warp_tallies[warp] = own;
    }

    // A listed candidate's distance from this warp's first logit.
    __forceinline__ int offset_of(int listed) const {
        return ((listed >> TAG_SHIFT) - warp) * warp_logits + (listed & ((1 << TAG_SHIFT) - 1));
    }

    __forceinline__ void mark_candidate(int listed, u64 rank) const {
        const bool tied = threshold.is_tied(rank);
        if (!tied && !threshold.is_above(rank))
            return;
        const u32 offset = listed & ((1 << TAG_SHIFT) - 1);
        Tally &tally = scratch.warp_tallies[listed >> TAG_SHIFT];
        atomicOr(&marks_at(slice.digits + offset_of(listed - offset), offset & ~15), 1U << (offset % 16 + 16 * tied));
        atomicAdd(tied ? &tally.tied : &tally.above, 1);
    }

    // Finds the other digits, and leaves the marks and the warps' tallies complete.
    __forceinline__ void finish_threshold() {
        const int count = list_candidates();
        skip_useless_digits();
        // Most warps have no candidate, and leave at the first test.
        const auto for_each_held = [&](auto visit) {
#pragma unroll
            for (int i = 0; i < THREAD_CANDIDATES; i++) {
                const int first = 32 * warp + i * blockDim.x;
                if (first >= count)
                    break;
                if (first + team.lane < count)
                    visit(i, first + team.lane);
                __syncwarp();
            }
        };
        int listed[THREAD_CANDIDATES];
        u64 ranks[THREAD_CANDIDATES];
        for_each_held([&](int i, int place) {
            listed[i] = scratch.positions[place];
            ranks[i] = rank_of(slice.load_logit(slice.first + offset_of(listed[i])));
        });
#pragma unroll 1
        for (int round = 1; !threshold.is_final; round++) {
            for_each_held([&](int i, int) { threshold.count_if_tied(scratch.bins[round], ranks[i]); });
            if (__builtin_expect(count < 0, false))
                count_from_memory(scratch.bins[round]);
            threshold.narrow(find_cut(scratch, team, warp, round, threshold.ties));
        }
        for_each_held([&](int i, int) { mark_candidate(listed[i], ranks[i]); });
        if (__builtin_expect(count < 0, false))
            mark_from_memory();
        sync_block();
    }

    __forceinline__ int winners_among(Tally tally) const {
        return tally.above + min(tally.tied, threshold.ties);
    }

    // The tally of all that comes before this warp's slice.
    __forceinline__ Tally tally_before_warp() const {
        const Tally own = team.lane < warp ? scratch.warp_tallies[team.lane] : Tally{};
        return {threshold.earlier.above + __reduce_add_sync(ALL_LANES, own.above),
                threshold.earlier.tied + __reduce_add_sync(ALL_LANES, own.tied)};
    }

    // Lists each winner's index plus `addend`.
    __forceinline__ Places list_winners(int addend) const {
        Tally before = tally_before_warp();
#pragma unroll 1
        for (int group = slice.first; group < slice.end; group += TOPK_GROUP) {
            const Marks marks =
                __builtin_expect(slice.keeps, true) ? slice.kept_marks(group) : marks_from_memory(group);
            u32 tied = marks >> 16;
            const int sums = quick_running_sum(__popc(marks & 0xffff) | __popc(tied) << 16, team.lane);
            const Tally through = {before.above + (sums & 0xffff), before.tied + (sums >> 16)};
            int losers = through.tied - threshold.ties;
#pragma unroll 1
            for (tied = losers < 16 ? tied : 0; tied && losers > 0; losers--)
                tied ^= 1 << (31 - __clz(tied));
            const int group_sums = __shfl_sync(ALL_LANES, sums, 31);
            list_bits((marks & 0xffff) | tied, group + 16 * team.lane + addend,
                      address_of(scratch.positions + winners_among(through)), (group_sums & 0xffff) > 32);
            before = {before.above + (group_sums & 0xffff), before.tied + (group_sums >> 16)};
        }
        if (32 * warp + team.lane == blockDim.x - 1)
            scratch.places_end = winners_among(before);
        sync_block();
        return {winners_among(threshold.earlier), scratch.places_end};
    }
};

// `logits` is the start of a range of more than k, whose position is `origin`.
__forceinline__ Places select_best(const TopkParams &p, Scratch &scratch, const Team &team, const char *logits,
                                   int length, int origin) {
    const int warp = uniform(threadIdx.x / 32), skew = u64(logits) / LOGIT_BYTES % 4, high = skew + length;
    const int warp_groups = (u32(high - 1) / TOPK_GROUP >> (team.shift + p.warp_shift)) + 1;
    const int warp_logits = warp_groups * TOPK_GROUP, first = ((team.member << p.warp_shift) + warp) * warp_logits;
    const Slice slice = {computed_once((char *)logits - skew * LOGIT_BYTES),
                         team.lane,
                         skew,
                         high,
                         first,
                         min(first + warp_logits, high),
                         scratch.beyond<u8>(p.digits_offset + warp * warp_logits),
                         warp_groups <= p.kept_groups};
    Selection selection = {scratch, team, slice, warp, warp_logits};
    selection.find_first_digit(p.k);
    selection.finish_threshold();
    return selection.list_winners(origin - skew);
}
