/* Launches of the kernels that hold each row in the registers of a team of threads: see token/team.cuh. */
#pragma once

#include "ops/token/common.h"

/* The most that a thread loads at once: half of the 64 registers that it has in the largest CTA. */
enum { TEAM_THREAD_BYTES = 128 };

/* Offers the team's threads and the values that each holds, for rows whose columns each load `column_bytes`. The row
 * count has no say, so a row's sums are the same in any batch. The team may hold less than a long row. */
void offer_teams(config_sink *sink, int64_t columns, int column_bytes, int least_threads);

/* Starts the one step of a plan, with a team for each row. */
plan_step *add_team_step(op_plan *plan, const char *kernel_name, const char *template_path, const op_config *config,
                         const quantize_problem *quantize, const device_info *device);
