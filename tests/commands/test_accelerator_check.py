"""The check's verdicts. `make accelerator-check` runs the whole of it."""

import jax
import pytest

from experiments import process
from experiments.benchmarks import accelerator_check, parity


def test_parity_passes_and_sees_rounding():
    errors = parity.compare("gnmt_v2")
    assert min(errors["bfloat16"].values()) > max(errors["float32"].values())

    def verdicts(errors):
        return [x[2] for x in accelerator_check.parity_lines({"errors": {"gnmt_v2": errors}})]

    assert verdicts(errors) == [True, True]
    assert verdicts({"float32": errors["bfloat16"], "bfloat16": {"x": float("nan")}}) == [False] * 2


def test_a_part_that_fails_is_named_in_the_report(monkeypatch, capsys):
    monkeypatch.setenv("JAX_PLATFORMS", "abacus")
    with pytest.raises(SystemExit, match="1"):
        accelerator_check.main([])
    assert "| experiments.benchmarks.parity | Exit status 1 | FAILED |" in capsys.readouterr().out


@pytest.mark.parametrize(("platforms", "expected"), [("cpu", False), ("cuda,cpu", True)])
def test_malloc_is_left_alone_for_an_accelerator(platforms, expected, monkeypatch):
    monkeypatch.setattr(type(jax.config), "jax_platforms", platforms)
    assert process._expects_accelerator() == expected
