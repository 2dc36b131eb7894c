#include "ops/token/team.h"

#include "base/arith.h"
#include "ops/token/quantize.h"

void offer_teams(config_sink *sink, int64_t columns, int column_bytes, int least_threads) {
    /* Few values for each thread make a lone row quick. But a team should leave room on its SM for others, whose loads
     * then overlap its reduction, and one that loads little should leave room for more. */
    int values = 2 * TEAM_RUN_VALUES;
    while (2 * values * column_bytes <= TEAM_THREAD_BYTES &&
           ceil_div(columns, values) > (values * column_bytes <= 32 ? 256 : 512))
        values *= 2;
    const int64_t needed = min64(ceil_div(columns, values), TEAM_MAX_THREADS);
    int threads = least_threads;
    while (threads < needed)
        threads += threads < 32 ? threads : 32;
    offer_launch(sink, threads, values);
}

plan_step *add_team_step(op_plan *plan, const char *kernel_name, const char *template_path, const op_config *config,
                         const quantize_problem *quantize, const device_info *device) {
    /* Small teams share a CTA once every SM has one, since CTAs start too slowly for a short row each. */
    const int64_t size = config->values[CONFIG_THREADS], rows = quantize->tokens;
    const int64_t rows_for_each_sm = min64(rows * leading_extent(quantize) / device->sm_count, rows);
    const int64_t teams = max64(min64(TOKEN_MAX_THREADS / size, rows_for_each_sm), 1);
    const op_config cta = {{(int32_t)round_up(teams * size, 32)}};
    plan_step *step = add_token_step(plan, kernel_name, template_path, &cta, rows * size);
    step_add_constant(step, "RUNS", config->values[CONFIG_VALUES] / TEAM_RUN_VALUES);
    return step;
}
