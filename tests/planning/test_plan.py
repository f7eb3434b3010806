import importlib.util
import json

import pytest

from experiments import plan as command
from nmt_jax import UserError
from nmt_jax.planning import estimate, plan
from nmt_jax.planning.machines import find_machine
from nmt_jax.planning.programs import count_kernels
from nmt_jax.training import RunConfig
from tests.tiny import python, tiny_run

SMALL = {"model.embed_size": 16, "model.hidden_size": 16, "tokenizer.vocab_size": 2000}
SMALL |= {"train.batch_sentences": 64, "data.max_length": 9, "optimizer.kind": "adam"}
needs_the_extra = pytest.mark.skipif(
    not importlib.util.find_spec("jax_cuda12_plugin"), reason="needs the extra plan"
)

HLO = """
%fused (x: f32[2]) -> f32[2] {
  ROOT %a = f32[2]{0} copy(%x)
}
%one (x: f32[2]) -> f32[2] {
  ROOT %b = f32[2]{0} fusion(%x), kind=kLoop, calls=%fused
}
%body.1 (x: (s32[], f32[2])) -> (s32[], f32[2]) {
  %c = (f32[2]{0}, /*index=1*/s8[4]{0}) custom-call(%x), metadata={op_name="while(x) copy("}
  %d = f32[2]{0} bitcast(%c)
  ROOT %e = f32[] call(%d), to_apply=%one
}
ENTRY %main (x: f32[2]) -> f32[2] {
  %f = (s32[], f32[2]{0}) while(%x), condition=%one, body=%body.1, backend_config={"known_trip_count":{"n":"10"}}
  ROOT %g = f32[2]{0} conditional(%f, %x, %x), branch_computations={%one, %body.1}
}
"""  # noqa: E501


def with_memory(monkeypatch, limit):
    machine = find_machine("local", 1)._replace(memory_bytes=limit)
    monkeypatch.setattr(estimate, "find_machine", lambda *_: machine)


def test_kernels_count_for_each_trip_of_a_loop():
    assert count_kernels(HLO) == 10 * 2 + 2


def test_a_plan_with_a_corpus(tmp_path):
    found = plan(tiny_run(tmp_path, {"train.max_steps": None, "train.max_epochs": 3}))
    assert (found["pairs"], found["steps_per_epoch"], found["steps"]) == (40, 5, 15)
    assert found["fits"] and found["fits_with"] is None and found["kernels_per_step"] > 0
    assert found["memory_bytes"] > 3 * 4 * found["parameters"]  # Weights, gradient and a moment.
    assert found["seconds"] == pytest.approx(15 * found["seconds_per_step"])


def test_a_plan_from_the_settings_names_a_change_that_fits(monkeypatch, capsys):
    flags = [f"--{name}={value}" for name, value in SMALL.items()] + ["--train.pad_to=1"]
    with_memory(monkeypatch, 2_000_000)
    command.main([*flags, "--format=json"])
    found = json.loads(capsys.readouterr().out)
    source = 2 * (16 + 16) * 64 + 32 * 16  # Two directions, and the keys.
    target, sentence = 3 * 16 * 64 + 48 * 16 + 16 * 2000, 2 * 32 * 16
    assert found["flops_per_step"] == 6 * 64 * (9 * source + 10 * target + sentence)
    assert found["parameters"] == source + target + sentence + 3 * 64
    assert not found["fits"] and found["pairs"] is None and found["seconds_per_step"] is None
    assert found["fits_with"][0].startswith("--train.micro_batches=")
    command.main([*flags, *found["fits_with"]])
    assert "Fits                  yes" in capsys.readouterr().out


def test_weights_that_do_not_fit_need_a_smaller_model(monkeypatch):
    with_memory(monkeypatch, 600_000)
    flags = plan(RunConfig().update(SMALL))["fits_with"]
    assert {"--model.hidden_size=8", "--model.hidden_size=4"} & set(flags)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "v100"}, "Choose from local, h100, a100"),
        ({"devices": 0}, "between 1 and 1024"),
        ({"devices": 1000}, "give --device=h100 or a100"),
    ],
)
def test_a_machine_that_does_not_exist_is_refused(options, message):
    with pytest.raises(UserError, match=message):
        plan(RunConfig(), **options)


@needs_the_extra
def test_the_kernels_and_memory_of_gnmt_v2_on_an_h100():
    """128 sentences of 32 tokens. The bounds are the gradient's, with Adam's share added."""
    flags = "--recipe=gnmt_v2_wmt --device=h100 --train.batch_sentences=128 --data.max_length=31"
    plain = {"XLA_FLAGS": "", "JAX_OPTIMIZATION_LEVEL": "UNKNOWN"}
    result = python("-m", "experiments.plan", *flags.split(), "--format=json", **plain)
    assert result.returncode == 0, result.stderr.decode()
    found = json.loads(result.stdout)
    assert found["largest_batch"] == {"rows": 128, "source": 32, "target": 32}
    assert 1000 < found["kernels_per_step"] <= 2000 + 100
    assert 0 < found["memory_bytes"] - 16 * found["parameters"] <= 1500 * 2**20
    assert found["seconds_per_step_lower_bound"] == pytest.approx(found["flops_per_step"] / 989e12)
