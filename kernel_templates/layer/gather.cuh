// Reads and converts each token once, and writes it to its slots' rows and to the shared experts' input. blockIdx.x is
// the token. With few tokens, the blocks along y share its slots, as one SM writes slowly. If the first linear gathers
// rows itself, the values are written once, and the slots' rows get only the scales.
// With ROUTES every block first counts all the ids itself, which spares the launches of route.cuh.
// Constants: ROUTES, SCALE_K, WEIGHTS_ON_INPUT, HAS_SHARED, SHARED_SCALE_K, HAS_SHARED_GATE.
#include "common/activation.cuh"
#include "layer/linear_input.cuh"
#include "layer/prefetch_shared.cuh"
#include "layer/slots.cuh"
#include "ptx/copy.cuh"

static_assert(sizeof(gather_params) == PARAM_BYTES);

// A run fills a store of 16 bytes.
constexpr int RUN = SCALE_K == NO_SCALES ? 8 : 16, RUNS = GATHER_VALUES / RUN;

// A thread's values among the blockDim.x x GATHER_VALUES from `first` on. Those past the row's end are 0.
struct Piece {
    u32 first;
    InputRun<TYPE, RUN> runs[RUNS];

    Piece(const gather_params &p, const char *row, u32 first) : first(first) {
        const bool whole_runs = is_aligned(row, 16) && p.hidden % RUN == 0;
#pragma unroll
        for (int r = 0; r < RUNS; r++) {
            const char *const from = row + u64(column(r)) * type_bytes(TYPE);
            runs[r] = {};
            if (!whole_runs)
                runs[r].load_each(from, int(p.hidden - column(r)));
            else if (column(r) < p.hidden)
                runs[r].load_aligned(from);
        }
    }

    static u32 width() {
        return blockDim.x * GATHER_VALUES;
    }
    u32 column(int run) const {
        return first + (run * blockDim.x + threadIdx.x) * RUN;
    }

    void read(int run, float (&values)[RUN], float factor = 1) const {
#pragma unroll
        for (int i = 0; i < RUN; i++)
            values[i] = runs[run][i] * factor;
    }

    template <int FORM>
    ConvertedRun<FORM, RUN> convert(int run, const RowScale &of_row, float factor = 1) const {
        float values[RUN];
        read(run, values, factor);
        return {values, of_row};
    }
};

// In shared memory.
struct TokenSlots {
    int rows[TOPK];
    float weights[TOPK];
};

// Memory would be idle until the first linear has found its tiles. Whichever tiles it is that later find their weights
// in L2, they leave memory to the others.
inline void prefetch_weights(const gather_params &p, const Slots &slots) {
    int expert[1];
    slots.find_experts(blockIdx.x * TOPK + blockIdx.y % TOPK, 0, expert);
    if (expert[0] != NO_EXPERT)
        prefetch_bytes_to_l2(p.weights + expert[0] * p.expert_bytes + u64{blockIdx.x % p.parts} * p.part_bytes,
                             p.part_bytes, L2_EVICT_NORMAL);
}

inline int route_own_slot(const Slots &slots, ExpertCounts &counts) {
    constexpr int AT_ONCE = 8;
    __shared__ int own_experts[TOPK];
    const u32 own_first = blockIdx.x * TOPK;
    for (u32 first = threadIdx.x; first < slots.tokens * TOPK; first += AT_ONCE * blockDim.x) {
        int experts[AT_ONCE];
        slots.find_experts(first, blockDim.x, experts);
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            const u32 slot = first + i * blockDim.x;
            if (experts[i] != NO_EXPERT)
                counts.add(experts[i], 1, slot < own_first);
            if (slot - own_first < TOPK)
                own_experts[slot - own_first] = experts[i];
        }
    }
    counts.add_lower_experts(slots.p, blockIdx.x == 0 && blockIdx.y == 0); // [barrier] Also for own_experts.
    if (threadIdx.x >= TOPK)
        return NO_ROW;
    const int expert = own_experts[threadIdx.x];
    int row = expert == NO_EXPERT ? NO_ROW : int(counts.before[expert]);
#pragma unroll
    for (int slot = 0; slot < TOPK; slot++)
        row += expert != NO_EXPERT && slot < threadIdx.x && own_experts[slot] == expert;
    if (blockIdx.y == 0)
        slots.p.slot_rows[own_first + threadIdx.x] = row;
    return row;
}

inline void find_rows(const gather_params &p, const Slots &slots, ExpertCounts &counts, TokenSlots &own) {
    const bool has_slot = threadIdx.x < TOPK;
    const float weight = WEIGHTS_ON_INPUT && has_slot ? slots.weights(blockIdx.x)[threadIdx.x] : 1;
    int row = NO_ROW;
    if constexpr (ROUTES)
        row = route_own_slot(slots, counts);
    else if (has_slot)
        row = slots.p.slot_rows[blockIdx.x * TOPK + threadIdx.x];
    if (p.row_tokens && row != NO_ROW && blockIdx.y == 0)
        p.row_tokens[row] = blockIdx.x;
    if (has_slot) {
        own.rows[threadIdx.x] = row;
        own.weights[threadIdx.x] = weight;
    }
    sync_block(); // [barrier]
}

// Calls visit(piece) for all of the token. Only a long one has more pieces than the one that the block holds.
template <typename Visit>
inline void for_each_piece(const gather_params &p, const char *token, Piece piece, Visit visit) {
    for (;; piece = Piece(p, token, piece.first + Piece::width())) {
        visit(piece);
        if (piece.first + Piece::width() >= p.hidden)
            return;
    }
}

inline RowScale find_row_scale(const gather_params &p, Team &team, const char *token, const Piece &held) {
    if constexpr (SCALE_K != ROW_SCALE && SHARED_SCALE_K != ROW_SCALE)
        return RowScale(1);
    float amax = 0;
    for_each_piece(p, token, held, [&](const Piece &piece) {
#pragma unroll
        for (int r = 0; r < RUNS; r++) {
            float values[RUN];
            piece.read(r, values);
            amax = largest_magnitude(values, amax);
        }
    });
    return scale_of_row(team, amax);
}

// The block's size follows from H alone, so the sum's order is the same in any batch.
inline void store_shared_gate(const gather_params &p, Team &team, const char *token, const Piece &held) {
    float sum = 0;
    for_each_piece(p, token, held, [&](const Piece &piece) {
        const Piece gate(p, p.shared_gate, piece.first);
#pragma unroll
        for (int i = 0; i < GATHER_VALUES; i++)
            sum = fmaf(piece.runs[i / RUN][i % RUN], gate.runs[i / RUN][i % RUN], sum);
    });
    sum = team.sum(sum);
    if (threadIdx.x == 0)
        p.gates[blockIdx.x] = sigmoid(sum);
}

// A weight on the input goes into the scale where there is one, and leaves the codes as they are.
inline void store_to_slots(const gather_params &p, const TokenSlots &own, const Piece &piece, int run,
                           const RowScale &of_row) {
    const auto converted = piece.convert<SCALE_K>(run, of_row);
    if (p.row_tokens && blockIdx.y == 0)
        converted.store_values(p.routed, blockIdx.x, piece.column(run), p.hidden);
#pragma unroll 2
    for (u32 slot = blockIdx.y; slot < TOPK; slot += gridDim.y) {
        const int row = own.rows[slot];
        const float weight = WEIGHTS_ON_INPUT ? own.weights[slot] : 1;
        if (row == NO_ROW)
            continue;
        if constexpr (WEIGHTS_ON_INPUT && SCALE_K == NO_SCALES)
            piece.convert<NO_SCALES>(run, of_row, weight).store(p.routed, row, piece.column(run), p.hidden);
        else if (p.row_tokens)
            converted.store_scale(p.routed, row, piece.column(run), p.hidden, weight);
        else
            converted.store(p.routed, row, piece.column(run), p.hidden, weight);
    }
}

extern "C" __global__ void __launch_bounds__(ROW_MAX_THREADS, 2) KERNEL_NAME(const __grid_constant__ gather_params p) {
    __shared__ ExpertCounts counts;
    __shared__ TokenSlots own;
    const Slots slots(p.routing);
    const char *const token = slots.row_of(p.x, p.x_stride, blockIdx.x);
    const bool is_live = blockIdx.x < slots.tokens;
    if (is_live && threadIdx.x * GATHER_VALUES < p.hidden)
        prefetch_line(token + threadIdx.x * GATHER_VALUES * type_bytes(TYPE));
    if constexpr (ROUTES) {
        if (is_live && threadIdx.x == 0)
            prefetch_line(slots.id_address(blockIdx.x * TOPK));
        counts.clear(p.routing);
    }
    if (HAS_SHARED && threadIdx.x == 32)
        prefetch_shared_experts(p.prefetch);
    begin_kernel();
    if (!is_live)
        return;

    const Piece held(p, token, 0);
    if (ROUTES && p.parts > 0 && threadIdx.x == blockDim.x - 1)
        prefetch_weights(p, slots);
    find_rows(p, slots, counts, own);
    if (blockIdx.y == 0) {
#pragma unroll 1
        for (u32 i = blockIdx.x * blockDim.x + threadIdx.x; i < p.progress_count; i += slots.tokens * blockDim.x)
            p.progress[i] = 0;
    }
    Team team(blockDim.x);
    const RowScale of_row = find_row_scale(p, team, token, held);
    const bool serves_shared = HAS_SHARED && blockIdx.y + 1 == gridDim.y;
    for_each_piece(p, token, held, [&](const Piece &piece) {
#pragma unroll
        for (int r = 0; r < RUNS; r++) {
            store_to_slots(p, own, piece, r, of_row);
            if (serves_shared)
                piece.convert<SHARED_SCALE_K>(r, of_row).store(p.shared, blockIdx.x, piece.column(r), p.hidden);
        }
    });
    if (HAS_SHARED_GATE && serves_shared)
        store_shared_gate(p, team, token, held);
}
