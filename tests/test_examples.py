import math
import re

import pytest

from examples import classifier, fine_tune, new_attention, own_loop, own_search, own_training, probe
from tests.tiny import tiny_run
from tests.training.watching import metrics


def figures(capsys):
    return [float(x) for x in re.findall(r"\d+\.\d+", capsys.readouterr().out)]


def test_the_encoder_in_a_classifier_from_linen(capsys):
    classifier.main()
    assert figures(capsys)[0] > 0.9


def test_the_encoder_in_a_classifier_from_nnx(capsys):
    pytest.importorskip("flax.nnx", exc_type=ImportError)  # It lags behind new releases of JAX.
    from examples import classifier_nnx

    classifier_nnx.main()
    assert figures(capsys)[0] > 0.9


def test_a_new_attention_is_compared(tmp_path, capsys):
    new_attention.main(tiny_run(tmp_path), tmp_path / "study")
    assert re.findall(r"(\w+): BLEU", capsys.readouterr().out) == ["multiplicative", "scaled"]
    assert len(list(tmp_path.glob("study/runs/attention=scaled/seed-*/results.json"))) == 2


def test_beam_search_over_another_model(capsys):
    own_search.main()
    assert capsys.readouterr().out.splitlines() == [
        f"Beam 1: cat, with probability {4 / 15:.2f}",
        f"Beam 3: cod, with probability {6 / 15:.2f}",
    ]


def test_a_loop_of_ones_own_learns(capsys):
    own_loop.main()
    assert figures(capsys)[0] > 50


def test_fine_tuning_the_built_in_model(tmp_path, capsys):
    fine_tune.main(tmp_path)
    before, after = capsys.readouterr().out.splitlines()
    assert before.endswith("the cat?") and after.endswith("the jack?")


def test_ones_own_loss_optimiser_and_callback(tmp_path, capsys):
    config = tiny_run(tmp_path, {"train.eval_every": 2, "objective.label_smoothing": 0})
    own_training.main(config.update({"objective.covering.weight": 2}), tmp_path / "run", bleu=0)
    assert "Stopped after 2 steps" in capsys.readouterr().out
    line = metrics(tmp_path / "run")[-1]
    assert line["example_log_prob"] < 0 < line["unread"]
    assert line["loss"] == pytest.approx(math.log(line["train_perplexity"]) + 2 * line["unread"])


def test_probing_finds_the_word_that_was_changed(capsys):
    probe.main()
    rows = [x.split() for x in capsys.readouterr().out.splitlines() if x.startswith("  ")]
    assert min(rows[:9], key=lambda x: x[1])[0] == "▁meat"
    assert max(rows[9:], key=lambda x: x[1])[0] == "▁pes"
