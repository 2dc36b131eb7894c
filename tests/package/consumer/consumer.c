/* Compiles one kernel into the cache through the public API alone. It is valid C99 and C++11. */
#include <dgjit/dgjit.h>

#include <stdio.h>

int main(void) {
    static dg_context_options options;
    options.size = sizeof options;
    options.device = "h100";
    static dg_kernel_args args;
    args.size = sizeof args;
    args.source = "extern \"C\" __global__ void consumer() {}";
    args.entry = "consumer";

    dg_context *context = NULL;
    dg_kernel *kernel = NULL;
    if (dg_context_create(&options, &context) != DG_OK || dg_kernel_get(context, &args, &kernel) != DG_OK) {
        fprintf(stderr, "%s\n", dg_last_error());
        return 1;
    }
    dg_context_destroy(context);
    return 0;
}
