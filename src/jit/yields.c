#include "jit/yields.h"

#include "jit/cubin_sections.h"

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* `nvdisasm -hex` prints these two words beside each instruction. */
typedef struct {
    uint64_t low, high;
} instruction;

enum { OPCODE_MASK = 0x1ff, FMUL = 0x020, FFMA = 0x023 };
enum { STALL_SHIFT = 41, STALL_MASK = 15, MOST_STALL_CYCLES = 2 };
static const uint64_t KEEPS_SCHEDULER = UINT64_C(1) << 45;
static const uint64_t REUSES_OPERANDS = UINT64_C(15) << 58; /* Only valid beside the bit above. */

/* A longer stall lets other warps in anyway. */
static bool multiplies_at_full_rate(instruction of) {
    const uint64_t opcode = of.low & OPCODE_MASK, stall = of.high >> STALL_SHIFT & STALL_MASK;
    return (opcode == FMUL || opcode == FFMA) && stall >= 1 && stall <= MOST_STALL_CYCLES;
}

void cubin_add_yields(void *cubin, const char *kernel_name) {
    const cubin_section code = cubin_find_section(cubin, ".text.", kernel_name);
    bool last_kept = false;
    for (size_t index = 0; index < code.bytes / sizeof(instruction); index++) {
        char *at = (char *)cubin + code.offset + index * sizeof(instruction);
        instruction next;
        memcpy(&next, at, sizeof next);
        if (!multiplies_at_full_rate(next))
            continue;
        if (last_kept && next.high & KEEPS_SCHEDULER)
            next.high &= ~(KEEPS_SCHEDULER | REUSES_OPERANDS);
        last_kept = next.high & KEEPS_SCHEDULER;
        memcpy(at, &next, sizeof next);
    }
}
