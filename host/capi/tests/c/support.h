/* What the C API's tests share. A failed check names its line, and ends the program. */
#ifndef SUPPORT_H
#define SUPPORT_H

#define _POSIX_C_SOURCE 200809L

#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include <opdock.h>

#define CHECK(condition) check((condition) != 0, #condition, "", __FILE__, __LINE__)

/* Each takes a call without its last argument, the error. */
#define OK(function, ...) FAILS(OPDOCK_OK, "", function, __VA_ARGS__)
#define INVALID(words, ...) FAILS(OPDOCK_ERROR_INVALID_ARGUMENT, words, __VA_ARGS__)
#define FAILS(code, words, function, ...)                                    \
    do {                                                                     \
        opdock_error *error_ = NULL;                                         \
        opdock_status status_ = function(__VA_ARGS__, &error_);              \
        expect(status_, error_, code, words, #function, __FILE__, __LINE__); \
    } while (0)

/* An array and its length, as two arguments. */
#define LIST(type, ...) (type[]){__VA_ARGS__}, sizeof((type[]){__VA_ARGS__}) / sizeof(type)
#define SHAPE(...) LIST(uint64_t, __VA_ARGS__)
#define VALUES(...) LIST(opdock_value, __VA_ARGS__)
#define INPUTS(...) LIST(opdock_input, __VA_ARGS__)
#define OUTPUTS(...) LIST(opdock_output, __VA_ARGS__)
#define MEMORY(value, array) {value, array, sizeof(array)}

/* From the command line. */
extern const char *plugin_folder; /* Holds the C template's library, and a file that is none. */
extern const char *example_file;  /* The template's graph file. */
extern const char *empty_folder;
extern const char *model_name;

void check(bool holds, const char *what, const char *detail, const char *file, int line);
void expect(opdock_status status, opdock_error *error, opdock_status code, const char *words,
            const char *what, const char *file, int line);

/* Whether the info has this text under this key. */
bool says(const opdock_info *info, const char *key, const char *text);
/* The item of the list `list` that says `text` under `key`, or null. */
const opdock_info *item(const opdock_info *info, const char *list, const char *key,
                        const char *text);

/* The built-in plugins and the template. */
opdock_registry *new_registry(void);
/* On cpu:0 and template:0. */
opdock_workspace *new_workspace(const opdock_registry *registry, const opdock_monitor *monitor);
opdock_session *new_session(const opdock_workspace *workspace, const opdock_graph *graph,
                            const opdock_value *outputs, size_t count);

/* Records a monitor's reports, and cancels it from another thread at a chosen one. */
typedef struct {
    opdock_monitor *monitor;
    struct {
        uint64_t reports, done, total;
    } stages[OPDOCK_STAGE_REPLY + 1];
    bool is_armed;
    opdock_stage stage;
    uint64_t done;
} Watch;

/* A thread that cancels this monitor after 20 ms, whatever is in progress then. */
void *cancel_soon(void *monitor);

void watch_start(Watch *watch);
/* Resumes, and cancels at the first report of this stage that has come as far as `done`. */
void watch_arm(Watch *watch, opdock_stage stage, uint64_t done);
/* Resumes, and forgets the reports so far. */
void watch_resume(Watch *watch);
bool watch_saw_all_of(const Watch *watch, opdock_stage stage);

void test_arguments(void);
void test_registry(void);
void test_graphs(void);
void test_sessions(void);
void test_monitors(void);
void test_models(void);
/* Serves the model in this folder from a hub on the loopback interface. */
void test_downloads(const char *folder);

#endif
