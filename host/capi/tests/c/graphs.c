/* Building graphs, reading graph files, and planning them. */
#include "support.h"

static void each_kind_of_attribute_reaches_its_op(const opdock_registry *registry,
                                                  const opdock_workspace *workspace) {
    opdock_graph *graph;
    opdock_options *axes, *scale, *cast, *attention;
    opdock_value x, turned, scaled, ints, q, attended, lse, found;
    opdock_info *info;
    OK(opdock_graph_new, registry, &graph);
    OK(opdock_options_new, &axes);
    OK(opdock_options_set_ints, axes, "axes", LIST(int64_t, 1, 0));
    OK(opdock_options_new, &scale);
    OK(opdock_options_set_float, scale, "scale", 2.5);
    OK(opdock_options_set_int, scale, "bias", 1);
    OK(opdock_options_new, &cast);
    OK(opdock_options_set_text, cast, "dtype", "i32");
    OK(opdock_options_new, &attention);
    OK(opdock_options_set_float, attention, "scale", 1);
    OK(opdock_options_set_bool, attention, "lse", true);

    OK(opdock_graph_input, graph, "x", OPDOCK_F32, SHAPE(2, 3), &x);
    OK(opdock_graph_node, graph, NULL, "permute", &x, 1, axes, &turned);
    scaled = turned;
    OK(opdock_graph_node, graph, NULL, "scale", &scaled, 1, scale, &scaled);
    OK(opdock_graph_node, graph, "ints", "cast", &scaled, 1, cast, &ints);
    OK(opdock_graph_input, graph, "q", OPDOCK_F32, SHAPE(1, 1, 2), &q);
    OK(opdock_graph_node, graph, "a", "flash_attn", VALUES(q, q, q, OPDOCK_NONE), attention,
       &attended);
    OK(opdock_graph_result, graph, attended, 1, &lse);
    INVALID("no result 2", opdock_graph_result, graph, attended, 2, &found);
    OK(opdock_graph_find, graph, "a.1", &found);
    CHECK(found == lse);

    OK(opdock_graph_describe_value, graph, ints, &info);
    CHECK(says(info, "dtype", "i32") && opdock_info_int(info, "dtype_code") == OPDOCK_I32);
    CHECK(!strcmp(opdock_info_json(opdock_info_get(info, "shape")), "[3,2]"));
    CHECK(opdock_info_int(info, "bytes") == 24 && says(info, "role", "result"));
    opdock_info_free(info);

    float xs[] = {0, 1, 2, 3, 4, 5}, qs[] = {1, 2}, score[1];
    int32_t got[6], wanted[] = {1, 8, 3, 11, 6, 13};
    opdock_session *session = new_session(workspace, graph, VALUES(ints, lse));
    OK(opdock_session_run, session, INPUTS(MEMORY(q, qs), MEMORY(x, xs)),
       OUTPUTS(MEMORY(lse, score), MEMORY(ints, got)));
    CHECK(!memcmp(got, wanted, sizeof got) && fabsf(score[0] - 5) < 1e-4f);
    opdock_session_free(session);
    opdock_options_free(axes), opdock_options_free(scale);
    opdock_options_free(cast), opdock_options_free(attention);
    opdock_graph_free(graph);
}

static void a_wrong_tensor_or_node_changes_nothing(const opdock_registry *registry) {
    opdock_graph *graph, *other;
    opdock_options *attrs;
    opdock_value x, wide, foreign, out;
    opdock_info *info;
    float data[4] = {0};
    OK(opdock_graph_new, registry, &graph);
    OK(opdock_graph_new, registry, &other);
    OK(opdock_graph_input, graph, "x", OPDOCK_F32, SHAPE(4), &x);
    OK(opdock_graph_input, graph, "x", OPDOCK_F32, SHAPE(5), &wide);
    OK(opdock_graph_input, other, "x", OPDOCK_F32, SHAPE(4), &foreign);
    OK(opdock_options_new, &attrs);
    OK(opdock_options_set_float, attrs, "b", 1);

    INVALID("no dtype with the code 999", opdock_graph_input, graph, "a", 999, SHAPE(4), &out);
    INVALID("`shape` is null", opdock_graph_input, graph, "a", OPDOCK_F32, NULL, 1, &out);
    INVALID("the limit is 8", opdock_graph_input, graph, "a", OPDOCK_F32, &x, SIZE_MAX, &out);
    INVALID("too large", opdock_graph_input, graph, "a", OPDOCK_F32, SHAPE(UINT64_MAX, 2), &out);
    INVALID("too large", opdock_graph_constant, graph, "a", OPDOCK_F32, SHAPE(1ull << 62, 4), data,
            0, &out);
    INVALID("whole blocks", opdock_graph_input, graph, "a", OPDOCK_Q8_0, SHAPE(33), &out);
    INVALID("`out` is null", opdock_graph_input, graph, "a", OPDOCK_F32, SHAPE(4), NULL);
    INVALID("20 bytes, but the size is 16", opdock_graph_constant, graph, "a", OPDOCK_F32, SHAPE(5),
            data, sizeof data, &out);
    INVALID("`data` is null", opdock_graph_constant, graph, "a", OPDOCK_F32, SHAPE(4), NULL, 16,
            &out);
    INVALID("the size is 0", opdock_graph_state, graph, "a", OPDOCK_F32, SHAPE(4), data, 0, &out);
    INVALID("did you mean `silu`", opdock_graph_node, graph, "a", "siluu", &x, 1, NULL, &out);
    INVALID("add \"sum\"", opdock_graph_node, graph, "sum", "add", VALUES(x, wide), NULL, &out);
    INVALID("one shape", opdock_graph_node, graph, NULL, "template.axpy", VALUES(x, wide), NULL,
            &out);
    INVALID("unknown attribute \"b\"", opdock_graph_node, graph, NULL, "template.axpy",
            VALUES(x, x), attrs, &out);
    INVALID("another graph", opdock_graph_node, graph, "a", "relu", &foreign, 1, NULL, &out);
    INVALID("another graph", opdock_graph_node, graph, "a", "relu", VALUES(wide + 1), NULL, &out);
    INVALID("another graph", opdock_graph_node, graph, "a", "relu", VALUES(x - 1), NULL, &out);
    INVALID("OPDOCK_NONE", opdock_graph_pin, graph, OPDOCK_NONE, "cpu");
    INVALID("not the result of a node", opdock_graph_pin, graph, x, "cpu");
    INVALID("cannot be shared", opdock_graph_share, graph, other, foreign, &out);
    INVALID("2 tensors are named \"x\"", opdock_graph_find, graph, "x", &out);
    INVALID("no tensor is named \"a\"", opdock_graph_find, graph, "a", &out);

    OK(opdock_graph_node, graph, NULL, "relu", &x, 1, NULL, &out);
    OK(opdock_graph_describe, graph, &info);
    CHECK(opdock_info_len(info, "inputs") == 2 && opdock_info_len(info, "nodes") == 1);
    CHECK(says(item(info, "nodes", "op", "relu"), "name", "relu_0"));
    opdock_info_free(info);
    opdock_options_free(attrs), opdock_graph_free(graph), opdock_graph_free(other);
}

/* Gives `w` rows that pick one value of x each, with alternating signs. */
static bool fill(void *user, const char *name, opdock_dtype dtype, const uint64_t *shape,
                 size_t rank, void *data, size_t size) {
    CHECK(!strcmp(name, "w") && dtype == OPDOCK_F32 && rank == 2 &&
          size == shape[0] * shape[1] * 4);
    for (uint64_t row = 0; row < shape[0]; row++)
        ((float *)data)[row * shape[1] + row] = row % 2 ? -1 : 1;
    return *(bool *)user;
}

static void a_graph_file_runs_on_two_plugins(const opdock_registry *registry,
                                             const opdock_workspace *workspace) {
    opdock_graph *graph;
    opdock_value x, y;
    opdock_info *info;
    bool yes = true, no = false;
    FAILS(OPDOCK_ERROR_FILE, "lost.json: ", opdock_graph_read, registry, "lost.json", NULL, NULL,
          &graph);
    INVALID("`fill` is null", opdock_graph_read, registry, example_file, NULL, NULL, &graph);
    INVALID("returned false", opdock_graph_read, registry, example_file, fill, &no, &graph);
    INVALID("line 1", opdock_graph_parse, registry, "{", NULL, NULL, &graph);

    OK(opdock_graph_read, registry, example_file, fill, &yes, &graph);
    OK(opdock_graph_describe, graph, &info);
    CHECK(says(item(info, "inputs", "name", "w"), "role", "constant"));
    CHECK(item(info, "outputs", "name", "p") &&
          says(item(info, "nodes", "name", "r"), "device", "template:0"));
    opdock_info_free(info);
    OK(opdock_graph_find, graph, "x", &x);
    OK(opdock_graph_find, graph, "y", &y);
    opdock_session *session = new_session(workspace, graph, NULL, 0);
    float xs[4][32] = {[3] = {2, 3}}, ys[4][16];
    OK(opdock_session_run, session, INPUTS(MEMORY(x, xs)), OUTPUTS(MEMORY(y, ys)));
    CHECK(ys[3][0] == 0.5f * 2 + 2 && ys[3][1] == -3 && ys[0][0] == 0);
    opdock_session_free(session);
    opdock_graph_free(graph);

    OK(opdock_graph_parse, registry,
       "{\"version\": 1, \"inputs\": {\"s\": {\"dtype\": \"f32\", \"shape\": [2], \"state\": true}},"
       " \"nodes\": [{\"name\": \"y\", \"op\": \"exp\", \"inputs\": [\"s\"]}], \"outputs\": [\"y\"]}",
       NULL, NULL, &graph);
    OK(opdock_graph_find, graph, "y", &y);
    session = new_session(workspace, graph, NULL, 0);
    float ones[2];
    OK(opdock_session_run, session, NULL, 0, OUTPUTS(MEMORY(y, ones)));
    CHECK(ones[0] == 1 && ones[1] == 1);
    opdock_session_free(session);
    opdock_graph_free(graph);
}

/* Plans in a workspace of its own, and gives the plan's description. */
static opdock_status plan_with(const opdock_registry *registry, const opdock_options *options,
                               const opdock_graph *graph, opdock_value output, opdock_info **info,
                               opdock_error **error) {
    opdock_workspace *workspace;
    opdock_plan *plan = NULL;
    opdock_status status = opdock_workspace_new(registry, options, NULL, &workspace, error);
    if (!status) status = opdock_plan_new(workspace, graph, &output, 1, &plan, error);
    if (!status) status = opdock_plan_describe(plan, info, error);
    opdock_workspace_free(workspace), opdock_plan_free(plan);
    return status;
}

static void the_policy_decides_and_the_plan_explains(const opdock_registry *registry) {
    opdock_graph *graph;
    opdock_options *policy;
    opdock_value x, r, e;
    opdock_info *info;
    OK(opdock_graph_new, registry, &graph);
    OK(opdock_graph_input, graph, "x", OPDOCK_F32, SHAPE(1024), &x);
    OK(opdock_graph_node, graph, "r", "relu", &x, 1, NULL, &r);
    OK(opdock_graph_node, graph, "e", "exp", &r, 1, NULL, &e);
    OK(opdock_options_new, &policy);
    OK(opdock_options_set_text, policy, "devices", "template");
    FAILS(OPDOCK_ERROR_UNSUPPORTED, "no kernel for exp", plan_with, registry, policy, graph, e,
          &info);
    OK(opdock_options_add_text, policy, "devices", "cpu");
    OK(opdock_options_set_text, policy, "prefer", "npu");
    INVALID("unknown device \"npu\"", plan_with, registry, policy, graph, e, &info);

    OK(opdock_options_set_text, policy, "prefer", "template");
    OK(opdock_options_set_bool, policy, "explain", true);
    OK(plan_with, registry, policy, graph, e, &info);
    const opdock_info *exp = item(info, "nodes", "name", "e");
    CHECK(says(item(info, "nodes", "name", "r"), "device", "template:0") &&
          says(exp, "device", "cpu:0"));
    CHECK(says(item(exp, "refusals", "device", "template:0"), "reason", "no kernel for exp"));
    CHECK(opdock_info_int(item(info, "copies", "to", "cpu:0"), "bytes") == 4096);
    CHECK(opdock_info_int(item(info, "memory", "device", "template:0"), "total") >= 8192);
    CHECK(opdock_info_float(info, "seconds") > 0 &&
          strstr(opdock_info_text(info, "text"), "copy r"));
    opdock_info_free(info);

    OK(opdock_options_set_int, policy, "memory_limit.template:0", 100);
    OK(plan_with, registry, policy, graph, e, &info);
    CHECK(says(item(info, "nodes", "name", "r"), "device", "cpu:0"));
    opdock_info_free(info);
    OK(opdock_graph_pin, graph, r, "template");
    FAILS(OPDOCK_ERROR_OUT_OF_MEMORY, "template:0", plan_with, registry, policy, graph, e, &info);
    OK(opdock_options_set_int, policy, "memory_limit.template:0", -1);
    INVALID("0 or more", plan_with, registry, policy, graph, e, &info);
    opdock_options_free(policy), opdock_graph_free(graph);
}

void test_graphs(void) {
    opdock_registry *registry = new_registry();
    opdock_workspace *workspace = new_workspace(registry, NULL);
    each_kind_of_attribute_reaches_its_op(registry, workspace);
    a_wrong_tensor_or_node_changes_nothing(registry);
    a_graph_file_runs_on_two_plugins(registry, workspace);
    the_policy_decides_and_the_plan_explains(registry);
    opdock_workspace_free(workspace), opdock_registry_free(registry);
}
