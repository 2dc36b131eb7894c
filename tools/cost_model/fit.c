/* Fits the GEMM cost model to the training calls' times: first the constants of its formulas, then the network that
 * corrects them. It never reads the held-out calls. The same times always give the same fit.
 * With --keep-constants it fits only the network, and with --validate it prints a cross-validation's losses instead. */
#include "cost_model/fit.h"

#include "base/error.h"

#include <string.h>

enum { FOLDS = 5 };

static void add_losses(const timings *all, int first, int step, family_losses *losses) {
    for (int i = first; i < all->count; i += step)
        add_loss(losses, &all->calls[i], timed_call_pick(all, &all->calls[i]));
}

static void validate(const timings *all, bool keeps_constants) {
    family_losses formulas[FAMILY_COUNT] = {0}, corrected[FAMILY_COUNT] = {0};
    timings rest = {all->device, allocate(all->count, sizeof *all->calls)};
    for (int fold = 0; fold < FOLDS; fold++) {
        rest.count = 0;
        for (int i = 0; i < all->count; i++)
            if (i % FOLDS != fold)
                rest.calls[rest.count++] = all->calls[i];
        switch_network_off();
        if (!keeps_constants)
            fit_constants(&rest);
        add_losses(all, fold, FOLDS, formulas);
        (void)fit_network(&rest);
        add_losses(all, fold, FOLDS, corrected);
    }
    free(rest.calls);
    print_losses("Formulas alone", formulas);
    print_losses("Corrected", corrected);
}

static dg_status write_file(const char *path, void (*print)(FILE *)) {
    FILE *file = fopen(path, "w");
    if (file)
        print(file);
    return file && fclose(file) == 0 ? DG_OK : FAIL(DG_INVALID, "%s: cannot be written", path);
}

static dg_status fit(const timings *all, bool keeps_constants, const char *constants_path, const char *weights_path) {
    switch_network_off();
    if (!keeps_constants)
        fit_constants(all);
    const int slower = fit_network(all);
    family_losses losses[FAMILY_COUNT] = {0};
    add_losses(all, 0, 1, losses);
    print_losses("Training", losses);
    printf("%d of the benchmark's cases have a slower pick than before\n", slower);
    TRY(write_file(constants_path, print_constants));
    return write_file(weights_path, print_network);
}

int main(int argc, char **argv) {
    const bool keeps_constants = argc > 1 && strcmp(argv[1], "--keep-constants") == 0;
    argc -= keeps_constants, argv += keeps_constants;
    const bool validates = argc == 2 && strcmp(argv[1], "--validate") == 0;
    if (!validates && argc != 3) {
        fprintf(stderr, "usage: fit_cost_model [--keep-constants] (--validate | CONSTANTS_FILE WEIGHTS_FILE)\n");
        return 2;
    }
    timings all;
    dg_status status = timings_read("training", &all);
    if (status == DG_OK && validates)
        validate(&all, keeps_constants);
    else if (status == DG_OK)
        status = fit(&all, keeps_constants, argv[1], argv[2]);
    if (status != DG_OK)
        fprintf(stderr, "fit_cost_model: %s\n", error_text());
    timings_free(&all);
    return status != DG_OK;
}
