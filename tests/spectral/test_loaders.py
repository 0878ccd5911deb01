"""Other libraries' loaders and offloads, and checkpoints that come with more than weights."""

import copy
import math

import accelerate
import pytest
import torch
import transformers
from oracles import (
    link,
    loss_of,
    mlp,
    normed,
    plain_mlp,
    raw,
    sigma,
    snapshot,
    train,
    worst,
)
from packaging.version import Version
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.parametrize import register_parametrization
from torch.optim import swa_utils

from normparam import (
    ConvSpectralNorm,
    ModelAverage,
    NormparamWarning,
    ScaledLR,
    advance,
    apply_spectral_norm,
    fold,
    spectral_norm,
)
from normparam.checkpoints import convert_state_dict, to_torch_layout
from normparam.layers import MultiScaleDiscriminator

INITIALISERS = getattr(transformers, "initialization", nn.init)  # 4.57 uses torch's own
X = torch.linspace(-1, 1, 30).view(3, 10)
WRAPS = {
    "plain": lambda layer: layer,
    "hook": nn.utils.spectral_norm,
    "parametrization": parametrizations.spectral_norm,
    "ours": spectral_norm,
    "current": lambda layer: spectral_norm(layer, target="current"),
    "learnable": lambda layer: spectral_norm(layer, learnable=True),
    "half": lambda layer: spectral_norm(layer, target=0.5),
    "learnable half": lambda layer: spectral_norm(layer, target=0.5, learnable=True),
    "certified": lambda layer: spectral_norm(layer, method="certified", target=2),
    "clip": lambda layer: spectral_norm(layer, clip=True),
    "scaled": lambda layer: spectral_norm(register_parametrization(layer, "weight", ScaledLR(0.5))),
}
OURS = ["ours", "current", "learnable", "certified", "scaled"]


def build(wrap):
    model = plain_mlp(80)
    for layer in model[::2]:
        WRAPS[wrap](layer)
    return model


def trained(model):
    train(model, 15)
    return model.eval()


class Config(transformers.PretrainedConfig):
    model_type = "normparam-test"


class Model(transformers.PreTrainedModel):
    config_class = Config

    def __init__(self, config, wrap):
        super().__init__(config)
        self.net = build(wrap)
        self.post_init()

    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            INITIALISERS.normal_(module.weight, 0, 0.1)

    def forward(self, x):
        return self.net(x)


@pytest.mark.parametrize(
    ("saved", "loaded"),
    [
        *zip(OURS, OURS, strict=True),
        ("parametrization", "ours"),
        ("hook", "ours"),
        ("plain", "current"),
        ("parametrization", "learnable"),
    ],
)
@pytest.mark.parametrize("shard", ["5GB", "10KB"])
def test_from_pretrained_gives_the_saved_outputs(saved, loaded, shard, tmp_path):
    source = trained(Model(Config(), saved))
    source.save_pretrained(tmp_path, max_shard_size=shard)
    model = Model.from_pretrained(tmp_path, loaded)
    torch.testing.assert_close(model(X), source(X))
    targets = [link(layer, index=-1).target.item() for layer in model.net[::2]]
    train(model.train(), 5)
    assert worst(model) < 1.02 * max(targets)


def test_from_pretrained_refuses_other_settings(tmp_path):
    Model(Config(), "clip").save_pretrained(tmp_path)
    with pytest.raises((ValueError, RuntimeError), match="outputs would differ"):
        Model.from_pretrained(tmp_path, "ours")


def test_from_pretrained_initialises_a_layer_that_was_not_saved(tmp_path):
    source = Model(Config(), "ours")
    source.save_pretrained(
        tmp_path, state_dict={k: v for k, v in source.state_dict().items() if "net.2" not in k}
    )
    model = Model.from_pretrained(tmp_path, "ours")
    assert raw(model.net[2]).std().item() == pytest.approx(0.1, rel=0.05)
    assert worst(model.net[2]) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("wrap", OURS)
@pytest.mark.parametrize("where", ["cpu", "disk", None])
def test_accelerates_loader(wrap, where, tmp_path):
    source, file = trained(build(wrap)), str(tmp_path / "model.safetensors")
    with accelerate.init_empty_weights():
        model = build(wrap)
    for each in (source, model):  # with no map, even a plain model needs one tensor with a device
        each[0].register_buffer("scale", torch.ones(1))
    save_file(source.state_dict(), file, {"format": "pt"})
    devices = where and {"0": "cpu", "2": where, "4": "cpu"}
    # Before 1.16, accelerate loses any buffer of a layer on disk, unless it is offloaded too.
    options = {"offload_buffers": Version(accelerate.__version__) < Version("1.16")}
    model = accelerate.load_checkpoint_and_dispatch(
        model, file, devices, offload_folder=tmp_path, **options
    )
    torch.testing.assert_close(model(X), source(X))


def test_accelerates_loader_refuses_torchs_layout_until_it_is_converted(tmp_path):
    source, file = trained(build("parametrization")), str(tmp_path / "model.safetensors")
    save_file(source.state_dict(), file, {"format": "pt"})
    with accelerate.init_empty_weights():
        model = build("ours")
    with pytest.raises(RuntimeError, match=r"without its spectral-norm state.*convert_state_dict"):
        accelerate.load_checkpoint_and_dispatch(model, file, {"": "cpu"})
    advance(model, converge=True)
    assert worst(model.to("cpu")) == pytest.approx(1, abs=1e-4)
    save_file(convert_state_dict(source.state_dict(), source), file, {"format": "pt"})
    with accelerate.init_empty_weights():
        model = build("ours")
    model = accelerate.load_checkpoint_and_dispatch(model, file, {"": "cpu"})
    torch.testing.assert_close(model(X), source(X))


@pytest.mark.parametrize("wrap", OURS)
@pytest.mark.parametrize("buffers", [False, True])
def test_accelerates_offload(wrap, buffers):
    source = trained(build(wrap))
    model = accelerate.cpu_offload(copy.deepcopy(source), "cpu", offload_buffers=buffers)
    assert raw(model[2]).is_meta
    torch.testing.assert_close(model.eval()(X), source(X))


def test_a_meta_model_that_is_initialised_through_its_parameters():
    with torch.device("meta"):
        model = mlp(80)
    for parameter in model.to_empty(device="cpu").parameters():
        nn.init.normal_(parameter)
    assert worst(model) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("style", ["hook", "parametrization"])
@pytest.mark.parametrize(
    ("make", "name", "shape"),
    [
        (lambda: nn.Linear(5, 7), "weight", (2, 5)),
        (lambda: nn.Linear(5, 7), "bias", (2, 5)),
        (lambda: nn.ConvTranspose1d(3, 3, 2), "weight", (2, 3, 4)),
        (lambda: nn.GRUCell(4, 4), "weight_ih", (2, 4)),
    ],
)
def test_the_way_back_to_both_of_torchs_layouts(style, make, name, shape):
    ours, x = normed(make(), name, target=1 if name == "bias" else 2), torch.randn(shape)
    theirs = WRAPS[style](make(), name).eval()
    theirs.load_state_dict(to_torch_layout(ours.state_dict(), theirs, style=style))
    torch.testing.assert_close(theirs(x), ours(x))


def test_the_way_back_from_a_transposed_operator_norm():
    ours = register_parametrization(nn.ConvTranspose1d(3, 5, 2), "weight", ConvSpectralNorm())
    theirs, x = nn.utils.spectral_norm(nn.ConvTranspose1d(3, 5, 2)).eval(), torch.randn(2, 3, 4)
    theirs.load_state_dict(to_torch_layout(ours.state_dict(), style="hook"))
    torch.testing.assert_close(theirs(x), ours(x))
    with pytest.raises(ValueError, match="style='hooks'"):
        to_torch_layout(ours.state_dict(), style="hooks")


@pytest.mark.parametrize("stepped", [False, True])
def test_biggans_checkpoint_resumes_with_its_adam_state(stepped):
    source = plain_mlp()
    saved = copy.deepcopy(train(source, 3).state_dict())
    state = snapshot(source)
    for index in (0, 2, 4):
        u = torch.linalg.svd(source[index].weight.detach()).U[:, :1].T
        state |= {f"{index}.u0": u, f"{index}.sv0": torch.ones(1)}
    model = mlp()
    optimizer = train(model, int(stepped))
    model.load_state_dict(state)
    optimizer.load_state_dict(copy.deepcopy(saved))
    loss_of(model, 0).mul(0).backward()
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    for at, parameter in enumerate([raw(model[0]), model[0].bias, raw(model[2]), model[2].bias]):
        torch.testing.assert_close(
            optimizer.state[parameter]["exp_avg"], 0.9 * saved["state"][at]["exp_avg"]
        )


def test_a_loaded_target_is_the_one_printed():
    layer = normed(nn.Linear(3, 3), target=3)
    with pytest.warns(NormparamWarning, match="built with target=3.0, but was saved with 1.0"):
        layer.load_state_dict(normed(nn.Linear(3, 3)).state_dict())
    assert "target=1.0," in repr(layer)


@pytest.mark.parametrize("saved", ["ours", "parametrization"])
@pytest.mark.parametrize("by_key", [False, True])
def test_another_target_in_a_checkpoint_keeps_its_outputs_or_is_refused(saved, by_key, tmp_path):
    source = trained(Model(Config(), saved))
    source.save_pretrained(tmp_path)

    def load(wrap):
        if by_key:
            return Model.from_pretrained(tmp_path, wrap)
        model = Model(Config(), wrap)
        model.load_state_dict(source.state_dict())
        return model

    models = []
    if saved == "ours":
        with pytest.warns(NormparamWarning, match=r"target=0\.5.*Build it with"):
            models.append(load("half"))
    else:
        with pytest.raises(RuntimeError, match=r'target=0\.5.*target="current"'):
            load("half")
    for model in [*models, load("current"), load("learnable half")]:
        torch.testing.assert_close(model(X), source(X))


def test_loading_an_adapter_leaves_learnt_targets_alone(tmp_path):
    import peft

    model = trained(Model(Config(), "learnable"))
    expected, config = model(X), peft.LoraConfig(target_modules=["net.2"])
    peft.get_peft_model(copy.deepcopy(model), config).save_pretrained(tmp_path)
    torch.testing.assert_close(
        peft.PeftModel.from_pretrained(model, tmp_path).base_model.model(X), expected
    )


@pytest.mark.parametrize("second", ["ours", "plain"])
def test_an_untied_checkpoint_in_tied_layers(second):
    def pair():
        return nn.Sequential(nn.Linear(90, 90), nn.Linear(90, 90))

    saved, model = pair(), pair()
    model[1].weight = model[0].weight
    for each in (saved, model):
        spectral_norm(each[0]), WRAPS[second](each[1])
    model.load_state_dict(saved.state_dict())
    assert sigma(model[0].weight) == pytest.approx(1, abs=1e-4)
    assert not model._load_state_dict_post_hooks


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("hook", "advice"),
    [
        (nn.utils.weight_norm, "remove_weight_norm"),
        (nn.utils.spectral_norm, "remove_spectral_norm"),
        (lambda layer: prune.identity(layer, "weight"), "prune.remove"),
    ],
)
def test_the_advice_for_a_hooked_layer_works(hook, advice):
    layer = hook(nn.Linear(3, 3))
    with pytest.raises(
        ValueError, match=rf"torch\.nn\.utils\.{advice}\(layer, 'weight'\)"
    ) as error:
        spectral_norm(layer)
    eval(str(error.value).rpartition("with ")[2][:-1])
    assert apply_spectral_norm(layer) == ["weight"]


def test_imaginaires_equalized_steps_can_be_matched():
    scale, ori, x = 0.01 / math.sqrt(8), nn.Parameter(torch.randn(4, 8)), torch.randn(3, 8)
    layer = nn.Linear(8, 4, bias=False)
    register_parametrization(layer, "weight", ScaledLR(0.01 / math.sqrt(2), equalized=True))
    layer.load_state_dict({"weight_ori": ori.detach().clone(), "weight_scale": torch.tensor(scale)})
    (layer(x).sin().sum() + (x @ (ori * scale).T).sin().sum()).backward()
    torch.optim.Adam([ori, *layer.parameters()], 0.1).step()
    torch.testing.assert_close(layer.weight, ori * scale)


def test_bicyclegans_one_scale_keys_can_be_restored():
    ours = MultiScaleDiscriminator(3, 4, 1).eval()
    theirs = nn.ModuleDict({"model": fold(ours).model_0})
    renamed = {
        key.replace("model_0.", "model.", 1): value for key, value in ours.state_dict().items()
    }
    assert not any(theirs.load_state_dict(renamed))


def test_the_manuals_start_iteration_matches_torchs_ema():
    model = nn.Linear(3, 3)
    theirs = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))
    ours = ModelAverage(model, 0.9, 1)
    for _ in range(4):
        model.reset_parameters()
        theirs.update_parameters(model)
        ours.update_average()
    torch.testing.assert_close(ours.averaged_state_dict(), theirs.module.state_dict())
