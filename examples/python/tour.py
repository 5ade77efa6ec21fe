"""Lists the devices, runs a graph over NumPy's own memory, and streams a model's reply."""

import numpy as np
import opdock

registry = opdock.Registry()
for device in registry.devices():
    print(device.id, device.name)
workspace = opdock.Workspace(registry)

graph = opdock.Graph()
x = graph.input("x", [4, 256])
w = graph.constant("w", np.full((64, 256), 0.01, np.float32))
y = graph.silu(graph.mul_mat(w, x))
plan = workspace.plan(graph, [y])
print(plan)

batch, result = np.ones((4, 256), np.float32), opdock.Tensor.zeros(y.shape)
session = plan.compile({x: batch, y: result})
session.run()
print(result.numpy()[0, :4], "in place:", session.in_place(x) and session.in_place(y))

model = opdock.Model("HuggingFaceTB/SmolLM2-135M-Instruct", workspace=workspace)
for text in model.stream("What is the capital of France?"):
    print(text, end="", flush=True)
print()
