#include "ops/plan.h"

#include "base/arith.h"
#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static bool keeps_limit(plan_step *step, bool kept, const char *limit) {
    if (!kept)
        step->exceeded_limit = limit;
    return kept;
}

#define FITS(step, count, limit) keeps_limit(step, (count) <= (limit), #limit)

plan_step *plan_add_step(op_plan *plan, const char *kernel_name_format, ...) {
    /* A step too many takes the place of the last. */
    const int count = plan->step_count + 1;
    plan->step_count = (int)min64(count, PLAN_MAX_STEPS);
    plan_step *step = &plan->steps[plan->step_count - 1];
    memset(step, 0, offsetof(plan_step, addresses));
    step->grid[0] = step->grid[1] = step->grid[2] = 1;
    va_list arguments;
    va_start(arguments, kernel_name_format);
    const int length = vsnprintf(step->kernel.name, sizeof step->kernel.name, kernel_name_format, arguments);
    va_end(arguments);
    FITS(step, length + 1, KERNEL_NAME_BYTES);
    FITS(step, count, PLAN_MAX_STEPS);
    return step;
}

uint64_t plan_reserve_workspace(op_plan *plan, uint64_t bytes) {
    const uint64_t offset = plan->workspace_bytes;
    plan->workspace_bytes += (uint64_t)round_up((int64_t)bytes, 256);
    return offset;
}

void step_add_template(plan_step *step, const char *path) {
    if (FITS(step, step->kernel.template_count + 1, KERNEL_MAX_TEMPLATES))
        step->kernel.templates[step->kernel.template_count++] = path;
}

void step_add_policy(plan_step *step, const char *role, const char *name, const char *path) {
    if (FITS(step, step->kernel.policy_count + 1, KERNEL_MAX_POLICIES))
        step->kernel.policies[step->kernel.policy_count++] = (kernel_policy){role, name, path};
}

void step_add_constant(plan_step *step, const char *name, int64_t value) {
    if (FITS(step, step->kernel.constant_count + 1, KERNEL_MAX_CONSTANTS))
        step->kernel.constants[step->kernel.constant_count++] = (kernel_constant){name, value};
}

void step_add_mma(plan_step *step, kernel_mma mma) {
    if (FITS(step, step->kernel.mma_count + 1, KERNEL_MAX_MMAS))
        step->kernel.mmas[step->kernel.mma_count++] = mma;
}

size_t step_append_params(plan_step *step, const void *part, size_t bytes, size_t alignment) {
    const size_t offset = (size_t)round_up(step->param_bytes, (int64_t)alignment);
    if (!FITS(step, offset + bytes, STEP_MAX_PARAM_BYTES))
        return 0;
    memset(step->params + step->param_bytes, 0, offset - step->param_bytes);
    memcpy(step->params + offset, part, bytes);
    step->param_bytes = (uint32_t)(offset + bytes);
    return offset;
}

void step_end_params(plan_step *step, size_t alignment) {
    step_append_params(step, "", 0, alignment);
    step_add_constant(step, "PARAM_BYTES", step->param_bytes);
}

void step_set_params(plan_step *step, const void *params, size_t bytes) {
    step_append_params(step, params, bytes, 1);
    step_end_params(step, 1);
}

void step_bind_address(plan_step *step, size_t param_offset, int slot, uint64_t byte_offset) {
    if (FITS(step, step->address_count + 1, STEP_MAX_ADDRESSES))
        step->addresses[step->address_count++] = (plan_address){(uint32_t)param_offset, (uint32_t)slot, byte_offset};
}

void step_bind_map(plan_step *step, size_t param_offset, int slot, uint64_t byte_offset,
                   const tensor_map_layout *layout) {
    if (FITS(step, step->map_count + 1, STEP_MAX_MAPS))
        step->maps[step->map_count++] = (plan_map){{(uint32_t)param_offset, (uint32_t)slot, byte_offset}, *layout};
}

dg_status plan_check(const op_plan *plan) {
    for (const plan_step *step = plan->steps; step < plan->steps + plan->step_count; step++)
        if (step->exceeded_limit != NULL)
            return FAIL(DG_UNSUPPORTED, "the plan exceeds %s at kernel %s, which is a defect of dgjit",
                        step->exceeded_limit, step->kernel.name);
    return DG_OK;
}

static bool mma_equal(const kernel_mma *a, const kernel_mma *b) {
    return a->width == b->width && a->dtype == b->dtype && a->a_in_registers == b->a_in_registers &&
           a->a_is_e5m2 == b->a_is_e5m2 && a->a_transposed == b->a_transposed && a->b_transposed == b->b_transposed;
}

bool kernel_spec_equal(const kernel_spec *a, const kernel_spec *b) {
    bool equal = strcmp(a->name, b->name) == 0 && a->template_count == b->template_count &&
                 a->policy_count == b->policy_count && a->constant_count == b->constant_count &&
                 a->mma_count == b->mma_count;
    for (int i = 0; equal && i < a->constant_count; i++)
        equal = a->constants[i].value == b->constants[i].value && !strcmp(a->constants[i].name, b->constants[i].name);
    for (int i = 0; equal && i < a->template_count; i++)
        equal = strcmp(a->templates[i], b->templates[i]) == 0;
    for (int i = 0; equal && i < a->policy_count; i++)
        equal = strcmp(a->policies[i].name, b->policies[i].name) == 0;
    for (int i = 0; equal && i < a->mma_count; i++)
        equal = mma_equal(&a->mmas[i], &b->mmas[i]);
    return equal;
}
