#pragma once

#include "base/error.h"
#include "base/text.h"
#include "fuzz/fuzz.h"

#include <string.h>

/* `rewrite` reads a file named "input" and writes it again. It must refuse with a line number, or write text that it
 * would write unchanged. */
static inline void require_round_trip(dg_status (*rewrite)(const char *bytes, size_t length, text *out),
                                      const uint8_t *data, size_t size) {
    text first = {0}, second = {0};
    if (rewrite((const char *)data, size, &first) == DG_OK) {
        REQUIRE(rewrite(text_string(&first), first.length, &second) == DG_OK);
        REQUIRE(strcmp(text_string(&first), text_string(&second)) == 0);
    } else {
        REQUIRE(strncmp(error_text(), "input:", strlen("input:")) == 0);
        REQUIRE(strtol(error_text() + strlen("input:"), NULL, 10) > 0);
    }
    text_free(&first);
    text_free(&second);
}
