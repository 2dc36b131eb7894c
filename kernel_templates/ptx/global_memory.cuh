// Global loads and stores of 1 to 16 bytes. Being volatile, they stay behind the wait for the previous kernel.
#pragma once

#include "ptx/basics.cuh"

// Loads of under 4 bytes are zero-extended. STREAM marks data that is read once, which the caches then evict first.
template <int BYTES, bool STREAM = false>
inline void load_global(const void *from, u32 *to) {
    if constexpr (BYTES == 16 && STREAM)
        asm volatile("ld.global.cs.v4.b32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "l"(from)
                     : "memory");
    else if constexpr (BYTES == 16)
        asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "l"(from)
                     : "memory");
    else if constexpr (BYTES == 8)
        asm volatile("ld.global.v2.b32 {%0, %1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "l"(from) : "memory");
    else if constexpr (BYTES == 4)
        asm volatile("ld.global.b32 %0, [%1];" : "=r"(to[0]) : "l"(from) : "memory");
    else if constexpr (BYTES == 2)
        asm volatile("ld.global.u16 %0, [%1];" : "=r"(to[0]) : "l"(from) : "memory");
    else
        asm volatile("ld.global.u8 %0, [%1];" : "=r"(to[0]) : "l"(from) : "memory");
}

template <int BYTES = 4>
inline u32 load_global(const void *from) {
    u32 word;
    load_global<BYTES>(from, &word);
    return word;
}

// For a walk along a row in small steps: L2 fetches the 256 bytes around the address.
template <int BYTES>
inline u32 load_and_fetch_ahead(const void *from) {
    u32 word;
    if constexpr (BYTES == 4)
        asm volatile("ld.global.L2::256B.b32 %0, [%1];" : "=r"(word) : "l"(from) : "memory");
    else
        asm volatile("ld.global.L2::256B.u8 %0, [%1];" : "=r"(word) : "l"(from) : "memory");
    return word;
}

// Stores of under 4 bytes take the low bytes.
template <int BYTES>
inline void store_global(void *to, const u32 *from) {
    if constexpr (BYTES == 16)
        asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(from[0]), "r"(from[1]), "r"(from[2]),
                     "r"(from[3])
                     : "memory");
    else if constexpr (BYTES == 8)
        asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(to), "r"(from[0]), "r"(from[1]) : "memory");
    else if constexpr (BYTES == 4)
        asm volatile("st.global.b32 [%0], %1;" ::"l"(to), "r"(from[0]) : "memory");
    else if constexpr (BYTES == 2)
        asm volatile("st.global.b16 [%0], %1;" ::"l"(to), "r"(from[0]) : "memory");
    else
        asm volatile("st.global.b8 [%0], %1;" ::"l"(to), "r"(from[0]) : "memory");
}

template <int BYTES = 4>
inline void store_global(void *to, u32 word) {
    store_global<BYTES>(to, &word);
}

// For 2 or 4 bytes.
template <int BYTES>
inline void store_global_with_policy(void *to, u32 word, u64 l2_policy) {
    if constexpr (BYTES == 4)
        asm volatile("st.global.L2::cache_hint.b32 [%0], %1, %2;" ::"l"(to), "r"(word), "l"(l2_policy) : "memory");
    else
        asm volatile("st.global.L2::cache_hint.b16 [%0], %1, %2;" ::"l"(to), "r"(word), "l"(l2_policy) : "memory");
}

inline void store_global_with_policy(void *to, uint4 words, u64 l2_policy) {
    asm volatile("st.global.L2::cache_hint.v4.b32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(to), "r"(words.x), "r"(words.y),
                 "r"(words.z), "r"(words.w), "l"(l2_policy)
                 : "memory");
}

constexpr int LINE_BYTES = 128;

// The 128 aligned bytes become undefined, and are never written back to memory.
inline void discard_line(const void *address) {
    asm volatile("discard.global.L2 [%0], 128;" ::"l"(address) : "memory");
}

// L2 is coherent, so this may come before the wait for the previous kernel.
inline void prefetch_line(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}
