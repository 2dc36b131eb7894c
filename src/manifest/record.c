#include "manifest/record.h"

#include "base/arith.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/file.h"
#include "base/log.h"
#include "manifest/manifest.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

/* Long enough for every rank of a job to take its turn, yet a stopped process cannot hang the others. */
enum { LOCK_WAIT_SECONDS = 10, LOCK_POLL_MICROSECONDS = 1000 };

struct call_recorder {
    pthread_mutex_t mutex;
    text path;
    manifest seen;
    bool unsaved, warned;
};

call_recorder *recorder_create(const char *path) {
    call_recorder *recorder = calloc(1, sizeof *recorder);
    if (!recorder)
        return NULL;
    pthread_mutex_init(&recorder->mutex, NULL);
    char *folder = path[0] == '/' ? NULL : getcwd(NULL, 0);
    text_printf(&recorder->path, "%s%s%s", folder ? folder : "", folder ? "/" : "", path);
    free(folder);
    if (!recorder->path.failed)
        return recorder;
    recorder_destroy(recorder);
    return NULL;
}

static dg_status fail_on_file(const char *path, int error) {
    errno = error;
    return FAIL(DG_UNAVAILABLE, "%s: %m", path);
}

static dg_status write_manifest(const char *path, const manifest *list) {
    text content = {0};
    manifest_format(list, &content);
    int error = content.failed ? ENOMEM : 0;
    if (content.length > JSON_MAX_BYTES)
        error = EFBIG;
    if (!error)
        error = file_replace(path, content.data, content.length);
    text_free(&content);
    return error ? fail_on_file(path, error) : DG_OK;
}

/* Makes an empty manifest appear whole, unless another process is first. It may fail, as on a file system without
 * hard links; open_locked then creates an empty file or reports the cause. */
static void create_manifest(const char *path) {
    const char *slash = strrchr(path, '/');
    char *folder = slash ? strndup(path, (size_t)(slash - path)) : NULL;
    if (folder)
        file_make_folders(folder, 0777);
    free(folder);

    text scratch = {0};
    text_printf(&scratch, "%s" FILE_TEMPORARY_MARK "%d-%.9f", path, (int)gettid(), clock_seconds());
    if (!scratch.failed && write_manifest(scratch.data, &(manifest){0}) == DG_OK) {
        const int ignored = link(scratch.data, path);
        (void)ignored;
        unlink(scratch.data);
    }
    text_free(&scratch);
}

static void unlock_and_close(int descriptor) {
    flock(descriptor, LOCK_UN); /* Closing alone would leave it locked in a child forked meanwhile. */
    close(descriptor);
}

/* The lock is on the file itself, which its holder replaces: so it only counts if the path still names that file. */
static dg_status open_locked(const char *path, double wait_seconds, int *descriptor, struct stat *opened) {
    const double deadline = clock_seconds() + wait_seconds;
    struct stat named;
    if (stat(path, &named) != 0)
        create_manifest(path);
    else if (!S_ISREG(named.st_mode))
        return FAIL(DG_INVALID, "%s: not a regular file", path);
    for (;;) {
        *descriptor = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
        if (*descriptor < 0)
            return fail_on_file(path, errno);
        const int error = flock(*descriptor, LOCK_EX | LOCK_NB) == 0 ? 0 : errno;
        if (!error && fstat(*descriptor, opened) == 0 && stat(path, &named) == 0 && opened->st_ino == named.st_ino)
            return DG_OK;
        unlock_and_close(*descriptor);
        if (error && error != EWOULDBLOCK && error != EINTR && error != ESTALE)
            return FAIL(DG_UNAVAILABLE, "%s: cannot be locked: %s", path, strerror(error));
        if (clock_seconds() > deadline)
            return FAIL(DG_UNAVAILABLE, "%s: another process keeps it locked", path);
        usleep(LOCK_POLL_MICROSECONDS);
    }
}

static dg_status merge_into(const char *path, int descriptor, const struct stat *opened, const manifest *seen,
                            manifest *all) {
    if (opened->st_size > 0) { /* An empty file, as mktemp makes, has nothing to lose. */
        json_file file;
        TRY(json_read_descriptor(path, descriptor, &file));
        const dg_status status = manifest_add_json(all, &file, NULL);
        json_free(&file);
        TRY(status);
    }
    manifest_merge(all);
    bool changed = false;
    const int stored = all->count;
    for (int i = 0; i < seen->count; i++) {
        const call_range *range = &seen->calls[i];
        const call_range *same = manifest_find_classes(&(manifest){.calls = all->calls, .count = stored}, range);
        if (same && same->min_rows <= range->min_rows && range->max_rows <= same->max_rows)
            continue;
        TRY(manifest_add(all, range));
        changed = true;
    }
    if (!changed) /* Ranks make the same calls, so all but the first have nothing to write. */
        return DG_OK;
    manifest_merge(all);

    char *target = realpath(path, NULL); /* A symbolic link stays one. */
    if (!target)
        return fail_on_file(path, errno);
    const dg_status status = write_manifest(target, all);
    if (status == DG_OK)
        chmod(target, opened->st_mode & 0777);
    free(target);
    return status;
}

static dg_status save(call_recorder *recorder) {
    int descriptor = -1;
    struct stat opened;
    TRY(open_locked(recorder->path.data, recorder->warned ? 0 : LOCK_WAIT_SECONDS, &descriptor, &opened));
    manifest all = {0};
    const dg_status status = merge_into(recorder->path.data, descriptor, &opened, &recorder->seen, &all);
    manifest_free(&all);
    unlock_and_close(descriptor);
    recorder->unsaved = status != DG_OK;
    return status;
}

/* Adds `range`, unless it is null, and saves. The caller's error text is put back. */
static void update(call_recorder *recorder, const call_range *range) {
    text callers_error = {0};
    text_printf(&callers_error, "%s", error_text());
    dg_status status = range ? manifest_add(&recorder->seen, range) : DG_OK;
    if (status == DG_OK) {
        manifest_merge(&recorder->seen);
        status = save(recorder);
    }
    if (status != DG_OK && !recorder->warned) {
        recorder->warned = true;
        log_line("warning: DG_JIT_RECORD cannot record: %s", error_text());
    }
    error_set("%s", text_string(&callers_error));
    text_free(&callers_error);
}

/* A field that varies would add a line for each request, so it is left out or rounded up to a power of two. */
static call_range recorded_form(const op_call *call) {
    op_call coarse = *call;
    for (const op_field *field = call->op->fields; field->name; field++) {
        if (!field->varies)
            continue;
        int64_t *value = field_integer(&coarse.problem, field);
        *value = field->required ? min64(power_of_two_from(*value), field->max) : field->fallback;
    }
    return call_range_of(&coarse);
}

static void add(call_recorder *recorder, call_range range) {
    pthread_mutex_lock(&recorder->mutex);
    call_range *same = manifest_find_classes(&recorder->seen, &range);
    if (!same) {
        recorder->unsaved = true;
        update(recorder, &range);
    } else if (range.min_rows < same->min_rows || range.max_rows > same->max_rows) {
        call_join_rows(same, &range);
        recorder->unsaved = true;
    }
    pthread_mutex_unlock(&recorder->mutex);
}

void recorder_add(call_recorder *recorder, const op_call *call) {
    if (recorder)
        add(recorder, recorded_form(call));
}

void recorder_add_range(call_recorder *recorder, const op_call *call, int64_t min_rows, int64_t max_rows,
                        const device_info *device) {
    if (!recorder)
        return;
    call_range range = recorded_form(call);
    if (op_rows_field(call->op)) {
        range.min_rows = min_rows;
        range.max_rows = max_rows;
        range.call = call_with_rows(&range, max_rows);
    }
    /* A padded buffer that is left out grows with the rows, perhaps past the operator's limit. */
    if (call_check_or_shorten(&range, device) == DG_OK)
        add(recorder, range);
}

void recorder_destroy(call_recorder *recorder) {
    if (!recorder)
        return;
    if (recorder->unsaved)
        update(recorder, NULL);
    pthread_mutex_destroy(&recorder->mutex);
    manifest_free(&recorder->seen);
    text_free(&recorder->path);
    free(recorder);
}
