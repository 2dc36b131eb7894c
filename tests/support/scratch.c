#include "support/scratch.h"

#include "base/file.h"
#include "base/text.h"
#include "support/test.h"

#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static text folder;
static char **strings;
static size_t string_count;
static int saved_stderr = -1;

static const char *keep(char *string) {
    char **grown = realloc(strings, (string_count + 1) * sizeof *strings);
    if (!grown)
        fail_test("out of memory");
    strings = grown;
    strings[string_count++] = string;
    return string;
}

static void unset_settings(void) {
    for (char **entry = environ; *entry;) {
        char name[128];
        snprintf(name, sizeof name, "%.*s", (int)strcspn(*entry, "="), *entry);
        const bool ours = strncmp(name, "DG_JIT_", 7) == 0 || strcmp(name, "DG_PRINT_CONFIGS") == 0;
        if (ours && strcmp(name, "DG_JIT_NVRTC_LIBRARY") != 0) {
            unsetenv(name);
            entry = environ;
        } else {
            entry++;
        }
    }
}

static void restore_stderr(void) {
    if (saved_stderr < 0)
        return;
    dup2(saved_stderr, STDERR_FILENO);
    close(saved_stderr);
    saved_stderr = -1;
}

int scratch_setup(void **state) {
    (void)state;
    const char *parent = getenv("TMPDIR");
    text_printf(&folder, "%s/dgjit-test-XXXXXX", parent && *parent ? parent : "/tmp");
    if (!mkdtemp(folder.data))
        return -1;
    unset_settings();
    return setenv("DG_JIT_CACHE_DIR", scratch_path("cache"), 1);
}

int scratch_teardown(void **state) {
    (void)state;
    restore_stderr();
    remove_tree(folder.data);
    text_free(&folder);
    while (string_count > 0)
        free(strings[--string_count]);
    return 0;
}

const char *scratch_path(const char *format, ...) {
    char name[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(name, sizeof name, format, arguments);
    va_end(arguments);
    text path = {0};
    text_printf(&path, "%s/%s", folder.data, name);
    return keep(path.data);
}

const char *scratch_read(const char *path) {
    char *data = NULL;
    size_t length = 0;
    const int error = file_read(path, 1U << 30, &data, &length);
    if (error)
        fail_test("%s: %s", path, strerror(error));
    return keep(data);
}

static int remove_one(const char *path, const struct stat *status, int kind, struct FTW *position) {
    (void)status, (void)kind, (void)position;
    return remove(path);
}

void remove_tree(const char *path) {
    nftw(path, remove_one, 16, FTW_DEPTH | FTW_PHYS);
}

void capture_stderr(void) {
    const int file = open(scratch_path("stderr"), O_WRONLY | O_CREAT | O_TRUNC | O_APPEND, 0600);
    assert_true(file >= 0);
    saved_stderr = dup(STDERR_FILENO);
    dup2(file, STDERR_FILENO);
    close(file);
}

const char *captured_stderr(void) {
    restore_stderr();
    return scratch_read(scratch_path("stderr"));
}
