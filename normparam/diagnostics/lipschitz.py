"""A whole network's Lipschitz constant: an upper bound from its graph, a lower one by search."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, fx, nn

from normparam._torch import graphs
from normparam.diagnostics import slopes
from normparam.diagnostics.slopes import RULES, Call, NoBoundError, Varying
from normparam.diagnostics.touches import tensors_in
from normparam.linalg.matrix import autocast_off
from normparam.weights.copying import independent_copy

_SHAPE_ONLY = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")


def _is_real(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _visit(node: fx.Node, values: dict[fx.Node, Any]) -> Any:
    """The node's value, as a `Varying` if it depends on the input."""

    def plain(other: fx.Node) -> Any:
        return values[other].value if isinstance(values[other], Varying) else values[other]

    name = graphs.operation_name(node)
    function: Any = node.target
    random = torch.Tag.nondeterministic_seeded in getattr(function, "tags", ())
    if not callable(function) or (
        random and graphs.named_arguments(node).get("train") is not False
    ):
        raise NoBoundError
    args, kwargs = fx.map_arg(node.args, plain), fx.map_arg(node.kwargs, plain)
    result = function(*args, **kwargs)
    varies = any(isinstance(values[other], Varying) for other in node.all_input_nodes)
    if not varies or name in _SHAPE_ONLY:
        return result
    # Indices and comparisons jump; and no rule allows for complex numbers.
    if name not in RULES or (isinstance(result, Tensor) and not _is_real(result)):
        raise NoBoundError
    named = {
        key: fx.map_arg(argument, values.__getitem__)
        for key, argument in graphs.named_arguments(node).items()
    }
    call = Call(named, result, lambda first: function(first, *args[1:], **kwargs))
    parts = [values[other] for other in node.all_input_nodes if isinstance(values[other], Varying)]
    varying = Varying(
        result, RULES[name](call), inputs=frozenset().union(*(p.inputs for p in parts))
    )
    if varying.bound < math.inf and (shape := slopes.shape_after(name, call)):
        varying.shape, varying.bound = shape, min(varying.bound, slopes.radius(shape))
    if name == "pad" and named["mode"] != "constant" and min(named["pad"]) >= 0:
        varying.padded = (call.only(), list(named["pad"]), named["mode"])
    return varying


def _ancestors(outputs: list[Any]) -> set[fx.Node]:
    needed: set[fx.Node] = set()
    queue = [node for node in outputs if isinstance(node, fx.Node)]
    while queue:
        if (node := queue.pop()) not in needed:
            needed.add(node)
            queue += node.all_input_nodes
    return needed


@autocast_off()
def lipschitz_bound(model: nn.Module, example_input: Tensor | tuple[Tensor, ...]) -> float:
    """An L such that `|f(a) - f(b)| <= L * |a - b|`, in the 2-norm, for the model in eval mode.

    Several inputs, given as a tuple, count as one vector.

    It holds for all inputs of the example's shape, in exact arithmetic. Consecutive Linear layers
    are bounded together, where the activations between them never fall. Any other operation is
    bounded on its own, so the result may be far above the true constant.

    Raises:
        ValueError: an operation has no known bound. It is named, and never counted as 1.

    >>> layer = nn.Linear(2, 2)
    >>> _ = nn.init.constant_(layer.weight, 3.0)
    >>> round(lipschitz_bound(nn.Sequential(layer, nn.Sigmoid()), torch.ones(1, 2)), 6)
    1.5
    """
    examples = example_input if isinstance(example_input, tuple) else (example_input,)
    if not examples or not all(_is_real(each) and each.numel() for each in examples):
        raise TypeError(
            "example_input is not a floating-point tensor with entries. Pass one, or a tuple of "
            "them; for token ids, bound the part of the model after the embedding."
        )
    plain = independent_copy(model, plain=True).eval()
    with torch.no_grad():
        try:
            graph, values, sources, outputs = graphs.trace(
                plain, [t.detach().clone() for t in examples]
            )
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise ValueError(
                f"The model cannot be traced on this input ({reason}). Check the input's shape, "
                "and that forward does not branch on a tensor's values."
            ) from error
        values |= {node: Varying(values[node], 1.0, inputs=frozenset([node])) for node in sources}
        needed = _ancestors(outputs)
        for node in (node for node in graph.nodes if node in needed and node not in values):
            try:
                values[node] = _visit(node, values)
                if isinstance(values[node], Varying) and not values[node].bound < math.inf:
                    raise NoBoundError
            except NoBoundError:
                raise ValueError(
                    f"No finite Lipschitz bound is known for {graphs.operation_name(node)}, as it "
                    f"is used in {graphs.layer_path(node)}. Replace it, or bound "
                    "the parts on either side of it."
                ) from None
    results = [values[node] for node in outputs if isinstance(node, fx.Node)]
    return math.hypot(*[result.bound for result in results if isinstance(result, Varying)])


@autocast_off()
def empirical_bound(model: nn.Module, example_input: Tensor) -> float:
    """A lower bound: the steepest slope that power iteration finds at and around the example."""
    plain, steepest = independent_copy(model, plain=True).eval().requires_grad_(False), 0.0
    generator = torch.Generator().manual_seed(0)

    def flat(point: Tensor) -> Tensor:
        return torch.cat([t.flatten() for t in tensors_in(plain(point.clone())) if _is_real(t)])

    def noise() -> Tensor:
        return torch.randn(example_input.shape, generator=generator, device="cpu").to(example_input)

    for radius in (0.0, 0.1, 0.3, 1.0):
        point, direction = example_input.detach() + radius * noise(), noise()
        pull = torch.func.vjp(flat, point)[1]
        push = torch.func.vjp(pull, torch.zeros_like(flat(point)))[1]
        for _ in range(30):
            (image,) = push((direction / direction.norm(),))
            if not image.norm() > 0:
                break
            steepest = max(steepest, float(image.norm()))
            (direction,) = pull(image / image.norm())
    return steepest
