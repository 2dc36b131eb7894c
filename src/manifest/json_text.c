#include "manifest/json_text.h"

#include "base/arith.h"
#include "base/error.h"
#include "manifest/json.h"

#include <string.h>

static void append_utf8(text *out, uint32_t code) {
    static const unsigned char lead_bits[] = {0x00, 0xC0, 0xE0, 0xF0};
    const int extra = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    unsigned char bytes[4] = {(unsigned char)(lead_bits[extra] | code >> (6 * extra))};
    for (int i = 1; i <= extra; i++)
        bytes[i] = (unsigned char)(0x80 | (code >> (6 * (extra - i)) & 0x3F));
    text_append(out, (const char *)bytes, (size_t)extra + 1);
}

static uint32_t utf16_unit(const unsigned char *at, bool big_endian) {
    return big_endian ? (uint32_t)at[0] << 8 | at[1] : (uint32_t)at[1] << 8 | at[0];
}

/* Not iconv, which loads UTF-16 from a module that slim images leave out. */
static dg_status decode_utf16(const char *name, const unsigned char *bytes, size_t length, bool big_endian, text *out) {
    int line = 1;
    for (size_t at = 0; at < length; at += 2) {
        if (at + 1 == length)
            return FAIL(DG_INVALID, "%s:%d: the file ends in the middle of a UTF-16 character", name, line);
        uint32_t code = utf16_unit(bytes + at, big_endian);
        if (code >> 11 == 0xD800 >> 11) {
            const uint32_t low = at + 3 < length ? utf16_unit(bytes + at + 2, big_endian) : 0;
            if (code >= 0xDC00 || low >> 10 != 0xDC00 >> 10)
                return FAIL(DG_INVALID, "%s:%d: half of a UTF-16 surrogate pair", name, line);
            code = 0x10000 + ((code & 0x3FF) << 10 | (low & 0x3FF));
            at += 2;
        }
        line += code == '\n';
        append_utf8(out, code);
    }
    return DG_OK;
}

static dg_status decode(const char *name, const unsigned char *bytes, size_t length, text *out) {
    /* JSON starts with an ASCII character, so a zero byte gives UTF-16 away even with no byte-order mark. */
    const bool big_endian = length >= 2 && (bytes[0] == 0 || utf16_unit(bytes, true) == 0xFEFF);
    const bool little_endian = length >= 2 && (bytes[1] == 0 || utf16_unit(bytes, false) == 0xFEFF);
    text_append(out, "", 0);
    if (big_endian || little_endian)
        return decode_utf16(name, bytes, length, big_endian, out);
    if (length > 0)
        text_append(out, (const char *)bytes, length);
    return DG_OK;
}

typedef struct {
    const char *name;
    const char *at, *end; /* `end` points at a null. */
    json_text *out;
    int line, depth, value_count;
    int open_lines[JSON_MAX_DEPTH];
    char previous; /* The first character of the last token. */
    int previous_line;
} scanner;

static dg_status refuse(const scanner *scan, const char *cause) {
    return FAIL(DG_INVALID, "%s:%d: %s", scan->name, scan->line, cause);
}

static dg_status begin_value(scanner *scan) {
    if (++scan->value_count > JSON_MAX_VALUES)
        return FAIL(DG_INVALID, "%s:%d: more than %d values", scan->name, scan->line, JSON_MAX_VALUES);
    text_append(&scan->out->lines, (const char *)&scan->line, sizeof scan->line);
    return DG_OK;
}

static void copy(scanner *scan, size_t length) {
    text_append(&scan->out->strict, scan->at, length);
    scan->at += length;
}

static dg_status scan_string(scanner *scan) {
    const char *at = scan->at + 1;
    for (; *at != '"'; at++) {
        if (at == scan->end || *at == '\n' || *at == '\r')
            return refuse(scan, "a string has no closing quote");
        if ((unsigned char)*at < ' ' && *at != '\t')
            return refuse(scan, "a string holds a control character");
        if (*at != '\\')
            continue;
        at++;
        /* cJSON would end the string at \u0000, and reads bad digits as that. */
        if (*at == 'u' ? strspn(at + 1, "0123456789abcdefABCDEF") < 4 : *at == '\0' || !strchr("\"\\/bfnrt", *at))
            return refuse(scan, "a string holds a bad escape; write a backslash as \\\\");
        if (strncmp(at, "u0000", 5) == 0)
            return refuse(scan, "a string holds a null character");
    }
    at++;
    const bool is_key = at[strspn(at, " \t\r\n")] == ':';
    copy(scan, (size_t)(at - scan->at));
    return is_key ? DG_OK : begin_value(scan);
}

static bool skip_digits(const char **at) {
    const size_t count = strspn(*at, "0123456789");
    *at += count;
    return count > 0;
}

/* Stricter than cJSON, which takes 010 and "1.". */
static bool is_number(const char *word, size_t length) {
    const char *at = word + (*word == '-');
    if (*at == '0')
        at++;
    else if (!skip_digits(&at))
        return false;
    if (*at == '.') {
        at++;
        if (!skip_digits(&at))
            return false;
    }
    if (*at == 'e' || *at == 'E') {
        at += 1 + (at[1] == '+' || at[1] == '-');
        if (!skip_digits(&at))
            return false;
    }
    return at == word + length;
}

static dg_status scan_word(scanner *scan) {
    static const char *const words[][2] = {{"true", "true"},      {"false", "false"},      {"null", "null"},
                                           {"Infinity", "1e999"}, {"-Infinity", "-1e999"}, {"NaN", "1e999"}};
    enum { LONGEST_CJSON_NUMBER = 63, QUOTED_BYTES = 40 };
    const size_t length = strcspn(scan->at, " \t\r\n,:[]{}\"");
    for (int i = 0; i < COUNT_OF(words); i++)
        if (length == strlen(words[i][0]) && memcmp(scan->at, words[i][0], length) == 0) {
            text_printf(&scan->out->strict, "%s", words[i][1]);
            scan->at += length;
            return begin_value(scan);
        }
    if (is_number(scan->at, length)) {
        if (length > LONGEST_CJSON_NUMBER)
            return FAIL(DG_INVALID, "%s:%d: a number is longer than %d characters", scan->name, scan->line,
                        LONGEST_CJSON_NUMBER);
        copy(scan, length);
        return begin_value(scan);
    }
    if ((unsigned char)*scan->at < ' ')
        return refuse(scan, "a control character: this is not JSON in UTF-8 or UTF-16");
    if (*scan->at == '/' || *scan->at == '#')
        return refuse(scan, "JSON has no comments");
    if (strncmp(scan->at, "\xC2\xA0", 2) == 0)
        return refuse(scan, "a no-break space: use a plain one");
    return FAIL(DG_INVALID, "%s:%d: %.*s is not a JSON value; names, text and ranges go in straight double quotes",
                scan->name, scan->line, (int)min64((int64_t)length, QUOTED_BYTES), scan->at);
}

static dg_status scan_token(scanner *scan) {
    if (scan->depth == 0 && scan->previous)
        return refuse(scan, "more text follows the end of the JSON");
    switch (*scan->at) {
    case '"':
        return scan_string(scan);
    case '{':
    case '[':
        if (scan->depth == JSON_MAX_DEPTH)
            return FAIL(DG_INVALID, "%s:%d: nested more than %d deep", scan->name, scan->line, JSON_MAX_DEPTH);
        scan->open_lines[scan->depth++] = scan->line;
        copy(scan, 1);
        return begin_value(scan);
    case '}':
    case ']':
        if (scan->previous == ',')
            return FAIL(DG_INVALID, "%s:%d: a comma follows the last item", scan->name, scan->previous_line);
        if (scan->depth-- == 0)
            return refuse(scan, "a bracket closes that never opened");
        copy(scan, 1);
        return DG_OK;
    case ',':
    case ':':
        copy(scan, 1);
        return DG_OK;
    default:
        return scan_word(scan);
    }
}

static dg_status scan_all(scanner *scan) {
    while (strncmp(scan->at, "\xEF\xBB\xBF", 3) == 0)
        scan->at += 3;
    while (scan->at < scan->end) {
        const char first = *scan->at;
        if (first == '\n' || (first == '\r' && scan->at[1] != '\n')) {
            text_append(&scan->out->strict, "\n", 1);
            scan->line++;
            scan->at++;
        } else if (first == ' ' || first == '\t' || first == '\r') {
            copy(scan, 1);
        } else {
            TRY(scan_token(scan));
            scan->previous = first;
            scan->previous_line = scan->line;
        }
    }
    if (!scan->previous)
        return FAIL(DG_INVALID, "%s:1: the file is empty", scan->name);
    if (scan->depth > 0)
        return FAIL(DG_INVALID, "%s:%d: the file ends before the bracket on line %d is closed", scan->name,
                    scan->previous_line, scan->open_lines[scan->depth - 1]);
    return DG_OK;
}

dg_status json_text_prepare(const char *name, const char *bytes, size_t length, json_text *prepared) {
    text utf8 = {0};
    dg_status status = decode(name, (const unsigned char *)bytes, length, &utf8);
    if (status == DG_OK && !utf8.failed) {
        scanner scan = {.name = name, .at = utf8.data, .end = utf8.data + utf8.length, .out = prepared, .line = 1};
        status = scan_all(&scan);
    }
    if (utf8.failed || prepared->strict.failed || prepared->lines.failed)
        status = FAIL(DG_OUT_OF_MEMORY, "%s: no memory to read it", name);
    text_free(&utf8);
    return status;
}
