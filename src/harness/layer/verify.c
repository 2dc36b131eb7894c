/* Judges y against a float64 reference that rounds wherever the call stores a result. The GPU's reference kernel forms
 * the products, from the weights as a checkpoint has them, and the host does the rest. */
#include "base/arith.h"
#include "harness/layer/state.h"
#include "harness/token/reference.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

/* Past either, only a sample of the tokens gets a reference. */
#define MAX_REFERENCE_PRODUCTS 1e10
#define MAX_REFERENCE_ELEMENTS 2e6

/* Relative L2 errors. A sum that differs in its last bits may round the other way, which moves a BF16 value by up to
 * 2^-7 of itself, and an E4M3 one by 2^-3. One such value can carry much of a token. */
typedef struct {
    double of_token, of_all;
} error_limits;

static error_limits limits_for(const layer_problem *layer) {
    for (int mlp = 0; mlp < layer_mlp_count(layer); mlp++)
        if (layer_precision_of(layer, mlp) != DG_PRECISION_16_BIT || layer->y_scale_k != NO_SCALES)
            return (error_limits){0.125, 0.03};
    return layer->type == DG_BF16 ? (error_limits){0.012, 0.004} : (error_limits){0.002, 0.0008};
}

static int64_t sample_count(const layer_trial *state) {
    return ceil_div(state->problem.tokens - 1, state->sample_step) + 1;
}

static int64_t sampled_token(const layer_trial *state, int64_t sample) {
    return min64(sample * state->sample_step, state->problem.tokens - 1);
}

static int64_t choose_sample_step(const layer_problem *layer) {
    double products = 0, elements = 0;
    for (int linear = 0; linear < layer_linear_count(layer); linear++) {
        const double outputs = (double)(layer_rows(layer, linear, layer->tokens) * layer_n(layer, linear));
        products += outputs * (double)layer_k(layer, linear);
        elements += outputs;
    }
    return (int64_t)ceil(fmax(products / MAX_REFERENCE_PRODUCTS, elements / MAX_REFERENCE_ELEMENTS)) | 1;
}

static float rounded(int64_t dtype, double value) {
    return reference_decode(dtype, reference_encode(dtype, (float)value));
}

/* A tensor's bytes on the host. */
typedef struct {
    const char *bytes;
    int64_t dtype;
} host_tensor;

static host_tensor download(gpu_rig *gpu, const dg_tensor *tensor, const void *from) {
    const size_t bytes = layer_span_bytes(tensor);
    char *copy = bytes ? gpu_alloc_host(gpu, bytes) : NULL;
    if (copy)
        gpu_download(gpu, copy, from, bytes);
    return (host_tensor){copy, tensor->dtype};
}

static uint32_t bits_at(host_tensor tensor, int64_t index) {
    uint32_t bits = 0;
    const size_t size = (size_t)dtype_bytes(tensor.dtype);
    if (tensor.bytes)
        memcpy(&bits, tensor.bytes + (size_t)index * size, size);
    return bits;
}

/* 0 if the tensor is absent. */
static float value_at(host_tensor tensor, int64_t index) {
    return tensor.bytes ? reference_decode(tensor.dtype, bits_at(tensor, index)) : 0;
}

/* Gives a row of a linear's input the values that the linear sees. Where there is no second linear, that is y. */
static void convert_input(const layer_problem *layer, int linear, float *row, float weight) {
    const int64_t k = layer_k(layer, linear);
    const int64_t scale_k = linear < layer_linear_count(layer) ? layer_scale_k(layer, linear) : layer->y_scale_k;
    for (int64_t i = 0; scale_k == NO_SCALES && i < k; i++)
        row[i] = rounded(layer->type, row[i] * weight);
    const int64_t block = scale_k == ROW_SCALE ? k : scale_k;
    for (int64_t first = 0; scale_k != NO_SCALES && first < k; first += block) {
        const int64_t count = min64(block, k - first);
        const float scale = reference_block_scale(DG_E4M3, layer->power_of_two, row + first, count);
        const float inverse = reference_inverse(layer->power_of_two, scale);
        for (float *value = row + first; value < row + first + count; value++)
            *value = rounded(DG_E4M3, *value * inverse) * (scale * weight);
    }
}

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static double activate(const layer_problem *layer, double gate, double up) {
    const double limit = layer->limit > 0 ? layer->limit : INFINITY, g = fmin(gate, limit);
    const double u = layer->gating == GATING_NONE ? 1 : fmax(fmin(up, limit), -limit);
    switch (layer->activation) {
    case EXPERT_IDENTITY:
        return gate;
    case DG_EXPERT_SILU:
        return g * sigmoid(g) * u;
    case DG_EXPERT_GELU:
        return g * erfc(-g / sqrt(2)) / 2 * u;
    case DG_EXPERT_GELU_TANH:
        return g * (1 + tanh(sqrt(2 / M_PI) * (g + 0.044715 * g * g * g))) / 2 * u;
    case DG_EXPERT_RELU2:
        return g > 0 ? g * g * u : 0;
    case DG_EXPERT_SWIGLU_OAI:
        return g * sigmoid(layer_alpha(layer) * g) * (u + 1);
    case DG_EXPERT_SWIGLUSTEP:
        return fmin(gate * sigmoid(gate), limit) * u;
    default:
        return layer_beta(layer) * tanh(g / layer_beta(layer)) * sigmoid(g) *
               (layer->linear_beta > 0 ? layer->linear_beta * tanh(u / layer->linear_beta) : u);
    }
}

/* A sampled token in one expert. */
typedef struct {
    int64_t sample, expert;
    double weight;
} expert_row;

typedef struct {
    expert_row *rows;
    int64_t count;
} row_list;

static void *upload(gpu_rig *gpu, const void *host, size_t bytes) {
    void *copy = gpu_alloc(gpu, bytes);
    gpu_upload(gpu, copy, host, bytes);
    return copy;
}

/* [rows, N]: the linear's results as the call stores them. Null after a failure. */
static double *apply_linear(op_trial *trial, int linear, row_list list, const float *inputs) {
    layer_trial *state = trial->state;
    gpu_rig *gpu = trial->gpu;
    const int64_t n = layer_n(&state->problem, linear), k = layer_k(&state->problem, linear), sums = list.count * n;
    reference_piece *pieces = gpu_alloc_host(gpu, (size_t)list.count * sizeof *pieces);
    double *results = gpu_alloc_host(gpu, (size_t)sums * sizeof *results);
    const float *a = upload(gpu, inputs, (size_t)(list.count * k) * sizeof *a);
    if (!pieces || !results || !a)
        return NULL;
    for (int64_t row = 0; row < list.count; row++)
        pieces[row] = (reference_piece){
            {.data = a + row * k, .k_stride = 1, .type = ELEMENT_FP32},
            gemm_reference_operand(state->linears[linear], GEMM_B, &(gemm_part){.b_matrix = list.rows[row].expert}),
            .rows = 1,
            .k = k,
            .first_sample = row};
    const reference_params params = {upload(gpu, pieces, (size_t)list.count * sizeof *pieces),
                                     list.count,
                                     n,
                                     .sample_step = 1,
                                     .product = upload(gpu, results, (size_t)sums * sizeof *results),
                                     .magnitude = gpu_alloc(gpu, (size_t)sums * sizeof(float))};
    gpu_launch(gpu, KERNEL_GEMM_REFERENCE, ceil_div(n, REFERENCE_TILE), 1, list.count, &params);
    gpu_download(gpu, results, params.product, (size_t)sums * sizeof *results);

    const dg_tensor *given = layer_bias(&state->args, linear);
    const host_tensor bias = download(gpu, given, given->data);
    for (int64_t i = 0; i < sums; i++)
        results[i] = rounded(state->problem.type, results[i] + value_at(bias, list.rows[i / n].expert * n + i % n));
    return results;
}

static double shared_weight(const layer_trial *state, host_tensor x, host_tensor gate, int64_t token) {
    double sum = 0;
    for (int64_t i = 0; gate.bytes && i < state->problem.hidden; i++)
        sum += (double)value_at(x, token * state->args.x.stride[0] + i) * value_at(gate, i);
    return gate.bytes ? sigmoid(sum) : 1;
}

static row_list list_rows(op_trial *trial, int mlp, host_tensor x) {
    const layer_trial *state = trial->state;
    const int64_t each = layer_rows(&state->problem, 2 * mlp, 1), samples = sample_count(state);
    const host_tensor gate = download(trial->gpu, &state->args.shared_gate, state->args.shared_gate.data);
    row_list list = {gpu_alloc_host(trial->gpu, (size_t)(samples * each) * sizeof(expert_row))};
    for (int64_t i = 0; list.rows && i < samples * each; i++) {
        const int64_t token = sampled_token(state, i / each), slot = token * each + i % each;
        if (!layer_is_routed(&state->problem, 2 * mlp))
            list.rows[list.count++] = (expert_row){i, 0, shared_weight(state, x, gate, token)};
        else if (state->experts[slot] >= 0)
            list.rows[list.count++] = (expert_row){i / each, state->experts[slot], state->slot_weights[slot]};
    }
    return list;
}

static void add_mlp(op_trial *trial, int mlp, host_tensor x) {
    const layer_trial *state = trial->state;
    const layer_problem *layer = &state->problem;
    const int64_t hidden = layer->hidden, inter = layer->mlps[mlp].inter;
    const bool weighs_input = mlp == MLP_ROUTED && layer->weights_on_input;
    const row_list list = list_rows(trial, mlp, x);
    float *inputs =
        list.count ? gpu_alloc_host(trial->gpu, (size_t)(list.count * max64(hidden, inter)) * sizeof *inputs) : NULL;
    if (!inputs)
        return;
    for (int64_t row = 0; row < list.count; row++) {
        const int64_t first = sampled_token(state, list.rows[row].sample) * state->args.x.stride[0];
        for (int64_t i = 0; i < hidden; i++)
            inputs[row * hidden + i] = value_at(x, first + i);
        convert_input(layer, 2 * mlp, inputs + row * hidden, weighs_input ? (float)list.rows[row].weight : 1);
    }

    const double *sums = apply_linear(trial, 2 * mlp, list, inputs);
    const int64_t step = layer->gating == GATING_INTERLEAVED ? 2 : 1,
                  to_up = layer->gating == GATING_HALVES ? inter : step - 1;
    for (int64_t row = 0; sums && row < list.count; row++, sums += layer_n(layer, 2 * mlp)) {
        for (int64_t i = 0; i < inter; i++)
            inputs[row * inter + i] = (float)activate(layer, sums[i * step], sums[i * step + to_up]);
        convert_input(layer, 2 * mlp + 1, inputs + row * inter, 1);
    }

    for (int64_t i = 0; layer->ends_early && i < list.count * inter; i++)
        state->expected[i] = inputs[i];
    const double *results = layer->ends_early ? NULL : apply_linear(trial, 2 * mlp + 1, list, inputs);
    for (int64_t i = 0; results && i < list.count * hidden; i++) {
        const expert_row *row = &list.rows[i / hidden];
        state->expected[row->sample * hidden + i % hidden] += (weighs_input ? 1 : row->weight) * results[i];
    }
}

static void compute_reference(op_trial *trial) {
    layer_trial *state = trial->state;
    state->sample_step = choose_sample_step(&state->problem);
    state->expected =
        gpu_alloc_host(trial->gpu, (size_t)(sample_count(state) * layer_y_columns(&state->problem)) * sizeof(double));
    const host_tensor x = download(trial->gpu, &state->args.x, state->first_x);
    for (int mlp = 0; state->expected && mlp < layer_mlp_count(&state->problem); mlp++)
        add_mlp(trial, mlp, x);
}

/* Every token is written, and no gap between two. */
static void judge_coverage(const layer_trial *state, host_tensor y, trial_verdict *verdict) {
    const int64_t stride = state->args.y.stride[0], columns = layer_y_columns(&state->problem);
    const uint32_t poison = y.dtype == DG_E4M3 ? UINT8_MAX : UINT16_MAX;
    for (int64_t token = 0; token < state->problem.tokens && !verdict->wrong; token++)
        for (int64_t column = 0; column < stride; column++)
            if ((bits_at(y, token * stride + column) == poison) != (column >= columns))
                verdict_fail(verdict, "y[%" PRId64 ", %" PRId64 "] %s", token, column,
                             column < columns ? "was not written" : "is a gap, and was written");
}

void layer_verify(op_trial *trial, trial_verdict *verdict) {
    layer_trial *state = trial->state;
    const layer_problem *layer = &state->problem;
    if (layer->tokens == 0)
        return;
    if (!state->expected)
        compute_reference(trial);
    const host_tensor y = download(trial->gpu, &state->args.y, state->args.y.data);
    if (!state->expected || !y.bytes)
        return;
    judge_coverage(state, y, verdict);
    const host_tensor scales = download(trial->gpu, &state->dense.y_scale, state->dense.y_scale.data);
    const int64_t columns = layer_y_columns(layer), block = layer->y_scale_k > 0 ? layer->y_scale_k : columns;
    const error_limits limits = limits_for(layer);
    double all_errors = 0, all_squares = 0;
    for (int64_t sample = 0; sample < sample_count(state); sample++) {
        const int64_t token = sampled_token(state, sample);
        double errors = 0, squares = 0;
        for (int64_t i = 0; i < columns; i++) {
            const double expected = state->expected[sample * columns + i];
            const double scale =
                scales.bytes ? value_at(scales, token * state->dense.y_scale.stride[0] + i / block) : 1;
            errors += pow(scale * value_at(y, token * state->args.y.stride[0] + i) - expected, 2);
            squares += expected * expected;
        }
        if (!(errors <= limits.of_token * limits.of_token * squares))
            verdict_fail(verdict, "token %" PRId64 " has a relative error of %.3g: the limit is %g", token,
                         sqrt(errors / squares), limits.of_token);
        all_errors += errors;
        all_squares += squares;
    }
    verdict->error = all_squares > 0 ? sqrt(all_errors / all_squares) : 0;
    if (verdict->error > limits.of_all)
        verdict_fail(verdict, "the relative error is %.3g: the limit is %g", verdict->error, limits.of_all);
}
