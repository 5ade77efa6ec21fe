/* opdock.h: the C API of opdock, which runs tensor graphs and language models on backend plugins.
 * C99 and C++11. Build with `pkg-config --cflags --libs opdock`.
 *
 *   registry -> graph ------\
 *           \-> workspace ---+-> plan -> session        model + workspace -> generator
 *
 * Errors. A function that can fail returns an opdock_status. Its last argument may be null; if not,
 *   a failure stores there an opdock_error for the caller to free, and a success leaves it alone.
 *   A failure also stores null, or OPDOCK_NONE, in the function's result. A null pointer, a wrong
 *   size, an unknown code, a handle of another type and a value of another graph are all
 *   OPDOCK_ERROR_INVALID_ARGUMENT. Nothing unwinds, and no exception or longjmp may leave a
 *   callback.
 * Ownership. What a function makes, the caller frees, once, in any order: each handle keeps alive
 *   what it needs. Freeing null does nothing. Arguments are read during the call and not kept,
 *   except a monitor's callback. Text is UTF-8 and ends with a NUL; a path may be any bytes.
 * Threads. Any thread may use any handle, and several at once where it is const. A call that meets
 *   another on a handle that either of them changes fails with OPDOCK_ERROR_BUSY. So does work that
 *   a callback starts in the workspace that it reports on. Callbacks run on the calling thread.
 * Growth. Nothing here will change. Later versions add functions, codes, names of options and keys
 *   of infos, so treat an unknown status as a failure and ignore an unknown stage or channel.
 *
 * SPDX-License-Identifier: MIT OR Apache-2.0
 */
#ifndef OPDOCK_H
#define OPDOCK_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The library's version, such as "0.1.0". The text is static. */
const char *opdock_version(void);

/* ---- Errors ----------------------------------------------------------------------------------- */

typedef uint32_t opdock_status;
#define OPDOCK_OK 0u
#define OPDOCK_ERROR_INVALID_ARGUMENT 1u /* An argument, an option, a node or an index was wrong. */
#define OPDOCK_ERROR_UNSUPPORTED 2u      /* No device takes a node. */
#define OPDOCK_ERROR_OUT_OF_MEMORY 3u    /* On the host, on a device, or under a limit. */
#define OPDOCK_ERROR_DEVICE_LOST 4u      /* The device no longer works. */
#define OPDOCK_ERROR_PLUGIN 5u           /* A fault in a plugin or its driver. */
#define OPDOCK_ERROR_CANCELLED 6u        /* See opdock_monitor_cancel. */
#define OPDOCK_ERROR_POISONED 7u         /* A failed run left state half written: reset it. */
#define OPDOCK_ERROR_FILE 8u             /* A file is missing, damaged or of an unknown kind. */
#define OPDOCK_ERROR_DOWNLOAD 9u         /* The hub did not give a model. */
#define OPDOCK_ERROR_CONTEXT_FULL 10u    /* The prompt is longer than the generator's context. */
#define OPDOCK_ERROR_BUSY 11u            /* Another call is using the handle. */
#define OPDOCK_ERROR_INTERNAL 12u        /* A fault in opdock. */

typedef struct opdock_error opdock_error;

/* The status that came with the error; OPDOCK_OK for null. */
opdock_status opdock_error_code(const opdock_error *error);
/* One line that names the cause, valid until the error is freed; "" for null. */
const char *opdock_error_message(const opdock_error *error);
void opdock_error_free(opdock_error *error);

/* ---- Options: named values that go in ----------------------------------------------------------
 * They configure a call, or are a node's attributes. Null stands for none. Each function lists the
 * names that it takes, and fails on any other. An integer will do for a float. */

typedef struct opdock_options opdock_options;

opdock_status opdock_options_new(opdock_options **out, opdock_error **error);
void opdock_options_free(opdock_options *options);

/* Each replaces any value of that name. */
opdock_status opdock_options_set_bool(opdock_options *options, const char *name, bool value,
                                      opdock_error **error);
opdock_status opdock_options_set_int(opdock_options *options, const char *name, int64_t value,
                                     opdock_error **error);
opdock_status opdock_options_set_float(opdock_options *options, const char *name, double value,
                                       opdock_error **error);
opdock_status opdock_options_set_text(opdock_options *options, const char *name, const char *value,
                                      opdock_error **error);
opdock_status opdock_options_set_ints(opdock_options *options, const char *name,
                                      const int64_t *values, size_t count, opdock_error **error);

/* Appends to a list of texts. One text is a list of one. */
opdock_status opdock_options_add_text(opdock_options *options, const char *name, const char *value,
                                      opdock_error **error);

/* ---- Infos: named values that come out ---------------------------------------------------------
 * An info is a tree, as JSON is, and never changes. Its parts and texts are valid until its root is
 * freed. These functions cannot fail: each has a result for a part that is absent or of another
 * kind, and takes null for an info, so they can be nested. A null key means the info itself.
 * Each function that makes one lists its keys: [] is a list, and ? marks what may be absent. */

typedef struct opdock_info opdock_info;

/* The member with this key, or null. */
const opdock_info *opdock_info_get(const opdock_info *info, const char *key);
/* A list's item, or null. */
const opdock_info *opdock_info_at(const opdock_info *info, size_t index);
/* The items in a list or the bytes in a text, which may hold a NUL; otherwise 0. */
size_t opdock_info_len(const opdock_info *info, const char *key);
/* A text, or null. */
const char *opdock_info_text(const opdock_info *info, const char *key);
/* A flag, or false. */
bool opdock_info_bool(const opdock_info *info, const char *key);
/* An integer, or -1. */
int64_t opdock_info_int(const opdock_info *info, const char *key);
/* Any number, or NaN. */
double opdock_info_float(const opdock_info *info, const char *key);
/* All of it as JSON, or null. */
const char *opdock_info_json(const opdock_info *info);
/* Frees a root. It leaves a part alone. */
void opdock_info_free(opdock_info *info);

/* ---- Monitors: progress and cancellation -------------------------------------------------------
 * A monitor watches the models that are opened with it, and all the work in the workspaces that are
 * made with it. Null stands for none. */

typedef struct opdock_monitor opdock_monitor;

/* What is in progress, and the unit of `done` and `total`. */
typedef uint32_t opdock_stage;
#define OPDOCK_STAGE_DOWNLOAD 0u /* Bytes of the file `name`. The total is 0 if it is unknown. */
#define OPDOCK_STAGE_LOAD 1u     /* Bytes of weights, on their way to the devices. */
#define OPDOCK_STAGE_COMPILE 2u  /* Steps of a plan. */
#define OPDOCK_STAGE_PROMPT 3u   /* Tokens of the prompt. */
#define OPDOCK_STAGE_REPLY 4u    /* Tokens of the reply, of the most that it may have. */

/* `name` is never null, and is valid during the call. */
typedef void (*opdock_progress_fn)(void *user, opdock_stage stage, const char *name, uint64_t done,
                                   uint64_t total);

/* `progress` may be null. It and `user` must stay valid for all the work that the monitor watches,
 * which freeing the monitor does not end. Threads that work under one monitor call it at once. */
opdock_status opdock_monitor_new(opdock_progress_fn progress, void *user, opdock_monitor **out,
                                 opdock_error **error);
void opdock_monitor_free(opdock_monitor *monitor);

/* Makes the watched work in progress, and all that follows until opdock_monitor_resume, fail with
 * OPDOCK_ERROR_CANCELLED. Every handle stays usable. A run that is stopped halfway poisons the state
 * that it writes. Any thread, callback or signal handler may call both at any time. */
void opdock_monitor_cancel(const opdock_monitor *monitor);
void opdock_monitor_resume(const opdock_monitor *monitor);

/* ---- Registries: the plugins and their devices -------------------------------------------------
 * A device's id is "plugin:index", such as "vulkan:1". A plugin's name stands for its device 0. */

typedef struct opdock_registry opdock_registry;

/* Finds and loads plugins. One that does not load is skipped, and described as such.
 *   plugins      texts  libraries, or folders of them, to load first
 *   search       bool   look in OPDOCK_PLUGIN_PATH and the standard folders too; true
 *   built_in     bool   load the plugins inside the library too; true
 *   threads      int    for every plugin that has this option
 *   cache_dir    text   for calibrations and compiled kernels; "" keeps nothing
 *   self_test    bool   compare each device with the CPU before its first use; true
 *   isolate      texts  plugins to run in a child process, where a crash or a hang is an error
 *   probe        bool   try each plugin in a child process first, and skip one that fails; false
 *   helper       text   the child's program: see opdock_serve_if_asked; "opdock", from PATH
 *   deadline     int    seconds for one call into a child, after which it has hung; 120
 *   PLUGIN.NAME  any    a plugin's option, such as "cpu.threads" */
opdock_status opdock_registry_new(const opdock_options *options, opdock_registry **out,
                                  opdock_error **error);
void opdock_registry_free(opdock_registry *registry);

/* Lets a program be its own `helper`: call this first in main, with argv[argc - 1]. In a child that
 * opdock started, it serves the plugin and then exits. Otherwise it returns at once. */
void opdock_serve_if_asked(const char *last_argument);

/* This starts every plugin's driver.
 *   devices  [{id, name, kind, plugin, uuid?, driver, features: [],
 *              heaps: [{size, free, host_ram}],
 *              buffers: {alignment, max_size, host_visible,
 *                        host_import?: {alignment, file_mappings}},
 *              self_test?: {usable, fault?, tiers_off: []}}]
 *   plugins  [{name, version, path, options: [{name, help}]}]
 *   skipped  [{path, reason}]
 *   ops      [{name, meaning, own, inputs: [{name, optional}], attrs: [{name, kind, required}]}] */
opdock_status opdock_registry_describe(const opdock_registry *registry, opdock_info **out,
                                       opdock_error **error);

/* Asks a device about one node. Each input is a type such as "f16[256,16]", or null for an optional
 * one that is left out. A refusal is an answer; a node that is not valid is an error.
 *   supported, reduced_precision, reason? */
opdock_status opdock_registry_supports(const opdock_registry *registry, const char *device,
                                       const char *op, const char *const *inputs, size_t count,
                                       const opdock_options *attrs, opdock_info **out,
                                       opdock_error **error);

/* ---- Graphs: what to compute -------------------------------------------------------------------
 * Shapes are in NumPy's order, and data is dense. Each tensor and node is checked as it is added;
 * a failure leaves the graph as it was. */

/* GGUF's type ids. The rows of a block format are whole blocks, laid out as in GGUF. */
typedef uint32_t opdock_dtype;
#define OPDOCK_F32 0u
#define OPDOCK_F16 1u
#define OPDOCK_BF16 30u
#define OPDOCK_I32 26u
#define OPDOCK_I64 27u
#define OPDOCK_Q4_0 2u
#define OPDOCK_Q4_1 3u
#define OPDOCK_Q5_0 6u
#define OPDOCK_Q5_1 7u
#define OPDOCK_Q8_0 8u
#define OPDOCK_Q2_K 10u
#define OPDOCK_Q3_K 11u
#define OPDOCK_Q4_K 12u
#define OPDOCK_Q5_K 13u
#define OPDOCK_Q6_K 14u
#define OPDOCK_IQ4_NL 20u
#define OPDOCK_IQ4_XS 23u
#define OPDOCK_MXFP4 39u
#define OPDOCK_Q1_0 41u

typedef struct opdock_graph opdock_graph;

/* A tensor in one graph, and in its plans and sessions. It needs no freeing. */
typedef uint64_t opdock_value;
/* No tensor: an optional input that is left out. */
#define OPDOCK_NONE 0u

/* An empty graph, which takes the standard ops and the own ops of this registry's plugins. */
opdock_status opdock_graph_new(const opdock_registry *registry, opdock_graph **out,
                               opdock_error **error);
void opdock_graph_free(opdock_graph *graph);

/* Gives a graph file's constant or state its values: `data` is `size` bytes of zeros. It returns
 * false if it has none, which fails the call. */
typedef bool (*opdock_fill_fn)(void *user, const char *name, opdock_dtype dtype,
                               const uint64_t *shape, size_t rank, void *data, size_t size);

/* The graph of a graph file, or of its text. It can be added to. Where `fill` is null, state starts
 * as zeros, and a constant is an error. */
opdock_status opdock_graph_read(const opdock_registry *registry, const char *path,
                                opdock_fill_fn fill, void *user, opdock_graph **out,
                                opdock_error **error);
opdock_status opdock_graph_parse(const opdock_registry *registry, const char *json,
                                 opdock_fill_fn fill, void *user, opdock_graph **out,
                                 opdock_error **error);

/* Adds a tensor that is given for each run. */
opdock_status opdock_graph_input(opdock_graph *graph, const char *name, opdock_dtype dtype,
                                 const uint64_t *shape, size_t rank, opdock_value *out,
                                 opdock_error **error);

/* Adds a weight, with a copy of the `size` bytes at `data`. */
opdock_status opdock_graph_constant(opdock_graph *graph, const char *name, opdock_dtype dtype,
                                    const uint64_t *shape, size_t rank, const void *data,
                                    size_t size, opdock_value *out, opdock_error **error);

/* Adds a tensor that ops such as set_rows update in place, and that lasts from run to run. It starts
 * as a copy of `data`, or as zeros where that is null and `size` is 0. */
opdock_status opdock_graph_state(opdock_graph *graph, const char *name, opdock_dtype dtype,
                                 const uint64_t *shape, size_t rank, const void *data, size_t size,
                                 opdock_value *out, opdock_error **error);

/* Adds a constant or state of another graph. A workspace holds it once for both. */
opdock_status opdock_graph_share(opdock_graph *graph, const opdock_graph *other, opdock_value value,
                                 opdock_value *out, opdock_error **error);

/* Adds a node of any op, such as "mul_mat" or "vendor.name", and gives its first result. `name` may
 * be null. An optional input that is left out is OPDOCK_NONE, or absent at the end. */
opdock_status opdock_graph_node(opdock_graph *graph, const char *name, const char *op,
                                const opdock_value *inputs, size_t count,
                                const opdock_options *attrs, opdock_value *out,
                                opdock_error **error);

/* Another result of the node that produced `value`. The first has index 0. */
opdock_status opdock_graph_result(const opdock_graph *graph, opdock_value value, size_t index,
                                  opdock_value *out, opdock_error **error);

/* Makes the node that produced `value` run on this device. Planning checks that it can. */
opdock_status opdock_graph_pin(opdock_graph *graph, opdock_value value, const char *device,
                               opdock_error **error);

/* The one tensor with this name. A node's second result is "name.1". */
opdock_status opdock_graph_find(const opdock_graph *graph, const char *name, opdock_value *out,
                                opdock_error **error);

/* One tensor. Its role is "input", "constant", "state" or "result".
 *   name, role, dtype (its name), dtype_code, shape: [], bytes */
opdock_status opdock_graph_describe_value(const opdock_graph *graph, opdock_value value,
                                          opdock_info **out, opdock_error **error);

/* The whole graph, with each tensor as above.
 *   inputs   [tensor]  those that it does not compute, of all three roles
 *   outputs  [tensor]  those that its file names, if it came from one
 *   nodes    [{name, op, device?, inputs: [name?], results: [tensor]}] */
opdock_status opdock_graph_describe(const opdock_graph *graph, opdock_info **out,
                                    opdock_error **error);

/* ---- Workspaces and plans: where to compute it ------------------------------------------------ */

/* Devices, and the memory on them. Its plans share constants, state and working memory, so its
 * sessions take turns; those of different workspaces run at once. */
typedef struct opdock_workspace opdock_workspace;

/*   devices              texts  the ones to use; all
 *   prefer               text   a device that gets whatever it takes and has room for
 *   memory_limit.DEVICE  int    the most bytes to hold there, as in "memory_limit.vulkan:0"
 *   explain              bool   ask and time every device, so that plans show all refusals and
 *                               predicted times; false */
opdock_status opdock_workspace_new(const opdock_registry *registry, const opdock_options *options,
                                   const opdock_monitor *monitor, opdock_workspace **out,
                                   opdock_error **error);
void opdock_workspace_free(opdock_workspace *workspace);

typedef struct opdock_plan opdock_plan;

/* Decides where each node runs, and allocates nothing on any device. It keeps the nodes that reach
 * an output or update state. Null `outputs`, with `count` 0, are those of the graph's file. Later
 * changes to the graph do not reach the plan. */
opdock_status opdock_plan_new(const opdock_workspace *workspace, const opdock_graph *graph,
                              const opdock_value *outputs, size_t count, opdock_plan **out,
                              opdock_error **error);
void opdock_plan_free(opdock_plan *plan);

/* Where each node runs, and why.
 *   text     a table for people
 *   nodes    [{name, op, device, reason, refusals: [{device, reason}], seconds?, reduced_precision,
 *              inserted, lowered_from?, group?, fusion}]
 *   copies   [{tensor, from, to, bytes, shared, seconds?}]
 *   memory   [{device, total, weights, state, working}]
 *   seconds? the predicted time of a run */
opdock_status opdock_plan_describe(const opdock_plan *plan, opdock_info **out,
                                   opdock_error **error);

/* ---- Sessions: computing it ------------------------------------------------------------------- */

typedef struct opdock_session opdock_session;

/* Allocates, loads the weights and compiles. It reports OPDOCK_STAGE_LOAD and _COMPILE. */
opdock_status opdock_plan_compile(const opdock_plan *plan, opdock_session **out,
                                  opdock_error **error);
void opdock_session_free(opdock_session *session);

/* The caller's memory for one tensor: exactly its size, with any alignment. */
typedef struct opdock_input {
    opdock_value value;
    const void *data;
    size_t size;
} opdock_input;
typedef struct opdock_output {
    opdock_value value;
    void *data;
    size_t size;
} opdock_output;

/* Runs once, and waits. It needs every input that the plan reads, and fills any of its outputs,
 * which may be the inputs' memory. Arguments are checked before anything runs. */
opdock_status opdock_session_run(opdock_session *session, const opdock_input *inputs,
                                 size_t input_count, const opdock_output *outputs,
                                 size_t output_count, opdock_error **error);

/* Copy the workspace's values of a state out and in, or give it its first values again. The last
 * two end any poisoning. */
opdock_status opdock_session_read_state(const opdock_session *session, opdock_value state,
                                        void *data, size_t size, opdock_error **error);
opdock_status opdock_session_write_state(const opdock_session *session, opdock_value state,
                                         const void *data, size_t size, opdock_error **error);
opdock_status opdock_session_reset_state(const opdock_session *session, opdock_value state,
                                         opdock_error **error);

/* ---- Language models -------------------------------------------------------------------------- */

/* A model's files and its tokenizer. The weights stay on disk. */
typedef struct opdock_model opdock_model;

/* `name` is a GGUF file, a folder in Hugging Face's layout, "org/name" or "org/name/file.gguf". What
 * the hub's cache lacks is downloaded, as OPDOCK_STAGE_DOWNLOAD. The hub's defaults come from the
 * environment variables that Hugging Face's own clients read.
 *   lora          text  the folder of an adapter in peft's format
 *   offline       bool  use the hub's cache alone
 *   hub_cache     text  that cache's folder
 *   hub_endpoint  text  the hub's address
 *   hub_token     text  for gated and private models; "" sends none */
opdock_status opdock_model_open(const char *name, const opdock_options *options,
                                const opdock_monitor *monitor, opdock_model **out,
                                opdock_error **error);
void opdock_model_free(opdock_model *model);

/*   path, architecture, layers, width, heads, kv_heads, trained_context, has_chat_template */
opdock_status opdock_model_describe(const opdock_model *model, opdock_info **out,
                                    opdock_error **error);

/* A conversation. */
typedef struct opdock_chat opdock_chat;

opdock_status opdock_chat_new(opdock_chat **out, opdock_error **error);
void opdock_chat_free(opdock_chat *chat);

/* Appends a turn. The role is "system", "user", "assistant", or another that the template knows. */
opdock_status opdock_chat_add(opdock_chat *chat, const char *role, const char *content,
                              opdock_error **error);

/* A model on its devices, with a cache of the tokens that it has seen. */
typedef struct opdock_generator opdock_generator;

/* Places and loads the model. It reports OPDOCK_STAGE_LOAD and _COMPILE.
 *   context     int   the most tokens in a prompt and its reply; 4096, or what it was trained on
 *   batch       int   the most tokens in one step; 512
 *   key_type    text  the dtype of the cached keys; "f16"
 *   value_type  text  that of the cached values; "f16"
 * It takes a reply's options too, as their defaults. That is the faster place for `temperature` and
 * `top_k`, since the devices then choose the candidates. */
opdock_status opdock_generator_new(const opdock_workspace *workspace, const opdock_model *model,
                                   const opdock_options *options, opdock_generator **out,
                                   opdock_error **error);
void opdock_generator_free(opdock_generator *generator);

/*   context, batch, vocabulary, cached_tokens, plan: that of one token, as opdock_plan_describe */
opdock_status opdock_generator_describe(opdock_generator *generator, opdock_info **out,
                                        opdock_error **error);

/* What a piece of text belongs to. */
typedef uint32_t opdock_channel;
#define OPDOCK_CHANNEL_ANSWER 0u
#define OPDOCK_CHANNEL_REASONING 1u

/* Takes the next piece of a reply: `len` bytes, never 0, of whole UTF-8 characters, then a NUL. It
 * returns true to go on, or false to end the reply there, which is no error. */
typedef bool (*opdock_text_fn)(void *user, opdock_channel channel, const char *text, size_t len);

/* Continue plain text, or reply to a conversation through the model's chat template. Only what the
 * cache lacks is fed, so give a conversation whole at each turn. `stream` and `reply` may be null.
 * They report OPDOCK_STAGE_PROMPT and _REPLY, and _COMPILE for a step of a new size.
 *   max_tokens   int    512
 *   temperature  float  0, which always takes the likeliest token
 *   top_k        int    draw from this many of the likeliest; 40, and 0 is all
 *   top_p        float  of those, from the fewest whose probabilities reach this; 0.95
 *   seed         int    makes the draws repeatable; random
 * The reply's `stop` is "end token", "length limit", "full context" or, from `stream`, "interrupt".
 *   text, reasoning, stop, prompt_ids: [], generated_ids: [], prefill_tps?, decode_tps? */
opdock_status opdock_generator_complete(opdock_generator *generator, const char *prompt,
                                        const opdock_options *options, opdock_text_fn stream,
                                        void *user, opdock_info **reply, opdock_error **error);
opdock_status opdock_generator_chat(opdock_generator *generator, const opdock_chat *chat,
                                    const opdock_options *options, opdock_text_fn stream,
                                    void *user, opdock_info **reply, opdock_error **error);

#ifdef __cplusplus
}
#endif

#endif /* OPDOCK_H */
