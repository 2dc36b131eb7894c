/* What `dgjit tune` does: times calls' candidates on this GPU, and keeps the winners in a tuned table. */
#pragma once

#include "harness/session.h"
#include "manifest/manifest.h"

enum { TUNER_DEFAULT_CANDIDATES = 24 };

/* Row counts in rising order. Without any: each range's ends, 1, 2, 4, 8, 16, 24, 32, 48, 64, 96 and so on. */
typedef struct {
    const int64_t *rows;
    int count;
} tuning_rows;

/* A case for each of the row counts that a call has, where its planner has a choice to make. A failure
 * leaves nothing to free. */
dg_status tuner_list_cases(const manifest *calls, tuning_rows rows, const device_info *device, case_list *cases);

typedef struct {
    int timed, improved; /* Cases. */
    int entries;         /* In the table afterwards. */
} tuning_counts;

/* Tunes the cases of a session that is open for timing, prints a line for each, and saves each to the table at `path`
 * as it ends. A failure of a case is counted by the session. */
void tuner_run(case_session *session, const char *path, tuning_counts *counts);
