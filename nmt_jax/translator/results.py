"""What a `Translator` returns."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True)
class Translation:
    """One output of the search.

    Attributes:
        score: What ranks it: `log_prob` with the length and coverage penalties.
        finished: False if the length cap cut it off.
        pieces: Its tokens, with the final `</s>`.
        attention: A row for each of `pieces` and a column for each of `source_pieces`, on request.
        alignment: Pairs of a source word's number and one of `text`'s, on request.
    """

    text: str
    score: float
    log_prob: float
    finished: bool
    pieces: list[str]
    source_pieces: list[str]
    attention: np.ndarray | None = dataclasses.field(default=None, compare=False, repr=False)
    alignment: list[tuple[int, int]] | None = dataclasses.field(default=None, repr=False)


@dataclasses.dataclass(frozen=True)
class PairScore:
    """How likely a model finds one translation. An over-long pair gets -inf and no token values.

    Attributes:
        log_prob: log P(target | source), in nats: the sum of `token_log_probs`.
        pieces: The target's tokens, with the final `</s>`.
    """

    log_prob: float
    pieces: list[str]
    token_log_probs: list[float]
