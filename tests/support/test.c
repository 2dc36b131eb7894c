#include "support/test.h"

#include <string.h>

void check_status(dg_status status, dg_status expected, const char *words, const char *file, int line) {
    if (status != expected) {
        print_error("status %d, not %d: %s\n", status, expected, status == DG_OK ? "no error" : error_text());
        _fail(file, line);
    }
    check_contains(error_text(), words, 1, file, line);
}

void check_contains(const char *string, const char *words, int expected, const char *file, int line) {
    if ((strstr(string, words) != NULL) == expected)
        return;
    print_error("\"%s\" is %s:\n%s\n", words, expected ? "missing from" : "in", string);
    _fail(file, line);
}

int count_occurrences(const char *string, const char *words) {
    int count = 0;
    for (const char *at = strstr(string, words); at; at = strstr(at + 1, words))
        count++;
    return count;
}

/* ThreadSanitizer calls this by name. It sees NVRTC's calls of libc but not its loads and stores, so a mutex that NVRTC
 * makes on first use, and publishes through a pointer, looks like a race with the next thread that locks it. Ignoring
 * those calls also keeps NVRTC's locks from ordering our threads, which would hide races in dgjit. */
__attribute__((visibility("default"))) const char *__tsan_default_suppressions(void);
const char *__tsan_default_suppressions(void) {
    return "called_from_lib:libnvrtc.so\n";
}
