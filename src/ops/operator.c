#include "ops/operator.h"

#include "base/error.h"
#include "base/sized_struct.h"
#include "ops/config.h"
#include "ops/tensor.h"

#include <inttypes.h>
#include <string.h>

const op_field *op_rows_field(const op_definition *op) {
    for (const op_field *field = op->fields; field->name; field++)
        if (field->counts_rows)
            return field;
    return NULL;
}

/* For a program built against another version. Not inlined, so that the copy is no part of a usual call's frame. */
__attribute__((noinline)) static dg_status describe_resized(const op_function *function, const void *args,
                                                            bool check_addresses, op_call *call) {
    const struct_format format = {.name = "args",
                                  .first_bytes =
                                      function->first_args_bytes ? function->first_args_bytes : function->args_bytes,
                                  .bytes = function->args_bytes,
                                  .known_flags = UINT32_MAX /* `describe` knows them. */};
    _Alignas(max_align_t) unsigned char copy[SIZED_STRUCT_MAX_BYTES];
    TRY(sized_struct_read(&format, args, copy));
    return function->describe(copy, check_addresses, call);
}

dg_status op_describe(const op_function *function, const void *args, bool check_addresses, op_call *call) {
    memset(call, 0, sizeof *call);
    if (!args || *(const uint32_t *)args != function->args_bytes)
        return describe_resized(function, args, check_addresses, call);
    return function->describe(args, check_addresses, call);
}

dg_status take_addresses(const char *const *names, const dg_tensor *const *tensors, bool check, op_call *call) {
    for (int slot = 0; names[slot]; slot++) {
        if (check && tensor_present(tensors[slot]))
            TRY(tensor_expect_address(names[slot], tensors[slot], dtype_bytes(tensors[slot]->dtype)));
        call->addresses[slot] = tensors[slot]->data;
    }
    return DG_OK;
}

static int64_t integer_of(const op_call *call, const op_field *field) {
    return call->problem.values[field->offset / sizeof(int64_t)];
}

int64_t op_rows(const op_call *call) {
    const op_field *field = op_rows_field(call->op);
    return field ? integer_of(call, field) : 0;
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
            return FAIL(size_refusal(value), "%s = %" PRId64 ": must be from %" PRId64 " to %" PRId64, field->name,
                        value, field->min, field->max);
        if (field->kind == FIELD_CHOICE && !choice_name(field, value))
            return FAIL(DG_INVALID, "%s = %" PRId64 ": is none of its choices", field->name, value);
    }
    return call->op->check(&call->problem, device);
}

dg_status op_plan_with(const op_call *call, const device_info *device, const op_config *config, op_plan *plan) {
    plan->workspace_bytes = 0;
    plan->step_count = 0;
    plan->passes = 1;
    call->op->plan(&call->problem, device, config, plan);
    return plan_check(plan);
}

dg_status op_make_plan(const op_call *call, const device_info *device, const op_config *forced, op_config *chosen,
                       op_plan *plan) {
    TRY(op_check(call, device));
    const config_filter filter = forced ? config_filter_of(forced) : (config_filter){0};
    config_candidate cheapest;
    TRY(config_require(call, device, &filter, &cheapest));
    if (chosen)
        *chosen = cheapest.config;
    return op_plan_with(call, device, &cheapest.config, plan);
}

void op_format_config(const op_definition *op, const op_config *config, text *out) {
    for (int i = 0; op->config_names[i]; i++)
        text_printf(out, "%s%s=%d", i ? " " : "", op->config_names[i], config->values[i]);
}
