// One linear of an expert layer for a few tokens, with nothing sorted or gathered. Such a product only waits for its
// weights, so each warp copies its own into a ring of its own, several units ahead, and multiplies them with mma.
//
// A slab is 16 rows of weights, and a unit 128 of their K. A block has a few slabs, and a team of warps takes turns at
// each one's units. A term is one of a token's slots, or its shared experts.
//   First linear   blockIdx.y is a token's term. The block applies the activation, and writes that term's h.
//   Second linear  blockIdx.y is a token. The block's K runs through all of its terms, so the result is y.
// The second starts while the first still runs, and requests its weights before it waits: all but h is [settled].
// Constants: IS_SECOND, WEIGHTS_ON_INPUT, HAS_SHARED, HAS_SHARED_GATE, SLOT_BYTES, MAX_WARPS, and those of the files
// below.
#include "layer/expert_activation.cuh"
#include "layer/slots.cuh"
#include POLICY(WEIGHTS) // direct_rows.cuh, direct_panels.cuh

static_assert(sizeof(direct_params) == PARAM_BYTES);

using Weights = WEIGHTS;
static_assert(SLOT_BYTES == Weights::SLOT_BYTES);
constexpr int TERMS = TOPK + HAS_SHARED, BLOCK_TERMS = IS_SECOND ? TERMS : 1;
static_assert(TERMS <= DIRECT_MAX_TERMS);

struct Term {
    const char *matrix, *input;
    int expert;
    float weight, amax;
};

// In shared memory. The routed terms that name an expert here come first, in their slots' order.
struct Terms {
    Term list[BLOCK_TERMS];
    u32 routed, count;
};

// A unit of the vector, as a term and a K block of its weights.
struct Place {
    u32 term, k_block;
    bool is_shared;
};

struct Block {
    const direct_params &p;
    Terms &terms;
    const Slots slots{p.routing};
    const u32 token = IS_SECOND ? blockIdx.y : blockIdx.y / TERMS, own_slot = blockIdx.y % TERMS;

    // The first linear's one term, or any of the second's, as those have the same N.
    const direct_linear &own() const { return p.linears[HAS_SHARED && !IS_SECOND && own_slot == TOPK]; }
    const direct_linear &linear_of(bool is_shared) const { return IS_SECOND ? p.linears[is_shared] : own(); }
    char *h_of(u32 slot) const { return p.h + (token * TERMS + slot) * p.h_stride; }

    // The block's `index`-th slab. Gate and up slabs that belong together are neighbours.
    u32 slab(u32 index) const {
        const u32 among_all = blockIdx.x * p.slabs + index;
        return !IS_SECOND && GATING == GATING_HALVES
                   ? among_all / 2 + among_all % 2 * (own().n / (2 * DIRECT_SLAB_ROWS))
                   : among_all;
    }
    bool has_slab(u32 index) const { return (blockIdx.x * p.slabs + index) * DIRECT_SLAB_ROWS < own().n; }

    // For the first warp, a term in each lane.
    void find_terms() const {
        const u32 slot = IS_SECOND ? lane_index() : own_slot;
        const bool is_lane = lane_index() < BLOCK_TERMS, is_routed = is_lane && slot < TOPK;
        const float weight = is_routed && WEIGHTS_ON_INPUT != IS_SECOND ? slots.weights(token)[slot] : 1;
        int expert[1] = {is_lane ? 0 : NO_EXPERT};
        if (is_routed)
            slots.find_experts(token * TOPK + slot, 0, expert);
        const u32 present = __ballot_sync(ALL_LANES, expert[0] != NO_EXPERT);
        const u32 routed = __ballot_sync(ALL_LANES, is_routed) & present;
        const direct_linear &linear = linear_of(HAS_SHARED && slot == TOPK);
        if (expert[0] != NO_EXPERT)
            terms.list[__popc(present & ((1U << lane_index()) - 1))] = {
                linear.weights + expert[0] * linear.expert_bytes, h_of(slot), expert[0], weight, AMAX_FLOOR};
        if (lane_index() == 0)
            terms.routed = __popc(routed), terms.count = __popc(present);
    }

    u32 unit_count() const {
        if constexpr (!IS_SECOND)
            return own().k_blocks;
        return terms.routed * p.linears[0].k_blocks + (HAS_SHARED ? p.linears[1].k_blocks : 0);
    }

    Place place_of(u32 unit) const {
        if constexpr (!IS_SECOND)
            return {0, unit};
        const u32 routed = terms.routed, term = min(unit * p.inverse_k_blocks >> DIRECT_INVERSE_BITS, routed);
        return {term, unit - term * p.linears[0].k_blocks, HAS_SHARED && term == routed};
    }

    // The shared gate comes from the first linear, so it is no part of the terms.
    float weight_of(u32 term) const {
        return IS_SECOND && HAS_SHARED_GATE && term == terms.routed ? p.gates[token] : terms.list[term].weight;
    }

    float channel_scale(const direct_linear &linear, const char *matrix, u32 row) const {
        return Weights::HAS_CHANNEL_SCALES
                   ? __uint_as_float(load_global(matrix + linear.scales + 4 * min(row, linear.n - 1)))
                   : 1;
    }

    float bias(u32 term, u32 row) const {
        const direct_linear &linear = linear_of(HAS_SHARED && term == terms.routed);
        return linear.bias && row < linear.n
                   ? load_any_float(linear.bias, linear.bias_type, terms.list[term].expert * i64{linear.n} + row)
                   : 0;
    }

    // For each term, those of the block's rows.
    float *channel_scales(u32 term) const {
        return shared_pointer<float>(p.scales_offset) + term * p.slabs * DIRECT_SLAB_ROWS;
    }

    void load_channel_scales() const {
        const u32 rows = p.slabs * DIRECT_SLAB_ROWS;
#pragma unroll 2
        for (u32 i = threadIdx.x; i < terms.count * rows; i += blockDim.x) {
            const u32 term = i / rows;
            channel_scales(0)[i] = channel_scale(linear_of(HAS_SHARED && term == terms.routed), terms.list[term].matrix,
                                                 blockIdx.x * rows + i - term * rows);
        }
    }
};

// A warp's units on their way through its ring. Each lane waits for its own copies, and they pass between the lanes by
// [barrier].
struct WeightStream {
    const Block &block;
    const u32 warp = uniform(threadIdx.x / 32), index = warp / block.p.team;
    const u32 ring = shared_address(block.p.ring_offset + warp * block.p.depth * Weights::SLOT_BYTES);
    const u32 end = block.has_slab(index) ? uniform(block.unit_count()) : 0;
    Weights::Source source;
    u32 term_first = 0, term_end = 0; // The units that `source` has.

    void request(u32 slot, u32 unit) {
        if (unit < end) {
            if (unit >= term_end) {
                const Place place = block.place_of(unit);
                const direct_linear &linear = block.linear_of(place.is_shared);
                source = {linear, block.terms.list[place.term].matrix, block.slab(index)};
                term_first = unit - place.k_block, term_end = term_first + linear.k_blocks;
            }
            source.copy(ring + slot * Weights::SLOT_BYTES, unit - term_first);
        }
        commit_copies();
    }

    void start() {
#pragma unroll 1
        for (u32 slot = 0; slot < block.p.depth; slot++)
            request(slot, warp % block.p.team + slot * block.p.team);
    }

    // The lane's part of its two rows' sums.
    float2 multiply(const Vector &vector) {
        const direct_params &p = block.p;
        float2 sums = {};
#pragma unroll 1
        for (u32 unit = warp % p.team, slot = 0; unit < end;
             unit += p.team, slot = slot + 1 == p.depth ? 0 : slot + 1) {
            wait_for_copies<DIRECT_MAX_DEPTH - 1>(p.depth - 1);
            __syncwarp();
            const float2 product = Weights::multiply(Weights::read(ring + slot * Weights::SLOT_BYTES), vector, unit);
            __syncwarp();
            request(slot, unit + p.depth * p.team);
            const float *scales =
                block.channel_scales(block.place_of(unit).term) + index * DIRECT_SLAB_ROWS + lane_index() / 4;
            constexpr bool SCALED = IS_SECOND && Weights::HAS_CHANNEL_SCALES;
            sums = {fmaf(product.x, SCALED ? scales[0] : 1, sums.x), fmaf(product.y, SCALED ? scales[8] : 1, sums.y)};
        }
        return sums;
    }
};

// A thread's next runs of the block's inputs, on their way to the vector.
struct InputBatch {
    static constexpr int COUNT = 4;
    const Block &block;
    const u32 run_count;
    InputRun<TYPE, RUN> runs[COUNT];

    static u32 index(u32 first, int i) { return first + i * blockDim.x + threadIdx.x; }

    void load(u32 first) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            runs[i] = {};
            if (index(first, i) >= run_count)
                continue;
            const Place place = block.place_of(index(first, i) / UNIT_RUNS);
            const direct_linear &linear = block.linear_of(place.is_shared);
            const int column = place.k_block * DIRECT_UNIT_K + index(first, i) % UNIT_RUNS * RUN - linear.k_lead;
            const char *row =
                IS_SECOND ? block.terms.list[place.term].input : block.p.x + block.token * block.p.x_stride;
            if (column >= 0)
                runs[i].load(row + 2 * column, linear.k - column);
        }
    }

    // Given the first batch, copies all the inputs.
    void copy_all() {
#pragma unroll 1
        for (u32 first = 0; first < run_count; load(first += COUNT * blockDim.x))
#pragma unroll
            for (int i = 0; i < COUNT; i++)
                if (index(first, i) < run_count)
                    Vector::run(index(first, i)) = {runs[i].words[0], runs[i].words[1], runs[i].words[2],
                                                    runs[i].words[3]};
    }
};

// One block of each token finds its shared gate, for the second linear.
inline void store_shared_gate(const Block &block) {
    const direct_linear &linear = block.own();
    float sum = 0, values[RUN];
#pragma unroll 1
    for (int column = threadIdx.x * RUN; column < linear.k; column += blockDim.x * RUN) {
        InputRun<TYPE, RUN> gate;
        gate.load(block.p.shared_gate + 2 * column, linear.k - column);
        Vector::read((linear.k_lead + column) / RUN, values);
#pragma unroll
        for (int i = 0; i < RUN; i++)
            sum = fmaf(values[i], gate[i], sum);
    }
    sum = Team(blockDim.x).sum(sum);
    if (threadIdx.x == 0)
        block.p.gates[block.token] = sigmoid(sum);
}

// Each thread keeps to the runs that it copied. Only the largest magnitudes pass between them, by [barrier].
inline void finish_vector(const Block &block, const Vector &vector) {
    const u32 run_count = vector.units * UNIT_RUNS;
    if constexpr (SCALE_K == ROW_SCALE) {
#pragma unroll 1
        for (u32 index = threadIdx.x; index - lane_index() < run_count; index += blockDim.x) {
            float values[RUN] = {};
            if (index < run_count)
                Vector::read(index, values);
            const float amax = max_over_lanes<UNIT_RUNS>(largest_magnitude(values, 0));
            if (index < run_count && index % UNIT_RUNS == 0)
                atomicMax((int *)&block.terms.list[block.place_of(index / UNIT_RUNS).term].amax, __float_as_int(amax));
        }
        sync_block();
    }
#pragma unroll 1
    for (u32 index = threadIdx.x; index - lane_index() < run_count; index += blockDim.x) {
        const u32 term = block.place_of(min(index, run_count - 1) / UNIT_RUNS).term;
        vector.finish(index, index < run_count, block.terms.list[term].amax, block.weight_of(term));
    }
}

// A thread's row among the block's, and what becomes of its sum. Making one starts those loads.
struct OutputRow {
    const Block &block;
    const u32 index = threadIdx.x / DIRECT_SLAB_ROWS;
    const u32 row = block.slab(index) * DIRECT_SLAB_ROWS + threadIdx.x % DIRECT_SLAB_ROWS;
    const bool exists = index < block.p.slabs && block.has_slab(index) && row < block.own().n;
    float scale = 1, bias = 0;

    explicit OutputRow(const Block &block) : block(block) {
        if (!exists)
            return;
        if constexpr (!IS_SECOND) {
            scale = block.channel_scale(block.own(), block.terms.list[0].matrix, row);
            bias = block.bias(0, row);
        } else if (block.p.linears[0].bias) {
#pragma unroll 4
            for (u32 term = 0; term < block.terms.routed; term++)
                bias = fmaf(block.terms.list[term].weight, block.bias(term, row), bias);
        }
    }

    // Whole warps call it.
    void store(float sum) const {
        sum = fmaf(sum, scale, bias);
        if constexpr (IS_SECOND) {
            if (HAS_SHARED && exists && block.p.linears[1].bias)
                sum = fmaf(block.weight_of(block.terms.routed), block.bias(block.terms.routed, row), sum);
            if (exists)
                store_element<TYPE>(block.p.y + block.token * block.p.y_stride + 2 * row, sum);
        } else {
            constexpr int TO_UP = GATING == GATING_HALVES ? DIRECT_SLAB_ROWS : GATING == GATING_INTERLEAVED;
            const float gate = element_to_float<TYPE>(float_to_element<TYPE>(sum)),
                        up = __shfl_xor_sync(ALL_LANES, gate, TO_UP);
            const float h =
                TO_UP ? activate_pair(block.p.activation, gate, up) : activate_gate(block.p.activation, gate);
            if (exists && !(threadIdx.x & TO_UP))
                store_element<TYPE>(block.h_of(block.own_slot) + 2 * (GATING == GATING_INTERLEAVED ? row / 2 : row), h);
        }
    }
};

// Memory is idle while the router runs, and the shared experts' weights do not depend on its result.
inline void prefetch_and_wait(const Block &block) {
    const direct_params &p = block.p;
    const u32 first_byte = threadIdx.x * LINE_BYTES, among_all = blockIdx.y * gridDim.x + blockIdx.x;
    if (threadIdx.x == 0)
        prefetch_line(block.slots.id_address(block.token * TOPK));
    if (blockIdx.x == 0 && first_byte < 2 * block.own().k)
        prefetch_line(p.x + block.token * p.x_stride + first_byte);
    if (HAS_SHARED && threadIdx.x == 32 && p.shared_part_bytes > 0)
        prefetch_bytes_to_l2(p.linears[1].weights + among_all * p.shared_part_bytes, p.shared_part_bytes,
                             L2_EVICT_NORMAL);
    wait_for_earlier_kernels();
}

extern "C" __global__ void __launch_bounds__(32 * MAX_WARPS, 2) KERNEL_NAME(const __grid_constant__ direct_params p) {
    __shared__ Terms terms;
    __shared__ float warp_sums[MAX_WARPS][DIRECT_SLAB_ROWS];
    const Block block{p, terms};
    Vector::clear_zeros();
    if constexpr (IS_SECOND)
        read_settled_memory();
    else
        prefetch_and_wait(block);
    // The first linear needs no id to find its input, so the two loads overlap.
    InputBatch first_inputs{block, IS_SECOND ? 0 : block.unit_count() * UNIT_RUNS};
    first_inputs.load(0);
    if (threadIdx.x < 32)
        block.find_terms();
    sync_block(); // [barrier]
    if (!IS_SECOND && (terms.count == 0 || !block.has_slab(0)))
        return;
    WeightStream weights{block};
    weights.start();
    if constexpr (!IS_SECOND) {
        first_inputs.copy_all();
        if (HAS_SHARED_GATE && block.own_slot == TOPK && blockIdx.x == 0) {
            sync_block(); // [barrier] Its own barrier then keeps these reads before the vector changes.
            store_shared_gate(block);
        }
    } else if constexpr (Weights::HAS_CHANNEL_SCALES) {
        block.load_channel_scales();
    }
    const OutputRow output(block);
    const Vector vector{block.unit_count()};
    if constexpr (IS_SECOND) {
        begin_kernel();
        InputBatch inputs{block, vector.units * UNIT_RUNS};
        inputs.load(0);
        inputs.copy_all();
    }
    finish_vector(block, vector);
    sync_block(); // [barrier]

    // Any sooner, and the second linear's weights would delay these inputs. Much later, and its blocks would crowd onto
    // the SMs that finish first.
    if constexpr (!IS_SECOND)
        let_next_kernel_start();
    float2 sums = weights.multiply(vector);
    sums = {Team::over_lanes<true>(sums.x, 4), Team::over_lanes<true>(sums.y, 4)};
    if (lane_index() % 4 == 0)
        warp_sums[threadIdx.x / 32][lane_index() / 4] = sums.x,
                                                   warp_sums[threadIdx.x / 32][8 + lane_index() / 4] = sums.y;
    sync_block(); // [barrier]
    if (threadIdx.x - lane_index() >= p.slabs * DIRECT_SLAB_ROWS)
        return;
    float sum = 0;
    for (u32 warp = 0; output.exists && warp < p.team; warp++)
        sum += warp_sums[output.index * p.team + warp][threadIdx.x % DIRECT_SLAB_ROWS];
    output.store(sum);
}
