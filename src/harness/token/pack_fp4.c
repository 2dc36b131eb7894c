/* The workload of pack_fp4. */
#include "base/error.h"
#include "harness/token/samples.h"
#include "ops/token/problems.h"

enum { BLOCK_VALUES = 32, BLOCK_BYTES = 16 };

static void bench_cases(text *lines) {
    text_printf(lines, "pack_fp4 n=4096 k=7168 groups=4\n");
}

static void check_cases(text *lines) {
    text_printf(lines, "pack_fp4 n=133 k=2880\npack_fp4 n=24 k=32 groups=5\n");
}

static dg_status create(op_trial *trial) {
    const pack_fp4_problem *problem = (const pack_fp4_problem *)&trial->call.problem;
    token_state *state = token_begin(trial, DG_FN_PACK_FP4);
    if (!state)
        return gpu_finish(trial->gpu);
    mirror_spec spec = {"input",        DG_E2M1X2,  problem->groups != 1 ? 3 : 2, problem->groups, problem->rows,
                        problem->k / 2, BLOCK_BYTES};
    const mirror *input = mirror_add(trial, spec);
    spec.name = "output";
    spec.dtype = DG_E2M1X2_PACKED;
    spec.output = true;
    const mirror *output = mirror_add(trial, spec);
    TRY(gpu_finish(trial->gpu));
    if (trial->options.timed) {
        gpu_fill_normal(trial->gpu, input->tensor.data, DG_E2M1X2, (int64_t)input->bytes, 2, trial->options.seed);
    } else {
        for (size_t at = 0; at < input->bytes; at++)
            input->host[at] = (uint8_t)random_below(&state->random, 256);
        mirror_upload(trial, input);
    }
    state->args.pack =
        (dg_pack_fp4_args){.size = sizeof(dg_pack_fp4_args), .input = input->tensor, .output = output->tensor};
    trial->bytes = (double)(input->bytes + output->bytes);
    return DG_OK;
}

/* As docs/fp4.md defines the order. */
static void pack_block(const uint8_t *from, uint8_t *to) {
    uint32_t words[4] = {0};
    for (int k = 0; k < BLOCK_VALUES; k++) {
        const uint32_t code = from[k / 2] >> (k % 2 * 4) & 0xF;
        const int half = k / 16, place = k % 4;
        words[k % 16 / 4] |= (code & 7) << (16 * half + 4 * place) | code >> 3 << (8 * place + 7 - 4 * half);
    }
    for (int at = 0; at < BLOCK_BYTES; at++)
        to[at] = (uint8_t)(words[at / 4] >> (at % 4 * 8));
}

static void verify(op_trial *trial, trial_verdict *verdict) {
    const pack_fp4_problem *problem = (const pack_fp4_problem *)&trial->call.problem;
    const mirror *input = mirror_find(trial, "input"), *output = mirror_find(trial, "output");
    mirror_download(trial, output);
    for (int64_t group = 0; group < problem->groups; group++)
        for (int64_t row = 0; row < problem->rows; row++)
            for (int64_t column = 0; column < problem->k / 2; column += BLOCK_BYTES)
                pack_block(input->host + mirror_offset(input, group, row, column),
                           output->host + mirror_offset(output, group, row, column));
    mirror_compare(output, verdict);
}

const workload pack_fp4_workload = {.operators = (const char *const[]){"pack_fp4", NULL},
                                    .bench_cases = bench_cases,
                                    .check_cases = check_cases,
                                    .create = create,
                                    .arguments = token_arguments,
                                    .reset = token_reset,
                                    .verify = verify};
