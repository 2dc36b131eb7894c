/* A GPU as planners see it: read from the driver or from a profile, with the options of one call's queue. */
#pragma once

#include "base/arith.h"
#include "dgjit/core.h"

#include <stdbool.h>

enum { RESERVED_SHARED_BYTES = 1024 /* What the driver keeps for each resident block. */ };

typedef struct {
    char name[96];
    int capability; /* 90 for compute capability 9.0. */
    int sm_count;
    int sm_budget; /* SMs that this call may occupy: 1 to sm_count. */
    int shared_bytes_per_block, shared_bytes_per_sm;
    int l2_bytes;
    int memory_gb_per_s;     /* The nominal peak: clock times bus width. */
    bool batch_invariant;    /* This call may only use configs under which a row's bits depend on no other row. */
    bool clears_moe_buffers; /* DG_COMM_KERNEL_DEBUG */
    int coscheduled_sms; /* In a green context, the largest cluster that is sure to find its SMs in one GPC. Else 0. */
} device_info;

/* The most blocks in a cluster, for a kernel that could use `wanted`. */
static inline int device_max_cluster(const device_info *device, int wanted) {
    const int room = (int)min64(wanted, device->sm_budget);
    return device->coscheduled_sms > 0 ? (int)min64(room, device->coscheduled_sms) : room;
}

/* The most shared memory for each of so many blocks on an SM. */
static inline int64_t device_shared_room(const device_info *device, int resident) {
    return min64(device->shared_bytes_per_block, device->shared_bytes_per_sm / resident - RESERVED_SHARED_BYTES);
}

/* DG_UNSUPPORTED, with a text that gives the GPU's compute capability and then `rule`. */
dg_status refuse_capability(const device_info *device, const char *rule);
