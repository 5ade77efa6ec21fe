/* An opdock plugin with one device, which computes on the processor: the standard op relu, and an
 * op of its own, template.axpy. opdock_plugin.h gives the terms of each function. */

#include <stdlib.h>
#include <unistd.h>

#include "opdock_plugin.h"

#define AXPY "template.axpy"

/* ---- Kernels: each computes one value of an elementwise op ------------------------------------ */

typedef float (*Kernel)(float a, float x, float y);

static float relu(float a, float x, float y) {
    (void)a, (void)y;
    return x < 0 ? 0 : x; /* In this order, NaN stays NaN. */
}

static float axpy(float a, float x, float y) { return a * x + y; }

/* Chooses a node's kernel, or says why there is none. Both supports_op and compile ask here, so
 * that a claim cannot drift from the code. */
static OpdockStatus select_kernel(const OpdockNode *node, Kernel *out, const OpdockCall *call) {
    static const struct {
        const char *op;
        Kernel kernel;
        const char *attrs[2];
    } kernels[] = {{"relu", relu, {NULL}}, {AXPY, axpy, {"a", NULL}}};
    const OpdockStatus no = OPDOCK_STATUS_UNSUPPORTED;

    for (size_t k = 0; k < sizeof kernels / sizeof kernels[0]; k++) {
        if (!opdock_str_is(node->op, kernels[k].op)) continue;
        /* A later host may give an op a new attribute, which changes what it means. */
        const OpdockAttr *unknown = opdock_unknown_attr(node, kernels[k].attrs);
        if (unknown)
            return opdock_fail(call, no, "unknown attribute %.*s", OPDOCK_STR_ARGS(unknown->name));
        for (uint64_t i = 0; i < node->inputs.len; i++) {
            const OpdockTensor *input = &node->inputs.data[i];
            if (input->dtype != OPDOCK_DTYPE_F32)
                return opdock_fail(call, no, "only f32, not %s",
                                   opdock_dtype_info(input->dtype).name);
            if (i >= 2 || input->shape.len > OPDOCK_MAX_RANK)
                return opdock_fail(call, no, "too many inputs or axes");
        }
        *out = kernels[k].kernel;
        return OPDOCK_STATUS_OK;
    }
    return opdock_fail(call, no, "no kernel for %.*s", OPDOCK_STR_ARGS(node->op));
}

/* ---- The instance and the device. Neither has any state, so their handles are 0 --------------- */

static OpdockStatus load(OpdockOptionValueSlice options, OpdockInstance *out,
                         const OpdockCall *call) {
    (void)options, (void)call;
    *out = 0;
    return OPDOCK_STATUS_OK;
}

static void unload(OpdockInstance instance) { (void)instance; }

static OpdockStatus list_devices(OpdockInstance instance, OpdockDeviceInfoSink out,
                                 const OpdockCall *call) {
    (void)instance, (void)call;
    uint64_t ram = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    OpdockHeap heaps[] = {{.size = ram, .free = ram, .is_host_ram = 1}};
    OpdockDeviceInfo info = {
        .name = OPDOCK_STR("template device"),
        .kind = OPDOCK_DEVICE_KIND_SOFTWARE,
        .driver = OPDOCK_STR("none"),
        .heaps = OPDOCK_SLICE(heaps),
        .buffers = {.alignment = 16, .max_size = ram, .host_visible = 1},
    };
    out.put(out.context, &info);
    return OPDOCK_STATUS_OK;
}

static OpdockStatus open_device(OpdockInstance instance, uint32_t index,
                                OpdockOptionValueSlice options, OpdockDevice *out,
                                const OpdockCall *call) {
    (void)instance, (void)options;
    if (index != 0) return opdock_fail(call, OPDOCK_STATUS_INVALID_ARGUMENT, "no device %u", index);
    *out = 0;
    return OPDOCK_STATUS_OK;
}

static void close_device(OpdockDevice device) { (void)device; }

/* ---- Buffers. A buffer's handle is its address ------------------------------------------------ */

static uint8_t *address(OpdockBuffer buffer, uint64_t offset) {
    return (uint8_t *)(uintptr_t)buffer + offset;
}

static OpdockStatus allocate(OpdockDevice device, uint64_t size, OpdockUsage usage,
                             OpdockAllocation *out, const OpdockCall *call) {
    (void)device, (void)usage;
    uint8_t *memory = calloc(size, 1); /* A new buffer must read as zeros. */
    if (!memory) return opdock_fail(call, OPDOCK_STATUS_OUT_OF_MEMORY, "calloc failed");
    *out = (OpdockAllocation){.buffer = (uintptr_t)memory, .host_pointer = memory};
    return OPDOCK_STATUS_OK;
}

static void free_buffer(OpdockDevice device, OpdockBuffer buffer) {
    (void)device;
    free(address(buffer, 0));
}

static OpdockStatus write_buffer(OpdockDevice device, OpdockBuffer buffer, uint64_t offset,
                                 OpdockU8Slice data, const OpdockCall *call) {
    (void)device, (void)call;
    if (data.len) memcpy(address(buffer, offset), data.data, data.len);
    return OPDOCK_STATUS_OK;
}

static OpdockStatus read_buffer(OpdockDevice device, OpdockBuffer buffer, uint64_t offset,
                                uint8_t *out, uint64_t len, const OpdockCall *call) {
    (void)device, (void)call;
    if (len) memcpy(out, address(buffer, offset), len);
    return OPDOCK_STATUS_OK;
}

/* ---- Compiling and running -------------------------------------------------------------------- */

/* What a run needs of one node. The subgraph is only lent, so compile copies these out of it. */
typedef struct {
    Kernel kernel;
    float a;
    uint64_t len, rank, inputs, shape[OPDOCK_MAX_RANK], strides[2][OPDOCK_MAX_RANK];
    const uint8_t *input[2];
    float *output;
} Task;

typedef struct {
    uint64_t len;
    Task tasks[];
} Program;

static OpdockStatus supports_op(OpdockDevice device, const OpdockNode *node, OpdockPrecision *out,
                                const OpdockCall *call) {
    (void)device;
    Kernel kernel;
    *out = OPDOCK_PRECISION_FULL;
    return select_kernel(node, &kernel, call);
}

static OpdockStatus compile(OpdockDevice device, const OpdockSubgraph *subgraph,
                            OpdockExecutable *out, const OpdockCall *call) {
    (void)device;
    Program *program = calloc(1, sizeof(Program) + subgraph->nodes.len * sizeof(Task));
    if (!program) return opdock_fail(call, OPDOCK_STATUS_OUT_OF_MEMORY, "calloc failed");
    program->len = subgraph->nodes.len;
    for (uint64_t n = 0; n < program->len; n++) {
        const OpdockNode *node = &subgraph->nodes.data[n];
        const OpdockTensor *inputs = node->inputs.data, *output = &node->outputs.data[0];
        Task *task = &program->tasks[n];
        OpdockStatus status = select_kernel(node, &task->kernel, call);
        if (status != OPDOCK_STATUS_OK) {
            free(program);
            return status;
        }
        task->a = (float)opdock_attr_real(node, "a", 1); /* A default is never sent. */
        task->len = opdock_tensor_len(output);
        task->rank = output->shape.len;
        task->inputs = node->inputs.len;
        task->output = (float *)address(output->buffer, output->offset);
        for (uint64_t i = 0; i < task->inputs; i++)
            task->input[i] = address(inputs[i].buffer, inputs[i].offset);
        for (uint64_t axis = 0; axis < task->rank; axis++) {
            task->shape[axis] = output->shape.data[axis];
            for (uint64_t i = 0; i < task->inputs; i++)
                task->strides[i][axis] = inputs[i].strides.data[axis];
        }
    }
    *out = (uintptr_t)program;
    return OPDOCK_STATUS_OK;
}

/* The value of an input that goes with the output's value at `index`. Outputs are dense, but an
 * input may be a view with any strides. */
static float value_at(const Task *task, uint64_t input, uint64_t index) {
    if (input >= task->inputs) return 0;
    const uint8_t *value = task->input[input];
    for (uint64_t axis = task->rank; axis-- > 0; index /= task->shape[axis])
        value += index % task->shape[axis] * task->strides[input][axis];
    return *(const float *)value;
}

static OpdockStatus run(OpdockDevice device, OpdockExecutable executable, const OpdockCall *call) {
    (void)device;
    const Program *program = (const Program *)(uintptr_t)executable;
    for (const Task *task = program->tasks; task < program->tasks + program->len; task++) {
        for (uint64_t i = 0; i < task->len; i++) {
            if (i % 65536 == 0 && opdock_cancelled(call)) return OPDOCK_STATUS_CANCELLED;
            task->output[i] = task->kernel(task->a, value_at(task, 0, i), value_at(task, 1, i));
        }
    }
    return OPDOCK_STATUS_OK;
}

/* `run` has done all the work. A device with a queue would block here. */
static OpdockStatus wait_for(OpdockDevice device, OpdockExecutable executable,
                             const OpdockCall *call) {
    (void)device, (void)executable, (void)call;
    return OPDOCK_STATUS_OK;
}

static void drop_executable(OpdockDevice device, OpdockExecutable executable) {
    (void)device;
    free((Program *)(uintptr_t)executable);
}

/* ---- The op of its own, declared through the extension op_schema ------------------------------ */

/* The shape rule. With several ops, it would look at node->op first. */
static OpdockStatus infer(const OpdockNode *node, OpdockTensorTypeSink out,
                          const OpdockCall *call) {
    const OpdockTensor *x = &node->inputs.data[0], *y = &node->inputs.data[1];
    if (x->dtype != OPDOCK_DTYPE_F32 || y->dtype != OPDOCK_DTYPE_F32)
        return opdock_fail(call, OPDOCK_STATUS_INVALID_ARGUMENT, "x and y must be f32");
    if (!opdock_same_shape(x, y))
        return opdock_fail(call, OPDOCK_STATUS_INVALID_ARGUMENT, "x and y must have one shape");
    OpdockTensorType result = {x->dtype, x->shape};
    out.put(out.context, &result);
    return OPDOCK_STATUS_OK;
}

/* What `opdock check` compares the kernel with. Values 0 and 1 are x and y, and 2 is a * x. */
static OpdockStatus decompose(const OpdockNode *node, OpdockStepSink out, const OpdockCall *call) {
    (void)call;
    const uint32_t x[] = {0}, ax_and_y[] = {2, 1};
    OpdockAttr by_a[] = {{.name = OPDOCK_STR("scale"),
                          .kind = OPDOCK_ATTR_KIND_FLOAT,
                          .real = opdock_attr_real(node, "a", 1)}};
    OpdockStep scale = {OPDOCK_STR("scale"), OPDOCK_SLICE(x), OPDOCK_SLICE(by_a)};
    OpdockStep add = {OPDOCK_STR("add"), OPDOCK_SLICE(ax_and_y), {NULL, 0}};
    out.put(out.context, &scale);
    out.put(out.context, &add);
    return OPDOCK_STATUS_OK;
}

static const OpdockInputInfo axpy_inputs[] = {{.name = OPDOCK_STR("x")}, {.name = OPDOCK_STR("y")}};
static const OpdockAttrInfo axpy_attrs[] = {
    {.value = {.name = OPDOCK_STR("a"), .kind = OPDOCK_ATTR_KIND_FLOAT, .real = 1}}};
static const OpdockStr axpy_examples[] = {OPDOCK_STR("f32[4,256] f32[4,256] --attr a=2.5"),
                                          OPDOCK_STR("f32[7] f32[7]")};
static const OpdockOpInfo own_ops[] = {{
    .name = OPDOCK_STR(AXPY),
    .meaning = OPDOCK_STR("a * x + y, for f32 x and y of one shape."),
    .inputs = OPDOCK_SLICE(axpy_inputs),
    .attrs = OPDOCK_SLICE(axpy_attrs),
    .examples = OPDOCK_SLICE(axpy_examples),
}};

/* ---- The tables ------------------------------------------------------------------------------- */

static const void *extension(OpdockStr name) {
    static const OpdockOpSchema schema = {OPDOCK_SLICE(own_ops), infer, decompose};
    return opdock_str_is(name, OPDOCK_EXTENSION_OP_SCHEMA) ? &schema : NULL;
}

const OpdockPlugin *opdock_plugin_entry(const OpdockHost *host) {
    (void)host; /* Keep it to call opdock_log. */
    static const OpdockPlugin plugin = {
        .abi_version = OPDOCK_ABI_VERSION,
        .name = OPDOCK_STR("template"),
        .version = OPDOCK_STR("0.1.0"),
        .load = load,
        .unload = unload,
        .list_devices = list_devices,
        .open_device = open_device,
        .close_device = close_device,
        .allocate = allocate,
        .free = free_buffer,
        .write = write_buffer,
        .read = read_buffer,
        .supports_op = supports_op,
        .compile = compile,
        .run = run,
        .wait = wait_for,
        .drop_executable = drop_executable,
        .extension = extension,
    };
    return &plugin;
}
