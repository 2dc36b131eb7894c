// The router for a few tokens, in one launch. The first blocks each multiply 16 experts' weights with 8 tokens over
// a part of K, and leave the sums in the workspace. The last blocks, one for each token, wait for its sums, add them in
// order, and apply the gate. The planner keeps those few enough to leave room for the others.
// Constants: INPUT_TYPE, and the gate's.
#include "ptx/copy.cuh"
#include "ptx/mma_e4m3.cuh"
#include "ptx/shared.cuh"
#include "token/gate_token.cuh"

static_assert(sizeof(router_params) == PARAM_BYTES);

constexpr int WARPS = ROUTER_THREADS / 32, STEP_K = 32, STEPS = ROUTER_K / WARPS / STEP_K;
constexpr int SLABS = (EXPERTS + ROUTER_EXPERTS - 1) / ROUTER_EXPERTS, PAIRS = (EXPERTS + 1) / 2;
constexpr int BLOCK_PAIRS = ROUTER_EXPERTS / 2;

// No record arrives sooner after the wait. Looking for one earlier delays its writer.
constexpr int QUIET_CYCLES = 1100;

// Two experts' sums, and their own proof of arrival: a workspace has no counter that is known to start at zero. The
// reader takes a record once its halves agree, and erases it for the next call. What else the workspace held agrees
// once in 2^64. Each half is a relaxed access that carries its data, so this needs no [flag].
struct Record {
    static constexpr u64 SEAL = 0xFFD3A5C1FF9E6B87;
    u64 sums, sealed;

    bool has_arrived() const { return (sums ^ sealed) == SEAL; }

    void load(const char *from) {
        asm volatile("ld.relaxed.gpu.global.v2.u64 {%0, %1}, [%2];" : "=l"(sums), "=l"(sealed) : "l"(from) : "memory");
    }

    void store(char *to) const {
        asm volatile("st.relaxed.gpu.global.v2.u64 [%0], {%1, %2};" ::"l"(to), "l"(sums), "l"(sealed) : "memory");
    }
};
static_assert(sizeof(Record) == ROUTER_RECORD_BYTES);

inline char *record_at(const router_params &p, u32 token, u32 split, u32 pair) {
    return computed_once(p.records + ((token * p.splits + split) * PAIRS + pair) * sizeof(Record));
}

// A lane's eight values of K in each step. mma pairs them with the same eight of the other matrix.
struct Fragments {
    u32 words[STEPS][4];

    // The row has `left` values from the lane's first on.
    void load(const char *from, int left) {
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            words[step][0] = words[step][1] = words[step][2] = words[step][3] = 0;
            if (step * STEP_K < left)
                load_global<16>(from + 2 * step * STEP_K, words[step]);
        }
    }

    uint2 half(int step, int index) const {
        return {words[step][2 * index], words[step][2 * index + 1]};
    }
};

// mma's upper rows are the even experts and its lower rows the odd ones, so that a lane gets pairs.
inline void multiply(const router_params &p) {
    using Partials = float2[WARPS][ROUTER_TOKENS][BLOCK_PAIRS];
    Partials &partials = *pointer_to_shared<Partials>(computed_once(shared_address(0)));
    const u32 slab = blockIdx.x % SLABS, split = blockIdx.x / SLABS % p.splits;
    const u32 first_token = blockIdx.x / SLABS / p.splits * ROUTER_TOKENS;
    const u32 warp = threadIdx.x / 32, row = lane_index() / 4, column = lane_index() % 4;
    const u32 block_k = split * ROUTER_K, first_k = block_k + warp * STEPS * STEP_K + 8 * column;
    const auto weights_of = [&](u32 expert) {
        return p.router + min(slab * ROUTER_EXPERTS + expert, EXPERTS - 1) * p.router_stride;
    };
    if (!p.is_constant) {
        if (threadIdx.x < ROUTER_EXPERTS && first_token == 0)
            prefetch_bytes_to_l2(weights_of(threadIdx.x) + 2 * block_k, 2 * min(p.k - block_k, ROUTER_K),
                                 L2_EVICT_NORMAL);
        begin_kernel();
    }
    const auto own_part = [&](const char *of_row) { return computed_once((char *)of_row + 2 * first_k); };
    const int left = p.k - first_k;
    Fragments even, odd, tokens;
    even.load(own_part(weights_of(2 * row)), left);
    odd.load(own_part(weights_of(2 * row + 1)), left);
    const u32 own_token = threadIdx.x / BLOCK_PAIRS, own_pair = threadIdx.x % BLOCK_PAIRS;
    const u32 token = first_token + own_token, pair = slab * BLOCK_PAIRS + own_pair;
    char *const record = record_at(p, token, split, pair);
    const char *const x = own_part(p.x + (first_token + row) * p.x_stride);
    wait_for_earlier_kernels();
    tokens.load(x, first_token + row < p.gate.tokens ? left : 0);
    keep_loads_together();

    float sums[2][4] = {};
#pragma unroll
    for (int i = 0; i < 2 * STEPS; i++)
        mma_16_bit<INPUT_TYPE>(sums[i % 2], even.half(i / 2, i % 2), odd.half(i / 2, i % 2), tokens.half(i / 2, i % 2));
#pragma unroll
    for (int i = 0; i < 2; i++)
        partials[warp][2 * column + i][row] = {sums[0][i] + sums[1][i], sums[0][i + 2] + sums[1][i + 2]};
    // With constant weights. Any sooner, and the next kernel's loads would delay those of x, and its blocks would crowd
    // onto the idle SMs.
    let_next_kernel_start();
    sync_block(); // [barrier]
    if (own_token >= ROUTER_TOKENS || token >= p.gate.tokens || pair >= PAIRS)
        return;
    float2 sum = {};
#pragma unroll
    for (const auto &of_warp : partials)
        sum = {sum.x + of_warp[own_token][own_pair].x, sum.y + of_warp[own_token][own_pair].y};
    const u64 both = u64{__float_as_uint(sum.y)} << 32 | __float_as_uint(sum.x);
    Record{both, both ^ Record::SEAL}.store(record);
}

// The whole warp calls it. A pair past the last has no records, and gets zeros.
inline float2 collect_pair(const router_params &p, u32 token, u32 pair) {
    constexpr int LOADS = 8, SPLIT_BYTES = PAIRS * sizeof(Record);
    char *records = record_at(p, token, 0, pair);
    float2 sum = {};
#pragma unroll 1
    for (int left = p.splits; left > 0; left -= LOADS, records += LOADS * SPLIT_BYTES) {
        const int count = pair < PAIRS ? left : 0;
        Record got[LOADS];
#pragma unroll
        for (Record &record : got)
            record = {0, Record::SEAL};
        for (bool complete = false; !__all_sync(ALL_LANES, complete);) {
#pragma unroll
            for (int i = 0; i < LOADS; i++)
                if (i < count)
                    got[i].load(records + i * SPLIT_BYTES);
            keep_loads_together();
            complete = true;
#pragma unroll
            for (const Record &record : got)
                complete &= record.has_arrived();
        }
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            sum = {sum.x + __uint_as_float(got[i].sums), sum.y + __uint_as_float(got[i].sums >> 32)};
            if (i < count)
                Record{}.store(records + i * SPLIT_BYTES);
        }
    }
    return sum;
}

// The last warp applies the gate, as it is the last to get a pair to wait for.
inline void route(const router_params &p, u32 token) {
    WarpShared &shared = *pointer_to_shared<WarpShared>(computed_once(shared_address(0)));
    float *const all_logits = (float *)(&shared + 1);
    const bool is_gate = threadIdx.x / 32 == WARPS - 1;
    TokenGate gate = {p.gate, token, threadIdx.x % 32};
    begin_kernel();
    if (is_gate) {
        gate.bias.load(gate.available);
        gate.load_router_terms();
    } else {
        for (const i64 start = clock64(); clock64() - start < QUIET_CYCLES;)
            ;
    }
#pragma unroll 1
    for (u32 pair = threadIdx.x; pair < 32 * ((PAIRS + 31) / 32); pair += ROUTER_THREADS)
        ((float2 *)all_logits)[pair] = collect_pair(p, token, pair);
    sync_block(); // [barrier]
    if (!is_gate)
        return;
    float logits[VALUES];
    fetch<RUN>(all_logits, gate.lane, logits);
    gate.route(shared, logits);
}

extern "C" __global__ void __launch_bounds__(ROUTER_THREADS) KERNEL_NAME(const __grid_constant__ router_params p) {
    if (blockIdx.x < p.product_blocks)
        multiply(p);
    else
        route(p, blockIdx.x - p.product_blocks);
}
