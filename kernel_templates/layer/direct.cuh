// One linear of an expert layer for a few tokens, with nothing sorted or gathered. Such a product only waits for its
// weights, so each warp copies its own into a ring of its own, several units ahead, and multiplies them with mma.
//
// A slab is 16 rows of weights, and a unit 128 of their K. A block has a few slabs, and a team of warps takes turns at
// each one's units. A term is one of a token's slots, or its shared experts.
//   First linear   blockIdx.y is a token's term. The block applies the activation, and writes that term's h.
//   Second linear  blockIdx.y is a token. The block's K runs through all of its terms, so the result is y.
// The second starts while the first still runs, and requests its weights before it waits: all but h is [settled].
// Constants: IS_SECOND, WEIGHTS_ON_INPUT, HAS_SHARED, HAS_SHARED_GATE, SLOT_BYTES, ADJACENT_ROWS, MAX_WARPS, and those
// of the files below.
#include "layer/expert_activation.cuh"
#include "layer/prefetch_shared.cuh"
#include "layer/slots.cuh"
#include POLICY(WEIGHTS) // direct_rows.cuh, direct_panels.cuh

static_assert(sizeof(direct_params) == PARAM_BYTES);

using Weights = WEIGHTS;
static_assert(SLOT_BYTES == Weights::SLOT_BYTES && ADJACENT_ROWS == Weights::ADJACENT_ROWS);
constexpr int TERMS = TOPK + HAS_SHARED, BLOCK_TERMS = IS_SECOND ? TERMS : 1;
static_assert(TERMS <= DIRECT_MAX_TERMS);
// A block's rows are so many gate rows, then their up rows, and so on. 0: they are in the matrix's order.
constexpr int GATE_ROWS = !IS_SECOND && GATING == GATING_HALVES ? ADJACENT_ROWS : 0;

struct Term {
    const char *matrix;
    u32 slot;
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

    // The matrix's row for the block's `index`-th.
    u32 row(u32 index) const {
        const u32 among_all = blockIdx.x * p.slabs * DIRECT_SLAB_ROWS + index;
        if constexpr (GATE_ROWS > 0)
            return among_all / (2 * ADJACENT_ROWS) * ADJACENT_ROWS + among_all % ADJACENT_ROWS +
                   among_all / ADJACENT_ROWS % 2 * (own().n / 2);
        return among_all;
    }

    // The first rows of the two halves of the block's `index`-th slab.
    uint2 slab(u32 index) const { return {row(index * DIRECT_SLAB_ROWS), row(index * DIRECT_SLAB_ROWS + 8)}; }
    bool has_slab(u32 index) const { return (blockIdx.x * p.slabs + index) * DIRECT_SLAB_ROWS < own().n; }

    // A slot past the last reads that one's id, so that no branch waits for it.
    const char *id_address(u32 slot) const { return slots.id_address(token * TOPK + min(slot, TOPK - 1)); }

    Term term_of(u32 slot, i64 id) const {
        const bool is_routed = slot < TOPK, is_shared = HAS_SHARED && slot == TOPK;
        const float weight = is_routed && WEIGHTS_ON_INPUT != IS_SECOND ? slots.weights(token)[slot] : 1;
        const direct_linear &linear = linear_of(is_shared);
        int experts[1];
        slots.map_ids({id}, experts);
        const int expert = is_routed ? experts[0] : is_shared ? 0 : NO_EXPERT;
        return {linear.weights + expert * linear.expert_bytes, slot, expert, weight, AMAX_FLOOR};
    }

    // For the second linear's first warp, a term in each lane.
    void list_terms() const {
        const Term term = term_of(lane_index(), load_index<ID_BYTES>(id_address(lane_index())));
        const u32 present = __ballot_sync(ALL_LANES, term.expert != NO_EXPERT);
        if (term.expert != NO_EXPERT)
            terms.list[__popc(present & ((1U << lane_index()) - 1))] = term;
        if (lane_index() == 0)
            terms.routed = __popc(present) - HAS_SHARED, terms.count = __popc(present);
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

    const char *channel_scale(const direct_linear &linear, const char *matrix, u32 row) const {
        return matrix + linear.scales + 4 * min(row, linear.n - 1);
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

    // They arrive with the first of the weights.
    void copy_channel_scales() const {
        const u32 rows = p.slabs * DIRECT_SLAB_ROWS;
#pragma unroll 1
        for (u32 term = threadIdx.x / 32; term < terms.count; term += blockDim.x / 32)
#pragma unroll 1
            for (u32 row = lane_index(); row < rows; row += 32)
                copy_word(shared_address(p.scales_offset + 4 * (term * rows + row)),
                          channel_scale(linear_of(HAS_SHARED && term == terms.routed), terms.list[term].matrix,
                                        blockIdx.x * rows + row));
    }
};

// A warp's units on their way through its ring. Each lane waits for its own copies, and they pass between the lanes by
// [barrier].
struct WeightStream {
    const Block &block;
    const direct_params &p = block.p;
    const u32 warp = uniform(threadIdx.x / 32), index = warp / p.team, first = uniform(warp - index * p.team);
    const u32 ring = shared_address(p.ring_offset + warp * p.depth * Weights::SLOT_BYTES);
    const u32 end = block.has_slab(index) ? uniform(block.unit_count()) : 0;
    Weights::Source source{block.linear_of(false), block.slab(index)};
    const char *matrix;
    u32 term_first = 0, term_end = 0; // In the second linear, the units that `matrix` has.

    // Returns the unit's K block.
    u32 seek(u32 unit) {
        if (IS_SECOND && unit >= term_end) {
            const Place place = block.place_of(unit);
            if (place.is_shared)
                source = {p.linears[1], block.slab(index)};
            matrix = block.terms.list[place.term].matrix;
            term_first = unit - place.k_block;
            term_end = place.is_shared ? end : term_first + p.linears[0].k_blocks;
        }
        return unit - term_first;
    }

    void request(u32 slot, u32 unit) {
        if (unit < end) {
            const u32 k_block = seek(unit);
            source.copy(ring + slot * Weights::SLOT_BYTES, matrix, k_block);
        }
        commit_copies();
    }

    void start() {
#pragma unroll 1
        for (u32 slot = 0; slot < p.depth; slot++)
            request(slot, first + slot * p.team);
    }

    // Of the lane's two rows. The first linear has one term, and so applies them to its sums.
    float2 channel_scales(u32 unit) const {
        if constexpr (!IS_SECOND || !Weights::HAS_CHANNEL_SCALES)
            return {1, 1};
        const float *own =
            block.channel_scales(block.place_of(unit).term) + index * DIRECT_SLAB_ROWS + lane_index() / 4;
        return {own[0], own[8]};
    }

    // The lane's part of its two rows' sums.
    float2 multiply(const Vector &vector) {
        float2 sums = {};
#pragma unroll 1
        for (u32 unit = first, slot = 0; unit < end; unit += p.team, slot = slot + 1 == p.depth ? 0 : slot + 1) {
            const float2 scales = channel_scales(unit);
            wait_for_copies<DIRECT_MAX_DEPTH - 1>(p.depth - 1);
            __syncwarp();
            const float2 product = Weights::multiply(Weights::read(ring + slot * Weights::SLOT_BYTES), vector, unit);
            __syncwarp();
            request(slot, unit + p.depth * p.team);
            sums = {fmaf(product.x, scales.x, sums.x), fmaf(product.y, scales.y, sums.y)};
        }
        return sums;
    }
};

// Starts a run of a linear's input on its way to the vector. `column` counts from the input's first.
inline void copy_run(u32 index, const char *from, int column, const direct_linear &linear) {
    const int available = column >= 0 ? linear.k - column : 0;
    InputRun<TYPE, RUN> run;
    if (__builtin_expect(run.is_whole(from, available), true))
        return copy_quad(Vector::values(0) + index * sizeof(uint4), from);
    run.load_each(from, available);
    Vector::run(index) = {run.words[0], run.words[1], run.words[2], run.words[3]};
}

// Where the thread's first run of x is.
inline const char *own_x(const Block &block) {
    return block.p.x + block.token * block.p.x_stride + 2 * (int(threadIdx.x * RUN) - block.own().k_lead);
}

inline void copy_x(const Block &block, const char *from, u32 run_count) {
#pragma unroll 1
    for (u32 index = threadIdx.x; index < run_count; index += blockDim.x, from += blockDim.x * sizeof(uint4))
        copy_run(index, from, index * RUN - block.own().k_lead, block.own());
    commit_copies();
}

// Brings h to the vector. A thread works out its first address before it waits for the first linear.
inline void await_h(const Block &block, u32 run_count) {
#pragma unroll 1
    for (u32 index = threadIdx.x; index < max(run_count, blockDim.x); index += blockDim.x) {
        const Place place = block.place_of(index / UNIT_RUNS);
        const direct_linear &linear = block.linear_of(place.is_shared);
        const int column = place.k_block * DIRECT_UNIT_K + index % UNIT_RUNS * RUN - linear.k_lead;
        const char *const from = block.h_of(block.terms.list[min(place.term, TERMS - 1)].slot) + 2 * column;
        if (index < blockDim.x)
            begin_kernel();
        if (index < run_count)
            copy_run(index, from, column, linear);
    }
    wait_for_words();
}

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

// A thread's row among the block's, and what becomes of its sum.
struct OutputRow {
    const Block &block;
    const u32 index = threadIdx.x / DIRECT_SLAB_ROWS;
    const u32 row = block.row(threadIdx.x);
    const bool exists = index < block.p.slabs && block.has_slab(index) && row < block.own().n;
    float scale = 1, bias = 0;

    // Starts the loads of its scale and bias.
    void load_terms() {
        if (!exists)
            return;
        if constexpr (!IS_SECOND) {
            if constexpr (Weights::HAS_CHANNEL_SCALES)
                scale = __uint_as_float(load_global(block.channel_scale(block.own(), block.terms.list[0].matrix, row)));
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
            constexpr int TO_UP = GATING == GATING_HALVES ? GATE_ROWS : GATING == GATING_INTERLEAVED;
            const float gate = element_to_float<TYPE>(float_to_element<TYPE>(sum)),
                        up = __shfl_xor_sync(ALL_LANES, gate, TO_UP);
            const float h =
                TO_UP ? activate_pair(block.p.activation, gate, up) : activate_gate(block.p.activation, gate);
            if (exists && !(threadIdx.x & TO_UP))
                store_element<TYPE>(block.h_of(block.own_slot) + 2 * (GATING == GATING_INTERLEAVED ? row / 2 : row), h);
        }
    }
};

// Up to its first requests for weights, all that the first linear does adds to the call's time. So it works out its
// addresses before it waits, and every warp reads the id for itself. Returns false if the block has nothing to do.
inline bool start_first(const Block &block, WeightStream &weights, const Vector &vector) {
    const direct_params &p = block.p;
    const char *const id_address = computed_once((char *)block.id_address(block.own_slot));
    const char *const x = computed_once((char *)own_x(block));
    weights.source.pin();
    if (threadIdx.x == 0)
        prefetch_line(id_address);
    if (blockIdx.x == 0 && threadIdx.x * LINE_BYTES < 2 * block.own().k)
        prefetch_line(p.x + block.token * p.x_stride + threadIdx.x * LINE_BYTES);
    if (HAS_SHARED && threadIdx.x == 32)
        prefetch_shared_experts(p.prefetch);
    wait_for_earlier_kernels();

    const i64 id = load_index<ID_BYTES>(id_address);
    copy_x(block, x, vector.units * UNIT_RUNS);
    const Term term = block.term_of(block.own_slot, id);
    if (term.expert == NO_EXPERT || !block.has_slab(0)) {
        wait_for_words();
        return false;
    }
    weights.matrix = term.matrix;
    weights.start();
    if (threadIdx.x == 0)
        block.terms = {{term}, block.own_slot < TOPK, 1};
    wait_for_copies<DIRECT_MAX_DEPTH>(p.depth);
    sync_block(); // [barrier]
    if (HAS_SHARED_GATE && block.own_slot == TOPK && blockIdx.x == 0)
        store_shared_gate(block); // Its own barrier keeps these reads before the vector changes.
    return true;
}

extern "C" __global__ void __launch_bounds__(32 * MAX_WARPS, 2) KERNEL_NAME(const __grid_constant__ direct_params p) {
    __shared__ Terms terms;
    __shared__ float warp_sums[MAX_WARPS][DIRECT_SLAB_ROWS];
    const Block block{p, terms};
    Vector::clear_zeros();
    if constexpr (IS_SECOND) {
        read_settled_memory();
        if (threadIdx.x < 32)
            block.list_terms();
        sync_block(); // [barrier]
    }
    WeightStream weights{block};
    const Vector vector{block.unit_count()};
    OutputRow output{block};
    if constexpr (IS_SECOND) {
        if constexpr (Weights::HAS_CHANNEL_SCALES)
            block.copy_channel_scales();
        weights.start();
        output.load_terms();
        await_h(block, vector.units * UNIT_RUNS);
    } else {
        if (!start_first(block, weights, vector))
            return;
        output.load_terms();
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
