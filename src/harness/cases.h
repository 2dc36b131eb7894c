/* Which calls a command line asks for. */
#pragma once

#include "manifest/call.h"

enum { CASE_TEXT_BYTES = 512, MAX_CASES = 4096 };

typedef struct {
    op_call call;
    char fields[CASE_TEXT_BYTES]; /* "m=16 n=4096 k=7168", as it was written. */
} trial_case;

typedef struct {
    trial_case *cases;
    int count;
} case_list;

typedef enum { CASES_FOR_CHECK, CASES_FOR_BENCH } case_purpose;

/* No words select every default case. Otherwise each operator's name starts a selection: a whole call, which gives a
 * case for each row count of its range, or else the default cases that have all the `key=value` words that follow.
 * A failure leaves nothing to free. */
dg_status cases_select(int word_count, char *const *words, case_purpose purpose, case_list *list);
/* For other ways to choose cases: an empty list, and the range's call with `rows` rows. */
dg_status cases_create(case_list *list);
dg_status cases_add_rows(case_list *list, const call_range *range, int64_t rows);
void cases_free(case_list *list);
