/* The workload of pack_weights. */
#include "base/error.h"
#include "harness/weights/checkpoint.h"
#include "ops/weights/pack.h"

static void bench_cases(text *lines) {
    static const char *const formats[] = {"codes=bf16",
                                          "codes=e4m3 scales=fp32 block_n=128",
                                          "codes=e2m1 scales=ue8m0",
                                          "codes=e2m1 scales=ue8m0 activations=e4m3",
                                          "codes=e2m1 scales=e4m3",
                                          "codes=int4 scales=bf16 block_k=32 layout=compressed_tensors",
                                          "codes=int4 scales=fp16 layout=awq zero_points=1",
                                          "codes=int4 scales=fp16 layout=gptq zero_points=1",
                                          "codes=int4 scales=fp16 layout=gptq zero_points=1 group_index=1",
                                          NULL};
    for (const char *const *format = formats; *format; format++)
        text_printf(lines, "pack_weights n=28672 k=8192 %s\n", *format);
}

static void check_cases(text *lines) {
    text_printf(lines, "pack_weights n=133 k=1076 codes=e4m3 scales=ue8m0 groups=2\n"
                       "pack_weights n=133 k=360 codes=e2m1 scales=ue8m0 first_k=360 groups=2\n"
                       "pack_weights n=136 k=640 codes=int4 scales=bf16 layout=awq zero_points=1\n"
                       "pack_weights n=72 k=1024 codes=int4 scales=fp16 layout=gptq zero_points=1 group_index=1\n");
}

static dg_status create(op_trial *trial) {
    const pack_variation variation =
        trial->options.variation ? *(const pack_variation *)trial->options.variation : (pack_variation){0};
    pack_state *state = trial->state = gpu_alloc_host(trial->gpu, sizeof *state);
    trial->function = DG_FN_PACK_WEIGHTS;
    if (!state)
        return gpu_finish(trial->gpu);
    dg_pack_weights_args *args = &state->args;
    if (variation.args)
        *args = *variation.args;
    else
        pack_example((const pack_problem *)&trial->call.problem, args);
    uint64_t bytes = 0;
    TRY(dg_packed_format(args, &state->format, &bytes));
    const dg_tensor *codes = &args->parts[0].codes;
    state->experts = codes->ndim == 3 ? codes->shape[0] : 1;
    state->matrix_bytes = (int64_t)bytes;
    state->output_stride = state->matrix_bytes + INT64_C(16) * variation.offset;

    trial->bytes = checkpoint_create(trial, variation.offset) + (double)(state->experts * state->matrix_bytes);
    void *output = gpu_alloc(trial->gpu, (size_t)(state->experts * state->output_stride));
    args->output = PACKED_TENSOR(output, DG_UINT8, state->matrix_bytes);
    if (codes->ndim == 3)
        args->output =
            (dg_tensor){output, DG_UINT8, 2, {state->experts, state->matrix_bytes}, {state->output_stride, 1}};
    if (!trial->options.timed)
        state->seen = gpu_alloc_host(trial->gpu, (size_t)state->output_stride);
    trial_rotate(trial, codes->data, tensor_span_bytes(codes), state->copies);
    return gpu_finish(trial->gpu);
}

static const void *arguments(op_trial *trial, int copy) {
    pack_state *state = trial->state;
    state->args.parts[0].codes.data = state->copies[copy];
    return &state->args;
}

static void reset(op_trial *trial) {
    const pack_state *state = trial->state;
    gpu_set_bytes(trial->gpu, state->args.output.data, POISON_BYTE, (size_t)(state->experts * state->output_stride));
}

static void verify(op_trial *trial, trial_verdict *verdict) {
    const pack_state *state = trial->state;
    for (int64_t expert = 0; expert < state->experts && state->output_stride > 0; expert++) {
        gpu_download(trial->gpu, state->seen, (char *)state->args.output.data + expert * state->output_stride,
                     (size_t)state->output_stride);
        verify_packed_matrix(trial, expert, verdict);
    }
}

const workload pack_weights_workload = {.operators = (const char *const[]){"pack_weights", NULL},
                                        .bench_cases = bench_cases,
                                        .check_cases = check_cases,
                                        .create = create,
                                        .arguments = arguments,
                                        .reset = reset,
                                        .verify = verify};
