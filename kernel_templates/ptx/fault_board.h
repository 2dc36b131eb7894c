/* The host memory in which kernels report faults that only the GPU can see. Both the runtime and the templates include
 * this file. */
#pragma once

/* Each has what its three values mean. */
enum {
    FAULT_KV_SLOT,     /* The slot, the cache's count of slots, the token. */
    FAULT_PAGE,        /* The page, the cache's count of pages, sequence << 32 | entry. */
    FAULT_SCALE,       /* The FP32 bits, the group, row << 32 | block. */
    FAULT_MEGA_MOE,    /* MoeFailure.bits, the rank's buffer, the rank. */
    FAULT_GROUP_INDEX, /* The index, the count of groups, expert << 32 | column. */
    FAULT_GROUP_SIZE,  /* The group's columns, those that it should have, expert << 32 | group. */
    FAULT_ROUTE,       /* The id, its limit, then token << 32 for a token's, or row << 32 | slot + 1 for an expert's. */
    FAULT_KINDS
};

typedef struct {
    unsigned long long values[3];
} Fault;

/* Holds one fault of each kind, so that a flood of one hides no other. The counters of a kind are equal while its place
 * is free. A warp raises `claimed`, writes the fault and raises `posted`; the host copies it and raises `taken`:
 * [flag]. Over PCIe the GPU's atomics are not atomic for the host, so what the GPU alone writes shares no cache line
 * with what the host writes. */
typedef struct {
    unsigned long long claimed[FAULT_KINDS], posted[FAULT_KINDS];
    Fault faults[FAULT_KINDS];
    unsigned long long taken[FAULT_KINDS] __attribute__((aligned(128)));
    unsigned long long alert __attribute__((aligned(128))); /* Set last. It is all that a warm call reads. */
} FaultBoard;
