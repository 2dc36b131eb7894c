/* A libcuda.so.1 that only counts attempts to start it. */
enum { ERROR_NO_DEVICE = 100 };

int stub_start_attempts;

int cuInit(unsigned flags) {
    (void)flags;
    stub_start_attempts++;
    return ERROR_NO_DEVICE;
}
