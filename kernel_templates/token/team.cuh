// A team is the threads that hold one whole row in registers, for kernels that reduce over it. Its size is a power of
// two up to 32, or else whole warps, and a CTA has one team or several. blockIdx.y is the group.
#pragma once

#include "token/scale.cuh"

// The larger magnitude in each half of two pairs of BF16 or FP16, with any sign. Like fmaxf, it ignores NaN.
template <int TYPE>
inline u32 larger_magnitudes(u32 a, u32 b) {
    if constexpr (TYPE == TYPE_BF16)
        asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    else
        asm("max.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

// Where a thread's runs lie in a row. Neighbouring threads hold neighbouring runs, so each access is coalesced.
struct Columns {
    u32 first, step;
    int remaining; // From `first` to the row's end. Not positive if the thread has nothing to do.

    u32 of_run(int run) const { return first + run * step; }
    int available(int run) const { return remaining - static_cast<int>(run * step); }
    Columns from_run(int run) const { return {of_run(run), step, available(run)}; }
};

struct Team {
    u32 size, index, rank;
    u32 turn = 0;

    explicit Team(u32 size) : size(size), index(threadIdx.x / size), rank(threadIdx.x % size) {}
    explicit Team(const quantize_params &p) : Team(p.team_size) {}

    u32 first_row() const { return blockIdx.x * (blockDim.x / size) + index; }
    u32 teams_in_grid() const { return gridDim.x * (blockDim.x / size); }

    Columns columns(const quantize_params &p, bool live) const {
        const u32 first = rank * TEAM_RUN_VALUES;
        return {first, size * TEAM_RUN_VALUES, live ? static_cast<int>(p.columns - first) : 0};
    }

    // Every thread gets the same result. All the CTA's warps that have not ended must call these together.
    float sum(float value) { return reduce<true>(value); }
    float largest(float magnitude) { return reduce<false>(magnitude); }

    template <bool SUM>
    static float over_lanes(float value, u32 lanes) {
        if (!SUM && lanes >= 32)
            return max_over_lanes<32>(value);
#pragma unroll
        for (u32 distance = 16; distance > 0; distance /= 2) {
            if (distance < lanes) {
                const float other = __shfl_xor_sync(ALL_LANES, value, distance);
                value = SUM ? value + other : fmaxf(value, other);
            }
        }
        return value;
    }

    template <bool SUM>
    float reduce(float value) {
        // [barrier] Calls take turns with two buffers, so the next call's barrier lies between these reads and the next
        // writes to the same words.
        __shared__ float of_warps[2][TEAM_MAX_THREADS / 32];
        value = over_lanes<SUM>(value, size);
        if (size <= 32)
            return value;
        const u32 warps = size / 32, lane = lane_index();
        turn ^= 1;
        if (lane == 0)
            of_warps[turn][threadIdx.x / 32] = value;
        sync_block();
        return over_lanes<SUM>(lane < warps ? of_warps[turn][index * warps + lane] : 0.0F, 32);
    }
};

template <typename Byte>
inline Byte *row_address(Byte *data, const long long (&strides)[2], u32 row) {
    return data + blockIdx.y * strides[0] + row * strides[1];
}

// One thread's share of a row. Values past the row's end are 0.
template <int TYPE, int RUNS>
struct Share {
    using Run = InputRun<TYPE, TEAM_RUN_VALUES>;
    Run runs[RUNS];

    template <typename Byte>
    static Byte *run_address(Byte *row, const Columns &columns, int run) {
        return row + static_cast<u64>(columns.of_run(run)) * Run::VALUE_BYTES;
    }

    static void prefetch(const char *row, const Columns &columns) {
#pragma unroll
        for (int r = 0; r < RUNS; r++)
            if (columns.available(r) > 0)
                prefetch_line(run_address(row, columns, r));
    }

    void load(const char *row, const Columns &columns) {
        // An aligned row of whole runs needs no branch between its loads, so all of them are in flight at once.
        if (is_aligned(row, Run::ACCESS) && columns.remaining % TEAM_RUN_VALUES == 0) {
#pragma unroll
            for (int r = 0; r < RUNS; r++) {
                runs[r] = {};
                if (columns.available(r) > 0)
                    runs[r].load_aligned(run_address(row, columns, r));
            }
        } else {
#pragma unroll
            for (int r = 0; r < RUNS; r++)
                runs[r].load(run_address(row, columns, r), columns.available(r));
        }
    }

    // The largest magnitude, without NaN. 16-bit values are compared in pairs, and so stay packed.
    float amax() const {
        u32 largest[2] = {}; // Two chains halve the latency.
#pragma unroll
        for (int i = 0; i < RUNS * Run::WORDS; i++) {
            const u32 word = runs[i / Run::WORDS].words[i % Run::WORDS];
            if constexpr (TYPE == TYPE_FP32)
                largest[i % 2] = __float_as_uint(fmaxf(__uint_as_float(largest[i % 2]), fabsf(__uint_as_float(word))));
            else
                largest[i % 2] = larger_magnitudes<TYPE>(largest[i % 2], word);
        }
        const float2 pair = TYPE == TYPE_FP32 ? float2{__uint_as_float(largest[0]), __uint_as_float(largest[1])}
                                              : unpack_pair<TYPE>(larger_magnitudes<TYPE>(largest[0], largest[1]));
        return fmaxf(fabsf(pair.x), fabsf(pair.y));
    }

    // Stores the values times `inverse`, as E4M3.
    void store_scaled(char *row, const Columns &columns, float inverse) const {
#pragma unroll
        for (int r = 0; r < RUNS; r++) {
            float values[TEAM_RUN_VALUES];
#pragma unroll
            for (int i = 0; i < TEAM_RUN_VALUES; i++)
                values[i] = runs[r][i] * inverse;
            if (columns.available(r) > 0)
                OutputRun<TYPE_E4M3, TEAM_RUN_VALUES>(values).store(row + columns.of_run(r), columns.available(r));
        }
    }
};

// Finds and stores a row's scale, given each thread's largest magnitude. Returns the scale's inverse.
template <int SCALE_TYPE, bool ROUND_UP>
inline float scale_row(const quantize_params &p, Team &team, u32 row, bool live, float amax) {
    const BlockScale<TYPE_E4M3, ROUND_UP> scale(fmaxf(fminf(team.largest(amax), p.scale_ub), AMAX_FLOOR));
    if (live && team.rank == 0)
        store_scale<SCALE_TYPE>(p.scales, blockIdx.y, row, 0, 1, scale);
    return scale.inverse;
}
