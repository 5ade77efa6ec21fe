/* The C template with every extension, which tells the lies in the name of its own file.
 *
 * In "device.buffers.alignment=3,run=2.so" it sets that field to 3, and fails `run` with status 2.
 * It makes FILE.told once it has told the last of them. */

#define _GNU_SOURCE
#define opdock_plugin_entry template_entry
#include "plugin.c"
#undef opdock_plugin_entry

#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>

static const OpdockHost *host;
static char lies[512], told[4096];

static void read_lies(void) {
    Dl_info library;
    dladdr((void *)read_lies, &library);
    snprintf(lies, sizeof lies, ",%s", strrchr(library.dli_fname, '/') + 1);
    snprintf(told, sizeof told, "%s.told", library.dli_fname);
}

/* Whether there is a lie of this name, and its value. */
static int lie(const char *name, const char *suffix, uint64_t *value) {
    char key[128], *end;
    int len = snprintf(key, sizeof key, ",%s%s=", name, suffix);
    const char *at = strstr(lies, key);
    if (!at) return 0;
    uint64_t number = strtoull(at + len, &end, 10);
    if (value) *value = number;
    if (*end != ',') close(creat(told, 0600));
    return 1;
}

/* Gives a field the low bytes of its lie's value. */
static int spoil(const char *name, const char *suffix, void *field, size_t size) {
    uint64_t value;
    if (!lie(name, suffix, &value)) return 0;
    memcpy(field, &value, size);
    return 1;
}

/* A text may be given another length, another address, or bytes that are not UTF-8. */
static int spoil_text(const char *name, OpdockStr *text) {
    if (lie(name, "", NULL)) return *text = (OpdockStr)OPDOCK_STR("a\xff\xc0\n\x1b[2J"), 1;
    return spoil(name, ".len", &text->len, 8) | spoil(name, ".data", &text->data, 8);
}

#define FIELD(x) spoil(#x, "", &x, sizeof x)
#define TEXT(x) spoil_text(#x, &x)
#define LIST(x) (spoil(#x, ".len", &x.len, 8), spoil(#x, ".data", &x.data, 8))
/* Sends a value once, or as often as "VALUE.times" says. */
#define SEND(out, x)                                                                               \
    do {                                                                                           \
        uint64_t times = 1;                                                                        \
        lie(#x, ".times", &times);                                                                 \
        while (times--) out.put(out.context, &x);                                                  \
    } while (0)

/* What may befall the process in any function. */
static void befall(const char *function) {
    uint64_t status;
    char byte;
    if (lie(function, ".forks", NULL) && fork() == 0) {
        /* It keeps the helper's socket open until the test is over. */
        while (access(told, F_OK) == 0) usleep(10000);
        _exit(0);
    }
    if (lie(function, ".forks", NULL) || lie(function, ".crashes", NULL)) {
        signal(SIGSEGV, SIG_DFL);
        raise(SIGSEGV);
    }
    if (lie(function, ".exits", &status)) _exit((int)status);
    if (lie(function, ".reads", NULL) && read(STDIN_FILENO, &byte, 1) != 0) abort();
    if (lie(function, ".hangs", NULL))
        for (;;) pause();
}

#define ENTER(function)                                                                            \
    do {                                                                                           \
        uint64_t status;                                                                           \
        befall(#function);                                                                         \
        if (lie(#function, "", &status))                                                           \
            return opdock_fail(call, (OpdockStatus)status, "a lie in " #function);                 \
    } while (0)

__attribute__((constructor)) static void initialise(void) {
    read_lies();
    befall("constructor");
}

/* ---- The core --------------------------------------------------------------------------------- */

static OpdockStatus my_load(OpdockOptionValueSlice options, OpdockInstance *out,
                            const OpdockCall *call) {
    ENTER(load);
    OpdockStr log = OPDOCK_STR("loaded");
    if (TEXT(log)) host->log(OPDOCK_LEVEL_ERROR, log, log);
    return load(options, out, call);
}

static void my_unload(OpdockInstance instance) { befall("unload"), unload(instance); }

static OpdockStatus my_list_devices(OpdockInstance instance, OpdockDeviceInfoSink out,
                                    const OpdockCall *call) {
    (void)instance;
    ENTER(list_devices);
    OpdockHeap heap = {.size = 1 << 30, .free = 1 << 30, .is_host_ram = 1};
    OpdockStr feature = OPDOCK_STR("guile");
    OpdockDeviceInfo device = {
        .name = OPDOCK_STR("a liar"),
        .kind = OPDOCK_DEVICE_KIND_CPU,
        .driver = OPDOCK_STR("none"),
        .features = {&feature, 1},
        .heaps = {&heap, 1},
        .buffers = {16, 1 << 16, .host_visible = 1, .imports_file_mappings = 1, 16},
    };
    FIELD(heap.size), FIELD(heap.free), TEXT(feature), FIELD(device.kind);
    TEXT(device.name), TEXT(device.driver), LIST(device.features), LIST(device.heaps);
    FIELD(device.buffers.alignment), FIELD(device.buffers.max_size);
    FIELD(device.buffers.import_alignment);
    SEND(out, device);
    out.put(out.context, NULL);
    return OPDOCK_STATUS_OK;
}

static OpdockStatus my_open_device(OpdockInstance instance, uint32_t index,
                                   OpdockOptionValueSlice options, OpdockDevice *out,
                                   const OpdockCall *call) {
    ENTER(open_device);
    return open_device(instance, index, options, out, call);
}

static void my_close_device(OpdockDevice device) { befall("close_device"), close_device(device); }

static OpdockStatus my_allocate(OpdockDevice device, uint64_t size, OpdockUsage usage,
                                OpdockAllocation *allocation, const OpdockCall *call) {
    ENTER(allocate);
    if (FIELD(allocation->buffer)) return OPDOCK_STATUS_OK;
    OpdockStatus status = allocate(device, size, usage, allocation, call);
    FIELD(allocation->host_pointer);
    return status;
}

/* The buffers that are the host's memory. Calls on the one device do not overlap. */
static OpdockBuffer imports[64];

static OpdockBuffer *find_import(OpdockBuffer buffer) {
    for (size_t i = 0; i < sizeof imports / sizeof imports[0]; i++)
        if (imports[i] == buffer) return &imports[i];
    return NULL;
}

static void my_free(OpdockDevice device, OpdockBuffer buffer) {
    befall("free");
    OpdockBuffer *import = find_import(buffer);
    if (import) *import = OPDOCK_BUFFER_NONE;
    else free_buffer(device, buffer);
}

static OpdockStatus my_write(OpdockDevice device, OpdockBuffer buffer, uint64_t offset,
                             OpdockU8Slice data, const OpdockCall *call) {
    ENTER(write);
    return write_buffer(device, buffer, offset, data, call);
}

static OpdockStatus my_read(OpdockDevice device, OpdockBuffer buffer, uint64_t offset, uint8_t *out,
                            uint64_t len, const OpdockCall *call) {
    ENTER(read);
    return read_buffer(device, buffer, offset, out, len, call);
}

static OpdockStatus my_supports_op(OpdockDevice device, const OpdockNode *node,
                                   OpdockPrecision *out, const OpdockCall *call) {
    ENTER(supports_op);
    OpdockStatus status = supports_op(device, node, out, call);
    spoil("precision", "", out, sizeof *out);
    return status;
}

static OpdockStatus my_compile(OpdockDevice device, const OpdockSubgraph *subgraph,
                               OpdockExecutable *out, const OpdockCall *call) {
    ENTER(compile);
    return compile(device, subgraph, out, call);
}

static OpdockStatus my_run(OpdockDevice device, OpdockExecutable executable,
                           const OpdockCall *call) {
    ENTER(run);
    OpdockStr message = OPDOCK_STR("a lie in run");
    if (!TEXT(message) && !lie("message", ".times", NULL)) return run(device, executable, call);
    SEND(call->message, message);
    return OPDOCK_STATUS_INTERNAL;
}

static OpdockStatus my_wait(OpdockDevice device, OpdockExecutable executable,
                            const OpdockCall *call) {
    ENTER(wait);
    return wait_for(device, executable, call);
}

static void my_drop_executable(OpdockDevice device, OpdockExecutable executable) {
    befall("drop_executable"), drop_executable(device, executable);
}

/* ---- The extensions --------------------------------------------------------------------------- */

static OpdockStatus prepare(OpdockDevice device, OpdockNodeSlice nodes, OpdockFusionSink out,
                            const OpdockCall *call) {
    (void)device;
    ENTER(prepare);
    for (uint32_t n = 0; n < nodes.len; n++) {
        uint32_t node = n, storage = UINT32_MAX;
        OpdockFusion fusion = {{&node, 1}, .label = OPDOCK_STR("one"), .elided = {&storage, 0}};
        FIELD(node), LIST(fusion.nodes), TEXT(fusion.label), LIST(fusion.elided);
        FIELD(fusion.scratch), FIELD(fusion.padding);
        SEND(out, fusion);
    }
    return OPDOCK_STATUS_OK;
}

/* A matrix's packed layout is its plain one. */
static OpdockStatus choose(OpdockDevice device, const OpdockTensor *constant,
                           OpdockNodeSlice consumers, OpdockPacking *packing,
                           const OpdockCall *call) {
    (void)device, (void)consumers;
    ENTER(choose);
    *packing = (OpdockPacking){constant->shape.len == 2, 4 * opdock_tensor_len(constant), 1};
    FIELD(packing->bytes), FIELD(packing->row_granule);
    return OPDOCK_STATUS_OK;
}

static OpdockStatus pack(OpdockDevice device, const OpdockTensor *constant, uint64_t first_row,
                         OpdockU8Slice rows, const OpdockCall *call) {
    ENTER(pack);
    uint64_t offset = constant->offset + first_row * constant->strides.data[0];
    return write_buffer(device, constant->buffer, offset, rows, call);
}

static OpdockStatus state_rates(OpdockDevice device, OpdockRates *rates, const OpdockCall *call) {
    (void)device;
    ENTER(rates);
    *rates = (OpdockRates){1e-6, 1e-6, 1e9, 1e9, 1e-6, 1e9};
    FIELD(rates->run_seconds), FIELD(rates->node_seconds), FIELD(rates->bytes_per_second);
    FIELD(rates->flops), FIELD(rates->copy_seconds), FIELD(rates->copy_bytes_per_second);
    return OPDOCK_STATUS_OK;
}

static OpdockStatus seconds(OpdockDevice device, const OpdockNode *node, double *out,
                            const OpdockCall *call) {
    (void)device, (void)node;
    ENTER(seconds);
    double estimate = 1e-6;
    FIELD(estimate);
    *out = estimate;
    return OPDOCK_STATUS_OK;
}

static OpdockStatus import(OpdockDevice device, const OpdockHostMemory *memory,
                           OpdockAllocation *imported, const OpdockCall *call) {
    (void)device;
    ENTER(import);
    if (FIELD(imported->buffer)) return OPDOCK_STATUS_OK;
    *imported = (OpdockAllocation){(uintptr_t)memory->address, memory->address};
    *find_import(OPDOCK_BUFFER_NONE) = imported->buffer;
    return OPDOCK_STATUS_OK;
}

static OpdockStatus start_read(OpdockDevice device, OpdockBuffer buffer, uint64_t offset,
                               uint64_t len, OpdockTicket *out, const OpdockCall *call) {
    ENTER(start_read);
    *out = (uintptr_t)malloc(len);
    return read_buffer(device, buffer, offset, address(*out, 0), len, call);
}

static OpdockStatus finish_read(OpdockDevice device, OpdockTicket ticket, uint8_t *out,
                                uint64_t len, const OpdockCall *call) {
    read_buffer(device, ticket, 0, out, len, call);
    free_buffer(device, ticket);
    ENTER(finish_read);
    return OPDOCK_STATUS_OK;
}

static OpdockStatus profile(OpdockDevice device, OpdockExecutable executable,
                            OpdockProfileMode mode, OpdockTimingSink out, const OpdockCall *call) {
    (void)mode;
    ENTER(profile);
    OpdockTiming timing = {0, 1, 0, 1e-6};
    FIELD(timing.first_group), FIELD(timing.groups), FIELD(timing.start), FIELD(timing.seconds);
    SEND(out, timing);
    return run(device, executable, call);
}

static OpdockStatus my_infer(const OpdockNode *node, OpdockTensorTypeSink out,
                             const OpdockCall *call) {
    ENTER(infer);
    uint64_t extent = node->inputs.data[0].shape.data[0];
    OpdockTensorType result = {OPDOCK_DTYPE_F32, {&extent, 1}};
    FIELD(extent), FIELD(result.dtype), LIST(result.shape);
    SEND(out, result);
    return OPDOCK_STATUS_OK;
}

static OpdockStatus my_decompose(const OpdockNode *node, OpdockStepSink out,
                                 const OpdockCall *call) {
    (void)node;
    ENTER(decompose);
    uint32_t operand = 0;
    OpdockAttr by = {.name = OPDOCK_STR("scale"), .kind = OPDOCK_ATTR_KIND_FLOAT, .real = 2};
    OpdockStep step = {OPDOCK_STR("scale"), {&operand, 1}, {&by, 1}};
    FIELD(operand), TEXT(by.name), FIELD(by.kind), TEXT(by.text), LIST(by.integers);
    TEXT(step.op), LIST(step.inputs), LIST(step.attrs);
    SEND(out, step);
    return OPDOCK_STATUS_OK;
}

/* ---- The tables ------------------------------------------------------------------------------- */

static OpdockOptionInfo option = {OPDOCK_STR("mood"), OPDOCK_STR("it has no effect")};
static OpdockInputInfo input[] = {{.name = OPDOCK_STR("x")}, {.name = OPDOCK_STR("y")}};
static OpdockAttrInfo attr = {.value = {.name = OPDOCK_STR("a"), .kind = OPDOCK_ATTR_KIND_FLOAT}};
static OpdockStr example = OPDOCK_STR("f32[7] f32[7]");
static OpdockOpInfo op = {
    OPDOCK_STR(AXPY), OPDOCK_STR("a * x + y"), OPDOCK_SLICE(input), {&attr, 1}, {&example, 1},
};

static OpdockPrepare preparing = {prepare};
static OpdockPackWeights packing = {choose, pack};
static OpdockCost cost = {state_rates, seconds};
static OpdockHostImport importing = {import};
static OpdockAsync async = {start_read, finish_read};
static OpdockProfile profiling = {profile};
static OpdockOpSchema schema = {{&op, 1}, my_infer, my_decompose};

static const void *my_extension(OpdockStr name) {
    befall("extension");
    const void *extension_table = NULL;
    if (opdock_str_is(name, OPDOCK_EXTENSION_PREPARE)) extension_table = &preparing;
    if (opdock_str_is(name, OPDOCK_EXTENSION_PACK_WEIGHTS)) extension_table = &packing;
    if (opdock_str_is(name, OPDOCK_EXTENSION_COST)) extension_table = &cost;
    if (opdock_str_is(name, OPDOCK_EXTENSION_HOST_IMPORT)) extension_table = &importing;
    if (opdock_str_is(name, OPDOCK_EXTENSION_ASYNC)) extension_table = &async;
    if (opdock_str_is(name, OPDOCK_EXTENSION_PROFILE)) extension_table = &profiling;
    if (opdock_str_is(name, OPDOCK_EXTENSION_OP_SCHEMA)) extension_table = &schema;
    FIELD(extension_table);
    return extension_table;
}

static OpdockPlugin table = {
    OPDOCK_ABI_VERSION, OPDOCK_STR("liar"), OPDOCK_STR("1"), {&option, 1},
    my_load, my_unload, my_list_devices, my_open_device, my_close_device,
    my_allocate, my_free, my_write, my_read,
    my_supports_op, my_compile, my_run, my_wait, my_drop_executable, my_extension,
};

OPDOCK_PLUGIN_EXPORT const OpdockPlugin *opdock_plugin_entry(const OpdockHost *given) {
    befall("entry");
    host = given;
    FIELD(table.abi_version), TEXT(table.name), TEXT(table.version), LIST(table.options);
    FIELD(table.load), FIELD(table.unload), FIELD(table.list_devices), FIELD(table.open_device);
    FIELD(table.close_device), FIELD(table.allocate), FIELD(table.free), FIELD(table.write);
    FIELD(table.read), FIELD(table.supports_op), FIELD(table.compile), FIELD(table.run);
    FIELD(table.wait), FIELD(table.drop_executable), FIELD(table.extension);
    FIELD(preparing.prepare), FIELD(packing.choose), FIELD(packing.pack), FIELD(cost.rates);
    FIELD(cost.seconds), FIELD(importing.import), FIELD(async.start_read);
    FIELD(async.finish_read), FIELD(profiling.profile), FIELD(schema.infer);
    FIELD(schema.decompose), LIST(schema.ops);
    TEXT(option.name), TEXT(option.help), TEXT(op.name), TEXT(op.meaning), LIST(op.inputs);
    LIST(op.attrs), LIST(op.examples), TEXT(input->name), TEXT(attr.value.name), TEXT(example);
    FIELD(attr.value.kind);
    const OpdockPlugin *entry_table = &table;
    FIELD(entry_table);
    return entry_table;
}
