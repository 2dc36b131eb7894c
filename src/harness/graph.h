/* CUDA graphs of calls on the GPU's stream. */
#pragma once

#include "harness/trial.h"

typedef struct {
    void *graph, *executable; /* A CUgraph and a CUgraphExec. */
} call_graph;

/* A trial's own call in the form of a peer, so that one routine captures and times both. */
typedef struct {
    op_trial *trial;
    const op_config *config; /* Null: the planner's pick. */
} trial_call;

trial_peer peer_of(trial_call *call);

/* Captures `calls` launches that rotate through `copies` copies. A failure leaves nothing to destroy. */
dg_status graph_capture(gpu_rig *gpu, const trial_peer *launcher, int calls, int copies, call_graph *graph);
dg_status graph_launch(gpu_rig *gpu, const call_graph *graph);
void graph_destroy(gpu_rig *gpu, call_graph *graph);
