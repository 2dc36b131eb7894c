/* The fake driver for the Python tests, which thus need not know its structs. */
#include "fake_driver/fake_driver.h"

void probe_start(void) {
    fake_reset();
    fake_driver.lean_kernels = true;
}

/* Makes that GPU's primary context current. */
void probe_use_gpu(int gpu, int capability) {
    fake_driver.capability[gpu] = capability;
    fake_driver.primary[gpu].active = true;
    cuCtxSetCurrent(&fake_driver.primary[gpu]);
}

/* Gives every kernel one parameter, or with 0 none. */
void probe_keep_params(int bytes) {
    fake_driver.param_bytes[0] = (size_t)bytes;
}

void *probe_stream_of(int gpu) {
    return fake_stream(&fake_driver.primary[gpu]);
}

int probe_launches(void) {
    return fake_driver.launches;
}

int probe_loads(void) {
    return fake_driver.loads;
}

int probe_driver_allocations(void) {
    return fake_driver.allocations;
}

/* The rest is about this thread's latest launch. */
const void *probe_last_params(void) {
    return fake_recent_launch(0)->params;
}

void *probe_last_stream(void) {
    return fake_recent_launch(0)->stream;
}

unsigned probe_last_blocks(void) {
    const unsigned *grid = fake_recent_launch(0)->grid;
    return grid[0] * grid[1] * grid[2];
}

int probe_last_overlaps(void) {
    return fake_recent_launch(0)->overlaps;
}
