"""The n-grams that two sentences share, and GLEU (Wu et al. 2016, section 5)."""

from collections import Counter
from collections.abc import Hashable, Sequence

from nmt_jax.errors import UserError


def ngrams(tokens: Sequence[Hashable], n: int) -> Counter[tuple[Hashable, ...]]:
    return Counter(zip(*(tokens[i:] for i in range(n)), strict=False))


def gleu(hypothesis: Sequence[Hashable], reference: Sequence[Hashable]) -> float:
    """The lesser of precision and recall over all 1- to 4-grams of tokens, from 0 to 1.

    Two empty sentences score 0, as in NLTK.
    """
    if isinstance(hypothesis, str) or isinstance(reference, str):
        raise UserError("GLEU compares lists of tokens. Split the sentences first.")
    orders = [(ngrams(hypothesis, n), ngrams(reference, n)) for n in range(1, 5)]
    matches = sum((ours & theirs).total() for ours, theirs in orders)
    return matches / max(1, sum(max(ours.total(), theirs.total()) for ours, theirs in orders))
