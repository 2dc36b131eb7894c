#include "harness/cases.h"

#include "base/error.h"
#include "harness/workload.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *after_first_word(const char *line) {
    const char *end = line + strcspn(line, " ");
    return end + strspn(end, " ");
}

static bool has_word(const char *line, const char *word, size_t length) {
    for (; *line; line = after_first_word(line))
        if (strcspn(line, " ") == length && strncmp(line, word, length) == 0)
            return true;
    return false;
}

static bool has_all_words(const char *line, const char *words) {
    for (; *words; words = after_first_word(words))
        if (!has_word(line, words, strcspn(words, " ")))
            return false;
    return true;
}

static dg_status add_case(case_list *list, const op_call *call, const char *line) {
    if (list->count == MAX_CASES)
        return FAIL(DG_INVALID, "%.80s: one run takes at most %d cases", line, MAX_CASES);
    trial_case *added = &list->cases[list->count++];
    added->call = *call;
    snprintf(added->fields, sizeof added->fields, "%s", after_first_word(line));
    return DG_OK;
}

dg_status cases_add_rows(case_list *list, const call_range *range, int64_t rows) {
    const op_call call = call_with_rows(range, rows);
    text written = {0};
    call_format(&(call_range){call, rows, rows, range->derived}, &written);
    const dg_status status = add_case(list, &call, text_string(&written));
    text_free(&written);
    return status;
}

static dg_status add_range(case_list *list, const call_range *range, const char *line) {
    if (range->min_rows == range->max_rows)
        return add_case(list, &range->call, line);
    dg_status status = DG_OK;
    for (int64_t rows = range->min_rows; rows <= range->max_rows && status == DG_OK; ++rows)
        status = cases_add_rows(list, range, rows);
    return status;
}

/* `words` starts with the operator's name. */
static dg_status add_defaults(case_list *list, const op_definition *op, case_purpose purpose, const char *words) {
    const workload *source = workload_find(op->name);
    if (!source)
        return DG_OK;
    text lines = {0};
    (purpose == CASES_FOR_BENCH ? source->bench_cases : source->check_cases)(&lines);
    dg_status status = lines.failed ? FAIL(DG_OUT_OF_MEMORY, "out of host memory") : DG_OK;
    char *rest = lines.data;
    for (const char *line = strsep(&rest, "\n"); line && status == DG_OK; line = strsep(&rest, "\n")) {
        if (!has_all_words(line, words))
            continue;
        call_range range;
        status = call_parse(line, &range);
        if (status == DG_OK)
            status = add_range(list, &range, line);
    }
    text_free(&lines);
    return status;
}

static dg_status add_selection(case_list *list, case_purpose purpose, const char *line) {
    char name[64];
    snprintf(name, sizeof name, "%.*s", (int)strcspn(line, " "), line);
    const op_definition *op = NULL;
    TRY(call_find_operator(name, &op));
    call_range range;
    if (*after_first_word(line) && call_parse(line, &range) == DG_OK)
        return add_range(list, &range, line);
    const int before = list->count;
    TRY(add_defaults(list, op, purpose, line));
    if (list->count > before)
        return DG_OK;
    TRY(call_parse(line, &range)); /* Says what the call lacks. */
    return add_range(list, &range, line);
}

/* Joins the words into one line for each selection, with single spaces. */
static void group_words(int word_count, char *const *words, text *lines) {
    static const char blanks[] = " \t\r\n";
    for (int i = 0; i < word_count; ++i)
        for (const char *at = words[i] + strspn(words[i], blanks); *at; at += strspn(at, blanks)) {
            const size_t length = strcspn(at, blanks);
            if (lines->length > 0)
                text_append(lines, memchr(at, '=', length) ? " " : "\n", 1);
            text_append(lines, at, length);
            at += length;
        }
}

dg_status cases_create(case_list *list) {
    *list = (case_list){.cases = calloc(MAX_CASES, sizeof *list->cases)};
    return list->cases ? DG_OK : FAIL(DG_OUT_OF_MEMORY, "out of host memory");
}

dg_status cases_select(int word_count, char *const *words, case_purpose purpose, case_list *list) {
    TRY(cases_create(list));
    text lines = {0};
    group_words(word_count, words, &lines);
    dg_status status = lines.failed ? FAIL(DG_OUT_OF_MEMORY, "out of host memory") : DG_OK;
    if (status == DG_OK && word_count > 0 && lines.length == 0)
        status = FAIL(DG_INVALID, "an argument is blank: expected an operator or a call");
    for (const op_definition *const *op = all_operators; word_count == 0 && *op && status == DG_OK; ++op)
        status = add_defaults(list, *op, purpose, (*op)->name);
    char *rest = lines.data;
    for (const char *line = strsep(&rest, "\n"); line && status == DG_OK; line = strsep(&rest, "\n"))
        status = add_selection(list, purpose, line);
    text_free(&lines);
    if (status != DG_OK)
        cases_free(list);
    return status;
}

void cases_free(case_list *list) {
    free(list->cases);
    *list = (case_list){0};
}
