#include "support/planning.h"

#include "jit/device_profile.h"
#include "support/test.h"

device_info profile_named(const char *name) {
    device_info device;
    assert_ok(device_profile_load(name, &device));
    return device;
}

device_info h100(void) {
    return profile_named("h100");
}

call_range parsed_range(const char *line) {
    call_range range;
    assert_ok(call_parse(line, &range));
    return range;
}

op_call parsed_call(const char *line) {
    return parsed_range(line).call;
}

int count_kernel(const kernel_set *set, const kernel_spec *kernel) {
    int count = 0;
    for (int i = 0; i < set->count; i++)
        count += kernel_spec_equal(&set->kernels[i], kernel);
    return count;
}
