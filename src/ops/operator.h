/* Operators are pure planners: no CUDA, no environment, no I/O.
 *
 *   argument struct --describe--> op_call <--parse-- "fp8_dense m=16 n=4096 k=7168"
 *   op_call --check, candidates--> op_config --plan--> op_plan */
#pragma once

#include "base/text.h"
#include "dgjit/core.h"
#include "ops/device.h"
#include "ops/plan.h"

enum { PROBLEM_MAX_VALUES = 56, CONFIG_MAX_VALUES = 20 };

/* A call without its addresses, and so the memo key. Each family lays its own struct over it, whose members are all
 * int64_t or double. */
typedef struct {
    int64_t values[PROBLEM_MAX_VALUES];
} op_problem;

/* One way to run a problem. op_definition.config_names names the values. */
typedef struct {
    int32_t values[CONFIG_MAX_VALUES];
} op_config;

typedef enum { FIELD_INTEGER, FIELD_FLAG, FIELD_CHOICE, FIELD_REAL } field_kind;

typedef struct {
    const char *name;
    int64_t value;
} field_choice;

/* A member of a problem that text and manifests can set. Members without a field, such as strides, must not change
 * which kernels a call needs. */
typedef struct {
    const char *name;
    const char *help;
    size_t offset;
    field_kind kind;
    bool required;
    bool counts_rows;            /* The operator's one field that may be a range. */
    bool varies;                 /* It changes from call to call, as a context's length does, and chooses no kernel. */
    int64_t fallback, min, max;  /* FIELD_REAL uses real_fallback, and leaves its limits to `check`. */
    double real_fallback;        /* FIELD_REAL only. */
    const field_choice *choices; /* FIELD_CHOICE only. Ends with a null name. */
} op_field;

/* Receives candidate configs, each with its expected cost: microseconds, or any number that ranks them. One that
 * costs over 1000 times the cheapest is listed only for the sake of its kernels: tuning never picks it. */
typedef struct config_sink {
    void (*add)(struct config_sink *sink, const op_config *config, double cost);
    /* Null if it takes every candidate. Otherwise it keeps only the cheapest that matches and costs less than `bound`,
     * which falls as it finds them, and a planner may leave out any other. */
    const struct config_filter *filter;
    double bound;
} config_sink;

typedef struct {
    const char *name;
    const char *summary;
    const op_field *fields;          /* Ends with a null name. */
    const char *const *config_names; /* Ends with null. */
    /* Given only the fields, sets every other member as for packed tensors. It may also fill in an optional field
     * that was left out, such as the size of a padded buffer. Manifests drop such a field, so its value must not change
     * which kernels a call needs. */
    void (*derive)(op_problem *problem);
    /* The shape rules, and whether the device can run it. Fields are already within their limits. */
    dg_status (*check)(const op_problem *problem, const device_info *device);
    /* Offers at least one config. So that warm-up can find every kernel from a few row counts, the kernels of all the
     * candidates together may depend on the row count only through ceil(log2(rows)), and neither a smaller SM budget,
     * a green context nor batch invariance may add any. No cluster may exceed device_max_cluster. */
    void (*candidates)(const op_problem *problem, const device_info *device, config_sink *sink);
    /* `plan` starts with no steps. */
    void (*plan)(const op_problem *problem, const device_info *device, const op_config *config, op_plan *plan);
} op_definition;

typedef struct {
    const op_definition *op;
    op_problem problem;
    void *addresses[CALL_MAX_ADDRESSES];
} op_call;

/* A public function. */
typedef struct {
    dg_function id;
    const char *name;
    size_t args_bytes;
    const char *const *address_names; /* The argument behind each address slot. Ends with null. */
    /* Checks types, shapes and strides, and fills a zeroed call. It runs on every call, so it neither allocates nor
     * formats unless it fails. With `check_addresses` it also refuses null and misaligned data. */
    dg_status (*describe)(const void *args, bool check_addresses, op_call *call);
    /* Once the argument struct has grown, its size in the version that introduced it. Until then 0. */
    size_t first_args_bytes;
} op_function;

/* Both end with null, and come from ops/list.h. */
extern const op_definition *const all_operators[];
extern const op_function *const all_functions[];

/* Null if there is none. */
const op_definition *op_find(const char *name);
const op_function *op_find_function(dg_function id);
const op_field *op_rows_field(const op_definition *op);
/* 0 for an operator with no field that counts rows. */
int64_t op_rows(const op_call *call);

static inline int64_t *field_integer(op_problem *problem, const op_field *field) {
    return &problem->values[field->offset / sizeof(int64_t)];
}

/* For `describe`: gives slot i the address of tensors[i]. With `check`, each must be there and aligned to its element.
 */
dg_status take_addresses(const char *const *names, const dg_tensor *const *tensors, bool check, op_call *call);

/* Describes `args`, whose size may be that of any version: see base/sized_struct.h. */
dg_status op_describe(const op_function *function, const void *args, bool check_addresses, op_call *call);
/* The fields' limits, then the operator's rules. */
dg_status op_check(const op_call *call, const device_info *device);
/* Plans a checked call with one of its candidates. */
dg_status op_plan_with(const op_call *call, const device_info *device, const op_config *config, op_plan *plan);
/* Checks the call, then plans it with `forced`, which must be a candidate, or if that is null the cheapest.
 * `chosen` may be null. */
dg_status op_make_plan(const op_call *call, const device_info *device, const op_config *forced, op_config *chosen,
                       op_plan *plan);

/* Appends "name=value ...". */
void op_format_config(const op_definition *op, const op_config *config, text *out);

/* Distinct kernels. Start from {0}. */
typedef struct {
    kernel_spec *kernels;
    int count, capacity;
    int *places;         /* A hash table with 2 * capacity slots, each 0 or a kernel's index plus 1. */
    bool reports_faults; /* One of them needs SLOT_FAULT_BOARD. */
} kernel_set;

/* Adds every kernel that the call may need at any SM budget, with its row count anywhere in the range. */
dg_status kernel_set_add_call(kernel_set *set, const op_call *call, int64_t min_rows, int64_t max_rows,
                              const device_info *device);
dg_status kernel_set_add_plan(kernel_set *set, const op_plan *plan);
void kernel_set_free(kernel_set *set);
