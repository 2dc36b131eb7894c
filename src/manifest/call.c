#include "manifest/call.h"

#include "base/error.h"
#include "manifest/number.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static const char BLANKS[] = " \t\r\n";

static int64_t get_integer(const op_problem *problem, const op_field *field) {
    return problem->values[field->offset / sizeof(int64_t)];
}

static double get_real(const op_problem *problem, const op_field *field) {
    double value = 0;
    memcpy(&value, &problem->values[field->offset / sizeof(int64_t)], sizeof value);
    return value;
}

static void set_real(op_problem *problem, const op_field *field, double value) {
    memcpy(field_integer(problem, field), &value, sizeof value);
}

static uint64_t field_bit(const op_definition *op, const op_field *field) {
    return UINT64_C(1) << (field - op->fields);
}

/* The field as text has it: that is, before `derive`. */
static int64_t get_written(const call_range *range, const op_field *field) {
    return range->derived & field_bit(range->call.op, field) ? field->fallback
                                                             : get_integer(&range->call.problem, field);
}

/* Takes a message built in `message` as the error. */
static dg_status fail_with(text *message) {
    error_set("%s", message->failed ? "bad call, and no memory to say why" : text_string(message));
    text_free(message);
    return DG_INVALID;
}

static void format_operators(text *out) {
    for (const op_definition *const *op = all_operators; *op; op++)
        text_printf(out, "%s%s", op == all_operators ? "" : ", ", (*op)->name);
}

dg_status call_find_operator(const char *name, const op_definition **op) {
    *op = op_find(name);
    if (*op)
        return DG_OK;
    text message = {0};
    text_printf(&message, "unknown operator '%.64s'; the operators are ", name);
    format_operators(&message);
    fail_with(&message);
    return DG_INVALID;
}

void field_format_accepted(const op_field *field, text *out) {
    switch (field->kind) {
    case FIELD_INTEGER:
        text_printf(out, "%" PRId64 " to %" PRId64 "%s", field->min, field->max,
                    field->counts_rows ? ", or a range LOW..HIGH" : "");
        break;
    case FIELD_FLAG:
        text_printf(out, "0|1");
        break;
    case FIELD_CHOICE:
        for (const field_choice *choice = field->choices; choice->name; choice++)
            text_printf(out, "%s%s", choice == field->choices ? "" : "|", choice->name);
        break;
    case FIELD_REAL:
        text_printf(out, "a finite number");
        break;
    }
}

static dg_status refuse_value(const op_definition *op, const op_field *field, const char *value) {
    text message = {0};
    text_printf(&message, "%s: %s = '%.64s': must be %s", op->name, field->name, value,
                field->kind == FIELD_INTEGER ? "a whole number from " : "");
    field_format_accepted(field, &message);
    if (field->kind == FIELD_INTEGER && !field->counts_rows && strstr(value, "..")) {
        const op_field *rows = op_rows_field(op);
        if (rows)
            text_printf(&message, "; only %s may be a range", rows->name);
    }
    return fail_with(&message);
}

static bool parse_bounded(const op_field *field, const char *digits, size_t length, int64_t *value) {
    return number_parse_integer(digits, length, value) && *value >= field->min && *value <= field->max;
}

static dg_status set_rows(call_range *range, const op_field *field, const char *value) {
    const char *dots = strstr(value, "..");
    const char *high = dots ? dots + 2 : value;
    if (!parse_bounded(field, value, dots ? (size_t)(dots - value) : strlen(value), &range->min_rows) ||
        !parse_bounded(field, high, strlen(high), &range->max_rows))
        return refuse_value(range->call.op, field, value);
    if (range->min_rows > range->max_rows)
        return FAIL(DG_INVALID, "%s: %s = '%.64s': a range goes from low to high", range->call.op->name, field->name,
                    value);
    *field_integer(&range->call.problem, field) = range->max_rows;
    return DG_OK;
}

static bool parse_value(op_problem *problem, const op_field *field, const char *value) {
    int64_t *const target = field_integer(problem, field);
    double real = 0;
    bool flag = false;
    switch (field->kind) {
    case FIELD_INTEGER:
        return parse_bounded(field, value, strlen(value), target);
    case FIELD_FLAG:
        if (!number_parse_flag(value, &flag))
            return false;
        *target = flag;
        return true;
    case FIELD_CHOICE:
        for (const field_choice *choice = field->choices; choice->name; choice++)
            if (strcmp(value, choice->name) == 0) {
                *target = choice->value;
                return true;
            }
        return false;
    case FIELD_REAL:
        if (!number_parse_real(value, &real))
            return false;
        set_real(problem, field, real == 0 ? 0 : real); /* Fields compare by their bits, so -0 becomes 0. */
        return true;
    }
    return false;
}

dg_status call_begin(call_builder *builder, const char *op_name) {
    *builder = (call_builder){0};
    call_range *const range = &builder->range;
    TRY(call_find_operator(op_name, &range->call.op));
    for (const op_field *field = range->call.op->fields; field->name; field++) {
        if (field->kind == FIELD_REAL)
            set_real(&range->call.problem, field, field->real_fallback);
        else
            *field_integer(&range->call.problem, field) = field->fallback;
        if (field->counts_rows)
            range->min_rows = range->max_rows = field->fallback;
    }
    return DG_OK;
}

dg_status call_set(call_builder *builder, const char *key, const char *value) {
    const op_definition *const op = builder->range.call.op;
    const op_field *field = op->fields;
    while (field->name && strcmp(field->name, key) != 0)
        field++;
    if (!field->name) {
        text message = {0};
        text_printf(&message, "%s: unknown key '%.64s'; the keys are ", op->name, key);
        for (field = op->fields; field->name; field++)
            text_printf(&message, "%s%s", field == op->fields ? "" : ", ", field->name);
        return fail_with(&message);
    }
    if (builder->given & field_bit(op, field))
        return FAIL(DG_INVALID, "%s: %s is given twice", op->name, key);
    builder->given |= field_bit(op, field);
    if (field->counts_rows)
        return set_rows(&builder->range, field, value);
    return parse_value(&builder->range.call.problem, field, value) ? DG_OK : refuse_value(op, field, value);
}

static bool is_derivable(const op_field *field) {
    return field->kind == FIELD_INTEGER && !field->required && !field->counts_rows;
}

dg_status call_finish(call_builder *builder, call_range *range) {
    const op_definition *const op = builder->range.call.op;
    for (const op_field *field = op->fields; field->name; field++)
        if (field->required && !(builder->given & field_bit(op, field)))
            return FAIL(DG_INVALID, "%s: %s is missing (%s)", op->name, field->name, field->help);
    *range = builder->range;
    range->call = call_with_rows(&builder->range, range->max_rows);
    for (const op_field *field = op->fields; field->name; field++)
        if (is_derivable(field) && get_written(&builder->range, field) == field->fallback &&
            get_written(range, field) != field->fallback)
            range->derived |= field_bit(op, field);
    return DG_OK;
}

/* Cuts `line` into its words. */
static dg_status parse_in_place(char *line, call_range *range) {
    char *rest = NULL;
    const char *name = strtok_r(line, BLANKS, &rest);
    if (!name) {
        text message = {0};
        text_printf(&message, "a call is written OP key=value ...; the operators are ");
        format_operators(&message);
        return fail_with(&message);
    }
    call_builder builder;
    TRY(call_begin(&builder, name));
    for (char *word = strtok_r(NULL, BLANKS, &rest); word; word = strtok_r(NULL, BLANKS, &rest)) {
        char *equals = strchr(word, '=');
        if (!equals)
            return FAIL(DG_INVALID, "%s: '%.64s': expected key=value, with no spaces", name, word);
        *equals = '\0';
        TRY(call_set(&builder, word, equals + 1));
    }
    return call_finish(&builder, range);
}

static dg_status parse_and_free(text *line, call_range *range) {
    text_append(line, "", 0);
    const dg_status status =
        line->failed ? FAIL(DG_OUT_OF_MEMORY, "no memory to read a call") : parse_in_place(line->data, range);
    text_free(line);
    return status;
}

dg_status call_parse_words(int count, char *const *words, call_range *range) {
    text line = {0};
    for (int i = 0; i < count; i++)
        text_printf(&line, "%s ", words[i]);
    return parse_and_free(&line, range);
}

dg_status call_parse(const char *line, call_range *range) {
    text copy = {0};
    text_printf(&copy, "%s", line);
    return parse_and_free(&copy, range);
}

op_call call_with_rows(const call_range *range, int64_t rows) {
    op_call call = {.op = range->call.op};
    for (const op_field *field = call.op->fields; field->name; field++)
        *field_integer(&call.problem, field) = field->counts_rows ? rows : get_written(range, field);
    call.op->derive(&call.problem);
    return call;
}

static call_range range_of_one(const op_call *call) {
    const int64_t rows = op_rows(call);
    return (call_range){.call = *call, .min_rows = rows, .max_rows = rows};
}

call_range call_range_of(const op_call *call) {
    call_range range = range_of_one(call);
    for (const op_field *field = call->op->fields; field->name; field++) {
        if (!is_derivable(field))
            continue;
        call_range without = range;
        without.derived |= field_bit(call->op, field);
        const op_call filled = call_with_rows(&without, range.max_rows);
        if (get_integer(&filled.problem, field) != field->fallback)
            range.derived = without.derived;
    }
    range.call = call_with_rows(&range, range.max_rows);
    return range;
}

int call_compare_but_rows(const call_range *a, const call_range *b) {
    if (a->call.op != b->call.op)
        return strcmp(a->call.op->name, b->call.op->name);
    for (const op_field *field = a->call.op->fields; field->name; field++) {
        const int64_t left = get_written(a, field), right = get_written(b, field);
        if (!field->counts_rows && left != right)
            return left < right ? -1 : 1;
    }
    return 0;
}

void call_join_rows(call_range *range, const call_range *other) {
    if (other->min_rows < range->min_rows)
        range->min_rows = other->min_rows;
    if (other->max_rows > range->max_rows) {
        range->max_rows = other->max_rows;
        range->call = other->call;
        range->derived = other->derived;
    }
}

dg_status call_check(const call_range *range, const device_info *device) {
    const op_call lowest = call_with_rows(range, range->min_rows);
    dg_status status = op_check(&range->call, device);
    if (status == DG_OK)
        status = op_check(&lowest, device);
    if (status != DG_OK) {
        text line = {0};
        call_format(range, &line);
        error_set("%s: %s", text_string(&line), error_text());
        text_free(&line);
    }
    return status;
}

dg_status call_check_or_shorten(call_range *range, const device_info *device) {
    if (call_check(range, device) == DG_OK)
        return DG_OK;
    int64_t accepted = range->min_rows, refused = range->max_rows;
    while (refused - accepted > 1) {
        const int64_t middle = (accepted + refused) / 2;
        const op_call call = call_with_rows(range, middle);
        *(op_check(&call, device) == DG_OK ? &accepted : &refused) = middle;
    }
    range->call = call_with_rows(range, accepted);
    range->max_rows = accepted;
    return call_check(range, device);
}

bool call_shows_field(const call_range *range, const op_field *field) {
    if (field->required || (field->counts_rows && range->min_rows != range->max_rows))
        return true;
    if (field->kind == FIELD_REAL)
        return get_real(&range->call.problem, field) != field->real_fallback;
    return get_written(range, field) != field->fallback;
}

void call_format_value(const call_range *range, const op_field *field, text *out) {
    const int64_t value = get_written(range, field);
    if (field->kind == FIELD_REAL) {
        number_format_real(get_real(&range->call.problem, field), out);
        return;
    }
    if (field->kind == FIELD_CHOICE)
        for (const field_choice *choice = field->choices; choice->name; choice++)
            if (choice->value == value) {
                text_printf(out, "%s", choice->name);
                return;
            }
    if (field->counts_rows && range->min_rows != range->max_rows)
        text_printf(out, "%" PRId64 "..", range->min_rows);
    text_printf(out, "%" PRId64, value);
}

void call_format(const call_range *range, text *out) {
    text_printf(out, "%s", range->call.op->name);
    for (const op_field *field = range->call.op->fields; field->name; field++)
        if (call_shows_field(range, field)) {
            text_printf(out, " %s=", field->name);
            call_format_value(range, field, out);
        }
}

void call_format_one(const op_call *call, text *out) {
    const call_range range = range_of_one(call);
    call_format(&range, out);
}
