#include "ops/layer/activate_step.h"

#include "base/arith.h"
#include "ops/layer/steps.h"

enum {
    LEAST_TEAM = 128 / LAYER_RUN_VALUES, /* It holds a block that shares a scale. */
    BLOCK_THREADS = 256,
    SMALL_TEAM = 128,
    TURNS = 4 /* Of many rows, a team takes so many, to be worth its start. */
};

linear_input layer_input_of(const layer_problem *layer, int linear, int64_t tokens) {
    return (linear_input){.row_stride = layer_input_stride(layer, linear),
                          .scale_stride = layer_scale_stride(layer_rows(layer, linear, tokens)),
                          .scale_row_stride = sizeof(float)};
}

activate_job layer_job_between(const layer_problem *layer, int linear, int64_t tokens, const linear_places *at) {
    return (activate_job){.from = {SLOT_WORKSPACE, at[-1].output},
                          .values = {SLOT_WORKSPACE, at->input},
                          .scales = {SLOT_WORKSPACE, at->scales},
                          .to = layer_input_of(layer, linear, tokens),
                          .from_stride = layer_output_stride(layer, linear - 1),
                          .rows = layer_rows(layer, linear, tokens),
                          .columns = layer_k(layer, linear),
                          .scale_k = layer_scale_k(layer, linear),
                          .activates = true};
}

void layer_add_activation_constants(plan_step *step, const layer_problem *layer, bool activates, int scale_k) {
    step_add_constant(step, "EXPERT_ACTIVATION", activates ? layer->activation : EXPERT_IDENTITY);
    step_add_constant(step, "GATING", activates ? layer->gating : GATING_NONE);
    layer_add_input_constants(step, layer, scale_k);
}

/* The pieces of a few rows go to small blocks, which find room beside the GEMMs before and after. */
static int64_t team_for(const activate_job *job, int64_t runs, int64_t sms) {
    if (runs <= LEAST_TEAM)
        return LEAST_TEAM;
    const bool is_few = job->scale_k != ROW_SCALE && job->rows < sms && job->rows * runs <= 2 * sms * SMALL_TEAM;
    return is_few ? min64(layer_threads_for(runs), SMALL_TEAM) : layer_threads_for(runs);
}

plan_step *layer_add_activate_step(op_plan *plan, const layer_problem *layer, const device_info *device,
                                   const activate_job *job) {
    const int64_t runs = ceil_div(job->columns, LAYER_RUN_VALUES), sms = device->sm_count;
    const int64_t team = team_for(job, runs, sms);
    /* Small teams share a block once every SM has one. */
    const int64_t threads = round_up(max64(min64(BLOCK_THREADS / team, job->rows / sms), 1) * team, 32);
    const int64_t block_rows = threads / team * (job->has_many_rows || job->follows_gemm ? TURNS : 1);
    const activate_params params = {
        .output = job->to,
        .sums_stride = job->from_stride,
        .rows = (unsigned)job->rows,
        .inter = (unsigned)job->columns,
        .team_size = (unsigned)team,
        .pieces = (unsigned)ceil_div(runs, team),
        .block_rows = (unsigned)(job->follows_gemm ? min64(power_of_two_from(block_rows), PROGRESS_ROWS) : block_rows),
        .discards = job->discards && job->columns % LAYER_LINE_VALUES == 0,
        .next_starts_early = job->next_starts_early,
        .activation = layer_activation_params(layer)};
    plan_step *step = plan_add_step(plan, job->activates ? "dg_layer_activate" : "dg_layer_convert");
    step->threads = (uint32_t)threads;
    step->grid[0] = (uint32_t)ceil_div(job->rows, params.block_rows);
    step->grid[1] = job->scale_k != ROW_SCALE && job->rows < sms ? params.pieces : 1;
    step_add_template(step, "layer/activate.cuh");
    step_add_constant(step, "TO_CALLER", job->values.slot != SLOT_WORKSPACE);
    layer_add_activation_constants(step, layer, job->activates, job->scale_k);
    step_set_params(step, &params, sizeof params);
    bind_place(step, offsetof(activate_params, sums), job->from);
    bind_place(step, offsetof(activate_params, output.values), job->values);
    bind_place(step, offsetof(activate_params, output.scales), job->scales);
    return step;
}
