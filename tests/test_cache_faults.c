/* The cache under failing system calls and beside other processes. The build wraps the calls with the linker. */
#include "base/arith.h"
#include "base/file.h"
#include "support/child.h"
#include "support/compiling.h"
#include "support/scratch.h"
#include "support/test.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#include <xxhash.h>

/* The steps of a miss, in order. */
typedef enum { NO_STEP, LOCK, CREATE, WRITE, SYNC, CLOSE, RENAME, UNLOCK, OPEN_ENTRY } step;

static struct {
    step at;
    int error; /* 0: the process stops itself there, once. */
    bool delete_folder, short_writes;
} fault;
static int temporary_file = -1;

static bool fails_at(step now) {
    if (fault.at != now)
        return false;
    if (fault.error) {
        errno = fault.error;
        return true;
    }
    fault.at = NO_STEP;
    if (fault.delete_folder)
        remove_tree(scratch_path("cache"));
    else
        raise(SIGSTOP);
    return false;
}

int __real_open(const char *path, int flags, ...);
ssize_t __real_write(int file, const void *data, size_t length);
int __real_fsync(int file);
int __real_close(int file);
int __real_rename(const char *from, const char *to);
int __real_fcntl(int file, int command, ...);

int __wrap_open(const char *path, int flags, mode_t mode) {
    const bool temporary = strstr(path, FILE_TEMPORARY_MARK) != NULL;
    if (temporary ? fails_at(CREATE) : strstr(path, ".dgk") && fails_at(OPEN_ENTRY))
        return -1;
    const int file = __real_open(path, flags, mode);
    if (temporary)
        temporary_file = file;
    return file;
}

/* A fault strikes once part of the file is written. */
ssize_t __wrap_write(int file, const void *data, size_t length) {
    static bool interrupted;
    if (file != temporary_file)
        return __real_write(file, data, length);
    if (lseek(file, 0, SEEK_CUR) > 0 && fails_at(WRITE))
        return -1;
    interrupted = !interrupted;
    if (fault.short_writes && interrupted) {
        errno = EINTR;
        return -1;
    }
    return __real_write(file, data, (size_t)min64((int64_t)length, 1000));
}

int __wrap_fsync(int file) {
    return fails_at(SYNC) ? -1 : __real_fsync(file);
}

int __wrap_close(int file) {
    const int result = __real_close(file);
    if (file != temporary_file)
        return result;
    temporary_file = -1;
    return fails_at(CLOSE) ? -1 : result;
}

int __wrap_rename(const char *from, const char *to) {
    return fails_at(RENAME) ? -1 : __real_rename(from, to);
}

int __wrap_fcntl(int file, int command, struct flock *lock) {
    if (command == F_OFD_SETLK && fails_at(lock->l_type == F_UNLCK ? UNLOCK : LOCK))
        return -1;
    return __real_fcntl(file, command, lock);
}

static int setup(void **state) {
    memset(&fault, 0, sizeof fault);
    return scratch_setup(state);
}

static void a_failed_write_is_one_warning_and_leaves_nothing(void **state) {
    (void)state;
    for (step at = CREATE; at <= RENAME; at++) {
        fault.at = at;
        fault.error = at == RENAME ? ESTALE : ENOSPC;
        capture_stderr();
        expect_misses_served_from_memory(1);
        const char *printed = captured_stderr();
        assert_int_equal(count_occurrences(printed, "\n"), 1);
        assert_contains(printed, strerror(fault.error));
        assert_int_equal(count_files(scratch_path("cache"), SMALL_KERNEL_NAME), 0);
    }
}

static void an_entry_that_cannot_be_opened_is_served_from_memory(void **state) {
    (void)state;
    fault.at = OPEN_ENTRY;
    fault.error = ESTALE;
    expect_small_kernel(1, COMPILED);
    expect_small_kernel(1, COMPILED);
    fault.at = NO_STEP;
    expect_small_kernel(1, HIT);
}

static void a_folder_deleted_during_the_write_does_not_fail_the_call(void **state) {
    (void)state;
    fault.at = SYNC;
    fault.delete_folder = true;
    capture_stderr();
    assert_string_equal(expect_small_kernel(1, COMPILED), "");
    expect_small_kernel(1, COMPILED);
    expect_small_kernel(1, HIT);
}

static void short_writes_and_a_lack_of_locks_do_no_harm(void **state) {
    (void)state;
    fault.short_writes = true;
    fault.at = LOCK;
    fault.error = ENOLCK;
    expect_small_kernel(1, COMPILED);
    expect_small_kernel(1, HIT);
}

static void compile_and_stop_at(int at) {
    fault.at = (step)at;
    expect_small_kernel(at, COMPILED);
}

/* Returns how long it took. */
static double get_beside_peer(step at, double wait_seconds) {
    test_compiler opened;
    test_compiler_open(&opened);
    opened.settings.peer_wait_seconds = wait_seconds;
    jit_cubin cubin;
    assert_ok(get_small_kernel(&opened, (int)at, HOPPER, &cubin));
    assert_int_equal(cubin.compiled, at != UNLOCK);
    const double seconds = cubin.seconds;
    jit_cubin_free(&cubin);
    test_compiler_close(&opened);
    return seconds;
}

static void a_stopped_peer_costs_a_bounded_wait(void **state) {
    (void)state;
    for (step at = CREATE; at <= UNLOCK; at++) {
        const pid_t peer = child_start(compile_and_stop_at, (int)at);
        child_expect_stopped(peer);
        const double seconds = get_beside_peer(at, 0.3);
        assert_true(at == UNLOCK || seconds >= 0.3);
        assert_int_equal(kill(peer, SIGCONT), 0);
        child_expect_success(peer);
        expect_small_kernel((int)at, HIT);
    }
    assert_int_equal(count_files(scratch_path("cache"), FILE_TEMPORARY_MARK), 0);
}

static void a_killed_peer_costs_no_wait(void **state) {
    (void)state;
    for (step at = LOCK; at <= UNLOCK; at++) {
        const pid_t peer = child_start(compile_and_stop_at, (int)at);
        child_expect_stopped(peer);
        child_kill(peer);
        assert_true(get_beside_peer(at, 60) < 30);
        expect_small_kernel((int)at, HIT);
    }
}

static void a_stopped_peer_does_not_hold_up_other_kernels(void **state) {
    (void)state;
    const pid_t peer = child_start(compile_and_stop_at, WRITE);
    child_expect_stopped(peer);
    assert_true(get_beside_peer(SYNC, 60) < 30);
    child_kill(peer);
}

enum { RACERS = 32 };
static struct race_result {
    bool compiled;
    uint64_t hash;
} * results;
static int starting_gate[2];

static void race(int index) {
    char byte = 0;
    close(starting_gate[1]);
    assert_int_equal(read(starting_gate[0], &byte, 1), 0);
    test_compiler opened;
    test_compiler_open(&opened);
    jit_cubin cubin;
    assert_ok(get_small_kernel(&opened, 1, HOPPER, &cubin));
    results[index] = (struct race_result){cubin.compiled, XXH3_64bits(cubin.data, cubin.bytes)};
}

static void processes_that_start_together_share_one_compile(void **state) {
    (void)state;
    setenv("DG_JIT_CACHE_DIR", scratch_path("not/there/yet"), 1);
    results = mmap(NULL, RACERS * sizeof *results, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_true(results != MAP_FAILED);
    assert_int_equal(pipe(starting_gate), 0);
    pid_t racers[RACERS];
    capture_stderr();
    for (int i = 0; i < RACERS; i++)
        racers[i] = child_start(race, i);
    close(starting_gate[0]);
    close(starting_gate[1]);
    int compiles = 0;
    for (int i = 0; i < RACERS; i++) {
        child_expect_success(racers[i]);
        compiles += results[i].compiled;
        assert_int_equal(results[i].hash, results[0].hash);
    }
    assert_string_equal(captured_stderr(), "");
    assert_int_equal(compiles, 1);
    assert_int_equal(count_files(scratch_path("not/there/yet"), SMALL_KERNEL_NAME), 1);
    munmap(results, RACERS * sizeof *results);
}

#define fault_test(function) cmocka_unit_test_setup_teardown(function, setup, scratch_teardown)

int main(void) {
    const struct CMUnitTest tests[] = {
        fault_test(processes_that_start_together_share_one_compile),
        fault_test(a_failed_write_is_one_warning_and_leaves_nothing),
        fault_test(an_entry_that_cannot_be_opened_is_served_from_memory),
        fault_test(a_folder_deleted_during_the_write_does_not_fail_the_call),
        fault_test(short_writes_and_a_lack_of_locks_do_no_harm),
        fault_test(a_stopped_peer_costs_a_bounded_wait),
        fault_test(a_killed_peer_costs_no_wait),
        fault_test(a_stopped_peer_does_not_hold_up_other_kernels),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
