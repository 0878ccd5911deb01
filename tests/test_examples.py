"""Short runs of the examples and the benchmarks."""

import functools
import re
from unittest import mock

import certified
import digits
import finetune
import mean_teacher
import pytest
import rnn
import sngan
import tokenizers
import torch
import transformers
from test_docs import ROOT, python

from benchmarks import gpu_check, situations
from benchmarks.__main__ import main as bench
from benchmarks.workloads import WRAPS


def number(after, text):
    return float(re.search(rf"{after} (\d+\.\d+|\d+)", text)[1])


@pytest.mark.parametrize(
    "flags", [[], pytest.param(["--compile"], marks=pytest.mark.slow)], ids=["eager", "compiled"]
)
def test_the_gan(flags, tmp_path, capsys, monkeypatch):
    torch.compiler.reset()
    # Inductor takes over a minute here, and test_compile.py covers it.
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    sngan.main(["--steps", "41", "--out", str(tmp_path), *flags])
    assert 0.9999 < number("normparam: median", capsys.readouterr().out) < 1.005
    assert sorted(path.name for path in tmp_path.iterdir()) == ["norms.png", "samples.png"]


@pytest.mark.slow
def test_the_gan_under_torchrun(tmp_path):
    launch = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    printed = python(*launch, ROOT / "examples" / "sngan.py", "--steps", "21", "--out", tmp_path)
    assert 0.9999 < number("normparam: median", printed) < 1.005


def test_the_rnn(capsys):
    rnn.main(["--steps", "400"])
    printed = capsys.readouterr().out
    assert number("accuracy", printed) > 0.6
    assert number("true norm", printed) == pytest.approx(1.5, rel=1e-3)


@pytest.mark.parametrize("method", ["certified", "power"])
@pytest.mark.slow
def test_the_certified_classifier(capsys, method):
    certified.main(["--steps", "100", "--method", method])
    printed = capsys.readouterr().out
    assert 0.3 < number("Certified accuracy", printed) <= number("under attack", printed)
    assert number("under attack", printed) < number("after certify", printed)
    assert number("Lipschitz bound", printed) <= 1


def test_the_mean_teacher(capsys):
    mean_teacher.main(["--steps", "60"])
    printed = capsys.readouterr().out
    found = [number(f"{name}: accuracy", printed) for name in ("Labels only", "Student", "Teacher")]
    assert min(found) > 0.3
    student, teacher = mean_teacher.train(*digits.load(), 3, taught=True)
    assert not torch.equal(student[0].weight, teacher[0].weight)


def test_fine_tuning(tmp_path, capsys):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "the": 1, "a": 2}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    config = transformers.GPT2Config(vocab_size=3, n_embd=8, n_layer=1, n_head=1)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    finetune.main(["--model", str(tmp_path), "--steps", "20", "--out", str(tmp_path / "run")])
    before, *after = map(float, re.findall(r"held-out loss (\S+)", capsys.readouterr().out))
    assert len(set(after)) == 3
    assert max(after) < before


@pytest.mark.parametrize("name", [name for name in situations.SITUATIONS if "Peak" not in name])
def test_our_column_of_the_situations_table(name):
    assert situations.outcome(situations.SITUATIONS[name], WRAPS["ours"]) == "ok"


@pytest.mark.filterwarnings("ignore::UserWarning:(deel|torch)")
@pytest.mark.slow
def test_the_benchmarks_run(tmp_path, capsys):
    bench(["--quick", "--out", str(tmp_path)])
    assert capsys.readouterr().out.count("###") == 31
    assert (tmp_path / "accuracy.png").exists()


def test_the_gpu_check_fails_without_a_gpu(capsys):
    with mock.patch.object(torch.cuda, "is_available", return_value=False):
        assert gpu_check.main([]) == 1
    assert "sees no GPU" in capsys.readouterr().err


@pytest.mark.parametrize("codes", [(0, 0), (1, 0), (0, 1)])
def test_the_gpu_check_names_the_card_and_fails_if_a_part_does(codes, capsys):
    card = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "get_device_name": lambda _: "Card 9",
    }
    results = [mock.Mock(returncode=code) for code in codes]
    with mock.patch.multiple(torch.cuda, **card), mock.patch("subprocess.run", side_effect=results):
        assert gpu_check.main([]) == max(codes)
    report = capsys.readouterr().out
    assert "Result on Card 9" in report
    assert report.count("FAILED") == sum(codes)
