/* Stands in for libFuzzer: runs a target once on each file given. */
#include "base/file.h"
#include "fuzz/fuzz.h"

int main(int argc, char **argv) {
    REQUIRE(argc > 1);
    for (int i = 1; i < argc; i++) {
        char *data = NULL;
        size_t size = 0;
        puts(argv[i]);
        REQUIRE(file_read(argv[i], 1 << 20, &data, &size) == 0);
        LLVMFuzzerTestOneInput((const uint8_t *)data, size);
        free(data);
    }
    return 0;
}
