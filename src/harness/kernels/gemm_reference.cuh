// The float64 product that every GEMM is judged by, and the judging.

__device__ long long sample_count(long long rows, long long step) {
    return (rows - 1 + step - 1) / step + 1;
}

constexpr int REFERENCE_DEPTH = 16, REFERENCE_SIDE = 16, REFERENCE_EACH = REFERENCE_TILE / REFERENCE_SIDE;
static_assert(REFERENCE_SIDE * REFERENCE_SIDE == HARNESS_THREADS && REFERENCE_DEPTH == REFERENCE_SIDE);

__device__ double scale_of(const reference_operand &from, long long block_row, long long block) {
    const long long first = block_row * from.scale_row_stride;
    if (from.scale_type != ELEMENT_UE8M0 && from.scale_type != ELEMENT_UE8M0X4)
        return load_element(from.scale, first + block * from.scale_k_stride, from.scale_type);
    const long long at = from.scale_type == ELEMENT_UE8M0 ? first + block * from.scale_k_stride
                                                          : 4 * (first + block / 4 * from.scale_k_stride) + block % 4;
    return __hiloint2double((static_cast<const unsigned char *>(from.scale)[at] - 127 + 1023) << 20, 0);
}

// The reference decoders. Rows of 4-bit codes have stride 1.
__device__ float code_value(const reference_operand &from, long long row, long long k) {
    const unsigned char *bytes = static_cast<const unsigned char *>(from.data) + row * from.row_stride;
    if (from.type == ELEMENT_E2M1X2 || from.type == ELEMENT_E2M1X2_PACKED)
        return load_fp4(bytes, k, from.type);
    if (from.type == ELEMENT_UINT4X2)
        return (bytes[k / 2] >> k % 2 * 4 & 0xF) - (from.zero_point ? 0 : 8);
    return load_element(from.data, row * from.row_stride + k * from.k_stride, from.type);
}

__device__ double scaled_value(const reference_operand &from, long long row, long long k) {
    double value = code_value(from, row, k);
    if (!from.scale)
        return value;
    const unsigned block_row = unsigned(row) / unsigned(from.rows_per_scale),
                   block = from.group_index ? from.group_index[k] : unsigned(k) / unsigned(from.k_per_scale);
    if (from.zero_point)
        value -= from.zero_point[block_row * from.zero_row_stride + block * from.zero_k_stride];
    value *= scale_of(from, block_row, block);
    if (from.rounded_to != ELEMENT_FP32)
        value = round_to(value, from.rounded_to);
    return value * (from.tensor_scale ? *from.tensor_scale : 1);
}

__device__ void add_reference_tile(const reference_params &p, const reference_piece &piece, long long first_sample,
                                   long long first_column) {
    __shared__ double values[2][REFERENCE_DEPTH][REFERENCE_TILE + 1];
    __shared__ float sizes[2][REFERENCE_DEPTH][REFERENCE_TILE + 1];
    const int x = threadIdx.x % REFERENCE_SIDE, y = threadIdx.x / REFERENCE_SIDE;
    const long long samples = sample_count(piece.rows, p.sample_step);
    double product[REFERENCE_EACH][REFERENCE_EACH] = {};
    float magnitude[REFERENCE_EACH][REFERENCE_EACH] = {};

    for (long long first_k = 0; first_k < piece.k; first_k += REFERENCE_DEPTH) {
        const long long k = first_k + x;
#pragma unroll
        for (int i = 0; i < REFERENCE_EACH; ++i) {
            const int line = y + i * REFERENCE_SIDE;
            const long long sample = first_sample + line, column = first_column + line;
            const long long row = min(sample * p.sample_step, piece.rows - 1);
            const double a = k < piece.k && sample < samples ? scaled_value(piece.a, row, k) : 0;
            const double b = k < piece.k && column < p.n ? scaled_value(piece.b, column, k) : 0;
            values[0][x][line] = a;
            values[1][x][line] = b;
            sizes[0][x][line] = fabs(a);
            sizes[1][x][line] = fabs(b);
        }
        __syncthreads();
#pragma unroll 1
        for (int depth = 0; depth < REFERENCE_DEPTH; ++depth)
#pragma unroll
            for (int i = 0; i < REFERENCE_EACH; ++i)
#pragma unroll
                for (int j = 0; j < REFERENCE_EACH; ++j) {
                    const int a = y + i * REFERENCE_SIDE, b = x + j * REFERENCE_SIDE;
                    product[i][j] += values[0][depth][a] * values[1][depth][b];
                    magnitude[i][j] += sizes[0][depth][a] * sizes[1][depth][b];
                }
        __syncthreads();
    }

#pragma unroll
    for (int i = 0; i < REFERENCE_EACH; ++i)
#pragma unroll
        for (int j = 0; j < REFERENCE_EACH; ++j) {
            const long long sample = first_sample + y + i * REFERENCE_SIDE;
            const long long column = first_column + x + j * REFERENCE_SIDE;
            if (sample < samples && column < p.n) {
                const long long at = (piece.first_sample + sample) * p.n + column;
                atomicAdd(&p.product[at], product[i][j]);
                atomicAdd(&p.magnitude[at], magnitude[i][j]);
            }
        }
}

// The grid covers N along x, and strides over samples along y and pieces along z.
extern "C" __global__ void __launch_bounds__(HARNESS_THREADS, 2) harness_gemm_reference(const reference_params p) {
    for (long long index = blockIdx.z; index < p.piece_count; index += gridDim.z) {
        const reference_piece &piece = p.pieces[index];
        for (long long tile = blockIdx.y; tile * REFERENCE_TILE < sample_count(piece.rows, p.sample_step);
             tile += gridDim.y)
            add_reference_tile(p, piece, tile * REFERENCE_TILE, (long long)blockIdx.x * REFERENCE_TILE);
    }
}

__device__ void add_over_warp(double *total, double value) {
    for (int distance = 16; distance > 0; distance /= 2)
        value += __shfl_xor_sync(0xFFFFFFFF, value, distance);
    if (threadIdx.x % 32 == 0 && value != 0)
        atomicAdd(total, value);
}

// What one thread has seen. It is merged at the end, so that a wholly wrong output is judged as fast as a right one.
struct Tally {
    comparison seen = {};

    __device__ void add_wrong(long long matrix, long long row, long long column, double value, double expected,
                              double bound) {
        if (seen.wrong++ == 0) {
            seen.matrix = matrix, seen.row = row, seen.column = column;
            seen.value = value, seen.expected = expected, seen.bound = bound;
        }
        const unsigned place[3] = {unsigned(matrix), unsigned(row), unsigned(column)};
#pragma unroll
        for (int i = 0; i < 3; ++i) {
            seen.min_complement[i] = max(seen.min_complement[i], ~place[i]);
            seen.max[i] = max(seen.max[i], place[i]);
        }
    }

    __device__ void merge_into(comparison *total) const {
        add_over_warp(&total->squared_error, seen.squared_error);
        add_over_warp(&total->squared_reference, seen.squared_reference);
        add_over_warp(&total->squared_rounding, seen.squared_rounding);
        add_over_warp(&total->judged, seen.judged);
        if (seen.wrong == 0)
            return;
        if (atomicAdd(&total->wrong, seen.wrong) == 0) {
            total->matrix = seen.matrix, total->row = seen.row, total->column = seen.column;
            total->value = seen.value, total->expected = seen.expected, total->bound = seen.bound;
        }
#pragma unroll
        for (int i = 0; i < 3; ++i) {
            atomicMax(&total->min_complement[i], seen.min_complement[i]);
            atomicMax(&total->max[i], seen.max[i]);
        }
    }
};

__device__ unsigned column_in_d(const compare_params &p, unsigned column) {
    if (p.head_mid == 0)
        return column;
    const unsigned width = p.head_left + p.head_right;
    return column + (column / width + (column % width >= p.head_left)) * p.head_mid;
}

struct Expectation {
    double value, bound;
};

// Takes the reference product at `sample` through the epilogue, and its bound with it.
__device__ Expectation expect_at(const compare_params &p, const output_span &span, long long sample, long long column,
                                 double c) {
    constexpr double ACTIVATION_SHARE = 0x1p-19; // 16 ulp of FP32.
    const double bias =
        p.bias ? load_element(p.bias, span.bias_row * p.bias_stride[0] + column * p.bias_stride[1], p.bias_type) : 0;
    const double product = p.alpha * p.product[sample], sum = product + bias;
    const double slack =
        p.magnitude_share * (fabs(p.alpha) * p.magnitude[sample] + fabs(bias)) + p.product_share * fabs(product);
    const double activated = reference::activate(p.activation, sum), value = activated + c;
    double passed_on = 0;
#pragma unroll 1
    for (int side = -1; side <= 1; side += 2)
        passed_on = fmax(passed_on, fabs(reference::activate(p.activation, sum + side * slack) - activated));
    return {value, passed_on + ACTIVATION_SHARE * fabs(activated) + p.magnitude_share * fabs(c) +
                       fmax(p.result_share * fabs(value), p.least_error)};
}

__device__ void judge(const compare_params &p, const output_span &span, long long row_in_span, long long column,
                      Tally &tally) {
    const long long row = span.first_row + row_in_span, d_column = column_in_d(p, column);
    const long long at = span.matrix * p.d_stride[0] + row * p.d_stride[1] + d_column;
    const double value = load_element(p.d, at, p.type);
    const float c = p.c ? load_element(p.c, span.matrix * p.c_stride[0] + row * p.c_stride[1] + d_column, p.type) : 0;
    store_bits(p.d, at, p.type, p.c_was_in_d ? encode_element(c, p.type) : POISON_BITS);
    tally.seen.judged += 1;
    if (span.kind == SPAN_ANYTHING)
        return;

    double expected = 0, bound = 0;
    if (span.kind == SPAN_PRODUCT) {
        const unsigned step = p.sample_step, index = row_in_span;
        if (index % step != 0 && index != span.rows - 1) {
            // A row outside the sample need only be finite, or in FP16, which may rightly overflow, a number.
            bound = p.type == ELEMENT_FP16 ? __int_as_float(0x7F800000) : 0x1p128;
        } else {
            const Expectation right =
                expect_at(p, span, (span.first_sample + (index + step - 1) / step) * p.n + column, column, c);
            expected = right.value, bound = right.bound;
            if (isinf(value) && value == round_to(expected + copysign(bound, value), p.type))
                return;
            const double rounded = round_to(expected, p.type);
            tally.seen.squared_error += (value - expected) * (value - expected);
            tally.seen.squared_reference += expected * expected;
            tally.seen.squared_rounding += isinf(rounded) ? 0 : (rounded - expected) * (rounded - expected);
        }
    }
    if (!(fabs(value - expected) <= bound)) // So that NaN fails.
        tally.add_wrong(span.matrix, row, d_column, value, expected, bound);
}

// The grid strides over a span's elements along x, and over spans along y.
extern "C" __global__ void __launch_bounds__(HARNESS_THREADS) harness_gemm_compare(const compare_params p) {
    Tally tally;
    for (long long index = blockIdx.y; index < p.span_count; index += gridDim.y) {
        const output_span span = p.spans[index];
        for_each_element(span.rows, p.n, [&](long long row, long long column) { judge(p, span, row, column, tally); });
    }
    tally.merge_into(p.result);
}
