/* The planner of both kinds of logits. */
#pragma once

#include "ops/indexer/common.h"

/* Address slots. A paged call has its cache as the keys, its lengths as the ends, and no starts. */
enum { LOGITS_Q, LOGITS_KEYS, LOGITS_WEIGHTS, LOGITS_OUTPUT, LOGITS_ENDS, LOGITS_SCALES, LOGITS_STARTS };
enum { LOGITS_TABLE = LOGITS_SCALES };

enum { LOGITS_MAX_HEADS = 128, PAGE_MULTIPLE = 16, MAX_PAGE_KEYS = 1 << 20 };
enum { PAGED_DIM = 128, PAGED_SLOT_BYTES = PAGED_DIM + 4 };

extern const char *const logits_config_names[];

void logits_candidates(const op_problem *any, const device_info *device, config_sink *sink);
void logits_plan(const op_problem *any, const device_info *device, const op_config *untyped, op_plan *plan);
