/* A private folder and a clean environment for each test. */
#pragma once

#include <stddef.h>

/* cmocka fixtures. Setup unsets every DG_JIT_ variable but DG_JIT_NVRTC_LIBRARY, and points DG_JIT_CACHE_DIR at
 * scratch_path("cache"), which does not exist yet. Teardown removes the folder. */
int scratch_setup(void **state);
int scratch_teardown(void **state);
#define scratch_test(function) cmocka_unit_test_setup_teardown(function, scratch_setup, scratch_teardown)

/* The strings that these return live until teardown. */
__attribute__((format(printf, 1, 2))) const char *scratch_format(const char *format, ...);
#define scratch_path(...) scratch_format("%s/%s", scratch_folder(), scratch_format(__VA_ARGS__))
const char *scratch_folder(void);
const char *scratch_read(const char *path);

/* Writes the file, and creates its folder if need be. */
void write_file(const char *path, const void *data, size_t length);
void remove_tree(const char *path);
/* How many files of the folder have `words` in their names. */
int count_files(const char *path, const char *words);

/* Sends stderr to a file, until the second call returns what was written. */
void capture_stderr(void);
const char *captured_stderr(void);
