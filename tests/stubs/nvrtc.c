/* An NVRTC of version STUB_MAJOR.STUB_MINOR. Its "cubin" is the options that it was given. */
#include <stdio.h>
#include <string.h>

static char given_options[1024];
static const char ptx[] = ".visible .entry store_value(";

static int give_size(const char *string, size_t *size) {
    *size = strlen(string) + 1;
    return 0;
}

static int give(const char *string, char *to) {
    memcpy(to, string, strlen(string) + 1);
    return 0;
}

int nvrtcVersion(int *major, int *minor) {
    *major = STUB_MAJOR;
    *minor = STUB_MINOR;
    return 0;
}

const char *nvrtcGetErrorString(void) {
    return "stub";
}

int nvrtcCreateProgram(void) {
    return 0;
}

int nvrtcDestroyProgram(void) {
    return 0;
}

int nvrtcCompileProgram(void *program, int count, const char *const *options) {
    (void)program;
    size_t length = 0;
    for (int i = 0; i < count; i++)
        length += (size_t)snprintf(given_options + length, sizeof given_options - length, "%s ", options[i]);
    return 0;
}

#define OUTPUT(kind, string)                                                                                           \
    int nvrtcGet##kind##Size(void *program, size_t *size) {                                                            \
        return (void)program, give_size(string, size);                                                                 \
    }                                                                                                                  \
    int nvrtcGet##kind(void *program, char *to) {                                                                      \
        return (void)program, give(string, to);                                                                        \
    }

OUTPUT(ProgramLog, "")
OUTPUT(PTX, ptx)
OUTPUT(CUBIN, given_options)
