"""A model as a graph of aten operations with no in-place ones."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export.graph_signature import InputKind, OutputKind


def trace(
    model: nn.Module, examples: list[Tensor]
) -> tuple[fx.Graph, dict[fx.Node, Any], list[fx.Node], list[Any]]:
    """The graph, the values of its placeholders, those that are inputs, and its outputs."""
    with warnings.catch_warnings():
        # torch trips its own deprecation when it copies the program; the caller can do nothing.
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
        program = torch.export.export(model, tuple(examples), strict=False).run_decompositions({})
    stored = {**program.state_dict, **program.constants}
    graph, signature = program.graph, program.graph_signature
    values, sources = dict[fx.Node, Any](), list[fx.Node]()
    for node, spec in zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
        if spec.kind is InputKind.USER_INPUT:
            values[node] = examples[len(sources)]
            sources.append(node)
        else:
            values[node] = stored[str(spec.target)]
    results: Any = graph.output_node().args[0]
    pairs = zip(results, signature.output_specs, strict=True)
    return graph, values, sources, [n for n, spec in pairs if spec.kind is OutputKind.USER_OUTPUT]


def operation_name(node: fx.Node) -> str:
    """`relu` for `aten.relu.default`. An operation from another namespace keeps that prefix."""
    schema = getattr(node.target, "_schema", None)
    if schema is None:
        return str(getattr(node.target, "__name__", node.target))
    return str(schema.name).removeprefix("aten::")


def named_arguments(node: fx.Node) -> dict[str, Any]:
    """The node's arguments by their names in the schema, defaults included."""
    schema: Any = getattr(node.target, "_schema", None)
    if schema is None:
        return dict(zip(("self", "index"), node.args, strict=False))
    named = {argument.name: argument.default_value for argument in schema.arguments}
    return {**named, **dict(zip(named, node.args, strict=False)), **node.kwargs}


def layer_path(node: fx.Node) -> str:
    """The dotted name and the class of the module whose forward made this node."""
    stack = list(node.meta.get("nn_module_stack", {}).values())
    path, kind = stack[-1] if stack else ("", "Module")
    return f"{path or 'the model'} ({str(kind).rpartition('.')[2]})"
