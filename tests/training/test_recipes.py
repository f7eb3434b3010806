"""Every recipe trains, shrunk, and every architecture works with every tokenizer."""

import pytest

from nmt_jax import Translator
from nmt_jax.training import RunConfig, train
from tests.tiny import ARCHITECTURES, random_bundle, write_corpus


@pytest.mark.parametrize(
    ("recipe", "changes"),
    [
        ("cs224n", {}),
        ("gnmt_paper", {"model.layers": 3, "tokenizer.kind": "mixed", "train.remat": True}),
        (
            "gnmt_v2_wmt",
            {"model.layers": 2, "tokenizer.kind": "char", "train.precision": "bfloat16"},
        ),
    ],
)
def test_the_papers_recipes_train(recipe, changes, tmp_path):
    small = {
        "model.embed_size": 8,
        "model.hidden_size": 8,
        "train.max_steps": 2,
        "train.buckets": 1,
    }
    small |= {"data.max_length": 100, "decode.beam_size": 1} | write_corpus(tmp_path)
    results = train(RunConfig.from_recipe(recipe).update(small | changes), tmp_path / "run")
    assert results["steps"] == 2 and ("course_bleu" in results["test"]) == (recipe == "cs224n")


@pytest.mark.parametrize("kind", ["wordpiece", "word", "char", "mixed"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_architecture_translates_with_every_tokenizer(architecture, kind, tmp_path):
    random_bundle(architecture, kind).save(tmp_path)
    translator = Translator.load(tmp_path)
    [[found]] = translator.translate_nbest(["El gato 🦙."], 1, beam_size=1)
    assert found.log_prob < 0 and found.source_pieces == translator.tokenizers.source.split(
        "El gato 🦙."
    )
