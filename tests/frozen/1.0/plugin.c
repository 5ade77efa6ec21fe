/* A plugin written against the header of ABI 1.0, with every function of the core and of each
 * extension. It takes f32 matrices: mul_mat, relu and its own frozen.blend. Each function logs its
 * name, and fails if the host breaks a term that it can see. */

#include <stdlib.h>

#include "opdock_plugin.h"

#define OK OPDOCK_STATUS_OK
#define BLEND "frozen.blend"
#define CALLED() opdock_log(host, OPDOCK_LEVEL_WARN, "frozen", "called <%s>", __func__)
#define EXPECT(condition) \
    if (!(condition)) return opdock_fail(call, OPDOCK_STATUS_INTERNAL, "expected %s", #condition)

enum { DEVICE = 71, BY_COLUMNS = 5, ALONE = 11, PRODUCT_AND_RELU = 12, PAGE = 4096 };

static const OpdockHost *host;

/* ---- The instance, whose handle says whether it imports memory, and its device ---------------- */

static OpdockStatus load(OpdockOptionValueSlice options, OpdockInstance *out,
                         const OpdockCall *call) {
    CALLED();
    *out = 1;
    for (uint64_t i = 0; i < options.len; i++) {
        EXPECT(opdock_str_is(options.data[i].name, "import"));
        *out = !opdock_str_is(options.data[i].value, "off");
    }
    return OK;
}

static void unload(OpdockInstance instance) {
    (void)instance;
    CALLED();
}

static OpdockStatus list_devices(OpdockInstance imports, OpdockDeviceInfoSink out,
                                 const OpdockCall *call) {
    (void)call;
    CALLED();
    OpdockStr features[] = {OPDOCK_STR("old"), OPDOCK_STR("slow")};
    OpdockHeap heaps[] = {{.size = 3 << 26, .free = 2 << 26, .is_host_ram = (uint32_t)imports}};
    OpdockDeviceInfo info = {
        .name = OPDOCK_STR("a device of 1.0"),
        .kind = OPDOCK_DEVICE_KIND_ACCELERATOR,
        .uuid = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16},
        .driver = OPDOCK_STR("ice 1.0"),
        .features = OPDOCK_SLICE(features),
        .heaps = OPDOCK_SLICE(heaps),
        .buffers = {.alignment = 16,
                    .max_size = 1 << 26,
                    .imports_file_mappings = (uint32_t)imports,
                    .import_alignment = imports ? PAGE : 0},
    };
    out.put(out.context, &info);
    return OK;
}

static OpdockStatus open_device(OpdockInstance instance, uint32_t index,
                                OpdockOptionValueSlice options, OpdockDevice *out,
                                const OpdockCall *call) {
    (void)options;
    CALLED();
    EXPECT(instance <= 1 && index == 0);
    *out = DEVICE;
    return OK;
}

static void close_device(OpdockDevice device) {
    (void)device;
    CALLED();
}

/* ---- Memory ----------------------------------------------------------------------------------- */

typedef struct {
    uint8_t *bytes;
    uint64_t size;
    uint64_t own[];
} Memory;

static uint8_t *address(OpdockBuffer buffer, uint64_t offset) {
    return ((Memory *)(uintptr_t)buffer)->bytes + offset;
}

static int holds(OpdockBuffer buffer, uint64_t end) {
    return buffer != OPDOCK_BUFFER_NONE && end <= ((Memory *)(uintptr_t)buffer)->size;
}

static OpdockStatus wrap(uint8_t *borrowed, uint64_t size, OpdockAllocation *out) {
    Memory *memory = calloc(1, sizeof(Memory) + (borrowed ? 0 : size));
    if (!memory) return OPDOCK_STATUS_OUT_OF_MEMORY;
    memory->bytes = borrowed ? borrowed : (uint8_t *)memory->own;
    memory->size = size;
    *out = (OpdockAllocation){.buffer = (uintptr_t)memory};
    return OK;
}

static OpdockStatus allocate(OpdockDevice device, uint64_t size, OpdockUsage usage,
                             OpdockAllocation *out, const OpdockCall *call) {
    (void)usage;
    CALLED();
    EXPECT(device == DEVICE && size > 0 && size <= 1 << 26);
    return wrap(NULL, size, out);
}

static OpdockStatus import(OpdockDevice device, const OpdockHostMemory *memory,
                           OpdockAllocation *out, const OpdockCall *call) {
    CALLED();
    EXPECT(device == DEVICE && (uintptr_t)memory->address % PAGE == 0 && memory->size % PAGE == 0);
    return wrap(memory->address, memory->size, out);
}

static void free_buffer(OpdockDevice device, OpdockBuffer buffer) {
    (void)device;
    CALLED();
    free((Memory *)(uintptr_t)buffer);
}

static OpdockStatus write_buffer(OpdockDevice device, OpdockBuffer buffer, uint64_t offset,
                                 OpdockU8Slice data, const OpdockCall *call) {
    CALLED();
    EXPECT(device == DEVICE && holds(buffer, offset + data.len));
    if (data.len) memcpy(address(buffer, offset), data.data, data.len);
    return OK;
}

static OpdockStatus read_buffer(OpdockDevice device, OpdockBuffer buffer, uint64_t offset,
                                uint8_t *out, uint64_t len, const OpdockCall *call) {
    CALLED();
    EXPECT(device == DEVICE && holds(buffer, offset + len));
    if (len) memcpy(out, address(buffer, offset), len);
    return OK;
}

/* A ticket is a copy of the bytes. */
static OpdockStatus start_read(OpdockDevice device, OpdockBuffer buffer, uint64_t offset,
                               uint64_t len, OpdockTicket *out, const OpdockCall *call) {
    CALLED();
    EXPECT(device == DEVICE && holds(buffer, offset + len));
    uint8_t *copy = malloc(len + 1);
    if (!copy) return OPDOCK_STATUS_OUT_OF_MEMORY;
    *out = (uintptr_t)memcpy(copy, address(buffer, offset), len);
    return OK;
}

static OpdockStatus finish_read(OpdockDevice device, OpdockTicket ticket, uint8_t *out,
                                uint64_t len, const OpdockCall *call) {
    CALLED();
    if (len) memcpy(out, (void *)(uintptr_t)ticket, len);
    free((void *)(uintptr_t)ticket);
    EXPECT(device == DEVICE);
    return OK;
}

/* ---- Planning --------------------------------------------------------------------------------- */

static int is(const OpdockNode *node, const char *op) { return opdock_str_is(node->op, op); }

static OpdockStatus supports_op(OpdockDevice device, const OpdockNode *node, OpdockPrecision *out,
                                const OpdockCall *call) {
    static const char *const known[] = {"precise", "share", NULL};
    const OpdockStatus no = OPDOCK_STATUS_UNSUPPORTED;
    CALLED();
    EXPECT(device == DEVICE);
    if (!is(node, "mul_mat") && !is(node, "relu") && !is(node, BLEND))
        return opdock_fail(call, no, "no %.*s in the ice age", OPDOCK_STR_ARGS(node->op));
    if (opdock_unknown_attr(node, known)) return opdock_fail(call, no, "an unknown attribute");
    EXPECT(node->inputs.len == (is(node, "relu") ? 1u : 2u) && node->outputs.len == 1);
    for (uint64_t i = 0; i < node->inputs.len; i++)
        if (node->inputs.data[i].dtype != OPDOCK_DTYPE_F32 || node->inputs.data[i].shape.len != 2)
            return opdock_fail(call, no, "only f32 matrices");
    *out = OPDOCK_PRECISION_FULL;
    return OK;
}

static OpdockStatus choose(OpdockDevice device, const OpdockTensor *constant,
                           OpdockNodeSlice consumers, OpdockPacking *out, const OpdockCall *call) {
    CALLED();
    EXPECT(device == DEVICE && consumers.len > 0 && opdock_is_dense(constant));
    *out = (OpdockPacking){BY_COLUMNS, 4 * opdock_tensor_len(constant), 1};
    return OK;
}

static OpdockStatus pack(OpdockDevice device, const OpdockTensor *constant, uint64_t first_row,
                         OpdockU8Slice rows, const OpdockCall *call) {
    CALLED();
    uint64_t height = constant->shape.data[0], width = constant->shape.data[1];
    EXPECT(device == DEVICE && constant->layout == BY_COLUMNS && rows.len % (4 * width) == 0);
    EXPECT(holds(constant->buffer, constant->offset + 4 * height * width));
    for (uint64_t i = 0; i < rows.len / 4; i++) {
        uint64_t place = i % width * height + first_row + i / width;
        memcpy(address(constant->buffer, constant->offset + 4 * place), rows.data + 4 * i, 4);
    }
    return OK;
}

/* Whether node `n` is a product that only the next node, a relu, reads, and reads as it is. */
static int fuses(OpdockNodeSlice nodes, uint32_t n) {
    const OpdockNode *product = &nodes.data[n];
    if (n + 1 == nodes.len || !is(product, "mul_mat") || !is(product + 1, "relu")) return 0;
    const OpdockTensor *made = product->outputs.data, *read = product[1].inputs.data;
    for (uint64_t later = n + 2; later < nodes.len; later++)
        for (uint64_t i = 0; i < nodes.data[later].inputs.len; i++)
            if (nodes.data[later].inputs.data[i].storage == made->storage) return 0;
    return made->role == OPDOCK_ROLE_INTERMEDIATE && read->storage == made->storage &&
           opdock_same_shape(made, read) && opdock_is_dense(read);
}

/* A fused product leaves its result in scratch. */
static OpdockStatus prepare(OpdockDevice device, OpdockNodeSlice nodes, OpdockFusionSink out,
                            const OpdockCall *call) {
    CALLED();
    EXPECT(device == DEVICE);
    for (uint32_t n = 0; n < nodes.len; n++) {
        const uint32_t members[] = {n, n + 1};
        const OpdockTensor *made = nodes.data[n].outputs.data;
        OpdockFusion group = {.nodes = {members, 1}, .tag = ALONE};
        if (fuses(nodes, n)) {
            group = (OpdockFusion){.nodes = OPDOCK_SLICE(members),
                                   .tag = PRODUCT_AND_RELU,
                                   .label = OPDOCK_STR("frozen pair"),
                                   .scratch = 4 * opdock_tensor_len(made),
                                   .elided = {&made->storage, 1}};
            n++;
        }
        out.put(out.context, &group);
    }
    return OK;
}

static OpdockStatus rates(OpdockDevice device, OpdockRates *out, const OpdockCall *call) {
    CALLED();
    EXPECT(device == DEVICE);
    *out = (OpdockRates){1e-6, 2e-7, 3e9, 4e8, 5e-7, 6e9};
    return OK;
}

static OpdockStatus seconds(OpdockDevice device, const OpdockNode *node, double *out,
                            const OpdockCall *call) {
    CALLED();
    EXPECT(device == DEVICE);
    *out = 0.125;
    return is(node, BLEND) ? OK : OPDOCK_STATUS_UNSUPPORTED;
}

/* ---- Compiling and running -------------------------------------------------------------------- */

typedef struct {
    uint8_t *bytes;
    uint64_t down, across;
} Matrix;

typedef struct {
    enum { PRODUCT, RELU, MIX } kind;
    float share;
    uint64_t height, width, depth;
    Matrix a, b, result;
} Task;

typedef struct {
    uint64_t len, groups;
    Task tasks[];
} Program;

static Matrix matrix(const OpdockTensor *tensor, const OpdockGroup *group) {
    uint8_t *bytes = tensor->buffer ? address(tensor->buffer, tensor->offset)
                     : group->scratch_size ? address(group->scratch_buffer, group->scratch_offset)
                                           : NULL;
    if (tensor->layout == BY_COLUMNS) return (Matrix){bytes, 4, 4 * tensor->shape.data[0]};
    return (Matrix){bytes, tensor->strides.data[0], tensor->strides.data[1]};
}

static float *at(Matrix matrix, uint64_t row, uint64_t column) {
    return (float *)(matrix.bytes + row * matrix.down + column * matrix.across);
}

static OpdockStatus compile(OpdockDevice device, const OpdockSubgraph *subgraph,
                            OpdockExecutable *out, const OpdockCall *call) {
    CALLED();
    const OpdockGroup *groups = subgraph->groups.data, *end = groups + subgraph->groups.len;
    for (const OpdockGroup *group = groups; group < end; group++)
        EXPECT(device == DEVICE && group->tag == (group->nodes == 2 ? PRODUCT_AND_RELU : ALONE));
    Program *program = calloc(1, sizeof(Program) + subgraph->nodes.len * sizeof(Task));
    if (!program) return OPDOCK_STATUS_OUT_OF_MEMORY;
    program->groups = subgraph->groups.len;
    for (const OpdockGroup *group = groups; group < end; group++) {
        for (uint32_t member = 0; member < group->nodes; member++) {
            const OpdockNode *node = &subgraph->nodes.data[program->len];
            const OpdockTensor *inputs = node->inputs.data, *result = node->outputs.data;
            program->tasks[program->len++] = (Task){
                .kind = is(node, "mul_mat") ? PRODUCT : is(node, "relu") ? RELU : MIX,
                .share = (float)opdock_attr_real(node, "share", 0.5),
                .height = result->shape.data[0],
                .width = result->shape.data[1],
                .depth = inputs->shape.data[1],
                .a = matrix(inputs, group),
                .b = matrix(inputs + node->inputs.len - 1, group),
                .result = matrix(result, group),
            };
        }
    }
    *out = (uintptr_t)program;
    return OK;
}

static float compute(const Task *task, uint64_t row, uint64_t column) {
    if (task->kind == PRODUCT) {
        double sum = 0;
        for (uint64_t k = 0; k < task->depth; k++)
            sum += (double)*at(task->a, column, k) * *at(task->b, row, k);
        return (float)sum;
    }
    float a = *at(task->a, row, column), b = *at(task->b, row, column);
    if (task->kind == RELU) return a < 0 ? 0 : a;
    return task->share * a + (1 - task->share) * b;
}

static OpdockStatus run(OpdockDevice device, OpdockExecutable executable, const OpdockCall *call) {
    CALLED();
    EXPECT(device == DEVICE);
    const Program *program = (const Program *)(uintptr_t)executable;
    for (const Task *task = program->tasks; task < program->tasks + program->len; task++) {
        for (uint64_t row = 0; row < task->height; row++) {
            if (opdock_cancelled(call)) return OPDOCK_STATUS_CANCELLED;
            for (uint64_t column = 0; column < task->width; column++)
                *at(task->result, row, column) = compute(task, row, column);
        }
    }
    return OK;
}

static OpdockStatus wait_for(OpdockDevice device, OpdockExecutable executable,
                             const OpdockCall *call) {
    CALLED();
    EXPECT(device == DEVICE && executable != 0);
    return OK;
}

/* It has no clock, and says that each group took a quarter of a second. */
static OpdockStatus profile(OpdockDevice device, OpdockExecutable executable,
                            OpdockProfileMode mode, OpdockTimingSink out, const OpdockCall *call) {
    (void)mode;
    CALLED();
    for (uint32_t group = 0; group < ((const Program *)(uintptr_t)executable)->groups; group++)
        out.put(out.context, &(OpdockTiming){group, 1, 0.25 * group, 0.25});
    return run(device, executable, call);
}

static void drop_executable(OpdockDevice device, OpdockExecutable executable) {
    (void)device;
    CALLED();
    free((Program *)(uintptr_t)executable);
}

/* ---- Its own op ------------------------------------------------------------------------------- */

static OpdockStatus infer(const OpdockNode *node, OpdockTensorTypeSink out,
                          const OpdockCall *call) {
    CALLED();
    const OpdockTensor *a = &node->inputs.data[0], *b = &node->inputs.data[1];
    if (a->dtype != b->dtype || !opdock_same_shape(a, b))
        return opdock_fail(call, OPDOCK_STATUS_INVALID_ARGUMENT, "a and b must be alike");
    out.put(out.context, &(OpdockTensorType){a->dtype, a->shape});
    return OK;
}

static OpdockStatus decompose(const OpdockNode *node, OpdockStepSink out, const OpdockCall *call) {
    (void)call;
    CALLED();
    const uint32_t values[] = {0, 1, 2, 3};
    float share = (float)opdock_attr_real(node, "share", 0.5);
    for (int side = 0; side < 2; side++) {
        OpdockAttr by = {.name = OPDOCK_STR("scale"),
                         .kind = OPDOCK_ATTR_KIND_FLOAT,
                         .real = side ? 1 - share : share};
        out.put(out.context, &(OpdockStep){OPDOCK_STR("scale"), {values + side, 1}, {&by, 1}});
    }
    out.put(out.context, &(OpdockStep){OPDOCK_STR("add"), {values + 2, 2}, {NULL, 0}});
    return OK;
}

static const OpdockInputInfo blend_inputs[] = {{OPDOCK_STR("a"), 0}, {OPDOCK_STR("b"), 0}};
static const OpdockAttrInfo blend_attrs[] = {
    {.value = {.name = OPDOCK_STR("share"), .kind = OPDOCK_ATTR_KIND_FLOAT, .real = 0.5}}};
static const OpdockStr blend_examples[] = {OPDOCK_STR("f32[3,40] f32[3,40] --attr share=0.25")};
static const OpdockOpInfo own_ops[] = {{OPDOCK_STR(BLEND), OPDOCK_STR("share * a + (1 - share) * b."),
                                        OPDOCK_SLICE(blend_inputs), OPDOCK_SLICE(blend_attrs),
                                        OPDOCK_SLICE(blend_examples)}};

/* ---- The tables ------------------------------------------------------------------------------- */

static const void *extension(OpdockStr name) {
    static const OpdockPrepare preparing = {prepare};
    static const OpdockPackWeights packing = {choose, pack};
    static const OpdockCost cost = {rates, seconds};
    static const OpdockHostImport importing = {import};
    static const OpdockAsync reading = {start_read, finish_read};
    static const OpdockProfile profiling = {profile};
    static const OpdockOpSchema schema = {OPDOCK_SLICE(own_ops), infer, decompose};
    CALLED();
    if (opdock_str_is(name, OPDOCK_EXTENSION_PREPARE)) return &preparing;
    if (opdock_str_is(name, OPDOCK_EXTENSION_PACK_WEIGHTS)) return &packing;
    if (opdock_str_is(name, OPDOCK_EXTENSION_COST)) return &cost;
    if (opdock_str_is(name, OPDOCK_EXTENSION_HOST_IMPORT)) return &importing;
    if (opdock_str_is(name, OPDOCK_EXTENSION_ASYNC)) return &reading;
    if (opdock_str_is(name, OPDOCK_EXTENSION_PROFILE)) return &profiling;
    if (opdock_str_is(name, OPDOCK_EXTENSION_OP_SCHEMA)) return &schema;
    return NULL;
}

const OpdockPlugin *opdock_plugin_entry(const OpdockHost *from) {
    static const OpdockOptionInfo options[] = {
        {OPDOCK_STR("import"), OPDOCK_STR("on (the default) or off: use the host's memory.")}};
    static const OpdockPlugin plugin = {
        OPDOCK_ABI_VERSION, OPDOCK_STR("frozen"), OPDOCK_STR("1.0.0"), OPDOCK_SLICE(options),
        load, unload, list_devices, open_device, close_device,
        allocate, free_buffer, write_buffer, read_buffer,
        supports_op, compile, run, wait_for, drop_executable, extension,
    };
    if (from->abi_version != OPDOCK_ABI_VERSION || from->extension(opdock_str("frozen.none")))
        return NULL;
    host = from;
    return &plugin;
}
