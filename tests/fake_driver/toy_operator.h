/* An operator that uses every part of a plan, with kernels that compile in a moment. Tests of the runtime call it, so
 * they hold however the real planners are tuned. Its file replaces the embedded templates. */
#pragma once

#include "fake_driver/fake_driver.h"
#include "runtime/runtime.h"

enum { TOY_COLUMNS = 64, TOY_OUTPUT_OFFSET = 32, TOY_SHARED_BYTES = 200000, TOY_WORKSPACE_BYTES_PER_ROW = 256 };

typedef enum {
    TOY_ONE_STEP,    /* toy_tile_16, or toy_tile_64 above 16 rows, in clusters of 16 where there are clusters. */
    TOY_TWO_STEPS,   /* Then toy_finish, through the workspace. */
    TOY_BROKEN_STEP, /* Then a kernel that does not compile. */
    TOY_BROKEN_MAP   /* The first step has a tensor map that the driver refuses. */
} toy_kind;

typedef struct {
    uint32_t size, flags;
    void *input, *output; /* BF16 [rows, TOY_COLUMNS]. */
    int64_t rows, kind;
} toy_args;

/* Of each step. */
typedef struct {
    union {
        fake_tensor_map input;
        unsigned char map_bytes[128];
    };
    char *output, *workspace;
    int64_t rows, sm_budget;
} toy_params;

extern const op_function toy_function;
extern atomic_int toy_plan_count;

/* The test's context. Setup also makes a scratch folder and resets the fake. Teardown checks that nothing leaked. */
extern dg_context *toy_context;
int toy_setup(void **state);
int toy_teardown(void **state);
#define toy_test(function) cmocka_unit_test_setup_teardown(function, toy_setup, toy_teardown)
/* Replaces toy_context, and so reads the environment again. */
void toy_new_context(uint32_t flags, const char *device);

/* With buffers on GPU 0. */
toy_args toy_make_args(int64_t rows, toy_kind kind);
dg_status toy_call(int64_t rows, toy_kind kind, const dg_queue *queue);
toy_params toy_recent_params(int age);
