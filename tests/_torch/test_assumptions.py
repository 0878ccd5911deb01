"""Each private name and behaviour of torch that `normparam._torch` leans on.

`pins` says which names a test holds in place, and the last test checks that none is left out.
"""

import ast
import copy
import functools
import inspect
import math
from pathlib import Path

import pytest
import torch
from kinds import old_weight_norm
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.utils import parametrizations, parametrize, prune
from versions import needs_torchscript

from normparam import _torch
from normparam._torch import (
    frames,
    fused,
    graphs,
    layer_class,
    lists,
    modules,
    rnn,
    runtime,
    stock_norms,
    wrappers,
)
from normparam._undo import Undo

PINNED = set()


def pins(names):
    PINNED.update(names.split())
    return lambda test: test


@pins("_getframe")
def test_registration_calls_train_first_and_adds_the_list_last():
    layer, events = nn.Linear(2, 2), []

    class Spy(nn.Identity):
        def train(self, mode=True):
            events.append((frames.registration(), type(layer)))

    def hook(parent, name, child):
        if isinstance(child, parametrize.ParametrizationList):
            events.append((frames.registration(), "weight" in vars(type(layer))))

    spy = Spy()
    with register_module_module_registration_hook(hook):
        parametrize.register_parametrization(layer, "weight", spy)
    assert events == [((layer, "weight", spy), nn.Linear), ((layer, "weight", spy), True)]


def test_removal_deletes_the_property_then_registers_the_tensor():
    seen = []

    class Probe(nn.Module):
        def register_buffer(self, name, *args):
            cls = type(self)
            seen.append((layer_class.is_generated(cls), name in vars(cls), [*lists.lists_of(self)]))
            super().register_buffer(name, *args)

    probe = Probe()
    probe.register_buffer("value", torch.empty(0))
    parametrize.register_parametrization(probe, "value", nn.Identity())
    parametrize.remove_parametrizations(probe, "value", leave_parametrized=False)
    assert (seen[1:], type(probe)) == ([(True, False, [])], Probe)


@pins("_cache _cache_enabled")
def test_cached_is_visible_and_is_emptied():
    with parametrize.cached():
        assert lists.caching()
        parametrize._cache["key"] = 1
    assert not lists.caching()
    assert not parametrize._cache


@pins("_flat_weights _update_flat_weights")
@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_an_rnn_computes_with_its_flat_weight_list(kind):
    layer = kind(2, 2)
    layer._update_flat_weights = lambda: None
    layer._flat_weights = [torch.zeros_like(weight) for weight in layer._flat_weights]
    assert not layer(torch.ones(3, 2))[0].any()


@pins("_flat_weights_names _flat_weight_refs _init_flat_weights")
def test_an_rnn_rebuilds_that_list_from_its_names():
    layer = nn.GRU(2, 2)
    rnn.drop_weight_list(layer)
    layer._init_flat_weights()
    assert rnn.weight_names(layer) == [name for name, _ in layer.named_parameters()]
    assert [id(ref()) for ref in layer._flat_weight_refs] == list(map(id, layer.parameters()))


def test_an_optimizers_own_hooks_run_before_the_global_ones():
    optimizer, order = torch.optim.SGD([torch.ones(1)], 1), []
    optimizer.register_step_post_hook(lambda *_: order.append("own"))
    from torch.optim.optimizer import register_optimizer_step_post_hook

    with register_optimizer_step_post_hook(lambda *_: order.append("global")):
        optimizer.step()
    assert order == ["own", "global"]


@pins("_current_graph_task_id _execution_engine _post_accumulate_grad_hooks")
def test_after_backward_waits_for_every_gradient():
    first, second = (torch.ones(1, requires_grad=True) for _ in range(2))
    seen = []
    for tensor in (first, second):
        check = lambda: seen.append(first.grad is not None and second.grad is not None)  # noqa: E731
        runtime.on_gradient(tensor, lambda _, check=check: runtime.after_backward(check))
    (first * second).sum().backward()
    assert seen == [True, True]


def under_forward_ad(function, x):
    with forward_ad.dual_level():
        function(x)


@pins("_C _are_functorch_transforms_active _functorch _current_level")
@pins("_python_dispatch _get_current_dispatch_mode_stack _len_torch_dispatch_stack")
@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (lambda f, x: f(x), True),
        (lambda f, x: torch.vmap(f)(x), False),
        (lambda f, x: torch.func.grad(f)(x), False),
        (lambda f, x: make_fx(f)(x), False),
        pytest.param(
            lambda f, x: torch.jit.trace(f, x, check_trace=False), False, marks=needs_torchscript
        ),
        (lambda f, x: torch._vmap_internals._vmap(f)(x), False),
        (under_forward_ad, False),
    ],
)
def test_is_eager_sees_every_observer(run, expected):
    seen = []

    def function(x):
        seen.append(runtime.is_eager(x))
        return x.sum()

    run(function, torch.ones(2))
    assert seen == [expected]


@pins("_is_exporting_flag")
def test_compiling_is_told_from_exporting():
    class Probe(nn.Module):
        def forward(self, x):
            return x + runtime.is_optimizing()

    x = torch.zeros(())
    assert torch.compile(Probe(), backend="eager", fullgraph=True)(x) == 1
    assert [torch.export.export(Probe(), (x,), strict=s).module()(x) for s in (0, 1)] == [0, 0]
    assert Probe()(x) == 0


@pins("_compile _disable_dynamo")
def test_the_compiler_stays_out_of_an_uncompiled_function():
    inner = runtime.uncompiled(lambda x: x + torch.compiler.is_compiling())
    outer = torch.compile(lambda x: inner(x + 2 * torch.compiler.is_compiling()), backend="eager")
    assert outer(torch.zeros(())) == 2


@pins("_dynamo _orig_mod _compiled_call_impl _torchdynamo_orig_callable")
def test_what_compiling_leaves_behind():
    layer = nn.Linear(2, 2)
    wrapper, function = torch.compile(layer), torch.compile(layer.forward)
    assert wrappers.unwrap(wrapper) is layer
    assert runtime.compiled_from(function) == layer.forward
    assert runtime.compiled_from(functools.wraps(function)(lambda: None)) is None
    layer.compile()
    assert wrappers.is_compiled_in_place(layer)


@pins("_foreach_copy_ _foreach_norm _weight_norm _pytree _version")
def test_the_kernels():
    rows, copied = torch.tensor([[3.0, 4.0]]), torch.zeros(1, 2, dtype=torch.float64)
    version = runtime.version_of(copied)
    runtime.foreach_copy_([copied], [rows])
    assert (copied.tolist(), runtime.version_of(copied) > version) == ([[3, 4]], True)
    assert fused.lengths([rows], 2, torch.float64)[0].item() == 5
    assert runtime.rows_of_length(rows, torch.full((1, 1), 10.0)).tolist() == [[6, 8]]
    assert runtime.map_leaves(max, {"a": [1, 4]}, {"a": [2, 3]}) == {"a": [2, 4]}


@pins("_fused_sgd_")
@pytest.mark.parametrize("share", [0.25, torch.tensor(0.25)])
@pytest.mark.parametrize(("flag", "end", "expected"), [(0.0, 5, 2), (1.0, math.nan, 1)])
def test_fused_sgd_blends_unless_it_is_blocked(share, flag, end, expected):
    row = torch.ones(37)
    fused.lerp_unless([row], [torch.full_like(row, end)], share, torch.tensor(flag))
    assert row.tolist() == [expected] * 37


@pins("_has_storage _is_param _is_torch_function_enabled")
def test_tensors_that_are_not_plain():
    class Sub(torch.Tensor):
        pass

    assert nn.Parameter(torch.ones(1).as_subclass(Sub))._is_param
    with torch._C.DisableTorchFunctionSubclass():
        assert not torch._C._is_torch_function_enabled()
    assert torch._C._has_storage(torch.ones(1))
    assert not torch._C._has_storage(torch.ones(1).to_sparse())


@pins("_parameters _buffers _modules _non_persistent_buffers_set _extra_state _BatchNorm")
def test_a_modules_tables():
    class Extra(nn.Module):
        def get_extra_state(self):
            return 1

    module, norm = Extra(), nn.SyncBatchNorm(1)
    modules.parameters_of(module)["p"], modules.children_of(module)["c"] = norm.weight, norm
    modules.buffers_of(module)["b"] = torch.ones(1)
    module.register_buffer("cache", torch.ones(1), persistent=False)
    assert list(module.state_dict())[:4] == ["p", "b", modules.EXTRA_STATE_KEY, "c.weight"]
    assert [modules.is_saved(module, name) for name in ("b", "cache")] == [True, False]
    assert modules.is_batch_norm(norm)


@pins("_forward_pre_hooks _forward_hooks _backward_pre_hooks _backward_hooks")
@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_a_modules_hooks(kind):
    module = nn.Identity()
    assert not modules.has_hooks(module)
    getattr(module, f"register_{kind}_hook")(print)
    assert modules.has_hooks(module)
    assert sum(map(len, modules.call_hooks_of(module))) == 1


@pins("_apply _load_from_state_dict _save_to_state_dict _load_state_dict_post_hooks _call_impl")
def test_the_methods_that_torch_calls():
    events = []

    class Spy(modules.HookedModule):
        def _on_cast(self, before):
            events.append("cast")

        def _on_save(self, state, prefix):
            events.append(f"save {prefix}")

        def _on_load(self, load):
            events.append(f"load {load.prefix}")

        def forward(self, x):
            events.append(frames.is_in_forward())

    model = nn.Sequential(Spy())
    modules.after_load(model, lambda _: events.append("loaded"))
    model.half().load_state_dict(model.state_dict())
    model[0](1)
    assert events == ["cast", "save 0.", "load 0.", "loaded", True]


@pins("_conv_forward _reversed_padding_repeated_twice _reset_parameters")
def test_torchs_layers():
    conv, x = nn.Conv2d(1, 1, 3, padding=(1, 2), padding_mode="reflect"), torch.randn(1, 4, 4)
    assert torch.equal(modules.convolve(conv, x, conv.weight), conv(x))
    assert list(getattr(conv, modules.PADDING_LIST)) == [2, 2, 1, 1]
    assert hasattr(nn.MultiheadAttention, modules.RESET_METHODS[1])


@pins("_SpectralNorm _u _v _WeightNorm _state_dict_hooks _load_state_dict_pre_hooks _tensor_name")
def test_torchs_norms_and_pruning():
    spectral = parametrizations.spectral_norm(nn.Linear(2, 3))
    assert stock_norms.is_spectral(spectral.parametrizations.weight[0])
    assert [key.rpartition(".")[2] for key in spectral.state_dict()][-2:] == ["_u", "_v"]
    weighted = parametrizations.weight_norm(nn.Linear(2, 3))
    assert stock_norms.is_weight_norm(weighted.parametrizations.weight[0])
    for layer in (
        nn.utils.spectral_norm(nn.Linear(2, 3)),
        old_weight_norm(nn.Linear(2, 3), "weight"),
    ):
        assert list(stock_norms.hooks_of(layer)) == ["weight"]
        stock_norms.drop_hooks(layer, "weight", list(stock_norms.hooks_of(layer).values()))
        assert not any(table for name, table in vars(layer).items() if name.endswith("hooks"))
    assert list(stock_norms.pruning_hooks(prune.identity(nn.Linear(2, 3), "bias"))) == ["bias"]


@pins("_replicate_for_data_parallel")
def test_a_replica_has_tables_of_its_own_and_shares_the_rest():
    layer = nn.BatchNorm1d(2)
    layer.notes = []
    replica = wrappers.replicate(layer, lambda tensor: tensor + 1)[layer]
    assert (replica.running_var[0], layer.running_var[0]) == (2, 1)
    assert replica.notes is layer.notes


@pins("_optimizer_step_post_hooks")
def test_an_optimizer_that_has_hooks():
    optimizer = torch.optim.SGD([torch.ones(1)], 1)
    assert modules.has_step_hooks(copy.deepcopy(optimizer))
    assert runtime.calls_hooks(optimizer)
    assert not modules.has_step_hooks(object.__new__(torch.optim.SGD))


@pins("_will_engine_execute_node")
def test_a_backward_pass_says_which_gradients_it_needs():
    seen = []

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            return a * b

        @staticmethod
        def backward(ctx, grad):
            seen.append(runtime.is_wanted(ctx, 1))
            return grad, grad

    a, b = (torch.ones(1, requires_grad=True) for _ in "ab")
    for inputs in ([a], [b], [a, b]):
        torch.autograd.grad(Product.apply(a, b), inputs)
        Product.apply(a, b).backward(inputs=inputs)
    Product.apply(a, b).backward()
    assert seen == [False, False, True, True, True, True, True]


@pins("_schema")
def test_an_exported_operation_has_a_name_and_named_arguments():
    (node,) = graphs.trace(nn.LeakyReLU(0.5), [torch.ones(2)])[3]
    assert graphs.operation_name(node) == "leaky_relu"
    assert graphs.named_arguments(node)["negative_slope"] == 0.5


@pins("_fsdp_flattened")
def test_fsdp1_marks_the_parameters_that_it_holds():
    from torch.distributed.fsdp._flat_param import _set_fsdp_flattened

    layer = nn.Linear(1, 1)
    assert not wrappers.is_flattened(layer)
    _set_fsdp_flattened(layer.weight)
    assert wrappers.is_flattened(layer)


@pins("_inner_training_loop")
def test_transformers_functions_that_are_looked_for_on_the_stack():
    from transformers import PreTrainedModel, Trainer

    for function in (Trainer.train, Trainer._inner_training_loop):
        assert function.__module__ == "transformers.trainer"
        assert "resume_from_checkpoint" in function.__code__.co_varnames
    code = inspect.unwrap(PreTrainedModel.from_pretrained.__func__).__code__
    assert {"model", "state_dict", "checkpoint_files"} <= {*code.co_varnames, *code.co_cellvars}


@pins("_EXTRA_STATE")
def test_a_distributed_load_passes_a_placeholder_for_extra_state():
    from torch.distributed.checkpoint import state_dict

    class Extra(nn.Module):
        def get_extra_state(self):
            return 1

    ((_, value),) = state_dict._iterate_valid_model_state(Extra())
    assert wrappers.is_unloaded_extra_state(value)


@pins("_autograd _unsafe_set_version_counter")
def test_a_version_can_be_set_and_put_back():
    tensor = torch.ones(1, requires_grad=True)
    before = tensor.square()
    with Undo() as undo:
        runtime.shift_versions([tensor], undo)
        inside = tensor.square()
    before.backward()
    with pytest.raises(RuntimeError, match="inplace"):
        inside.backward()


@pins("_dynamo_marked_constant")
def test_a_marked_function_runs_once_as_it_is_traced():
    calls = []

    @runtime.when_traced
    def note():
        calls.append(1)

    compiled = torch.compile(lambda x: (note(), x + 1)[1], fullgraph=True, backend="eager")
    assert ([compiled(torch.ones(())).item() for _ in "ab"], calls) == ([2, 2], [1])


@pins("_dynamo _FrameAction _FrameExecStrategy")
def test_a_function_can_be_hidden_from_the_compiler_with_all_that_it_calls():
    graphs = []

    @runtime.never_traced
    def hidden(x):
        return (lambda: x.sin().cos())()

    def call(x):
        return torch.compiler.disable(hidden, recursive=False)(x)

    torch.compile(call, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(2))
    assert graphs == []


@pins("_export _export_for_training _trace")
def test_an_export_shows_its_model_and_the_real_tensors():
    seen = []

    class Net(nn.Linear):
        def forward(self, x):
            seen.append(frames.export_call_once())
            return x

    torch.export.export(model := Net(2, 2), (torch.ones(2),))
    assert seen[0][0] is model
    assert seen[0][1]["weight"] is model.weight


@pins("_is_fsdp_managed_module _fsdp_use_orig_params")
def test_fsdp_marks_the_modules_that_it_holds():
    from torch.distributed.fsdp import _dynamo_utils

    layer = nn.Linear(1, 1)
    assert (wrappers.is_fsdp_managed(layer), wrappers.is_under_fsdp1(layer)) == (False, False)
    _dynamo_utils._annotate_modules_for_dynamo(layer, set(), False)
    assert wrappers.is_fsdp_managed(layer)
    assert wrappers.is_under_fsdp1(layer)


def private_names(source):
    """The private names that `source` reads as attributes, imports, or spells in strings."""
    words = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            words.append(node.attr)
        elif isinstance(node, ast.ImportFrom) and not node.module.startswith("normparam"):
            words += [*node.module.split("."), *(alias.name for alias in node.names)]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            words += node.value.split(".")
    return {w for w in words if w.isidentifier() and w[0] == "_" and w[1:2].isalpha()}


def test_every_private_name_is_pinned():
    assert private_names("from a._b import _c\nx._d('e._f', __g__)") == {"_b", "_c", "_d", "_f"}
    ours = {"_normparam_base", "_before_cast", "_on_cast", "_on_load", "_on_save", "_on_replicate"}
    ours |= {"_foreach_", "_like", "_as"}  # parts of operations' names
    files = Path(_torch.__file__).parent.glob("*.py")
    used = {name for file in files for name in private_names(file.read_text())}
    assert used - ours == PINNED
