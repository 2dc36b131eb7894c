#include "jit/disassemble.h"

#include "base/arith.h"
#include "base/error.h"
#include "jit/settings.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

/* Returns 0 or an errno value. */
static int start_cuobjdump(const char *cuda_home, const char *cubin_path, int output, pid_t *child) {
    text in_cuda_home = {0};
    if (cuda_home)
        text_printf(&in_cuda_home, "%s/bin/cuobjdump", cuda_home);
    const char *const programs[] = {in_cuda_home.data, "cuobjdump", DEFAULT_CUDA_HOME "/bin/cuobjdump"};

    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, output, STDERR_FILENO);
    /* Our worker threads block signals, and the child would inherit that. */
    posix_spawnattr_t attributes;
    sigset_t none;
    sigemptyset(&none);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);

    int error = ENOENT;
    for (int i = 0; i < COUNT_OF(programs) && error; i++) {
        char *const arguments[] = {(char *)programs[i], "--dump-sass", (char *)cubin_path, NULL};
        if (programs[i])
            error = posix_spawnp(child, programs[i], &actions, &attributes, arguments, environ);
    }
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    text_free(&in_cuda_home);
    return error;
}

static void read_to_end(int file, text *to) {
    char chunk[4096];
    for (ssize_t count; (count = TEMP_FAILURE_RETRY(read(file, chunk, sizeof chunk))) > 0;)
        text_append(to, chunk, (size_t)count);
}

dg_status disassemble(const char *cuda_home, const char *cubin_path, text *sass) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        return FAIL(DG_UNAVAILABLE, "cannot make a pipe: %s", strerror(errno));
    pid_t child = 0;
    const int error = start_cuobjdump(cuda_home, cubin_path, ends[1], &child);
    close(ends[1]);
    if (!error)
        read_to_end(ends[0], sass);
    close(ends[0]);
    if (error)
        return FAIL(DG_UNAVAILABLE, "cannot run cuobjdump from CUDA_HOME, PATH or /usr/local/cuda: %s",
                    strerror(error));
    /* It stays 0 where the application ignores SIGCHLD. */
    int exit_status = 0;
    TEMP_FAILURE_RETRY(waitpid(child, &exit_status, 0));
    if (exit_status != 0 || sass->length == 0)
        return FAIL(DG_UNAVAILABLE, "cuobjdump failed: %s", text_string(sass));
    return sass->failed ? FAIL(DG_OUT_OF_MEMORY, "out of memory reading from cuobjdump") : DG_OK;
}
