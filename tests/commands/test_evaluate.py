"""Files that could be scored wrongly without a word."""

import json

import pytest
import sacrebleu

from experiments import evaluate
from nmt_jax import UserError
from nmt_jax.evaluation import metrics

LINES = ["el niño come pan cada día", "la niña bebe agua muy fría"]
OTHERS = ["el niño come mucho pan hoy", "la niña toma agua muy fría"]
OUTPUT = ["el niño come pan cada día", "la niña toma agua muy fría"]


@pytest.fixture
def run(tmp_path, capsys):
    def run(*flags, **files):
        for name, content in files.items():
            (tmp_path / name).write_bytes(
                content if isinstance(content, bytes) else "\n".join(content).encode()
            )
        named = [f"--{name.rstrip('2')}={tmp_path / name}" for name in files]
        evaluate.main([*named, *flags, "--format=json"])
        return json.loads(capsys.readouterr().out)

    return run


def test_several_references_are_sacrebleus(run):
    references = {"reference": LINES, "reference2": OTHERS}
    first, second = run("--by_length=9", hypothesis=OUTPUT[::-1], hypothesis2=OUTPUT, **references)
    assert first["chrf"] == sacrebleu.corpus_chrf(OUTPUT[::-1], [LINES, OTHERS]).score
    assert second["bleu"] == second["by_length"][0]["bleu"] == pytest.approx(100)
    assert second["bleu_difference"]["value"] == pytest.approx(100 - first["bleu"])
    assert second["signature"].startswith("nrefs:2")
    with pytest.raises(UserError, match="reference2 has 1 lines"):
        run(hypothesis=OUTPUT, reference=LINES, reference2=OTHERS[:1])


def test_our_json_lines_are_scored_as_their_text(run, caplog):
    records = [json.dumps({"text": x, "nbest": []}) for x in LINES]
    assert run(hypothesis=records, reference=LINES)["bleu"] == pytest.approx(100)
    run(hypothesis=['{"a": 1}'] * 2, reference=LINES)
    assert "is JSON Lines, but not translate's" in caplog.text


def test_the_command_lines_reference_overrides_a_flagfiles(run, tmp_path):
    (tmp_path / "a.cfg").write_text("--reference=absent")
    scores = run(f"--flagfile={tmp_path}/a.cfg", hypothesis=LINES, reference=LINES)
    assert scores["signature"].startswith("nrefs:1")


def test_a_table_is_no_reference(run):
    with pytest.raises(UserError, match="reference has columns"):
        run(hypothesis=LINES, reference=[f"x\t{x}" for x in LINES])


def test_a_hypothesis_may_have_its_own_encoding(run):
    old = "\n".join(LINES).encode("cp1252")
    with pytest.raises(UserError, match=r"looks like UTF-8.*--hypothesis_encoding"):
        run("--encoding=cp1252", hypothesis=LINES, reference=old)
    mixed = run("--encoding=cp1252", "--hypothesis_encoding=utf-8", hypothesis=LINES, reference=old)
    assert mixed["chrf"] == run("--encoding=cp1252", hypothesis=old, reference=old)["chrf"] == 100


def test_a_tokeniser_that_is_not_installed_names_its_package(run, monkeypatch):
    monkeypatch.setattr("sacrebleu.tokenizers.tokenizer_ja_mecab.MeCab", None)
    with pytest.raises(UserError, match=r"ja-mecab.*pip install"):
        run("--bleu_tokenizer=ja-mecab", hypothesis=LINES, reference=LINES)


def test_thai_gets_the_warning_of_unspaced_text(caplog):
    metrics.warn_of_unspaced_text(["ฉันหิวข้าวมาก"], "13a", "--bleu_tokenizer")
    assert "char for Thai" in caplog.text


def test_ter_and_lowercase_bleu_are_sacrebleus(run):
    loud, references = [x.upper() for x in OUTPUT], {"reference": LINES, "reference2": ["a", "b c"]}
    flag = "--metric=bleu,TER,lowercase_bleu"
    first, second = run(flag, hypothesis=loud, hypothesis2=LINES, **references)
    everyones = list(references.values())
    assert first["ter"] == sacrebleu.corpus_ter(loud, everyones).score > 0 == first["bleu"]
    assert first["lowercase_bleu"] == sacrebleu.corpus_bleu(OUTPUT, everyones).score
    assert "case:lc" in first["lowercase_bleu_signature"] and "tercom" in first["ter_signature"]
    assert second["ter_difference"]["value"] == pytest.approx(-first["ter"])


def test_ter_counts_chinese_by_character_and_refuses_a_huge_line():
    pair = ["我今天很高兴见到你。"], ["我今天很高兴见到他。"]
    assert metrics.evaluate(*pair, metrics=["ter"], bleu_tokenizer="zh")["ter"] == 10
    with pytest.raises(UserError, match="at most 1,000 words"):
        metrics.evaluate(["a " * 1001], ["a"], metrics=["ter"])


def test_marks_are_removed_from_both_files(run):
    cut = [[x.replace(a, b) for x in LINES] for a, b in (("ni", "ni@@ "), ("ía", "í@@ a@@"))]
    assert run("--remove_bpe", hypothesis=cut[0], reference=cut[1])["chrf"] == 100
    assert run(hypothesis=cut[0], reference=cut[1])["chrf"] < 90
