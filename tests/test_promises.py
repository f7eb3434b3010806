"""What every later release must keep: the public names, the flags, and the saved formats."""

import json
import re
import shutil

import pytest

from experiments import train
from nmt_jax import Translator
from tests import public_surface
from tests.tiny import ROOT
from tests.training.watching import metrics

FORMAT_1 = ROOT / "tests/fixtures/format_1"  # Never made again: it stands for users' files.
EXPECTED = json.loads((FORMAT_1 / "expected.json").read_bytes())


def test_no_public_name_argument_or_flag_has_changed():
    pinned, now = set(public_surface.PINNED.read_text().splitlines()), set(public_surface.surface())
    assert not pinned - now, "These were promised."
    assert not now - pinned, "To promise these too, run python -m tests.public_surface."


def test_the_manual_has_every_public_name_and_flag():
    manual = (ROOT / "docs/python.md").read_text("utf-8")
    for name, _ in public_surface.public_objects():
        assert re.search(rf"\b{name.rpartition('.')[2]}\b", manual), name
    assert public_surface.REFERENCE.read_text("utf-8") == public_surface.reference()


def test_the_manuals_links_and_named_tests_exist():
    tests = "".join(path.read_text("utf-8") for path in ROOT.glob("tests/**/*.py"))
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        text = page.read_text("utf-8")
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8")) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]
            assert anchor in anchors, (page, anchor)
        for name in re.findall(r"`(test_\w+)`", text):
            assert f"def {name}(" in tests or name in ("test_2016_flickr", "test_sets"), (
                page,
                name,
            )


@pytest.mark.parametrize("name", EXPECTED["models"])
def test_a_format_1_model_gives_its_output(name):
    translator, expected = Translator.load(FORMAT_1 / name), EXPECTED["models"][name]
    assert translator.translate(EXPECTED["sources"]) == expected["translations"]
    scores = translator.score(EXPECTED["sources"], EXPECTED["targets"])
    assert scores == pytest.approx(expected["scores"], rel=1e-3)


def test_a_format_1_workdir_resumes(tmp_path):
    workdir = shutil.copytree(FORMAT_1 / "workdir", tmp_path / "run")
    train.main([f"--flagfile={workdir}/flags.cfg", f"--workdir={workdir}", "--train.max_steps=6"])
    assert [x["loss"] for x in metrics(workdir)] == pytest.approx(EXPECTED["losses"], rel=1e-4)
