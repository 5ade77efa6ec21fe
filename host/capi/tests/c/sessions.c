/* Runs, state, and sessions in several threads. */
#include "support.h"

static void a_session_outlives_all_else_and_checks_its_memory(void) {
    opdock_registry *registry = new_registry();
    opdock_workspace *workspace = new_workspace(registry, NULL);
    opdock_graph *graph, *other;
    opdock_options *attrs;
    opdock_value x, c, y, foreign;
    float ones[] = {1, 1, 1}, data[] = {1, 2, 3}, out[3], small[2];
    OK(opdock_graph_new, registry, &graph);
    OK(opdock_graph_new, registry, &other);
    OK(opdock_options_new, &attrs);
    OK(opdock_options_set_int, attrs, "a", 2);
    OK(opdock_graph_input, other, "x", OPDOCK_F32, SHAPE(3), &foreign);
    OK(opdock_graph_input, graph, "x", OPDOCK_F32, SHAPE(3), &x);
    OK(opdock_graph_constant, graph, "c", OPDOCK_F32, SHAPE(3), ones, sizeof ones, &c);
    ones[0] = 100; /* The graph has a copy. */
    OK(opdock_graph_node, graph, "y", "template.axpy", VALUES(x, c), attrs, &y);
    opdock_session *session = new_session(workspace, graph, &y, 1);
    opdock_registry_free(registry), opdock_workspace_free(workspace);
    opdock_graph_free(graph), opdock_graph_free(other), opdock_options_free(attrs);

    INVALID("\"x\" has not been given", opdock_session_run, session, NULL, 0,
            OUTPUTS(MEMORY(y, out)));
    INVALID("\"x\" is f32[3]", opdock_session_run, session, INPUTS(MEMORY(x, small)), NULL, 0);
    INVALID("\"y\" is f32[3]", opdock_session_run, session, INPUTS(MEMORY(x, data)),
            OUTPUTS(MEMORY(y, small)));
    INVALID("`data` is null", opdock_session_run, session, INPUTS({x, NULL, 12}), NULL, 0);
    INVALID("`data` is null", opdock_session_run, session, INPUTS(MEMORY(x, data)),
            OUTPUTS({y, NULL, 12}));
    INVALID("`inputs` is null", opdock_session_run, session, NULL, 1, NULL, 0);
    INVALID("another graph", opdock_session_run, session, INPUTS(MEMORY(foreign, data)), NULL, 0);
    INVALID("not an input", opdock_session_run, session, INPUTS(MEMORY(c, data)), NULL, 0);
    INVALID("not an output", opdock_session_run, session, INPUTS(MEMORY(x, data)),
            OUTPUTS(MEMORY(x, out)));
    INVALID("not state", opdock_session_reset_state, session, x);

    for (int run = 0; run < 2; run++)
        OK(opdock_session_run, session, INPUTS(MEMORY(x, data)), OUTPUTS(MEMORY(y, data)));
    CHECK(data[0] == 7 && data[1] == 11 && data[2] == 15);

    char odd[1 + sizeof data];
    memcpy(odd + 1, data, sizeof data);
    OK(opdock_session_run, session, INPUTS({x, odd + 1, 12}), OUTPUTS({y, odd + 1, 12}));
    memcpy(out, odd + 1, sizeof out);
    CHECK(out[2] == 31);
    opdock_session_free(session);
}

static void state_lasts_is_shared_and_is_poisoned_by_a_failure(const opdock_registry *registry) {
    opdock_workspace *workspace = new_workspace(registry, NULL);
    opdock_graph *writes, *reads;
    opdock_value cache, row, id, updated, shared, again, sum;
    float initial[] = {1, 2, 3}, ten[] = {10}, now[3], total[1];
    int32_t good[] = {1}, bad[] = {3};
    OK(opdock_graph_new, registry, &writes);
    OK(opdock_graph_state, writes, "cache", OPDOCK_F32, SHAPE(3, 1), initial, sizeof initial,
       &cache);
    OK(opdock_graph_input, writes, "row", OPDOCK_F32, SHAPE(1, 1), &row);
    OK(opdock_graph_input, writes, "id", OPDOCK_I32, SHAPE(1), &id);
    OK(opdock_graph_node, writes, "store", "set_rows", VALUES(cache, row, id), NULL, &updated);
    OK(opdock_graph_new, registry, &reads);
    OK(opdock_graph_share, reads, writes, cache, &shared);
    OK(opdock_graph_share, reads, reads, shared, &again);
    CHECK(again == shared);
    OK(opdock_graph_node, reads, NULL, "sum", &shared, 1, NULL, &sum);
    opdock_session *writer = new_session(workspace, writes, NULL, 0);
    opdock_session *reader = new_session(workspace, reads, &sum, 1);

    INVALID("not an output", opdock_session_run, writer, INPUTS(MEMORY(row, ten), MEMORY(id, good)),
            OUTPUTS(MEMORY(updated, now)));
    OK(opdock_session_read_state, writer, cache, now, sizeof now);
    CHECK(!memcmp(now, initial, sizeof now));
    OK(opdock_session_run, writer, INPUTS(MEMORY(row, ten), MEMORY(id, good)), NULL, 0);
    OK(opdock_session_run, reader, NULL, 0, OUTPUTS(MEMORY(sum, total)));
    CHECK(total[0] == 14);

    INVALID("store", opdock_session_run, writer, INPUTS(MEMORY(row, ten), MEMORY(id, bad)), NULL,
            0);
    FAILS(OPDOCK_ERROR_POISONED, "cache", opdock_session_run, reader, NULL, 0, NULL, 0);
    OK(opdock_session_reset_state, reader, shared);
    OK(opdock_session_run, reader, NULL, 0, OUTPUTS(MEMORY(sum, total)));
    CHECK(total[0] == 6);

    now[0] = 0.5f;
    INVALID("the size is 4", opdock_session_write_state, writer, cache, now, 4);
    INVALID("`data` is null", opdock_session_read_state, writer, cache, NULL, sizeof now);
    OK(opdock_session_write_state, writer, cache, now, sizeof now);
    OK(opdock_session_run, reader, NULL, 0, OUTPUTS(MEMORY(sum, total)));
    CHECK(total[0] == 5.5f);
    opdock_session_free(writer), opdock_session_free(reader);
    opdock_graph_free(writes), opdock_graph_free(reads), opdock_workspace_free(workspace);
}

typedef struct {
    const opdock_workspace *workspace;
    const opdock_graph *graph;
    opdock_value x, y;
    float start;
} Job;

static void *square_many(void *argument) {
    const Job *job = argument;
    opdock_session *session = new_session(job->workspace, job->graph, &job->y, 1);
    for (float n = job->start; n < job->start + 200; n++) {
        float in[] = {n}, out[1];
        OK(opdock_session_run, session, INPUTS(MEMORY(job->x, in)), OUTPUTS(MEMORY(job->y, out)));
        CHECK(out[0] == n * n);
    }
    opdock_session_free(session);
    return NULL;
}

static void threads_share_a_graph_and_workspaces(const opdock_registry *registry) {
    opdock_workspace *workspaces[] = {new_workspace(registry, NULL), new_workspace(registry, NULL)};
    opdock_graph *graph;
    opdock_value x, y;
    OK(opdock_graph_new, registry, &graph);
    OK(opdock_graph_input, graph, "x", OPDOCK_F32, NULL, 0, &x);
    OK(opdock_graph_node, graph, NULL, "sqr", &x, 1, NULL, &y);
    Job jobs[4];
    pthread_t threads[4];
    for (int i = 0; i < 4; i++) {
        jobs[i] = (Job){workspaces[i % 2], graph, x, y, 200.0f * i};
        CHECK(pthread_create(&threads[i], NULL, square_many, &jobs[i]) == 0);
    }
    for (int i = 0; i < 4; i++) CHECK(pthread_join(threads[i], NULL) == 0);
    opdock_graph_free(graph);
    opdock_workspace_free(workspaces[0]), opdock_workspace_free(workspaces[1]);
}

void test_sessions(void) {
    a_session_outlives_all_else_and_checks_its_memory();
    opdock_registry *registry = new_registry();
    state_lasts_is_shared_and_is_poisoned_by_a_failure(registry);
    threads_share_a_graph_and_workspaces(registry);
    opdock_registry_free(registry);
}
