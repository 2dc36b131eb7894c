/* cmocka with the headers that it needs first, and assertions on statuses and text. */
#pragma once

#include "base/error.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>

/* Fails the test, and tells static analysis that nothing after it runs. */
#define fail_test(...)                                                                                                 \
    do {                                                                                                               \
        print_error(__VA_ARGS__);                                                                                      \
        print_error("\n");                                                                                             \
        fail();                                                                                                        \
        abort();                                                                                                       \
    } while (0)

/* The call returns DG_OK. Otherwise its error text is shown. */
#define assert_ok(call) check_status((call), DG_OK, "", __FILE__, __LINE__)
/* The call returns `status`, with `words` in its error text. */
#define assert_fails(call, status, words) check_status((call), (status), (words), __FILE__, __LINE__)
#define assert_contains(string, words) check_contains((string), (words), 1, __FILE__, __LINE__)
#define assert_lacks(string, words) check_contains((string), (words), 0, __FILE__, __LINE__)

void check_status(dg_status status, dg_status expected, const char *words, const char *file, int line);
void check_contains(const char *string, const char *words, int expected, const char *file, int line);
int count_occurrences(const char *string, const char *words);
