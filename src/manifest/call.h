/* Calls as people write them: "fp8_dense m=1..8192 n=4096 k=7168". */
#pragma once

#include "ops/operator.h"

/* One call for each row count from `min_rows` to `max_rows`. `call` is the one with `max_rows`. Both are 0 for an
 * operator with no field that counts rows. */
typedef struct {
    op_call call;
    int64_t min_rows, max_rows;
    uint64_t derived; /* A bit for each field that `derive` filled in. Such a field counts as left out. */
} call_range;

/* Parses "OP key=value ...", split over any number of words. Fields are checked against their limits and `derive` has
 * run; the operator's own rules need a device, so they are left to call_check. */
dg_status call_parse_words(int count, char *const *words, call_range *range);
dg_status call_parse(const char *line, call_range *range);

/* The range of one row count that needs the same kernels as `call`. It leaves out all that `derive` can fill in, such
 * as strides and the size of a padded buffer, so that calls which differ only there become one. */
call_range call_range_of(const op_call *call);
/* The range's call with `rows` rows. */
op_call call_with_rows(const call_range *range, int64_t rows);
/* Orders by operator and fields, rows aside, as strcmp does. */
int call_compare_but_rows(const call_range *a, const call_range *b);
/* Widens `range` to the rows of `other`, which differs only in rows. */
void call_join_rows(call_range *range, const call_range *other);
/* op_check, at both ends of the range. The error starts with the call's text. */
dg_status call_check(const call_range *range, const device_info *device);
/* The same, but a range that passes the operator's limit on the size of a call is cut to end there. */
dg_status call_check_or_shorten(call_range *range, const device_info *device);

/* Appends the text that call_parse reads: required fields, and others that differ from their defaults. */
void call_format(const call_range *range, text *out);
/* The same for one call, with the fields that `derive` could have filled in. */
void call_format_one(const op_call *call, text *out);

/* op_find, with an error that lists the operators. */
dg_status call_find_operator(const char *name, const op_definition **op);

/* Builds a call from named values, for readers of any syntax: begin, set each, finish. */
typedef struct {
    call_range range;
    uint64_t given; /* A bit for each field. */
} call_builder;

dg_status call_begin(call_builder *builder, const char *op_name);
dg_status call_set(call_builder *builder, const char *key, const char *value);
dg_status call_finish(call_builder *builder, call_range *range);

/* Whether call_format writes `field`. */
bool call_shows_field(const call_range *range, const op_field *field);
/* Appends the value of `field` alone. */
void call_format_value(const call_range *range, const op_field *field, text *out);
/* Appends what `field` accepts, such as "bf16|fp32" or "1 to 65536". */
void field_format_accepted(const op_field *field, text *out);
