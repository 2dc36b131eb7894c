#include "harness/graph.h"

#include "harness/gpu_internal.h"

static dg_status launch_trial(void *state, int copy) {
    const trial_call *call = state;
    return trial_launch(call->trial, copy, call->config);
}

trial_peer peer_of(trial_call *call) {
    return (trial_peer){"dgjit", launch_trial, call};
}

dg_status graph_capture(gpu_rig *gpu, const trial_peer *launcher, int calls, int copies, call_graph *graph) {
    TRY(DRIVER_CALL(&gpu->cuda, cuStreamBeginCapture, gpu->stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    dg_status status = DG_OK;
    for (int i = 0; i < calls && status == DG_OK; ++i)
        status = launcher->launch(launcher->state, i % copies);

    CUgraph captured = NULL;
    CUgraphExec executable = NULL;
    const CUresult ended = gpu->cuda.cuStreamEndCapture(gpu->stream, &captured);
    if (status == DG_OK)
        status = driver_status(ended, "cuStreamEndCapture");
    if (status == DG_OK)
        status = DRIVER_CALL(&gpu->cuda, cuGraphInstantiateWithFlags, &executable, captured, 0);
    *graph = (call_graph){captured, status == DG_OK ? executable : NULL};
    if (status != DG_OK)
        graph_destroy(gpu, graph);
    return status;
}

dg_status graph_launch(gpu_rig *gpu, const call_graph *graph) {
    return DRIVER_CALL(&gpu->cuda, cuGraphLaunch, graph->executable, gpu->stream);
}

void graph_destroy(gpu_rig *gpu, call_graph *graph) {
    if (graph->executable)
        gpu->cuda.cuGraphExecDestroy(graph->executable);
    if (graph->graph)
        gpu->cuda.cuGraphDestroy(graph->graph);
    *graph = (call_graph){0};
}
