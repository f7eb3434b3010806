"""BLEU and chrF on raw text, by sacreBLEU, and the course's BLEU."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from typing import Any

import regex
import sacrebleu

from nmt_jax.config import Settings, setting
from nmt_jax.errors import UserError
from nmt_jax.evaluation.overlap import ngrams

logger = logging.getLogger(__name__)

METRICS = ("bleu", "chrf", "course_bleu")
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]")


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluationConfig(Settings):
    """The scores."""

    bleu_tokenizer: str = setting(
        "13a",
        "How sacreBLEU splits the target language: zh for Chinese, char for Japanese.",
        choices=("13a", "intl", "zh", "char", "none"),
    )


def default_metrics(tokenizer_kind: str | None) -> tuple[str, ...]:
    """Models with the course's tokens are also scored the course's way."""
    return METRICS if tokenizer_kind == "cs224n" else METRICS[:2]


def evaluate(
    hypotheses: Sequence[str],
    references: Sequence[str],
    *,
    metrics: Sequence[str] = METRICS[:2],
    bleu_tokenizer: str = EvaluationConfig.bleu_tokenizer,
) -> dict[str, Any]:
    """Corpus scores from 0 to 100, by name, with "signature" for BLEU and "chrf_signature"."""
    EvaluationConfig(bleu_tokenizer=bleu_tokenizer)
    if unknown := set(metrics) - set(METRICS):
        raise UserError(f"Unknown metric {unknown.pop()!r}. Choose from {', '.join(METRICS)}.")
    if isinstance(hypotheses, str) or isinstance(references, str):
        raise UserError("Give lists of sentences, not single strings.")
    if len(hypotheses) != len(references) or not len(references):
        raise UserError(
            f"Cannot score {len(hypotheses)} hypotheses against {len(references)} references."
        )
    corpus = list(hypotheses), [list(references)]
    scores: dict[str, Any] = {}
    if "bleu" in metrics:
        bleu = sacrebleu.BLEU(tokenize=bleu_tokenizer, force=True)
        scores |= {"bleu": bleu.corpus_score(*corpus).score, "signature": str(bleu.get_signature())}
    if "chrf" in metrics:
        chrf = sacrebleu.CHRF()
        scores["chrf"] = chrf.corpus_score(*corpus).score
        scores["chrf_signature"] = str(chrf.get_signature())
    if "course_bleu" in metrics:
        scores["course_bleu"] = course_bleu(hypotheses, references)
    return scores


def describe_scores(scores: dict[str, Any]) -> list[str]:
    """One labelled line for each score that `evaluate` gave."""
    templates = {
        "bleu": "BLEU {bleu:.2f} (sacreBLEU {signature})",
        "chrf": "chrF {chrf:.2f} (sacreBLEU {chrf_signature})",
        "course_bleu": "Course BLEU {course_bleu:.3f} (CS224n's, on words split at single spaces; "
        "not comparable with sacreBLEU)",
    }
    return [template.format(**scores) for name, template in templates.items() if name in scores]


def warn_of_unspaced_text(references: Sequence[str], bleu_tokenizer: str, flag: str) -> None:
    """Warns if BLEU would count whole Chinese or Japanese clauses as words."""
    text = "".join(references[:1000])
    if bleu_tokenizer not in ("zh", "char") and len(_UNSPACED.findall(text)) > len(text) / 4:
        logger.warning(
            "The references look Chinese or Japanese, and BLEU on spaces will be near zero. "
            "Pass %s=zh for Chinese, or %s=char for Japanese.",
            flag,
            flag,
        )


def course_bleu(hypotheses: Sequence[str], references: Sequence[str]) -> float:
    """What NLTK's `corpus_bleu` gives on the course's tokens, empty ones included."""
    pairs = [
        (hypothesis.strip().split(" "), reference.strip().split(" "))
        for hypothesis, reference in zip(hypotheses, references, strict=True)
    ]
    log_precision = 0.0
    for n in range(1, 5):
        matches = sum((ngrams(ours, n) & ngrams(theirs, n)).total() for ours, theirs in pairs)
        if not matches:
            return 0.0
        # NLTK counts one n-gram even for a sentence that is too short to have any.
        log_precision += math.log(matches / sum(max(1, len(ours) - n + 1) for ours, _ in pairs)) / 4
    length, reference_length = (sum(len(pair[side]) for pair in pairs) for side in (0, 1))
    return 100 * math.exp(log_precision + min(0, 1 - reference_length / length))
