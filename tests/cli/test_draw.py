import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import opruntime

needs_graphviz = pytest.mark.skipif(shutil.which("dot") is None, reason="Graphviz is not installed")


def chain(length):
    b = opruntime.Builder()
    x = b.input("x", np.float32, [2])
    for _ in range(length):
        x = b.Neg(x)
    return b.build(y=x)


def test_edges_show_shapes_and_gradient_nodes_stand_apart(cli, layer):
    cli("grad m.onnx --of y --wrt x -o backward.onnx")
    cli("draw backward.onnx -o g.dot --dim batch=7")
    lines = Path("g.dot").read_text().splitlines()
    assert any("->" in line and "float32[7, 4]" in line for line in lines)
    assert ['class="gradient"' in line for line in lines if 'label="MatMul' in line] == [False, True]


def test_without_graphviz(cli, layer, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "install Graphviz" in cli("draw m.onnx -o g.svg", status=1).err
    assert not Path("g.svg").exists()
    assert cli("draw m.onnx").out.startswith("digraph")
    assert chain(1)._repr_mimebundle_() == {"text/plain": str(chain(1))}


@needs_graphviz
def test_names_stay_text(cli):
    names = ['"]; n0 [URL="x', "<script>1</script>", "back\\", "\\N &lt;"]
    b = opruntime.Builder()
    opruntime.save(b.build(y=b.Sum(*(b.input(name, np.float32, [name]) for name in names))), "m.onnx")
    cli("draw m.onnx -o g.svg")
    assert set(names) <= {text.text for text in ElementTree.parse("g.svg").findall(".//{*}text")}


@needs_graphviz
def test_subgraphs_are_drawn(cli, write_model):
    write_model("""g (bool c, float[2] x) => (float[2] y) { y = If (c) <
        then_branch = a () => (float[2] t) { t = Sin(x) }, else_branch = b () => (float[2] e) { e = Cos(x) }> }""")
    cli("draw m.onnx -o g.svg")
    assert {"If", "Sin", "Cos"} <= {text.text for text in ElementTree.parse("g.svg").findall(".//{*}text")}


@needs_graphviz
def test_a_notebook_gets_a_picture_unless_the_graph_is_large():
    assert "<svg" in chain(3)._repr_mimebundle_()["image/svg+xml"]
    assert list(chain(400)._repr_mimebundle_()) == ["text/plain"]
