/* opdock_plugin.h: the tables that cross between opdock and a plugin. They never change once
 * released. C99 and C++11; there is nothing to link against.
 *
 * A plugin is a shared library that exports one function, opdock_plugin_entry. It receives the
 * OpdockHost table and returns its OpdockPlugin table. Everything added later is an extension:
 * another table, which either side finds by name.
 *
 * Ownership. A pointer argument, and all that it leads to, is lent for the call; whoever wants more
 *   copies it. Whoever allocates frees. Results of unknown size go through a sink.
 * Threads. Any thread may make any call. The host never overlaps two calls on one device; calls on
 *   different devices, and calls on an instance, may overlap.
 * Errors. A fallible call returns a status, and explains any but OK through its OpdockCall (see
 *   opdock_fail). It then has made nothing that the host must free. Each may return OUT_OF_MEMORY
 *   or INTERNAL, and each on a device DEVICE_LOST. No exception or longjmp leaves a call.
 * Order. Writes, runs and reads on a device take effect in the order of the calls.
 * Trust. The host validates shapes, strides and offsets. It does not validate the values of index
 *   tensors: a kernel skips a bad access, and `wait` reports it.
 *
 * SPDX-License-Identifier: MIT OR Apache-2.0
 */
#ifndef OPDOCK_PLUGIN_H
#define OPDOCK_PLUGIN_H

#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#if defined(_WIN32)
#define OPDOCK_PLUGIN_EXPORT __declspec(dllexport)
#elif defined(__GNUC__)
#define OPDOCK_PLUGIN_EXPORT __attribute__((visibility("default")))
#else
#define OPDOCK_PLUGIN_EXPORT
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* The version of these tables. A plugin with another is not loaded. */
#define OPDOCK_ABI_VERSION 1u

/* ---- Slices, sinks, statuses and handles ------------------------------------------------------ */

/* A slice is `len` values at `data`. Where `len` is 0, `data` may be null or point nowhere. */
typedef struct OpdockU8Slice { const uint8_t *data; uint64_t len; } OpdockU8Slice;
typedef struct OpdockU32Slice { const uint32_t *data; uint64_t len; } OpdockU32Slice;
typedef struct OpdockU64Slice { const uint64_t *data; uint64_t len; } OpdockU64Slice;
typedef struct OpdockI64Slice { const int64_t *data; uint64_t len; } OpdockI64Slice;

/* UTF-8 text, with no terminator. Print it with "%.*s" and OPDOCK_STR_ARGS. */
typedef struct OpdockStr { const char *data; uint64_t len; } OpdockStr;
typedef struct OpdockStrSlice { const OpdockStr *data; uint64_t len; } OpdockStrSlice;

/* A sink receives values of unknown size or number: `sink.put(sink.context, &value)`. */
typedef struct OpdockStrSink {
    void *context;
    /* Takes one value. Every sink's `put` has these terms.
     * Ownership: it copies what it needs, so the value may be on the stack.
     * Threads: only the thread that is in the call that was given the sink, until that returns.
     * Errors: none. */
    void (*put)(void *context, const OpdockStr *value);
} OpdockStrSink;

/* How a call ended. An unknown code counts as INTERNAL. */
typedef uint32_t OpdockStatus;
#define OPDOCK_STATUS_OK 0u               /* It did what was asked. */
#define OPDOCK_STATUS_UNSUPPORTED 1u      /* The plugin cannot do this. */
#define OPDOCK_STATUS_OUT_OF_MEMORY 2u    /* An allocation failed. */
#define OPDOCK_STATUS_DEVICE_LOST 3u      /* Only freeing and closing remain on this device. */
#define OPDOCK_STATUS_CANCELLED 4u        /* The call saw its cancellation flag. */
#define OPDOCK_STATUS_INVALID_ARGUMENT 5u /* An option, an argument or an index was wrong. */
#define OPDOCK_STATUS_INTERNAL 6u         /* A fault in the plugin or its driver. */

/* What the host lends to every fallible call. */
typedef struct OpdockCall {
    /* Takes the explanation of a status other than OK. Several pieces are joined. */
    OpdockStrSink message;
    /* Never null. Another thread may make it non-zero, so read it with opdock_cancelled. Long calls
     * poll it between bounded pieces of work, and return CANCELLED. */
    const uint32_t *cancelled;
} OpdockCall;

/* The plugin chooses the values of handles, such as pointers cast through uintptr_t. */
typedef uint64_t OpdockInstance;   /* A plugin with one set of options. There may be several. */
typedef uint64_t OpdockDevice;     /* An open device. */
typedef uint64_t OpdockBuffer;     /* Memory on a device: any value but OPDOCK_BUFFER_NONE. */
typedef uint64_t OpdockExecutable; /* A compiled subgraph. */

/* No memory: it is not assigned yet, or the tensor is empty or elided. */
#define OPDOCK_BUFFER_NONE 0u

/* ---- Options, devices and their memory -------------------------------------------------------- */

/* An option that the plugin takes. */
typedef struct OpdockOptionInfo {
    OpdockStr name; /* Without the plugin's name, such as "threads". */
    OpdockStr help; /* One line: the values, the default and the effect. */
} OpdockOptionInfo;
typedef struct OpdockOptionInfoSlice {
    const OpdockOptionInfo *data;
    uint64_t len;
} OpdockOptionInfoSlice;

/* An option's value. The host sends only the options that the plugin lists. */
typedef struct OpdockOptionValue {
    OpdockStr name;  /* As in OpdockOptionInfo. */
    OpdockStr value; /* As the user wrote it. */
} OpdockOptionValue;
typedef struct OpdockOptionValueSlice {
    const OpdockOptionValue *data;
    uint64_t len;
} OpdockOptionValueSlice;

/* What sort of hardware a device is. */
typedef uint32_t OpdockDeviceKind;
#define OPDOCK_DEVICE_KIND_CPU 0u            /* The host's processor. */
#define OPDOCK_DEVICE_KIND_DISCRETE_GPU 1u   /* A GPU with its own memory. */
#define OPDOCK_DEVICE_KIND_INTEGRATED_GPU 2u /* A GPU on the processor's package. */
#define OPDOCK_DEVICE_KIND_ACCELERATOR 3u    /* An NPU, a remote machine, or anything else. */
#define OPDOCK_DEVICE_KIND_SOFTWARE 4u       /* An emulation on the processor. */

/* A pool of memory. */
typedef struct OpdockHeap {
    uint64_t size;        /* In bytes. */
    uint64_t free;        /* How much of it could be allocated now. */
    uint32_t is_host_ram; /* Non-zero if it is the host's RAM. */
} OpdockHeap;
typedef struct OpdockHeapSlice { const OpdockHeap *data; uint64_t len; } OpdockHeapSlice;

/* What a device's buffers can do. */
typedef struct OpdockBufferInfo {
    /* A power of two. Every storage starts at a multiple of it and is padded to one. Kernels may
     * read the padding, but leave it as it is. */
    uint64_t alignment;
    uint64_t max_size;              /* The largest buffer, in bytes. */
    uint32_t host_visible;          /* Non-zero if allocations come with a host pointer. */
    uint32_t imports_file_mappings; /* Non-zero if `host_import` takes file mappings. */
    uint64_t import_alignment;      /* What `host_import` needs; 0 if the device cannot import. */
} OpdockBufferInfo;

/* A device, before it is opened. */
typedef struct OpdockDeviceInfo {
    OpdockStr name; /* What its maker calls it. */
    OpdockDeviceKind kind;
    uint8_t uuid[16]; /* Equal for one piece of hardware under any plugin; zeros if unknown. */
    OpdockStr driver; /* The driver's name and version. */
    /* Short words for what it can do and will use. One that is also the name of an option is a
     * tier: if the device computes wrong results, the host opens it again with that option "off",
     * the last tier first. The rest of this description must hold without it. */
    OpdockStrSlice features;
    OpdockHeapSlice heaps; /* The heaps that its buffers come from. */
    OpdockBufferInfo buffers;
} OpdockDeviceInfo;
typedef struct OpdockDeviceInfoSink {
    void *context;
    void (*put)(void *context, const OpdockDeviceInfo *value); /* As OpdockStrSink's. */
} OpdockDeviceInfoSink;

/* What a buffer is for. It is a hint: every call works on every buffer. */
typedef uint32_t OpdockUsage;
#define OPDOCK_USAGE_WORK 0u     /* Intermediates and scratch. Also stands for any unknown code. */
#define OPDOCK_USAGE_WEIGHTS 1u  /* Constants, written once. */
#define OPDOCK_USAGE_STATE 2u    /* Tensors that runs update. */
#define OPDOCK_USAGE_UPLOAD 3u   /* Written by the host before each run. */
#define OPDOCK_USAGE_DOWNLOAD 4u /* Read by the host after each run, and by no kernel. */

/* A new buffer. */
typedef struct OpdockAllocation {
    OpdockBuffer buffer;
    /* Where the host can read and write it directly while no run uses it, or null. A device of
     * kind CPU that gives this has finished each `write` when the call returns. */
    uint8_t *host_pointer;
} OpdockAllocation;

/* ---- Tensors, nodes and subgraphs ------------------------------------------------------------- */

/* A GGUF type id; codes from 0x80000000 up are opdock's own. A later host may send one that is not
 * here, which the plugin refuses. Blocks are laid out as in GGUF, along the last axis. */
typedef uint32_t OpdockDType;
#define OPDOCK_DTYPE_F32 0u
#define OPDOCK_DTYPE_F16 1u
#define OPDOCK_DTYPE_BF16 30u
#define OPDOCK_DTYPE_I32 26u
#define OPDOCK_DTYPE_I64 27u
#define OPDOCK_DTYPE_Q4_0 2u
#define OPDOCK_DTYPE_Q4_1 3u
#define OPDOCK_DTYPE_Q5_0 6u
#define OPDOCK_DTYPE_Q5_1 7u
#define OPDOCK_DTYPE_Q8_0 8u
#define OPDOCK_DTYPE_Q2_K 10u
#define OPDOCK_DTYPE_Q3_K 11u
#define OPDOCK_DTYPE_Q4_K 12u
#define OPDOCK_DTYPE_Q5_K 13u
#define OPDOCK_DTYPE_Q6_K 14u
#define OPDOCK_DTYPE_IQ4_NL 20u
#define OPDOCK_DTYPE_IQ4_XS 23u
#define OPDOCK_DTYPE_MXFP4 39u
#define OPDOCK_DTYPE_Q1_0 41u
/* An optional input that was left out; the tensor's other fields mean nothing. */
#define OPDOCK_DTYPE_ABSENT 0x80000000u

/* The most axes that a tensor has. A later host may allow more: refuse what you have no room for. */
#define OPDOCK_MAX_RANK 8u

/* Who else uses a tensor's storage. */
typedef uint32_t OpdockRole;
#define OPDOCK_ROLE_INTERMEDIATE 0u /* No one outside this subgraph. */
#define OPDOCK_ROLE_INPUT 1u        /* It is written before the subgraph runs. */
#define OPDOCK_ROLE_OUTPUT 2u       /* It is read after the subgraph has run. */
#define OPDOCK_ROLE_CONSTANT 3u     /* It is written once, before `compile`. */
#define OPDOCK_ROLE_STATE 4u        /* It keeps its values from run to run. */

/* A strided view of some storage. */
typedef struct OpdockTensor {
    OpdockDType dtype;
    OpdockRole role;
    uint32_t storage;       /* Equal for a subgraph's views or versions of the same memory. */
    uint32_t layout;        /* 0, or the code that `pack_weights` gave this constant. */
    OpdockU64Slice shape;   /* Extents in NumPy's order: a row is the last axis. */
    OpdockU64Slice strides; /* Bytes for one step along each axis; on the last, one block. */
    OpdockBuffer buffer;    /* OPDOCK_BUFFER_NONE outside `compile`. */
    uint64_t offset;        /* Bytes into the buffer or, where there is none, into the storage. */
} OpdockTensor;
typedef struct OpdockTensorSlice { const OpdockTensor *data; uint64_t len; } OpdockTensorSlice;

/* Which field of an OpdockAttr holds its value. */
typedef uint32_t OpdockAttrKind;
#define OPDOCK_ATTR_KIND_BOOL 0u  /* `integer`, as 0 or 1. */
#define OPDOCK_ATTR_KIND_INT 1u   /* `integer`. */
#define OPDOCK_ATTR_KIND_FLOAT 2u /* `real`. */
#define OPDOCK_ATTR_KIND_TEXT 3u  /* `text`. */
#define OPDOCK_ATTR_KIND_INTS 4u  /* `integers`. */

/* A named, typed attribute. One at its default is not sent; a plugin refuses one that it does not
 * know (see opdock_unknown_attr). */
typedef struct OpdockAttr {
    OpdockStr name;
    OpdockAttrKind kind;
    int64_t integer;         /* A flag or an integer. */
    double real;             /* A real number. */
    OpdockStr text;          /* A dtype's name, or a choice. */
    OpdockI64Slice integers; /* A shape, axes or a pair. */
} OpdockAttr;
typedef struct OpdockAttrSlice { const OpdockAttr *data; uint64_t len; } OpdockAttrSlice;

/* One op with its operands. Outputs are dense, and at least one holds values. An op that updates an
 * input has the same memory for that input and its result; no other output overlaps an input. */
typedef struct OpdockNode {
    OpdockStr op;             /* The op's name. */
    OpdockStr name;           /* The node's name, for messages. */
    OpdockTensorSlice inputs; /* One for each input that the op declares. */
    OpdockTensorSlice outputs;
    OpdockAttrSlice attrs;
} OpdockNode;
typedef struct OpdockNodeSlice { const OpdockNode *data; uint64_t len; } OpdockNodeSlice;

/* How exactly a device computes a node that it supports. */
typedef uint32_t OpdockPrecision;
#define OPDOCK_PRECISION_FULL 0u    /* As the op's definition demands. */
#define OPDOCK_PRECISION_REDUCED 1u /* More loosely, as with only 16-bit arithmetic. */

/* Consecutive nodes that the plugin asked, in `prepare`, to run as one. */
typedef struct OpdockGroup {
    uint32_t nodes;              /* How many. */
    uint32_t tag;                /* The plugin's own code for the group. */
    OpdockBuffer scratch_buffer; /* With undefined contents; none if no scratch was asked for. */
    uint64_t scratch_offset;
    uint64_t scratch_size;
} OpdockGroup;
typedef struct OpdockGroupSlice { const OpdockGroup *data; uint64_t len; } OpdockGroupSlice;

/* Work for one device. Memory is reused along the given order, so a plugin may reorder or overlap
 * only work whose byte ranges are disjoint. */
typedef struct OpdockSubgraph {
    OpdockNodeSlice nodes;   /* In the order in which they run. */
    OpdockGroupSlice groups; /* Partitions them. Without `prepare`, each is a group with tag 0. */
} OpdockSubgraph;

/* ---- The two core tables, and the entry point ------------------------------------------------- */

/* How much a log message matters. */
typedef uint32_t OpdockLevel;
#define OPDOCK_LEVEL_ERROR 1u /* Something failed. */
#define OPDOCK_LEVEL_WARN 2u  /* Something works worse than it could. */
#define OPDOCK_LEVEL_INFO 3u  /* A notable event. */
#define OPDOCK_LEVEL_DEBUG 4u /* Detail for finding faults. */
#define OPDOCK_LEVEL_TRACE 5u /* Everything. */

/* What the host offers. */
typedef struct OpdockHost {
    uint32_t abi_version;

    /* Non-zero if a message at this level would be kept.
     * Ownership: nothing changes hands.
     * Threads: any, at any time.
     * Errors: none. */
    uint32_t (*log_enabled)(OpdockLevel level);

    /* Adds a message to the host's log, under the plugin's name.
     * Ownership: the host copies both texts.
     * Threads: any, at any time, the plugin's own too.
     * Errors: none. Bytes that are not UTF-8 are replaced. */
    void (*log)(OpdockLevel level, OpdockStr plugin, OpdockStr message);

    /* The host's table of this name.
     * Ownership: the table is the host's, and stays valid until the process ends.
     * Threads: any, at any time.
     * Errors: null where this host has none. The plugin must then work without it. */
    const void *(*extension)(OpdockStr name);
} OpdockHost;

/* What a plugin offers. No function may be null. */
typedef struct OpdockPlugin {
    uint32_t abi_version; /* OPDOCK_ABI_VERSION. */
    OpdockStr name;       /* Its identity: lower-case letters, digits, - and _. */
    OpdockStr version;    /* Its own version. */
    /* The options that it takes. The host sets two by itself where they are listed: "threads", and
     * "cache_dir", a folder for this plugin alone, which may not exist yet. */
    OpdockOptionInfoSlice options;

    /* Makes an instance. It should be cheap: drivers can wait until `list_devices`.
     * Ownership: the options are lent. The host ends the instance with `unload`.
     * Threads: may overlap any call, another `load` too.
     * Errors: INVALID_ARGUMENT for a wrong option, which fails the user's command. After any other,
     *   the plugin is skipped with the message as the reason. */
    OpdockStatus (*load)(OpdockOptionValueSlice options, OpdockInstance *out,
                         const OpdockCall *call);

    /* Ends an instance whose devices are all closed. The library itself is never unloaded.
     * Ownership: the plugin frees what `load` made; the handle is not used again.
     * Threads: overlaps no other call on this instance.
     * Errors: none; log what goes wrong. */
    void (*unload)(OpdockInstance instance);

    /* Describes each device, in the order of their indices.
     * Ownership: the sink copies each description, with its texts and lists.
     * Threads: may overlap other calls on the instance and on its devices.
     * Errors: where there is no device, UNSUPPORTED and why, which users are shown. */
    OpdockStatus (*list_devices)(OpdockInstance instance, OpdockDeviceInfoSink out,
                                 const OpdockCall *call);

    /* Opens a device, with options that add to the instance's. One index may be open several
     * times; the openings share no buffers.
     * Ownership: the options are lent. The host ends the device with `close_device`.
     * Threads: may overlap other calls on the instance and on its open devices.
     * Errors: INVALID_ARGUMENT for a wrong index or option. After any, the device is not used. */
    OpdockStatus (*open_device)(OpdockInstance instance, uint32_t index,
                                OpdockOptionValueSlice options, OpdockDevice *out,
                                const OpdockCall *call);

    /* Closes a device whose buffers and executables are all gone.
     * Ownership: the plugin frees what `open_device` made; the handle is not used again.
     * Threads: alone on the device.
     * Errors: none; it must work on a lost device too. */
    void (*close_device)(OpdockDevice device);

    /* Makes a buffer of `size` bytes, never 0, that reads as zeros.
     * Ownership: the host ends the buffer with `free`. Its host pointer is valid until then.
     * Threads: alone on the device, but earlier runs may still be in progress.
     * Errors: OUT_OF_MEMORY, after which the host plans again with less on this device. */
    OpdockStatus (*allocate)(OpdockDevice device, uint64_t size, OpdockUsage usage,
                             OpdockAllocation *out, const OpdockCall *call);

    /* Frees a buffer that no executable uses. A write to it may still be queued.
     * Ownership: the plugin frees the memory, unless it was imported; the handle is not used again.
     * Threads: alone on the device.
     * Errors: none; it must work on a lost device too. */
    void (*free)(OpdockDevice device, OpdockBuffer buffer);

    /* Copies bytes into a buffer, at any offset, after all earlier work.
     * Ownership: `data` is lent. The call may return before the bytes arrive, but is done with it.
     * Threads: alone on the device, but earlier runs may still be in progress.
     * Errors: only those of every call: the host has checked the range. */
    OpdockStatus (*write)(OpdockDevice device, OpdockBuffer buffer, uint64_t offset,
                          OpdockU8Slice data, const OpdockCall *call);

    /* Copies bytes out of a buffer, after all earlier work.
     * Ownership: `out` is `len` bytes of the host's, which are filled when the call returns.
     * Threads: alone on the device; it blocks until earlier runs have ended.
     * Errors: only those of every call. A bad index in an earlier run is for `wait` to report. */
    OpdockStatus (*read)(OpdockDevice device, OpdockBuffer buffer, uint64_t offset, uint8_t *out,
                         uint64_t len, const OpdockCall *call);

    /* OK promises that `compile` takes this node, whatever its storages' roles and places. Answer
     * with the function that chooses the kernel in `compile`, so that the two cannot disagree.
     * Ownership: the node is lent, and its tensors have no buffers.
     * Threads: alone on the device. It is called many times for each plan, so keep it cheap.
     * Errors: UNSUPPORTED and the reason, which plans show, for an op, attribute, dtype or strides
     *   that the device does not take. Any other status counts as a refusal too. */
    OpdockStatus (*supports_op)(OpdockDevice device, const OpdockNode *node, OpdockPrecision *out,
                                const OpdockCall *call);

    /* Makes an executable, bound to the subgraph's buffers.
     * Ownership: the subgraph is lent, so copy the shapes, strides, attributes and names that runs
     *   need. The buffers outlive the executable, which the host ends with `drop_executable`.
     * Threads: alone on the device, but earlier runs may still be in progress.
     * Errors: CANCELLED if it saw the flag. It may not refuse what `supports_op` took. */
    OpdockStatus (*compile)(OpdockDevice device, const OpdockSubgraph *subgraph,
                            OpdockExecutable *out, const OpdockCall *call);

    /* Starts an executable, and may return before it ends. After OK, the host calls `wait` before
     * it runs or drops this executable again.
     * Ownership: `call` is lent, so work that goes on after the return may not touch it.
     * Threads: alone on the device, but other executables may still be running.
     * Errors: CANCELLED if it saw the flag. After any error no `wait` follows, so none of this
     *   run's work may be left in progress; the host distrusts the state that it writes. */
    OpdockStatus (*run)(OpdockDevice device, OpdockExecutable executable, const OpdockCall *call);

    /* Blocks until the executable's run has ended.
     * Ownership: nothing changes hands.
     * Threads: alone on the device; not always the thread that called `run`.
     * Errors: INVALID_ARGUMENT, with the node's name, if a kernel met an index out of range. The
     *   run has ended whatever the status. */
    OpdockStatus (*wait)(OpdockDevice device, OpdockExecutable executable, const OpdockCall *call);

    /* Drops an executable that is not running.
     * Ownership: the plugin frees what `compile` made, but not the buffers.
     * Threads: alone on the device.
     * Errors: none; it must work on a lost device too. */
    void (*drop_executable)(OpdockDevice device, OpdockExecutable executable);

    /* The plugin's table of this name: one of the OPDOCK_EXTENSION_ names, or a later one.
     * Ownership: the table is the plugin's, and stays valid and unchanged until the process ends.
     * Threads: any, at any time.
     * Errors: null for a name that the plugin does not know. */
    const void *(*extension)(OpdockStr name);
} OpdockPlugin;

/* Exchanges the tables. It may be called many times, and should do no other work.
 * Ownership: both tables, and all that they point at, stay valid until the process ends.
 * Threads: any, several at once.
 * Errors: return null to be skipped. */
OPDOCK_PLUGIN_EXPORT const OpdockPlugin *opdock_plugin_entry(const OpdockHost *host);

/* ---- The extension `prepare` ------------------------------------------------------------------ */

#define OPDOCK_EXTENSION_PREPARE "prepare"

/* One or more nodes that run as one step. Nothing that the step touches shares memory with
 * anything else that it touches. */
typedef struct OpdockFusion {
    OpdockU32Slice nodes;  /* Indices into the prepared nodes, in the order for `compile`. */
    uint32_t tag;          /* Comes back in OpdockGroup. */
    OpdockStr label;       /* What the plan calls it; may be empty. */
    uint64_t scratch;      /* Bytes of scratch that it needs. */
    OpdockU32Slice elided; /* Intermediate storages that only it touches, and that need no memory. */
    /* Bytes that it may touch past the end of any storage that is not a constant or state. */
    uint64_t padding;
} OpdockFusion;
typedef struct OpdockFusionSink {
    void *context;
    void (*put)(void *context, const OpdockFusion *value); /* As OpdockStrSink's. */
} OpdockFusionSink;

/* Lets a plugin order and fuse a subgraph, and ask for memory, before memory is assigned. */
typedef struct OpdockPrepare {
    /* Sends the groups in the order in which they should run. Each node is in exactly one, and the
     * order respects every read and write of a storage.
     * Ownership: the nodes are lent, and the sink copies each group. It allocates no device memory:
     *   the plan may never be compiled.
     * Threads: alone on the device.
     * Errors: any fails the plan, and so do groups that break the rules above. */
    OpdockStatus (*prepare)(OpdockDevice device, OpdockNodeSlice nodes, OpdockFusionSink out,
                            const OpdockCall *call);
} OpdockPrepare;

/* ---- The extension `pack_weights` ------------------------------------------------------------- */

#define OPDOCK_EXTENSION_PACK_WEIGHTS "pack_weights"

/* A constant's private layout. */
typedef struct OpdockPacking {
    uint32_t layout;      /* The plugin's code for it; 0 leaves the constant plain. */
    uint64_t bytes;       /* The packed size. */
    uint64_t row_granule; /* Each call of `pack` starts at a multiple of this many rows. */
} OpdockPacking;

/* Lets a plugin keep a constant in a layout of its own. */
typedef struct OpdockPackWeights {
    /* Chooses the layout of a dense `constant`, given the nodes on this device that read it. They
     * all read it whole and in its own shape, and `supports_op` must accept them with the layout.
     * Later plans, with other shapes, ask `supports_op` too, and get a plain copy where it refuses.
     * Ownership: the tensor and the nodes are lent, and have no buffers.
     * Threads: alone on the device.
     * Errors: any fails the plan. To decline, return OK with layout 0. */
    OpdockStatus (*choose)(OpdockDevice device, const OpdockTensor *constant,
                           OpdockNodeSlice consumers, OpdockPacking *out, const OpdockCall *call);

    /* Stores `rows`, the plain bytes of consecutive rows from `first_row` on, into `constant`,
     * which has its layout, buffer and offset. Rows count through all the outer axes.
     * Ownership: `rows` is lent, with any alignment. As with `write`, the call is done with it.
     * Threads: alone on the device, and in order with its writes and runs.
     * Errors: any fails the loading of the weights. */
    OpdockStatus (*pack)(OpdockDevice device, const OpdockTensor *constant, uint64_t first_row,
                         OpdockU8Slice rows, const OpdockCall *call);
} OpdockPackWeights;

/* ---- The extension `cost` --------------------------------------------------------------------- */

#define OPDOCK_EXTENSION_COST "cost"

/* How fast a device is. Every figure is positive and finite. */
typedef struct OpdockRates {
    double run_seconds;           /* To start an executable and wait for it. */
    double node_seconds;          /* What the smallest node adds. */
    double bytes_per_second;      /* That kernels read and write. */
    double flops;                 /* Floating-point operations a second in large products. */
    double copy_seconds;          /* For the smallest write or read. */
    double copy_bytes_per_second; /* In large writes and reads. */
} OpdockRates;

/* Lets a plugin predict its own times, where the host's calibration would mislead. Either function
 * may be null. */
typedef struct OpdockCost {
    /* The device's rates. OK spares it the calibration.
     * Ownership: `out` is the host's.
     * Threads: alone on the device.
     * Errors: UNSUPPORTED, or any other, leaves the measuring to the host. */
    OpdockStatus (*rates)(OpdockDevice device, OpdockRates *out, const OpdockCall *call);

    /* The seconds that a supported node adds to a run.
     * Ownership: the node is lent, and its tensors have no buffers.
     * Threads: alone on the device.
     * Errors: UNSUPPORTED, or any other, leaves the estimate to the rates. */
    OpdockStatus (*seconds)(OpdockDevice device, const OpdockNode *node, double *out,
                            const OpdockCall *call);
} OpdockCost;

/* ---- The extension `host_import` -------------------------------------------------------------- */

#define OPDOCK_EXTENSION_HOST_IMPORT "host_import"

/* A range of the host's address space. */
typedef struct OpdockHostMemory {
    uint8_t *address;         /* A multiple of the device's import_alignment. */
    uint64_t size;            /* Also a multiple of it. */
    uint32_t read_only;       /* Non-zero if the pages may be; the host then never writes to it. */
    uint32_t is_file_mapping; /* Non-zero if it is a mapped file. */
} OpdockHostMemory;

/* Lets a device use the host's memory in place, on the terms in its OpdockBufferInfo. */
typedef struct OpdockHostImport {
    /* Makes a buffer of the memory. Ranges of two imports may overlap.
     * Ownership: the memory stays the host's, and is mapped whenever a call touches the buffer or a
     *   run uses it. The host ends the buffer with `free`, which leaves the memory alone.
     * Threads: alone on the device.
     * Errors: after any, the host copies instead. */
    OpdockStatus (*import)(OpdockDevice device, const OpdockHostMemory *memory,
                           OpdockAllocation *out, const OpdockCall *call);
} OpdockHostImport;

/* ---- The extension `async` -------------------------------------------------------------------- */

#define OPDOCK_EXTENSION_ASYNC "async"

/* A read in progress. */
typedef uint64_t OpdockTicket;

/* Adds reads that do not block. `write` and `run` may already return early, so with this nothing on
 * a device's queue need hold up the host. */
typedef struct OpdockAsync {
    /* Queues a read after all earlier work. Later work does not change its result.
     * Ownership: the host ends the ticket with `finish_read`, once, before it frees the buffer.
     * Threads: alone on the device. Several tickets may be open.
     * Errors: any fails the run, and makes no ticket. */
    OpdockStatus (*start_read)(OpdockDevice device, OpdockBuffer buffer, uint64_t offset,
                               uint64_t len, OpdockTicket *out, const OpdockCall *call);

    /* Blocks until that read is done, but not for later work, and gives its `len` bytes.
     * Ownership: `out` is the host's. The ticket ends here, even if the call fails.
     * Threads: alone on the device; not always the thread that started the read.
     * Errors: any fails the run. */
    OpdockStatus (*finish_read)(OpdockDevice device, OpdockTicket ticket, uint8_t *out,
                                uint64_t len, const OpdockCall *call);
} OpdockAsync;

/* ---- The extension `profile` ------------------------------------------------------------------ */

#define OPDOCK_EXTENSION_PROFILE "profile"

/* How a profiled run treats groups that could overlap. */
typedef uint32_t OpdockProfileMode;
#define OPDOCK_PROFILE_MODE_SERIAL 0u     /* Each group runs alone, so that its time is its own. */
#define OPDOCK_PROFILE_MODE_OVERLAPPED 1u /* Groups overlap as they do in an ordinary run. */

/* The time of consecutive groups that ran with no barrier between them. A group with a barrier
 * inside it may be in several timings. */
typedef struct OpdockTiming {
    uint32_t first_group; /* An index into the subgraph's groups. */
    uint32_t groups;      /* How many. */
    double start;         /* Seconds from the start of the run. */
    double seconds;       /* How long they took. */
} OpdockTiming;
typedef struct OpdockTimingSink {
    void *context;
    void (*put)(void *context, const OpdockTiming *value); /* As OpdockStrSink's. */
} OpdockTimingSink;

/* Gives times that are measured on the device. */
typedef struct OpdockProfile {
    /* Does what `run` and `wait` do, and sends the timings in order. In SERIAL mode each covers one
     * group.
     * Ownership: the sink copies each timing.
     * Threads: alone on the device; it blocks until the run has ended.
     * Errors: those of `run` and `wait`. */
    OpdockStatus (*profile)(OpdockDevice device, OpdockExecutable executable,
                            OpdockProfileMode mode, OpdockTimingSink out, const OpdockCall *call);
} OpdockProfile;

/* ---- The extension `op_schema` ---------------------------------------------------------------- */

#define OPDOCK_EXTENSION_OP_SCHEMA "op_schema"

/* An input of an own op. */
typedef struct OpdockInputInfo {
    OpdockStr name;    /* What errors call it. */
    uint32_t optional; /* Non-zero if it may be left out. */
} OpdockInputInfo;
typedef struct OpdockInputInfoSlice {
    const OpdockInputInfo *data;
    uint64_t len;
} OpdockInputInfoSlice;

/* An attribute of an own op. */
typedef struct OpdockAttrInfo {
    OpdockAttr value;  /* Its name, its kind and its default, which is never sent. */
    uint32_t required; /* Non-zero if it must be given, and so has no default. */
} OpdockAttrInfo;
typedef struct OpdockAttrInfoSlice {
    const OpdockAttrInfo *data;
    uint64_t len;
} OpdockAttrInfoSlice;

/* One of a plugin's own ops. It updates no input. */
typedef struct OpdockOpInfo {
    OpdockStr name;    /* "vendor.name": lower-case letters, digits, - and _, with one dot. */
    OpdockStr meaning; /* One line: what it computes. */
    OpdockInputInfoSlice inputs;
    OpdockAttrInfoSlice attrs;
    /* Inputs and attributes for `check` and `ops` to try, each as `opdock supports` takes them,
     * such as "f32[4,256] f32[256] --attr scale=2". With none, they give all inputs one shape. */
    OpdockStrSlice examples;
} OpdockOpInfo;
typedef struct OpdockOpInfoSlice { const OpdockOpInfo *data; uint64_t len; } OpdockOpInfoSlice;

/* A dtype and a shape. */
typedef struct OpdockTensorType {
    OpdockDType dtype;
    OpdockU64Slice shape;
} OpdockTensorType;
typedef struct OpdockTensorTypeSink {
    void *context;
    void (*put)(void *context, const OpdockTensorType *value); /* As OpdockStrSink's. */
} OpdockTensorTypeSink;

/* A standard op in a decomposition. Values are numbered from 0: the node's inputs, then each result
 * of each step. The last values are the node's results. */
typedef struct OpdockStep {
    OpdockStr op;
    OpdockU32Slice inputs; /* Numbers of earlier values. UINT32_MAX leaves an optional input out. */
    OpdockAttrSlice attrs;
} OpdockStep;
typedef struct OpdockStepSink {
    void *context;
    void (*put)(void *context, const OpdockStep *value); /* As OpdockStrSink's. */
} OpdockStepSink;

/* Declares ops that the host does not know. Its functions take no instance, and depend on their
 * arguments alone. Each is given a node with dense inputs, one for each that the op declares, and
 * no outputs. The host has checked the attributes' names and kinds. */
typedef struct OpdockOpSchema {
    OpdockOpInfoSlice ops;

    /* The shape rule. Sends the type of each result.
     * Ownership: the node is lent, and the sink copies each type, which may point into the node.
     * Threads: any, at any time, several at once.
     * Errors: INVALID_ARGUMENT, and what is wrong with the node, which the graph's builder sees. */
    OpdockStatus (*infer)(const OpdockNode *node, OpdockTensorTypeSink out, const OpdockCall *call);

    /* Sends the same computation as steps of standard ops, against which `check` tests the op. It
     * may be null.
     * Ownership: the node is lent, and the sink copies each step.
     * Threads: any, at any time, several at once.
     * Errors: UNSUPPORTED where this node has no decomposition. */
    OpdockStatus (*decompose)(const OpdockNode *node, OpdockStepSink out, const OpdockCall *call);
} OpdockOpSchema;

/* ---- Helpers ----------------------------------------------------------------------------------
 * These are not part of the ABI. Unless one says otherwise, it keeps and allocates nothing, any
 * thread may call it, and it cannot fail. */

/* Initialisers: of an OpdockStr from a string literal, and of any slice from an array. */
#define OPDOCK_STR(literal) {"" literal, sizeof(literal) - 1}
#define OPDOCK_SLICE(array) {array, sizeof(array) / sizeof((array)[0])}

/* The two arguments that "%.*s" takes for an OpdockStr. */
#define OPDOCK_STR_ARGS(str) (int)(str).len, ((str).len ? (str).data : "")

#ifdef __GNUC__
#define OPDOCK_PRINTF(string, first) __attribute__((format(printf, string, first)))
#else
#define OPDOCK_PRINTF(string, first)
#endif

/* Points at a C string, without copying it. */
static inline OpdockStr opdock_str(const char *text) {
    OpdockStr str = {text, strlen(text)};
    return str;
}

/* Whether `str` is this C string. */
static inline int opdock_str_is(OpdockStr str, const char *text) {
    return str.len == strlen(text) && (str.len == 0 || memcmp(str.data, text, strlen(text)) == 0);
}

/* Explains a failure, in up to 511 bytes, and returns `status`. Only for the thread in the call. */
OPDOCK_PRINTF(3, 4)
static inline OpdockStatus opdock_fail(const OpdockCall *call, OpdockStatus status,
                                       const char *format, ...) {
    char text[512] = "";
    OpdockStr message;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    message = opdock_str(text);
    call->message.put(call->message.context, &message);
    return status;
}

/* Adds a message of up to 511 bytes to the host's log, if it keeps this level. */
OPDOCK_PRINTF(4, 5)
static inline void opdock_log(const OpdockHost *host, OpdockLevel level, const char *plugin,
                              const char *format, ...) {
    char text[512] = "";
    va_list arguments;
    if (!host->log_enabled(level)) return;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    host->log(level, opdock_str(plugin), opdock_str(text));
}

/* Whether the call should stop, and return OPDOCK_STATUS_CANCELLED. */
static inline int opdock_cancelled(const OpdockCall *call) {
#ifdef __GNUC__
    return __atomic_load_n(call->cancelled, __ATOMIC_RELAXED) != 0;
#else
    return *(const volatile uint32_t *)call->cancelled != 0;
#endif
}

/* The node's attribute of this name, or null where it is at its default. */
static inline const OpdockAttr *opdock_attr(const OpdockNode *node, const char *name) {
    for (uint64_t i = 0; i < node->attrs.len; i++)
        if (opdock_str_is(node->attrs.data[i].name, name)) return &node->attrs.data[i];
    return NULL;
}

/* The value of a flag or an integer attribute, or its default. */
static inline int64_t opdock_attr_integer(const OpdockNode *node, const char *name,
                                          int64_t default_value) {
    const OpdockAttr *attr = opdock_attr(node, name);
    return attr ? attr->integer : default_value;
}

/* The value of a float attribute, or its default. */
static inline double opdock_attr_real(const OpdockNode *node, const char *name,
                                      double default_value) {
    const OpdockAttr *attr = opdock_attr(node, name);
    if (!attr) return default_value;
    return attr->kind == OPDOCK_ATTR_KIND_INT ? (double)attr->integer : attr->real;
}

/* The node's first attribute that is not among `known`, a list that ends with null; or null. */
static inline const OpdockAttr *opdock_unknown_attr(const OpdockNode *node,
                                                    const char *const *known) {
    for (uint64_t i = 0; i < node->attrs.len; i++) {
        const char *const *name = known;
        while (*name && !opdock_str_is(node->attrs.data[i].name, *name)) name++;
        if (!*name) return &node->attrs.data[i];
    }
    return NULL;
}

/* A dtype's name, and the values and bytes in one block. A plain type is a block of one value. */
struct OpdockDTypeInfo {
    OpdockDType dtype;
    const char *name;
    uint32_t block_len;
    uint32_t block_bytes;
};

/* Describes a dtype. One that this header does not know is "unknown", with blocks of 0 bytes. */
static inline struct OpdockDTypeInfo opdock_dtype_info(OpdockDType dtype) {
    static const struct OpdockDTypeInfo known[] = {
        {OPDOCK_DTYPE_F32, "f32", 1, 4},           {OPDOCK_DTYPE_F16, "f16", 1, 2},
        {OPDOCK_DTYPE_BF16, "bf16", 1, 2},         {OPDOCK_DTYPE_I32, "i32", 1, 4},
        {OPDOCK_DTYPE_I64, "i64", 1, 8},           {OPDOCK_DTYPE_Q4_0, "q4_0", 32, 18},
        {OPDOCK_DTYPE_Q4_1, "q4_1", 32, 20},       {OPDOCK_DTYPE_Q5_0, "q5_0", 32, 22},
        {OPDOCK_DTYPE_Q5_1, "q5_1", 32, 24},       {OPDOCK_DTYPE_Q8_0, "q8_0", 32, 34},
        {OPDOCK_DTYPE_Q2_K, "q2_k", 256, 84},      {OPDOCK_DTYPE_Q3_K, "q3_k", 256, 110},
        {OPDOCK_DTYPE_Q4_K, "q4_k", 256, 144},     {OPDOCK_DTYPE_Q5_K, "q5_k", 256, 176},
        {OPDOCK_DTYPE_Q6_K, "q6_k", 256, 210},     {OPDOCK_DTYPE_IQ4_NL, "iq4_nl", 32, 18},
        {OPDOCK_DTYPE_IQ4_XS, "iq4_xs", 256, 136}, {OPDOCK_DTYPE_MXFP4, "mxfp4", 32, 17},
        {OPDOCK_DTYPE_Q1_0, "q1_0", 128, 18},
    };
    struct OpdockDTypeInfo unknown = {dtype, "unknown", 1, 0};
    for (size_t i = 0; i < sizeof known / sizeof known[0]; i++)
        if (known[i].dtype == dtype) return known[i];
    return unknown;
}

/* The number of values in a tensor: 1 at rank 0, and 0 if it is empty. */
static inline uint64_t opdock_tensor_len(const OpdockTensor *tensor) {
    uint64_t len = 1;
    for (uint64_t axis = 0; axis < tensor->shape.len; axis++) len *= tensor->shape.data[axis];
    return len;
}

/* Whether two tensors have one shape. */
static inline int opdock_same_shape(const OpdockTensor *a, const OpdockTensor *b) {
    if (a->shape.len != b->shape.len) return 0;
    for (uint64_t axis = 0; axis < a->shape.len; axis++)
        if (a->shape.data[axis] != b->shape.data[axis]) return 0;
    return 1;
}

/* Whether the strides mean dense, row-major storage. An axis of one step may have any stride. */
static inline int opdock_is_dense(const OpdockTensor *tensor) {
    struct OpdockDTypeInfo info = opdock_dtype_info(tensor->dtype);
    uint64_t rank = tensor->shape.len, expected = info.block_bytes;
    if (opdock_tensor_len(tensor) == 0) return 1;
    for (uint64_t axis = rank; axis-- > 0;) {
        uint64_t steps = tensor->shape.data[axis] / (axis + 1 == rank ? info.block_len : 1);
        if (steps > 1 && tensor->strides.data[axis] != expected) return 0;
        expected *= steps;
    }
    return 1;
}

#ifdef __cplusplus
}
#endif

#endif /* OPDOCK_PLUGIN_H */
