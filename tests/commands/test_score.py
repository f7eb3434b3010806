import itertools
import json

import pytest

from experiments import score
from nmt_jax import Translator, UserError
from tests.tiny import random_bundle

PAIRS = [("El gato duerme.", "The cat sleeps."), ("", "A"), ("gato " * 1025, "cat"), ("gato", "")]


@pytest.fixture
def flags(tmp_path):
    random_bundle().save(tmp_path / "model")
    for name, lines in zip(("source", "target"), zip(*PAIRS, strict=True), strict=True):
        (tmp_path / name).write_text("".join(f"{line}\n" for line in lines), "utf-8")
    files = [f"--{name}={tmp_path / name}" for name in ("source", "target")]
    return [f"--model_dir={tmp_path / 'model'}", *files]


def test_each_pair_keeps_its_line(flags, capfd):
    score.main(flags)
    numbers = list(map(float, capfd.readouterr().out.splitlines()))
    score.main([*flags, "--format=jsonl"])
    records = list(map(json.loads, capfd.readouterr().out.splitlines()))
    assert (numbers.pop(2), records.pop(2)["log_prob"]) == (float("-inf"), None)
    expected = Translator(random_bundle()).score(*zip(*PAIRS[:2], PAIRS[3], strict=True))
    assert numbers == pytest.approx(expected, abs=1e-5)
    assert [sum(x["token_log_probs"]) for x in records] == pytest.approx(expected, abs=1e-5)
    assert (
        [x["tokens"] for x in records] == [len(x["token_log_probs"]) for x in records] == [5, 2, 1]
    )


def test_files_of_two_lengths_leave_no_output(flags, tmp_path):
    (tmp_path / "target").write_text("one\n")
    with pytest.raises(UserError, match=r"has 4 lines but .* has 1"):
        score.main([*flags, f"--output={tmp_path / 'scores'}"])
    assert not (tmp_path / "scores").exists()


def test_endless_pairs_are_streamed_and_a_token_sees_only_earlier_ones():
    pairs = itertools.cycle([PAIRS[0], ("El gato duerme.", "The cat")])
    whole, start = itertools.islice(Translator(random_bundle()).stream_scores(pairs, window=3), 2)
    assert start.pieces == ["The", "cat", "</s>"]
    assert start.token_log_probs[:2] == pytest.approx(whole.token_log_probs[:2], abs=1e-5)
