"""Registries, devices, and a plugin from outside the package."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

import opdock
from common import ROOT, random
from opdock import Graph, Registry, Workspace

TEMPLATE = ROOT / "backends/template-c"


@pytest.fixture(scope="module")
def folder(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Holds the C template, built."""
    folder, include = tmp_path_factory.mktemp("plugins"), ROOT / "abi/ffi/include"
    build: list[str | Path] = ["cc", "-shared", "-fPIC", "-I", include, TEMPLATE / "plugin.c"]
    subprocess.run([*build, "-o", folder / "libtemplate.so"], check=True)
    return folder


def test_the_plugins_are_inside_the_package(registry: Registry) -> None:
    paths = [plugin.path for plugin in registry.plugins()]
    assert paths == ["builtin:cpu", "builtin:cuda", "builtin:vulkan", "builtin:ggml"]
    cpu = registry.device("cpu")
    assert (cpu.id, cpu.kind) == ("cpu:0", "cpu")
    assert cpu in set(registry.devices()) and cpu.memory > 0


def test_each_registry_has_its_own_options(registry: Registry) -> None:
    other = Registry(options={"cpu.threads": 3})
    assert "threads=3" in other.device("cpu").features
    assert "threads=1" in registry.device("cpu").features
    assert "threads" in registry.plugins()[0].options
    with pytest.raises(opdock.InvalidError, match='no option "colour"'):
        Registry(options={"cpu.colour": "red"})
    with pytest.raises(opdock.InvalidError, match='unknown device "tpu"'):
        Workspace(registry, devices=["tpu"])


def test_a_broken_plugin_is_skipped_with_a_warning(tmp_path: Path) -> None:
    path = tmp_path / "libbroken.so"
    path.write_text("no library")
    with pytest.warns(RuntimeWarning, match="libbroken.so"):
        registry = Registry([path], search=False, built_in=False)
    assert list(registry.skipped()) == [str(path)]
    with pytest.raises(opdock.InvalidError, match="there are no devices"):
        Workspace(registry)


def test_a_folder_alone(folder: Path) -> None:
    registry = Registry([folder], search=False, built_in=False)
    [device], graph = registry.devices(), Graph()
    x = graph.input("x", [4])
    assert device.id == "template:0" and device.supports("relu", [x])
    answer = device.supports("leaky_relu", [("f32", [4])], {"slope": 0.1})
    assert not answer and answer.refusal
    with pytest.raises(opdock.UnsupportedError, match="template:0"):
        Workspace(registry).plan(graph, [graph.sin(x)])


def test_a_plugins_own_op_runs_beside_the_cpu(folder: Path) -> None:
    registry = Registry([folder], search=False, threads=1)
    assert [x.name for x in registry.ops()[-1].inputs] == ["x", "y"]
    graph = Graph(registry)
    x = graph.input("x", [3, 5])
    r = graph.relu(graph.sin(x))
    graph.pin(r, "template")
    y = graph.node("template.axpy", [r, x], {"a": 2.0})
    plan = Workspace(registry, devices=["cpu", "template"]).plan(graph, [y])
    assert [node.device for node in plan.nodes] == ["cpu:0", "template:0", "template:0"]
    assert [(copy.source, copy.target) for copy in plan.copies] == [("cpu:0", "template:0")]
    values = random(3, 5)
    [result] = plan.compile({x: values}).run()
    np.testing.assert_allclose(result, 2 * np.maximum(np.sin(values), 0) + values, atol=1e-6)


def test_a_graph_file_with_an_own_op(folder: Path) -> None:
    registry, path, w = Registry([folder], search=False), TEMPLATE / "example.json", random(16, 32)
    with pytest.raises(opdock.InvalidError, match="template.axpy"):
        Graph().load(path, {"w": w})
    graph = Graph(registry)
    outputs = graph.load(path, {"w": w})
    session = Workspace(registry, devices=["cpu", "template"]).plan(graph, outputs).compile()
    h = random(4, 32) @ w.T
    y, _ = session.run({graph["x"]: random(4, 32)})
    np.testing.assert_allclose(y, np.maximum(h, 0) / 2 + h, atol=1e-4)


def test_an_isolated_plugin_can_crash(tmp_path: Path) -> None:
    source = (TEMPLATE / "plugin.c").read_text().replace("return a * x + y;", "abort();")
    build = ["cc", "-shared", "-fPIC", f"-I{ROOT}/abi/ffi/include", "-xc", "-", "-o", "libt.so"]
    subprocess.run(build, input=source, text=True, cwd=tmp_path, check=True)
    registry = Registry([tmp_path], search=False, isolate=["template", "cpu"], probe=True)
    graph, workspace = Graph(registry), Workspace(registry, devices=["cpu", "template"])
    x, values = graph.input("x", [4]), random(4)
    session = workspace.plan(graph, [graph.node("template.axpy", [x, x])]).compile()
    with pytest.raises(opdock.Error, match="SIGABRT"):
        session.run({x: values})
    [result] = workspace.plan(graph, [graph.relu(x)]).compile().run({x: values})
    np.testing.assert_array_equal(result, np.maximum(values, 0))
