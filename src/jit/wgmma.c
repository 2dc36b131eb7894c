#include "jit/wgmma.h"

#include "base/error.h"

enum { OPERANDS_PER_LINE = 8 };

static dg_status check_mma(const kernel_mma *mmas, int index) {
    const kernel_mma *mma = &mmas[index];
    if (mma->width < 8 || mma->width > 256 || mma->width % 8 != 0)
        return FAIL(DG_INVALID, "wgmma width %d: must be a multiple of 8 from 8 to 256", mma->width);
    if (mma->dtype != DG_E4M3 && mma->dtype != DG_BF16 && mma->dtype != DG_FP16)
        return FAIL(DG_INVALID, "wgmma dtype %d: must be E4M3, BF16 or FP16", mma->dtype);
    if (mma->dtype == DG_E4M3 && (mma->a_transposed || mma->b_transposed))
        return FAIL(DG_INVALID, "wgmma width %d: E4M3 operands cannot be transposed", mma->width);
    if (mma->a_is_e5m2 && mma->dtype != DG_E4M3)
        return FAIL(DG_INVALID, "wgmma width %d: an E5M2 operand needs an E4M3 one", mma->width);
    if (mma->a_in_registers && mma->a_transposed)
        return FAIL(DG_INVALID, "wgmma width %d: an operand in registers cannot be transposed", mma->width);
    for (int earlier = 0; earlier < index; earlier++)
        if (mmas[earlier].width == mma->width)
            return FAIL(DG_INVALID, "wgmma width %d: is listed twice", mma->width);
    return DG_OK;
}

/* Operands are numbered: the accumulators, a (one or four), b, accumulate. */
static void write_instruction(const kernel_mma *mma, text *source) {
    const int a = mma->width / 2, b = a + (mma->a_in_registers ? 4 : 1);
    text_printf(source,
                "            \"{ .reg .pred add; setp.ne.b32 add, %%%d, 0;\\n\"\n"
                "            \"wgmma.mma_async.sync.aligned.m64n%d%s {",
                b + 1, mma->width,
                mma->a_is_e5m2          ? "k32.f32.e5m2.e4m3"
                : mma->dtype == DG_E4M3 ? "k32.f32.e4m3.e4m3"
                : mma->dtype == DG_BF16 ? "k16.f32.bf16.bf16"
                                        : "k16.f32.f16.f16");
    for (int i = 0; i < a; i++)
        text_printf(source, "%s%%%d%s", i % (2 * OPERANDS_PER_LINE) ? " " : "\"\n            \"", i,
                    i + 1 < a ? "," : "},\"\n");
    if (mma->a_in_registers)
        text_printf(source, "            \"{%%%d, %%%d, %%%d, %%%d}", a, a + 1, a + 2, a + 3);
    else
        text_printf(source, "            \"%%%d", a);
    text_printf(source, ", %%%d, add, 1, 1", b);
    if (mma->dtype != DG_E4M3 && !mma->a_in_registers)
        text_printf(source, ", %d", mma->a_transposed);
    if (mma->dtype != DG_E4M3)
        text_printf(source, ", %d", mma->b_transposed);
    text_printf(source, "; }\"\n");
}

static void write_wrapper(const kernel_mma *mma, text *source) {
    text_printf(source,
                "\ntemplate <> struct Wgmma<%d> {\n"
                "    static __device__ __forceinline__ void issue(float *d, %s, unsigned long long b,\n"
                "                                                 bool accumulate) {\n"
                "        asm volatile(\n",
                mma->width, mma->a_in_registers ? "const unsigned (&a)[4]" : "unsigned long long a");
    write_instruction(mma, source);
    text_printf(source, "            : \"+f\"(d[0])");
    for (int i = 1; i < mma->width / 2; i++)
        text_printf(source, ",%s\"+f\"(d[%d])", i % OPERANDS_PER_LINE ? " " : "\n              ", i);
    text_printf(source, "\n            : %s, \"l\"(b), \"r\"(int(accumulate)));\n    }\n};\n",
                mma->a_in_registers ? "\"r\"(a[0]), \"r\"(a[1]), \"r\"(a[2]), \"r\"(a[3])" : "\"l\"(a)");
}

dg_status wgmma_write_wrappers(const kernel_mma *mmas, int count, text *source) {
    for (int i = 0; i < count; i++)
        TRY(check_mma(mmas, i));
    if (count > 0)
        text_printf(source, "\ntemplate <int WIDTH> struct Wgmma;\n");
    for (int i = 0; i < count; i++)
        write_wrapper(&mmas[i], source);
    return DG_OK;
}
