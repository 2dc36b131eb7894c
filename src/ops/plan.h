/* A plan is plain data: what to compile and how to launch it, with holes where addresses go. */
#pragma once

#include "dgjit/core.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    KERNEL_NAME_BYTES = 64,
    KERNEL_MAX_TEMPLATES = 10,
    KERNEL_MAX_POLICIES = 8,
    KERNEL_MAX_CONSTANTS = 55,
    KERNEL_MAX_MMAS = 12,
    STEP_MAX_PARAM_BYTES = 3072,
    STEP_MAX_ADDRESSES = 20,
    STEP_MAX_MAPS = 8,
    PLAN_MAX_STEPS = 14,
    CALL_MAX_ADDRESSES = 15,
    SLOT_WORKSPACE = CALL_MAX_ADDRESSES, /* Lower slots index op_call.addresses. */
    SLOT_FAULT_BOARD,                    /* See ptx/report_fault.cuh. */
    SLOT_PASS                            /* No address, but the number of the pass, from 0. */
};

typedef struct {
    const char *name;
    int64_t value;
} kernel_constant;

/* A choice that a template leaves open. The prelude defines the macro `role` as `name`, a type or a function, and
 * `#include POLICY(role)` brings in `path`, which is null if the template has the definition already. */
typedef struct {
    const char *role, *name, *path;
} kernel_policy;

/* One wgmma wrapper for the prelude; see jit/wgmma.h. */
typedef struct {
    int16_t width; /* wgmma's N. */
    int16_t dtype; /* DG_E4M3, DG_BF16 or DG_FP16. */
    bool a_in_registers, a_transposed, b_transposed;
    bool a_is_e5m2; /* With DG_E4M3, which is then B's type only. */
} kernel_mma;

/* All that decides a kernel's source. Its strings are literals. */
typedef struct {
    char name[KERNEL_NAME_BYTES]; /* The entry's name, which the prelude defines as KERNEL_NAME. */
    int template_count, policy_count, constant_count, mma_count;
    const char *templates[KERNEL_MAX_TEMPLATES]; /* Under kernel_templates/, in the order of inclusion. */
    kernel_policy policies[KERNEL_MAX_POLICIES];
    kernel_constant constants[KERNEL_MAX_CONSTANTS];
    kernel_mma mmas[KERNEL_MAX_MMAS];
} kernel_spec;

/* A tiled TMA tensor map without its address. Dimensions run from the innermost. Reads out of bounds give zeros. */
typedef struct {
    int32_t dtype, rank;
    int32_t swizzle_bytes;      /* 0, 32, 64 or 128. */
    int32_t l2_promotion_bytes; /* 0, 64, 128 or 256. */
    uint64_t extent[5];
    uint64_t stride_bytes[5]; /* The first is unused. */
    uint32_t box[5];
} tensor_map_layout;

/* At `param_offset` goes the address in `slot` plus `byte_offset`, or a tensor map based there. */
typedef struct {
    uint32_t param_offset, slot;
    uint64_t byte_offset;
} plan_address;

typedef struct {
    plan_address base;
    tensor_map_layout layout;
} plan_map;

/* One launch. The kernel takes `params` as its only parameter, and calls griddepcontrol.wait before it touches
 * global memory: steps after the first are launched with PDL wherever the GPU and driver have it. */
typedef struct {
    kernel_spec kernel;
    uint32_t grid[3], threads, cluster /* Along x; 0 or 1: none. */, shared_bytes;
    bool needs_l1;              /* Its warps read the same sectors, so it keeps its L1 however brief it is. */
    const char *exceeded_limit; /* The name of a limit that a builder could not keep, or null. */
    uint32_t param_bytes;
    int address_count, map_count;
    /* Only the entries in use are set. */
    plan_address addresses[STEP_MAX_ADDRESSES];
    plan_map maps[STEP_MAX_MAPS];
    unsigned char params[STEP_MAX_PARAM_BYTES];
} plan_step;

typedef struct {
    uint64_t workspace_bytes;
    int step_count; /* 0: the call has nothing to do. */
    int passes; /* The steps run so many times, as to take rows in chunks through a bounded workspace. At first 1. */
    plan_step steps[PLAN_MAX_STEPS];
} op_plan;

/* Builders for planners. What would pass one of the limits above is dropped, and plan_check then refuses the plan. */

/* Appends a step whose grid is 1 x 1 x 1. */
__attribute__((format(printf, 2, 3))) plan_step *plan_add_step(op_plan *plan, const char *kernel_name_format, ...);
/* Returns the offset of `bytes` more workspace, 256-byte aligned. */
uint64_t plan_reserve_workspace(op_plan *plan, uint64_t bytes);
void step_add_template(plan_step *step, const char *path);
void step_add_policy(plan_step *step, const char *role, const char *name, const char *path);
void step_add_constant(plan_step *step, const char *name, int64_t value);
void step_add_mma(plan_step *step, kernel_mma mma);
/* Also adds the constant PARAM_BYTES, for the kernel to assert. */
void step_set_params(plan_step *step, const void *params, size_t bytes);
/* The same for parameters that are a struct of parts: append each, which returns its offset, then end the struct. */
size_t step_append_params(plan_step *step, const void *part, size_t bytes, size_t alignment);
#define STEP_APPEND_PARAMS(step, part) step_append_params(step, &(part), sizeof(part), __alignof__(part))
void step_end_params(plan_step *step, size_t alignment);
void step_bind_address(plan_step *step, size_t param_offset, int slot, uint64_t byte_offset);
void step_bind_map(plan_step *step, size_t param_offset, int slot, uint64_t byte_offset,
                   const tensor_map_layout *layout);

dg_status plan_check(const op_plan *plan);

bool kernel_spec_equal(const kernel_spec *a, const kernel_spec *b);
