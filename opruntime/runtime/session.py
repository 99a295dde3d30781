"""The Session."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opruntime.ir import Graph, TensorType
from opruntime.ir.builder import KERNEL_FAULTS
from opruntime.ir.graph import needed_nodes
from opruntime.ir.registry import as_tuple, keywords
from opruntime.ir.rewriting import expand_node
from opruntime.kernels import pool


def _expand(b: Any, node: Any, inputs: Any) -> Any:
    return expand_node(b, node, inputs, rule=_expand) if node.op.kernel is None else None


def _evaluate(graph: Graph, known: dict[Any, Any], outputs: Sequence[Any]) -> list[Any]:
    def get(value: Any) -> Any:
        return None if value is None else known[value] if value in known else value.const

    for node in needed_nodes(graph.nodes, outputs, known):
        attrs = {**node.attrs, **{name: _as_function(body) for name, body in node.subgraphs.items()}}
        inputs = [get(value) for value in node.inputs]
        try:
            if node.op.kernel is None:
                results = _run_expansion(node, inputs)
            else:
                results = as_tuple(node.op.kernel(*inputs, **keywords(node.op.kernel, attrs, len(node.outputs))))
        except KERNEL_FAULTS as error:
            raise node.error(error) from error
        for value, result in zip(node.outputs, results):
            known.setdefault(
                value,
                np.asarray(result, value.dtype if value.dtype == object else None)
                if isinstance(value.type, TensorType)
                else result,
            )
    return [get(value) for value in outputs]


def _run_expansion(node: Any, inputs: Any) -> Any:
    from opruntime.ir import Builder

    b = Builder()
    values = [
        None if v is None else b.constant(x) if isinstance(x, np.ndarray) else b.input(f"i{i}", v.type)
        for i, (v, x) in enumerate(zip(node.inputs, inputs))
    ]
    graph = b.finish(expand_node(b, node, values, rule=_expand))
    return _evaluate(graph, {v: x for v, x in zip(values, inputs) if v is not None}, graph.outputs)


def _as_function(body: Graph) -> Any:
    return lambda *inputs: _evaluate(body, dict(zip(body.inputs, inputs)), body.outputs)


class Session:
    def __init__(self, graph: Graph, threads: int | None = None, kernels: str = "auto") -> None:
        self._graph = graph
        self._threads = threads or pool.available_cpus()

    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        graph = self._graph
        known = {graph.value(name): data for name, data in {**graph.defaults, **feeds}.items()}
        known = {
            v: np.asarray(x, object if v.dtype == object else None) if isinstance(v.type, TensorType) else x
            for v, x in known.items()
        }
        outputs = graph.outputs if output_names is None else [graph.value(name) for name in output_names]
        token = pool.threads.set(self._threads)
        try:
            with np.errstate(all="ignore"):
                return [np.array(y) if isinstance(y, np.ndarray) else y for y in _evaluate(graph, known, outputs)]
        finally:
            pool.threads.reset(token)
