/* Runs the C API's tests. .ci/capi builds this under AddressSanitizer, which finds the leaks. */
#include "support.h"

const char *plugin_folder, *example_file, *empty_folder, *model_name;

int main(int argc, char **argv) {
    opdock_serve_if_asked(argv[argc - 1]);
    CHECK(argc == 5);
    plugin_folder = argv[1], example_file = argv[2], empty_folder = argv[3], model_name = argv[4];
    test_arguments();
    test_registry();
    test_graphs();
    test_sessions();
    test_monitors();
    test_models();
    puts("the C API's tests passed");
    return 0;
}

void check(bool holds, const char *what, const char *detail, const char *file, int line) {
    if (holds) return;
    fprintf(stderr, "%s:%d: %s failed %s\n", file, line, what, detail);
    _Exit(1);
}

void expect(opdock_status status, opdock_error *error, opdock_status code, const char *words,
            const char *what, const char *file, int line) {
    char detail[1024];
    const char *message = opdock_error_message(error);
    snprintf(detail, sizeof detail, "with %u, \"%s\", not %u, \"%s\"", status, message, code,
             words);
    bool agrees = opdock_error_code(error) == status && (error != NULL) == (status != OPDOCK_OK);
    check(agrees && status == code && strstr(message, words), what, detail, file, line);
    opdock_error_free(error);
}

bool says(const opdock_info *info, const char *key, const char *text) {
    const char *found = opdock_info_text(info, key);
    return found && strcmp(found, text) == 0;
}

const opdock_info *item(const opdock_info *info, const char *list, const char *key,
                        const char *text) {
    for (size_t i = 0; i < opdock_info_len(info, list); i++) {
        const opdock_info *found = opdock_info_at(opdock_info_get(info, list), i);
        if (says(found, key, text)) return found;
    }
    return NULL;
}

opdock_registry *new_registry(void) {
    opdock_options *options;
    opdock_registry *registry;
    OK(opdock_options_new, &options);
    OK(opdock_options_set_bool, options, "search", false);
    OK(opdock_options_add_text, options, "plugins", plugin_folder);
    OK(opdock_registry_new, options, &registry);
    opdock_options_free(options);
    return registry;
}

opdock_workspace *new_workspace(const opdock_registry *registry, const opdock_monitor *monitor) {
    opdock_options *options;
    opdock_workspace *workspace;
    OK(opdock_options_new, &options);
    OK(opdock_options_add_text, options, "devices", "cpu");
    OK(opdock_options_add_text, options, "devices", "template:0");
    OK(opdock_workspace_new, registry, options, monitor, &workspace);
    opdock_options_free(options);
    return workspace;
}

opdock_session *new_session(const opdock_workspace *workspace, const opdock_graph *graph,
                            const opdock_value *outputs, size_t count) {
    opdock_plan *plan;
    opdock_session *session;
    OK(opdock_plan_new, workspace, graph, outputs, count, &plan);
    OK(opdock_plan_compile, plan, &session);
    opdock_plan_free(plan);
    return session;
}

static void *cancel(void *monitor) {
    opdock_monitor_cancel(monitor);
    return NULL;
}

void *cancel_soon(void *monitor) {
    nanosleep(&(struct timespec){.tv_nsec = 20000000}, NULL);
    return cancel(monitor);
}

static void record(void *user, opdock_stage stage, const char *name, uint64_t done,
                   uint64_t total) {
    Watch *watch = user;
    CHECK(stage <= OPDOCK_STAGE_REPLY && done <= total);
    CHECK((*name != 0) == (stage == OPDOCK_STAGE_DOWNLOAD));
    watch->stages[stage].reports++;
    watch->stages[stage].done = done;
    watch->stages[stage].total = total;
    if (watch->is_armed && stage == watch->stage && done >= watch->done) {
        pthread_t thread;
        CHECK(pthread_create(&thread, NULL, cancel, watch->monitor) == 0);
        CHECK(pthread_join(thread, NULL) == 0);
        watch->is_armed = false;
    }
}

void watch_start(Watch *watch) {
    memset(watch, 0, sizeof *watch);
    OK(opdock_monitor_new, record, watch, &watch->monitor);
}

void watch_resume(Watch *watch) {
    opdock_monitor_resume(watch->monitor);
    memset(watch->stages, 0, sizeof watch->stages);
}

void watch_arm(Watch *watch, opdock_stage stage, uint64_t done) {
    watch_resume(watch);
    watch->is_armed = true, watch->stage = stage, watch->done = done;
}

bool watch_saw_all_of(const Watch *watch, opdock_stage stage) {
    return watch->stages[stage].total > 0 &&
           watch->stages[stage].done == watch->stages[stage].total;
}
