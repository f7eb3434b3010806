import json

import numpy as np
import pytest

from experiments import evaluate as command
from nmt_jax.evaluation import bleu_by_length, evaluate, paired_bootstrap
from nmt_jax.evaluation.significance import over_seeds_and_sentences, over_sentences, resample
from tests.tiny import toy_splits

REFERENCES = [pair.target for pair in toy_splits().dev]


def noisy(rate, seed, references=REFERENCES):
    rng = np.random.default_rng(seed)
    return [" ".join("x" if rng.random() < rate else w for w in x.split()) for x in references]


def seeds(scores, draws=((0, 0),) * 3):
    return [np.array([x, *np.add(x, own)], float) for x, own in zip(scores, draws, strict=True)]


@pytest.mark.parametrize("metric", ["bleu", "chrf"])
def test_the_first_score_is_sacrebleus_and_identical_systems_never_differ(metric):
    output = noisy(0.2, 0)
    scores, other = resample([output, noisy(0.2, 1)], REFERENCES, metric, "13a")
    assert scores[0] == evaluate(output, REFERENCES)[metric] and scores[1:].std() > 0.3
    assert paired_bootstrap(output, output, REFERENCES, metric=metric) == (0, 0, 0, 1)
    for paired in (False, True):
        for runs in ([scores, other], [scores, scores]):
            found = over_seeds_and_sentences(runs, runs, paired=paired)
            assert (found.value, found.p, found.significant) == (0, 1, False)


def test_the_bootstrap_by_hand():
    # The difference is 97, and the 99 draws stray from it by 1 to 99: three of them, and the
    # corpus itself, by 97 or more. The 96th of these 100 strays is the margin.
    strays = np.arange(100) * (-1) ** np.arange(100)
    assert over_sentences(np.full(100, 3), 100 + strays) == (97, 1, 193, 0.04)


def test_welchs_interval_by_hand():
    # Variances of 1 and 4 give a standard error of sqrt(5 / 3), on 50 / 17 degrees of freedom.
    found = over_seeds_and_sentences(seeds([10, 11, 12]), seeds([13, 15, 17]))
    assert found.value == 4 and found.high - 4 == pytest.approx(3.219 * (5 / 3) ** 0.5, rel=1e-3)
    # In pairs, the differences are 3, 4 and 5, on 2 degrees of freedom.
    found = over_seeds_and_sentences(seeds([10, 11, 12]), seeds([13, 15, 17]), paired=True)
    assert found.high - 4 == pytest.approx(4.303 / 3**0.5, rel=1e-3)
    assert found.p == pytest.approx(1 - (48 / 50) ** 0.5)


def test_sentences_widen_the_interval_once():
    # All seeds agree, and the draws move them together by 2: a normal interval.
    found = over_seeds_and_sentences(seeds([9] * 3), seeds([10] * 3, [(2, -2)] * 3))
    assert (found.low, found.high) == pytest.approx((1 - 3.92, 1 + 3.92), abs=1e-3)
    # Draws that move a single seed are that seed's luck, which the seeds' variance already has.
    alone = over_seeds_and_sentences(seeds([9] * 3), seeds([9, 10, 11], [(3, -3), (0, 0), (0, 0)]))
    assert alone == pytest.approx(over_seeds_and_sentences(seeds([9] * 3), seeds([9, 10, 11])))


@pytest.mark.parametrize("spreads", [(0.1, 0, 1), (0, 0, 1), (0.02, 1, 0.5), (0.1, 1, 1)])
def test_false_alarms_over_seeds_stay_near_one_in_twenty(spreads):
    """A sentence's score has a part from the seed, one from the system, and one from both."""
    rng, size, trials, alarms = np.random.default_rng(0), 100, 600, 0
    draws = np.vstack([np.ones(size), rng.multinomial(size, [1 / size] * size, 200)]) / size
    for _ in range(trials):
        shapes = zip(spreads, [(2, 3, 1), (2, 1, size), (2, 3, size)], strict=True)
        scores = sum(rng.normal(0, spread, shape) for spread, shape in shapes)
        alarms += over_seeds_and_sentences(*(scores @ draws.T)).significant
    assert 0.02 < alarms / trials < 0.08


def test_false_alarms_between_outputs_stay_near_one_in_twenty_and_real_gaps_are_found():
    outputs = [noisy(0.2, seed) for seed in range(40)]
    *equal, worse = resample([*outputs, noisy(0.35, 0)], REFERENCES, "bleu", "13a")
    alarms = [over_sentences(x, y).significant for i, x in enumerate(equal) for y in equal[:i]]
    assert 0.015 < np.mean(alarms) < 0.1
    assert all(over_sentences(x, worse).high < 0 for x in equal)


def test_bleu_by_length_groups_by_the_references_tokens():
    references = ["a b c d", "a b c d e.", "q r s t u v w x y z z z z"]
    hypotheses = ["a b c d", "a b c d x.", "q"]
    groups = bleu_by_length(hypotheses, references, width=4)
    assert [(x["least"], x["most"], x["sentences"]) for x in groups] == [
        (1, 4, 1),
        (5, 8, 1),
        (13, 16, 1),
    ]
    by_hand = 100 * (5 / 6 * 3 / 5 * 2 / 4 * 1 / 3) ** 0.25
    assert [x["bleu"] for x in groups] == pytest.approx([100, by_hand, 0])


def test_evaluate_tests_each_system_against_the_first(tmp_path, capsys):
    texts = {"reference": REFERENCES, "a": noisy(0.1, 0), "b": noisy(0.4, 0)}
    for name, lines in texts.items():
        (tmp_path / name).write_text("\n".join(lines))
    flags = [f"--reference={tmp_path}/reference", *(f"--hypothesis={tmp_path}/{x}" for x in "aab")]
    command.main([*flags, "--format=json", "--by_length=5"])
    first, same, worse = json.loads(capsys.readouterr().out)
    assert "bleu_difference" not in first and same["chrf_difference"]["p"] == 1
    assert worse["bleu_difference"]["value"] == worse["bleu"] - first["bleu"]
    assert sum(x["sentences"] for x in first["by_length"]) == 200
    command.main([*flags, "--metric=bleu"])
    lines = capsys.readouterr().out.splitlines()
    assert lines[2].endswith("p = 1.000: not significant") and "p = 0.001: a sig" in lines[4]
