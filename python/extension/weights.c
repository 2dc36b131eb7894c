#include "weights.h"

#include <stdio.h>
#include <string.h>

enum { FORMAT_MEMBERS = sizeof(dg_weights_format) / sizeof(int32_t) };

/* Every GEMM with packed weights runs this, and strtol takes several times as long. */
bool weights_read_format(const call_site *site, const char *name, const char *word, void *format) {
    uint32_t members[FORMAT_MEMBERS];
    const char *at = word;
    for (int i = 0; i < FORMAT_MEMBERS; i++) {
        const bool is_negative = *at == '-';
        uint32_t value = 0;
        for (at += is_negative; *at >= '0' && *at <= '9'; at++)
            value = 10 * value + (uint32_t)(*at - '0');
        if (*at++ != ' ')
            return REFUSE("%s: %s = '%s': must be %d integers", site->function, name, word, FORMAT_MEMBERS);
        members[i] = is_negative ? -value : value;
    }
    memcpy(format, members, sizeof members);
    return true;
}

static bool read_optional(call_site *site, int part, const char *member, PyObject *object, tensor_content content,
                          dg_tensor *tensor) {
    char name[48];
    snprintf(name, sizeof name, "parts[%d].%s", part, member);
    return object == Py_None || framework_read_tensor(site, name, object, content, tensor);
}

/* (codes, their dtype in C, scales, zero points, tensor scale, first row, rows) */
static bool read_part(call_site *site, int index, PyObject *tuple, dg_weights_part *part) {
    PyObject *codes, *scales, *zero_points, *tensor_scale;
    int dtype;
    long long first_row, rows;
    if (!PyArg_ParseTuple(tuple, "OiOOOLL", &codes, &dtype, &scales, &zero_points, &tensor_scale, &first_row, &rows) ||
        !read_optional(site, index, "codes", codes, HOLDS_PLAIN, &part->codes))
        return false;
    part->codes.dtype = dtype;
    part->first_row = first_row;
    part->rows = rows;
    return read_optional(site, index, "scales", scales, HOLDS_SCALES, &part->scales) &&
           read_optional(site, index, "zero_points", zero_points, HOLDS_PLAIN, &part->zero_points) &&
           read_optional(site, index, "tensor_scale", tensor_scale, HOLDS_PLAIN, &part->tensor_scale);
}

/* (parts, layout, flags, group index, (first k, k), block, activations) */
bool weights_read_layer(call_site *site, PyObject *layer, void *value) {
    dg_pack_weights_args *args = value;
    PyObject *parts, *group_index;
    long long first_k, k;
    if (!PyArg_ParseTuple(layer, "O!iIO(LL)(ii)i", &PyTuple_Type, &parts, &args->layout, &args->flags, &group_index,
                          &first_k, &k, &args->block.rows, &args->block.k, &args->activations))
        return false;
    args->first_k = first_k;
    args->k = k;
    /* The library refuses too many. */
    args->part_count = (int32_t)PyTuple_Size(parts);
    for (int i = 0; i < args->part_count && i < DG_MAX_WEIGHTS_PARTS; i++)
        if (!read_part(site, i, PyTuple_GetItem(parts, i), &args->parts[i]))
            return false;
    return group_index == Py_None ||
           framework_read_tensor(site, "group_index", group_index, HOLDS_PLAIN, &args->group_index);
}

/* (layer) -> (the format's members, the bytes of a matrix) */
static PyObject *packed_format(PyObject *Py_UNUSED(module), PyObject *layer) {
    call_site site = {.function = "dg_packed_format"};
    dg_pack_weights_args args = {.size = sizeof args};
    dg_weights_format format;
    uint64_t bytes;
    if (!weights_read_layer(&site, layer, &args) || !succeeded(dg_packed_format(&args, &format, &bytes)))
        return NULL;
    return Py_BuildValue("((iiiiiiiiii)K)", format.version, format.flags, format.n, format.k, format.codes,
                         format.scales, format.block.rows, format.block.k, format.k_lead, format.packed_k,
                         (unsigned long long)bytes);
}

bool weights_export(PyObject *module) {
    static PyMethodDef methods[] = {{"packed_format", packed_format, METH_O}, {0}};
    return PyModule_AddFunctions(module, methods) == 0;
}
