/* A private folder and a clean environment for each test. */
#pragma once

/* cmocka fixtures. Setup unsets every DG_JIT_ variable but DG_JIT_NVRTC_LIBRARY, and points DG_JIT_CACHE_DIR at
 * scratch_path("cache"), which does not exist yet. Teardown removes the folder. */
int scratch_setup(void **state);
int scratch_teardown(void **state);
#define scratch_test(function) cmocka_unit_test_setup_teardown(function, scratch_setup, scratch_teardown)

/* The strings that these return live until teardown. */
__attribute__((format(printf, 1, 2))) const char *scratch_path(const char *format, ...);
const char *scratch_read(const char *path);

void remove_tree(const char *path);

/* Sends stderr to a file, until the second call returns what was written. */
void capture_stderr(void);
const char *captured_stderr(void);
