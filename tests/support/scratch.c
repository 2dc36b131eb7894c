#include "support/scratch.h"

#include "base/file.h"
#include "base/text.h"
#include "support/test.h"

#include <dirent.h>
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

const char *scratch_format(const char *format, ...) {
    char *string = NULL;
    va_list arguments;
    va_start(arguments, format);
    const int length = vasprintf(&string, format, arguments);
    va_end(arguments);
    if (length < 0)
        fail_test("out of memory");
    return keep(string);
}

const char *scratch_folder(void) {
    return folder.data;
}

const char *scratch_read(const char *path) {
    char *data = NULL;
    size_t length = 0;
    const int error = file_read(path, 1U << 30, &data, &length);
    if (error)
        fail_test("%s: %s", path, strerror(error));
    return keep(data);
}

void write_file(const char *path, const void *data, size_t length) {
    assert_int_equal(file_make_folders(scratch_format("%.*s", (int)(strrchr(path, '/') - path), path), 0755), 0);
    FILE *file = fopen(path, "wb");
    if (!file)
        fail_test("cannot write %s", path);
    assert_int_equal(fwrite(data, 1, length, file), length);
    assert_int_equal(fclose(file), 0);
}

int count_files(const char *path, const char *words) {
    DIR *listing = opendir(path);
    if (!listing)
        return 0;
    int count = 0;
    for (const struct dirent *file = readdir(listing); file; file = readdir(listing))
        count += strcmp(file->d_name, ".") != 0 && strcmp(file->d_name, "..") != 0 && strstr(file->d_name, words);
    closedir(listing);
    return count;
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
