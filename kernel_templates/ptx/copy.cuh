// Asynchronous copies between global and shared memory: TMA boxes, runs of bytes and single words.
#pragma once
#include "ptx/basics.cuh"

// Encodings of createpolicy.fractional with a fraction of 1.
constexpr u64 L2_EVICT_NORMAL = 0x1000000000000000, L2_EVICT_FIRST = 0x12f0000000000000;
constexpr u64 L2_EVICT_LAST = 0x14f0000000000000;

struct Coordinates {
    int inner, outer, batch;
};

__forceinline__ void prefetch_tensor_map(const void *map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

__forceinline__ void load_box(u32 to, const void *map, Coordinates at, u32 barrier, u64 l2_policy) {
    jitter();
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1, {%2, %3, %4}], [%5], %6;"
                 :
                 : "r"(to), "l"(map), "r"(at.inner), "r"(at.outer), "r"(at.batch), "r"(barrier), "l"(l2_policy)
                 : "memory");
}

// Writes the box, and counts it on the barrier, at the same places in every block of the mask.
__forceinline__ void multicast_box(u32 to, const void *map, Coordinates at, u32 barrier, u16 ranks, u64 l2_policy) {
    jitter();
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;"
                 :
                 : "r"(to), "l"(map), "r"(at.inner), "r"(at.outer), "r"(at.batch), "r"(barrier), "h"(ranks),
                   "l"(l2_policy)
                 : "memory");
}

__forceinline__ void prefetch_box_to_l2(const void *map, Coordinates at) {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];"
                 :
                 : "l"(map), "r"(at.inner), "r"(at.outer), "r"(at.batch)
                 : "memory");
}

__forceinline__ void store_box(const void *map, Coordinates at, u32 from, u64 l2_policy) {
    jitter();
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2, %3}], [%4], %5;"
                 :
                 : "l"(map), "r"(at.inner), "r"(at.outer), "r"(at.batch), "r"(from), "l"(l2_policy)
                 : "memory");
}

// Stores only the first `rows` of a box of `box_rows`, wherever they lie. TMA clips a box at a dimension's end, so the
// map has the rows twice: a dimension of `box_rows`, in which the box hangs over, and one of all. It starts `box_rows`
// early.
__forceinline__ void store_box_top(const void *map, Coordinates at, int rows, int box_rows, u32 from, u64 l2_policy) {
    jitter();
    asm volatile(
        "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2, %3, %4}], [%5], %6;"
        :
        : "l"(map), "r"(at.inner), "r"(box_rows - rows), "r"(at.outer + rows), "r"(at.batch), "r"(from), "l"(l2_policy)
        : "memory");
}

// The sums are made in L2.
__forceinline__ void add_box(const void *map, Coordinates at, u32 from) {
    jitter();
    asm volatile("cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group [%0, {%1, %2, %3}], [%4];"
                 :
                 : "l"(map), "r"(at.inner), "r"(at.outer), "r"(at.batch), "r"(from)
                 : "memory");
}

// Returns once this thread's stores have read their shared memory.
__forceinline__ void wait_for_box_stores() {
    asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Returns once they have also been written.
__forceinline__ void wait_until_boxes_are_written() {
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

// Both addresses and the size are multiples of 16. The barrier counts the bytes.
__forceinline__ void copy_bytes(u32 to, const void *from, u32 bytes, u32 barrier, u64 l2_policy) {
    jitter();
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1], %2, [%3], %4;"
                 :
                 : "r"(to), "l"(from), "r"(bytes), "r"(barrier), "l"(l2_policy)
                 : "memory");
}

// As multicast_box.
__forceinline__ void multicast_bytes(u32 to, const void *from, u32 bytes, u32 barrier, u16 ranks, u64 l2_policy) {
    jitter();
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
                 " [%0], [%1], %2, [%3], %4, %5;"
                 :
                 : "r"(to), "l"(from), "r"(bytes), "r"(barrier), "h"(ranks), "l"(l2_policy)
                 : "memory");
}

// The address and the size are multiples of 16.
__forceinline__ void prefetch_bytes_to_l2(const void *from, u32 bytes, u64 l2_policy) {
    asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(from), "r"(bytes), "l"(l2_policy)
                 : "memory");
}

__forceinline__ void copy_word(u32 to, const void *from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

// Copies the first `bytes` of a word, and zeros for the rest.
__forceinline__ void copy_part_of_word(u32 to, const void *from, u32 bytes) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

// The same for four words.
__forceinline__ void copy_part_of_quad(u32 to, const void *from, u32 bytes) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

// Past L1.
__forceinline__ void copy_quad(u32 to, const void *from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

// L2 fetches the whole line. Unless the bytes `exist`, it writes zeros. It takes no L2 policy: where the address in
// shared memory has a uniform part, ptxas 13.0 then makes an illegal instruction.
__forceinline__ void stream_quad(u32 to, const void *from, bool exist = true) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(exist ? 16 : 0)
                 : "memory");
}

// Makes a group of this thread's copies since the last one.
__forceinline__ void commit_copies() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

// Returns once at most `pending` of this thread's latest groups, or else MOST, are still on their way.
template <int MOST>
__forceinline__ void wait_for_copies(u32 pending) {
    if constexpr (MOST > 0)
        if (pending < MOST)
            return wait_for_copies<MOST - 1>(pending);
    asm volatile("cp.async.wait_group %0;" ::"n"(MOST) : "memory");
}

// One arrival on the barrier, once this thread's words have landed.
__forceinline__ void arrive_after_words(u32 barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

__forceinline__ void wait_for_words() {
    asm volatile("cp.async.wait_all;" ::: "memory");
}
