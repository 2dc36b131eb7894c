#include "ops/device.h"

#include "base/error.h"

dg_status refuse_capability(const device_info *device, const char *rule) {
    return FAIL(DG_UNSUPPORTED, "%s has compute capability %d.%d: %s", device->name, device->capability / 10,
                device->capability % 10, rule);
}
