#include "ops/operator.h"

#include "base/error.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_ARGS_BYTES = 4096 };

const op_field *op_rows_field(const op_definition *op) {
    for (const op_field *field = op->fields; field->name; field++)
        if (field->counts_rows)
            return field;
    return NULL;
}

dg_status op_describe(const op_function *function, const void *args, bool check_addresses, op_call *call) {
    if (!args)
        return FAIL(DG_INVALID, "args is null");
    const uint32_t size = *(const uint32_t *)args;
    if (size < function->args_bytes || size > MAX_ARGS_BYTES)
        return FAIL(DG_INVALID, "args.size = %u: must be the struct's size, %zu", size, function->args_bytes);
    /* A program built for a later version is served while it leaves that version's members at their defaults. */
    for (size_t at = function->args_bytes; at < size; at++)
        if (((const unsigned char *)args)[at] != 0)
            return FAIL(DG_UNSUPPORTED, "args.size = %u and byte %zu is set, but this version knows only %zu bytes",
                        size, at, function->args_bytes);
    memset(call, 0, sizeof *call);
    return function->describe(args, check_addresses, call);
}

static int64_t integer_of(const op_call *call, const op_field *field) {
    return call->problem.values[field->offset / sizeof(int64_t)];
}

static const char *choice_name(const op_field *field, int64_t value) {
    const field_choice *choice = field->choices;
    while (choice->name && choice->value != value)
        choice++;
    return choice->name;
}

dg_status op_check(const op_call *call, const device_info *device) {
    for (const op_field *field = call->op->fields; field->name; field++) {
        const int64_t value = integer_of(call, field);
        if (field->kind == FIELD_INTEGER && (value < field->min || value > field->max))
            return FAIL(DG_INVALID, "%s = %" PRId64 ": must be from %" PRId64 " to %" PRId64, field->name, value,
                        field->min, field->max);
        if (field->kind == FIELD_CHOICE && !choice_name(field, value))
            return FAIL(DG_INVALID, "%s = %" PRId64 ": is none of its choices", field->name, value);
    }
    return call->op->check(&call->problem, device);
}

typedef struct {
    config_sink sink;
    op_config config;
    double cost;
    bool found;
} cheapest_sink;

static void keep_cheapest(config_sink *sink, const op_config *config, double cost) {
    cheapest_sink *cheapest = (cheapest_sink *)sink;
    if (cheapest->found && cost >= cheapest->cost)
        return;
    cheapest->config = *config;
    cheapest->cost = cost;
    cheapest->found = true;
}

dg_status op_make_plan(const op_call *call, const device_info *device, const op_config *forced, op_config *chosen,
                       op_plan *plan) {
    TRY(op_check(call, device));
    cheapest_sink cheapest = {.sink = {keep_cheapest}};
    if (forced)
        keep_cheapest(&cheapest.sink, forced, 0);
    else
        call->op->candidates(&call->problem, device, &cheapest.sink);
    if (!cheapest.found)
        return FAIL(DG_UNSUPPORTED, "no kernel fits %s, with %d bytes of shared memory a block", device->name,
                    device->shared_bytes_per_block);
    if (chosen)
        *chosen = cheapest.config;
    plan->workspace_bytes = 0;
    plan->step_count = 0;
    call->op->plan(&call->problem, device, &cheapest.config, plan);
    return DG_OK;
}

/* The fewest digits that read back as the same number. */
static void format_real(double value, text *out) {
    char digits[32];
    for (int precision = 6; precision <= 17; precision++) {
        snprintf(digits, sizeof digits, "%.*g", precision, value);
        if (strtod(digits, NULL) == value)
            break;
    }
    text_printf(out, "%s", digits);
}

void op_format_call(const op_call *call, text *out) {
    text_printf(out, "%s", call->op->name);
    for (const op_field *field = call->op->fields; field->name; field++) {
        const int64_t value = integer_of(call, field);
        double real;
        memcpy(&real, &value, sizeof real);
        if (!field->required && (field->kind == FIELD_REAL ? real == field->real_fallback : value == field->fallback))
            continue;
        text_printf(out, " %s=", field->name);
        if (field->kind == FIELD_REAL)
            format_real(real, out);
        else if (field->kind == FIELD_CHOICE && choice_name(field, value))
            text_printf(out, "%s", choice_name(field, value));
        else
            text_printf(out, "%" PRId64, value);
    }
}

void op_format_config(const op_definition *op, const op_config *config, text *out) {
    for (int i = 0; op->config_names[i]; i++)
        text_printf(out, "%s%s=%d", i ? " " : "", op->config_names[i], config->values[i]);
}
