// A warp's consecutive part of a row, which it takes in groups of TOPK_GROUP logits, and the passes over it.
#pragma once
#include "indexer/topk_threshold.cuh"
#include "ptx/global_memory.cuh"

// A lane's verdicts on 16 consecutive logits: a bit for each that is above the threshold, then one for each that is
// tied.
using Marks = u32;
static_assert(TOPK_GROUP == 32 * 16);

// Four consecutive logits, as loaded.
struct Quad {
    u32 words[LOGIT_BYTES];

    __forceinline__ float operator[](int i) const {
        if constexpr (LOGIT_BYTES == 4)
            return __uint_as_float(words[i]);
        else
            return i % 2 ? unpack_pair<INPUT_TYPE>(words[i / 2]).y : unpack_pair<INPUT_TYPE>(words[i / 2]).x;
    }
};

// A bit for each of 16 digits that reaches `bound`, from 1 to 256: the carries of adding 256 - bound to every byte.
__forceinline__ u32 digits_at_least(uint4 digits, u32 bound) {
    const u32 addend = (BINS - bound) * 0x01010101;
    const auto gather = [&](u32 four, u32 weights, u32 sum) {
        const u32 low_sums = (four & 0x7f7f7f7f) + (addend & 0x7f7f7f7f);
        const u32 carries = ((four & addend) | ((four | addend) & low_sums)) & 0x80808080;
        asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(carries), "r"(weights));
        return sum;
    };
    const auto eight = [&](u32 low, u32 high) { return gather(high, 0x80402010, gather(low, 0x08040201, 0)); };
    return eight(digits.x, digits.y) >> 7 | eight(digits.z, digits.w) << 1;
}

// Where the marks replace the 16 digits from `offset` on. The word varies, so that a warp's lie in different banks.
__forceinline__ Marks &marks_at(u8 *digits, u32 offset) {
    return *(Marks *)(digits + offset + offset / 128 % 4 * 4);
}

// Indexes count from `base`, the last address at or before the row's range at which a quad is aligned.
struct Slice {
    const char *base;
    int lane;
    int low, high;  // The row's range.
    int first, end; // The warp's part, which may be empty.
    u8 *digits;     // The warp's, in shared memory,
    bool keeps;     // if they fit.

    __forceinline__ u32 load_logit(int index) const {
        return load_global<LOGIT_BYTES>(base + i64{index} * LOGIT_BYTES);
    }

    // A quad that is not wholly in the range reads as NaN.
    __forceinline__ void load_group(int group, Quad (&quads)[4]) const {
        const int own = group + 4 * lane;
        const char *const from = base + i64{own} * LOGIT_BYTES;
        if (group >= low && group + TOPK_GROUP <= high) {
#pragma unroll
            for (int i = 0; i < 4; i++)
                load_global<4 * LOGIT_BYTES>(from + 128 * i * LOGIT_BYTES, quads[i].words);
            return;
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
#pragma unroll
            for (u32 &word : quads[i].words)
                word = ~0U;
            if (own + 128 * i + 4 <= high && (i > 0 || own >= low))
                load_global<4 * LOGIT_BYTES>(from + 128 * i * LOGIT_BYTES, quads[i].words);
        }
    }

    // The index of a logit that load_group leaves out at either end of the range, if this lane has one. Otherwise -1.
    __forceinline__ int edge_index() const {
        if ((low | high) % 4 == 0)
            return -1;
        const int inner = low > 0 ? 4 : 0, index = lane < inner ? lane : max(high & ~3, inner) + (lane - inner);
        return index >= max(low, first) && index < end ? index : -1;
    }

    // The only pass over memory that most rows need. It counts the first digits, and keeps them. `next` holds the
    // first group, and `edge` the logit at edge_index.
    __forceinline__ void count_first_digits(Quad (&next)[4], u32 edge, Grader grader, u32 (&bins)[BINS]) const {
        const u32 biased_bins = address_of(bins) - 4 * Grader::DIGIT_BIAS;
        const auto count = [&](u32 digit) {
            asm volatile("red.shared.add.u32 [%0], 1;" ::"r"(biased_bins + 4 * digit) : "memory");
        };
#pragma unroll 1
        for (int group = first; group < end; group += TOPK_GROUP) {
            u32 digit[16];
#pragma unroll
            for (int i = 0; i < 16; i++)
                digit[i] = grader.biased_digit(next[i / 4][i % 4]);
            if (group + TOPK_GROUP < end)
                load_group(group + TOPK_GROUP, next);
#pragma unroll
            for (int i = 0; i < 16; i++)
                count(digit[i]);
#pragma unroll
            for (int i = 0; keeps && i < 16; i += 4)
                *(u32 *)(digits + (group - first) + 32 * i + 4 * lane) = __byte_perm(
                    __byte_perm(digit[i], digit[i + 1], 0x40), __byte_perm(digit[i + 2], digit[i + 3], 0x40), 0x5410);
        }
        __syncwarp();
        if (edge_index() >= 0) {
            const u32 digit = grader.biased_digit(element_to_float<INPUT_TYPE>(edge));
            count(digit);
            if (keeps)
                digits[edge_index() - first] = digit;
        }
    }

    __forceinline__ Marks &kept_marks(int group) const {
        return marks_at(digits, group - first + 16 * lane);
    }

    // Marks the logits whose first digit exceeds `digit`, and returns their number. Those that have that digit are the
    // candidates: as many as fit are listed, as `tag` plus their offset in the slice.
    __forceinline__ int mark_by_first_digit(u32 digit, Scratch &scratch, int room, int tag) const {
        int count = 0;
#pragma unroll 1
        for (int group = first; group < end; group += TOPK_GROUP) {
            const int offset = group - first + 16 * lane;
            const uint4 own = *(const uint4 *)(digits + offset);
            const u32 above = digits_at_least(own, digit + 1);
            u32 tied = digits_at_least(own, digit) ^ above;
            kept_marks(group) = above;
            count += __popc(above);
            if (tied) {
#pragma unroll 1
                for (int place = atomicAdd(&scratch.candidates, __popc(tied)); tied && place < room; place++) {
                    const int bit = 31 - __clz(tied);
                    scratch.positions[place] = tag + offset + bit;
                    tied ^= 1 << bit;
                }
            }
        }
        return __reduce_add_sync(ALL_LANES, count);
    }

    // Loads a group again. The whole warp calls visit(step, logit, inside) for 16 steps of 32 consecutive logits.
    template <class Visit>
    __forceinline__ void revisit(int group, Visit visit) const {
        constexpr int LOADS = 4;
#pragma unroll 1
        for (int step = 0; step < 16; step += LOADS) {
            const int own = group + 32 * step + lane;
            const auto inside = [&](int i) { return u32(own + 32 * i - low) < u32(high - low); };
            u32 logits[LOADS];
#pragma unroll
            for (int i = 0; i < LOADS; i++)
                logits[i] = inside(i) ? load_logit(own + 32 * i) : 0;
#pragma unroll
            for (int i = 0; i < LOADS; i++)
                visit(step + i, logits[i], inside(i));
        }
    }
};
