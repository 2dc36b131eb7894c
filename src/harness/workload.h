/* A workload turns a call of its operators into real tensors, and judges what the call wrote. */
#pragma once

#include "base/text.h"
#include "harness/gpu.h"
#include "ops/operator.h"

enum { TRIAL_MAX_COPIES = 64, TRIAL_MAX_PEERS = 2 };

typedef struct workload workload;

typedef struct {
    bool timed; /* The trial is timed and never verified: it rotates copies, and needs no reference. */
    uint64_t seed;
    const void *variation; /* Null, or the workload's own struct of what a call's text cannot say, such as strides. */
} trial_options;

/* One call with its tensors. They live in the GPU's arena, so the trial ends with the next gpu_reset. */
typedef struct {
    gpu_rig *gpu;
    const workload *workload;
    op_call call; /* As parsed: no addresses. */
    trial_options options;

    /* Set by workload.create. */
    dg_function function;
    double bytes, flops; /* The least that one call must move and compute. */
    bool computes_in_fp8;
    void *state;         /* From gpu_alloc_host. */
    const void *scratch; /* Optional: an argument, from gpu_alloc, that runs may leave with different bytes. */
    /* Optional: those that the call declares constant, and so are never written late. */
    const void *constants[2];

    /* Set by trial_rotate. */
    int copies;
    size_t rotating_bytes;

    /* Where calls run: at first the GPU's stream, with a workspace that fits. Tests may change both. */
    dg_context *context;
    dg_queue queue;
    char *workspace_buffer; /* The queue's workspace is its end. */
    size_t workspace_capacity;
} op_trial;

typedef struct {
    bool wrong;
    double error;     /* Relative L2, where a result may differ from its reference. */
    char reason[400]; /* The first fault. */
} trial_verdict;

/* Another implementation of the same call. `launch` queues it on the GPU's stream, and can be captured. */
typedef struct {
    const char *name;
    dg_status (*launch)(void *state, int copy);
    void *state;
} trial_peer;

struct workload {
    const char *const *operators; /* Ends with null. */
    /* Each appends its default cases, a call to a line. `dgjit bench` prints them as they are written here. */
    void (*bench_cases)(text *lines);
    void (*check_cases)(text *lines);
    /* Allocates and fills the tensors. The call has passed op_check. */
    dg_status (*create)(op_trial *trial);
    /* The argument struct of trial.function, with the given copy of the rotating input. Valid until the next use. */
    const void *(*arguments)(op_trial *trial, int copy);
    /* Comes before each verified run: poisons the outputs again, or restores those that the call also reads. */
    void (*reset)(op_trial *trial);
    /* Compares a run on copy 0 with the reference. A trial may be verified many times. The caller checks guard bands.
     */
    void (*verify)(op_trial *trial, trial_verdict *verdict);
    /* Optional. Returns how many peers serve this call. Says in `notes`, a line each, why a library is missing. */
    int (*peers)(op_trial *trial, trial_peer peers[TRIAL_MAX_PEERS], text *notes);
};

/* Ends with null, and comes from harness/list.h. */
extern const workload *const all_workloads[];
/* Null if there is none. */
const workload *workload_find(const char *operator_name);

/* For `create`, after it queued the filling of the call's large input, `first`. A timed trial gets enough copies of it
 * that they come from HBM; any other has only `first`. Sets `copies[0..trial->copies)`. */
void trial_rotate(op_trial *trial, void *first, size_t bytes, void *copies[TRIAL_MAX_COPIES]);
/* In place of trial_rotate, for a call that reads only so many bytes of its large inputs. */
void trial_count_copies(op_trial *trial, size_t bytes);
/* After either: as many copies of a further input that rotates with it, such as its scales. */
void trial_rotate_along(op_trial *trial, void *first, size_t bytes, void *copies[TRIAL_MAX_COPIES]);

/* Marks the result wrong. The first reason is kept. */
__attribute__((format(printf, 2, 3))) void verdict_fail(trial_verdict *verdict, const char *format, ...);

/* A tensor whose last dimension has stride 1, with no gaps: PACKED_TENSOR(data, DG_BF16, rows, columns). */
dg_tensor packed_tensor(void *data, int dtype, int ndim, const int64_t *shape);
#define PACKED_TENSOR(data, dtype, ...)                                                                                \
    packed_tensor(data, dtype, (int)(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)), (int64_t[]){__VA_ARGS__})

/* The next of a seeded sequence, for data made on the host. */
uint64_t random_next(uint64_t *state);
/* From 0 to `count` - 1. */
int64_t random_below(uint64_t *state, int64_t count);
