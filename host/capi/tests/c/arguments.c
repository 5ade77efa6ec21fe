/* Null pointers, handles of other types, and options that are wrong. */
#include "support.h"

/* Each function, with `bad` for its first handle. */
static void no_function_takes(void *bad, const char *why) {
    opdock_value value;
    opdock_info *info;
    opdock_graph *graph;
    opdock_workspace *workspace;
    opdock_plan *plan;
    opdock_session *session;
    opdock_generator *generator;
    INVALID(why, opdock_options_set_bool, bad, "a", true);
    INVALID(why, opdock_options_set_int, bad, "a", 1);
    INVALID(why, opdock_options_set_float, bad, "a", 1);
    INVALID(why, opdock_options_set_text, bad, "a", "b");
    INVALID(why, opdock_options_set_ints, bad, "a", NULL, 0);
    INVALID(why, opdock_options_add_text, bad, "a", "b");
    INVALID(why, opdock_registry_describe, bad, &info);
    INVALID(why, opdock_registry_supports, bad, "cpu", "relu", NULL, 0, NULL, &info);
    INVALID(why, opdock_graph_new, bad, &graph);
    INVALID(why, opdock_graph_read, bad, "a", NULL, NULL, &graph);
    INVALID(why, opdock_graph_parse, bad, "{}", NULL, NULL, &graph);
    INVALID(why, opdock_graph_input, bad, "a", OPDOCK_F32, NULL, 0, &value);
    INVALID(why, opdock_graph_constant, bad, "a", OPDOCK_F32, NULL, 0, "abc", 4, &value);
    INVALID(why, opdock_graph_state, bad, "a", OPDOCK_F32, NULL, 0, NULL, 0, &value);
    INVALID(why, opdock_graph_share, bad, bad, 1, &value);
    INVALID(why, opdock_graph_node, bad, NULL, "relu", NULL, 0, NULL, &value);
    INVALID(why, opdock_graph_result, bad, 1, 0, &value);
    INVALID(why, opdock_graph_pin, bad, 1, "cpu");
    INVALID(why, opdock_graph_find, bad, "a", &value);
    INVALID(why, opdock_graph_describe_value, bad, 1, &info);
    INVALID(why, opdock_graph_describe, bad, &info);
    INVALID(why, opdock_workspace_new, bad, NULL, NULL, &workspace);
    INVALID(why, opdock_plan_new, bad, bad, NULL, 0, &plan);
    INVALID(why, opdock_plan_describe, bad, &info);
    INVALID(why, opdock_plan_compile, bad, &session);
    INVALID(why, opdock_session_run, bad, NULL, 0, NULL, 0);
    INVALID(why, opdock_session_read_state, bad, 1, NULL, 0);
    INVALID(why, opdock_session_write_state, bad, 1, NULL, 0);
    INVALID(why, opdock_session_reset_state, bad, 1);
    INVALID(why, opdock_model_describe, bad, &info);
    INVALID(why, opdock_chat_add, bad, "user", "a");
    INVALID(why, opdock_generator_new, bad, bad, NULL, &generator);
    INVALID(why, opdock_generator_describe, bad, &info);
    INVALID(why, opdock_generator_complete, bad, "a", NULL, NULL, NULL, &info);
    INVALID(why, opdock_generator_chat, bad, bad, NULL, NULL, NULL, NULL);
    CHECK(value == OPDOCK_NONE && !info && !graph && !workspace && !plan && !session && !generator);

    CHECK(!opdock_info_get(bad, "a") && !opdock_info_at(bad, 0) && !opdock_info_len(bad, NULL));
    CHECK(!opdock_info_text(bad, NULL) && !opdock_info_json(bad) && !opdock_info_bool(bad, NULL));
    CHECK(opdock_info_int(bad, "a") == -1 && isnan(opdock_info_float(bad, "a")));
    opdock_error_free(bad), opdock_options_free(bad), opdock_info_free(bad);
    opdock_registry_free(bad), opdock_graph_free(bad), opdock_workspace_free(bad);
    opdock_plan_free(bad), opdock_session_free(bad), opdock_model_free(bad);
    opdock_chat_free(bad), opdock_generator_free(bad);
}

static void options_are_checked(void) {
    opdock_options *options;
    opdock_registry *registry;
    OK(opdock_options_new, &options);
    INVALID("`name` is null", opdock_options_set_int, options, NULL, 1);
    INVALID("`name` is not UTF-8", opdock_options_set_int, options, "\xff", 1);
    INVALID("`value` is null", opdock_options_set_text, options, "a", NULL);
    INVALID("`values` is null", opdock_options_set_ints, options, "a", NULL, 2);
    INVALID("cannot have", opdock_options_set_ints, options, "a", (int64_t[]){1}, SIZE_MAX);

    OK(opdock_options_set_text, options, "threads", "two");
    INVALID("\"threads\" is \"two\", but must be an integer", opdock_registry_new, options,
            &registry);
    OK(opdock_options_set_int, options, "threads", 0);
    INVALID("1 or more", opdock_registry_new, options, &registry);
    INVALID("must be text", opdock_options_add_text, options, "threads", "a");
    OK(opdock_options_set_int, options, "threads", 1);
    OK(opdock_options_add_text, options, "cache_dir", "a");
    OK(opdock_options_add_text, options, "cache_dir", "b");
    INVALID("\"a\" and \"b\", but must be one text", opdock_registry_new, options, &registry);
    OK(opdock_options_set_text, options, "cache_dir", "");
    OK(opdock_options_set_bool, options, "serach", false);
    INVALID("\"serach\"; this call takes plugins, search", opdock_registry_new, options, &registry);
    opdock_options_free(options);
}

void test_arguments(void) {
    opdock_monitor *monitor;
    opdock_model *model;
    opdock_registry *registry;
    CHECK(strchr(opdock_version(), '.'));
    CHECK(opdock_error_code(NULL) == OPDOCK_OK && *opdock_error_message(NULL) == 0);
    CHECK(opdock_options_new(NULL, NULL) == OPDOCK_ERROR_INVALID_ARGUMENT);
    INVALID("`out` is null", opdock_registry_new, NULL, NULL);
    INVALID("`out` is null", opdock_monitor_new, NULL, NULL, NULL);
    INVALID("`out` is null", opdock_chat_new, NULL);
    INVALID("`name` is null", opdock_model_open, NULL, NULL, NULL, &model);
    opdock_monitor_cancel(NULL), opdock_monitor_resume(NULL), opdock_monitor_free(NULL);

    no_function_takes(NULL, "is null");
    OK(opdock_monitor_new, NULL, NULL, &monitor);
    no_function_takes(monitor, "is not an opdock_");
    INVALID("`options` is not an opdock_options", opdock_registry_new, (void *)monitor, &registry);
    opdock_monitor_free(monitor);
    options_are_checked();
}
