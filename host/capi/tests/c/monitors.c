/* Progress and cancellation of loading, compiling and running, and what callbacks may do. */
#include "support.h"

enum { LEN = 4096, LAYERS = 8 };

/* Adds LAYERS constants of ones to x, with a relu on the other device after each. */
static opdock_graph *new_chain(const opdock_registry *registry, opdock_value *x, opdock_value *y) {
    static float ones[LEN];
    opdock_graph *graph;
    opdock_value c;
    for (int i = 0; i < LEN; i++) ones[i] = 1;
    OK(opdock_graph_new, registry, &graph);
    OK(opdock_graph_input, graph, "x", OPDOCK_F32, SHAPE(LEN), x);
    *y = *x;
    for (int layer = 0; layer < LAYERS; layer++) {
        OK(opdock_graph_constant, graph, "c", OPDOCK_F32, SHAPE(LEN), ones, sizeof ones, &c);
        OK(opdock_graph_node, graph, NULL, "add", VALUES(*y, c), NULL, y);
        OK(opdock_graph_node, graph, NULL, "relu", y, 1, NULL, y);
        OK(opdock_graph_pin, graph, *y, "template");
    }
    return graph;
}

static void each_stage_is_reported_and_can_be_cancelled(const opdock_registry *registry) {
    static float in[LEN], out[LEN];
    Watch watch;
    opdock_value x, y;
    opdock_plan *plan;
    opdock_session *session;
    watch_start(&watch);
    opdock_workspace *workspace = new_workspace(registry, watch.monitor);
    opdock_graph *graph = new_chain(registry, &x, &y);
    OK(opdock_plan_new, workspace, graph, &y, 1, &plan);

    watch_arm(&watch, OPDOCK_STAGE_LOAD, 1);
    FAILS(OPDOCK_ERROR_CANCELLED, "cancelled", opdock_plan_compile, plan, &session);
    CHECK(!session && watch.stages[OPDOCK_STAGE_LOAD].reports == 1);
    CHECK(watch.stages[OPDOCK_STAGE_LOAD].total == LAYERS * sizeof in);
    FAILS(OPDOCK_ERROR_CANCELLED, "cancelled", opdock_plan_compile, plan, &session);

    watch_arm(&watch, OPDOCK_STAGE_COMPILE, 2);
    FAILS(OPDOCK_ERROR_CANCELLED, "cancelled", opdock_plan_compile, plan, &session);
    CHECK(watch_saw_all_of(&watch, OPDOCK_STAGE_LOAD) &&
          watch.stages[OPDOCK_STAGE_COMPILE].done == 2);

    watch_resume(&watch);
    OK(opdock_plan_compile, plan, &session);
    CHECK(watch_saw_all_of(&watch, OPDOCK_STAGE_COMPILE) &&
          !watch.stages[OPDOCK_STAGE_LOAD].reports);

    pthread_t thread;
    opdock_status status = OPDOCK_OK;
    CHECK(pthread_create(&thread, NULL, cancel_soon, watch.monitor) == 0);
    while (!status) status = opdock_session_run(session, INPUTS(MEMORY(x, in)), NULL, 0, NULL);
    CHECK(pthread_join(thread, NULL) == 0 && status == OPDOCK_ERROR_CANCELLED);
    watch_resume(&watch);
    opdock_monitor_free(watch.monitor);
    OK(opdock_session_run, session, INPUTS(MEMORY(x, in)), OUTPUTS(MEMORY(y, out)));
    CHECK(out[0] == LAYERS && out[LEN - 1] == LAYERS);
    opdock_session_free(session), opdock_plan_free(plan);
    opdock_graph_free(graph), opdock_workspace_free(workspace);
}

static void meddle(void *user, opdock_stage stage, const char *name, uint64_t done,
                   uint64_t total) {
    opdock_plan **plan = user;
    opdock_session *session;
    (void)stage, (void)name, (void)done, (void)total;
    if (!*plan) return;
    FAILS(OPDOCK_ERROR_BUSY, "callback", opdock_plan_compile, *plan, &session);
    opdock_plan_free(*plan);
    *plan = NULL;
}

static void a_callback_can_neither_deadlock_nor_free_too_soon(const opdock_registry *registry) {
    opdock_monitor *monitor;
    opdock_plan *plan;
    opdock_session *session;
    opdock_value x, y;
    OK(opdock_monitor_new, meddle, &plan, &monitor);
    opdock_workspace *workspace = new_workspace(registry, monitor);
    opdock_graph *graph = new_chain(registry, &x, &y);
    OK(opdock_plan_new, workspace, graph, &y, 1, &plan);
    opdock_monitor_free(monitor), opdock_graph_free(graph), opdock_workspace_free(workspace);
    OK(opdock_plan_compile, plan, &session);
    CHECK(!plan);
    opdock_session_free(session);
}

void test_monitors(void) {
    opdock_registry *registry = new_registry();
    each_stage_is_reported_and_can_be_cancelled(registry);
    a_callback_can_neither_deadlock_nor_free_too_soon(registry);
    opdock_registry_free(registry);
}
