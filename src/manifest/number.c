#include "manifest/number.h"

#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool number_parse_integer(const char *digits, size_t length, int64_t *value) {
    const char *const end = digits + length;
    const bool negative = length > 0 && *digits == '-';
    const char *const first = digits + negative;
    const char *at = first;
    int64_t magnitude = 0;
    for (; at < end && *at >= '0' && *at <= '9'; at++)
        magnitude = magnitude > (INT64_MAX - (*at - '0')) / 10 ? INT64_MAX : magnitude * 10 + (*at - '0');
    *value = negative ? -magnitude : magnitude;
    /* Only one zero may follow the point, because "7.000" is seven thousand in much of the world. */
    return at > first && (at == end || (end - at == 2 && at[0] == '.' && at[1] == '0'));
}

/* Returns the thread's former locale, for leave_c_locale. */
static locale_t enter_c_locale(void) {
    const locale_t c_locale = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    return c_locale ? uselocale(c_locale) : (locale_t)0;
}

static void leave_c_locale(locale_t former) {
    if (former)
        freelocale(uselocale(former));
}

bool number_parse_real(const char *digits, double *value) {
    if (digits[strspn(digits, "0123456789+-.eE")] != '\0')
        return false;
    const locale_t former = enter_c_locale();
    char *end = NULL;
    *value = strtod(digits, &end);
    leave_c_locale(former);
    return end != digits && *end == '\0' && isfinite(*value);
}

bool number_parse_flag(const char *word, bool *value) {
    *value = strcmp(word, "1") == 0 || strcasecmp(word, "true") == 0;
    return *value || strcmp(word, "0") == 0 || strcasecmp(word, "false") == 0;
}

void number_format_real(double value, text *out) {
    if (fabs(value) < 0x1p53 && value == floor(value)) {
        text_printf(out, "%.0f", value);
        return;
    }
    const locale_t former = enter_c_locale();
    char digits[32];
    for (int precision = 15; precision <= 17; precision++) {
        snprintf(digits, sizeof digits, "%.*g", precision, value);
        if (strtod(digits, NULL) == value)
            break;
    }
    leave_c_locale(former);
    text_printf(out, "%s", digits);
}
