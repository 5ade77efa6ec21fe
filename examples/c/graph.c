/* Lists the devices, then builds, plans and runs y = relu(w·x).
 *
 *   cc graph.c $(pkg-config --cflags --libs opdock) -o graph && ./graph
 */
#include <stdio.h>

#include <opdock.h>

int main(void) {
    opdock_error *error = NULL;
    opdock_registry *registry = NULL;
    opdock_graph *graph = NULL;
    opdock_workspace *workspace = NULL;
    opdock_plan *plan = NULL;
    opdock_session *session = NULL;
    opdock_info *machine = NULL, *explanation = NULL;

    if (opdock_registry_new(NULL, &registry, &error)) goto end;
    if (opdock_registry_describe(registry, &machine, &error)) goto end;
    const opdock_info *devices = opdock_info_get(machine, "devices");
    for (size_t i = 0; i < opdock_info_len(devices, NULL); i++) {
        const opdock_info *device = opdock_info_at(devices, i);
        printf("%s is %s\n", opdock_info_text(device, "id"), opdock_info_text(device, "name"));
    }

    const float weights[2][3] = {{1, 2, 3}, {-4, -5, -6}};
    const uint64_t w_shape[] = {2, 3}, x_shape[] = {1, 3};
    opdock_value w, x, h, y;
    if (opdock_graph_new(registry, &graph, &error) ||
        opdock_graph_constant(graph, "w", OPDOCK_F32, w_shape, 2, weights, sizeof weights, &w,
                              &error) ||
        opdock_graph_input(graph, "x", OPDOCK_F32, x_shape, 2, &x, &error) ||
        opdock_graph_node(graph, "h", "mul_mat", (opdock_value[]){w, x}, 2, NULL, &h, &error) ||
        opdock_graph_node(graph, "y", "relu", &h, 1, NULL, &y, &error))
        goto end;

    if (opdock_workspace_new(registry, NULL, NULL, &workspace, &error) ||
        opdock_plan_new(workspace, graph, &y, 1, &plan, &error) ||
        opdock_plan_describe(plan, &explanation, &error) ||
        opdock_plan_compile(plan, &session, &error))
        goto end;
    fputs(opdock_info_text(explanation, "text"), stdout);

    float batch[] = {1, 1, 2}, result[2];
    opdock_input input = {x, batch, sizeof batch};
    opdock_output output = {y, result, sizeof result};
    if (opdock_session_run(session, &input, 1, &output, 1, &error)) goto end;
    printf("y = [%g, %g]\n", result[0], result[1]);

end:
    if (error) fprintf(stderr, "error: %s\n", opdock_error_message(error));
    int failed = error != NULL;
    opdock_info_free(explanation);
    opdock_info_free(machine);
    opdock_session_free(session);
    opdock_plan_free(plan);
    opdock_workspace_free(workspace);
    opdock_graph_free(graph);
    opdock_registry_free(registry);
    opdock_error_free(error);
    return failed;
}
