import random

import pytest
from nltk.translate.gleu_score import sentence_gleu

from nmt_jax import UserError
from nmt_jax.evaluation import gleu


def test_gleu_equals_nltks():
    rng = random.Random(0)
    for lengths in [(a, b) for a in range(9) for b in range(9)] * 10:
        hypothesis, reference = (rng.choices("abc", k=n) for n in lengths)
        assert gleu(hypothesis, reference) == pytest.approx(sentence_gleu([reference], hypothesis))


def test_gleu_by_hand():
    # 1, 2 and (1, 2) match once each, of the 4 + 3 + 2 + 1 n-grams of the longer sentence.
    assert gleu([1, 2, 1, 2], [1, 2, 3]) == gleu([1, 2, 3], [1, 2, 1, 2]) == 0.3


def test_gleu_refuses_text_that_is_not_split():
    with pytest.raises(UserError, match="lists of tokens"):
        gleu("the cat", "the cat")
