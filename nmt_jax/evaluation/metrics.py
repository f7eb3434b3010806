"""BLEU and chrF on raw text, by sacreBLEU, and the course's BLEU."""

import dataclasses
import logging
import math
from collections import defaultdict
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
    check_corpus(hypotheses, references)
    if unknown := set(metrics) - set(METRICS):
        raise UserError(f"Unknown metric {unknown.pop()!r}. Choose from {', '.join(METRICS)}.")
    corpus = list(hypotheses), [list(references)]
    scores: dict[str, Any] = {}
    if "bleu" in metrics:
        bleu = scorer("bleu", bleu_tokenizer)
        scores |= {"bleu": bleu.corpus_score(*corpus).score, "signature": str(bleu.get_signature())}
    if "chrf" in metrics:
        chrf = scorer("chrf", bleu_tokenizer)
        scores["chrf"] = chrf.corpus_score(*corpus).score
        scores["chrf_signature"] = str(chrf.get_signature())
    if "course_bleu" in metrics:
        scores["course_bleu"] = course_bleu(hypotheses, references)
    return scores


def bleu_by_length(
    hypotheses: Sequence[str],
    references: Sequence[str],
    *,
    width: int = 10,
    bleu_tokenizer: str = EvaluationConfig.bleu_tokenizer,
) -> list[dict[str, Any]]:
    """The "bleu" of the "sentences" whose references have "least" to "most" of BLEU's tokens."""
    check_corpus(hypotheses, references)
    if width < 1:
        raise UserError(f"The width of a group must be at least 1, not {width}.")
    bleu, groups = scorer("bleu", bleu_tokenizer), defaultdict(list)
    for hypothesis, reference in zip(hypotheses, references, strict=True):
        length = max(1, len(bleu.tokenizer(reference).split()))
        groups[(length - 1) // width].append((hypothesis, reference))
    return [
        {"least": i * width + 1, "most": (i + 1) * width, "sentences": len(pairs)}
        | {"bleu": bleu.corpus_score([x for x, _ in pairs], [[y for _, y in pairs]]).score}
        for i, pairs in sorted(groups.items())
    ]


def scorer(metric: str, bleu_tokenizer: str) -> Any:
    """sacreBLEU's object for "bleu" or "chrf"."""
    EvaluationConfig(bleu_tokenizer=bleu_tokenizer)
    if metric not in METRICS[:2]:
        raise UserError(f"The metric must be bleu or chrf, not {metric!r}.")
    return (
        sacrebleu.CHRF()
        if metric == "chrf"
        else sacrebleu.BLEU(force=True, tokenize=bleu_tokenizer)
    )


def check_corpus(hypotheses: Sequence[str], references: Sequence[str]) -> None:
    """sacreBLEU checks no shapes."""
    if isinstance(hypotheses, str) or isinstance(references, str):
        raise UserError("Give lists of sentences, not single strings.")
    if len(hypotheses) != len(references) or not len(references):
        raise UserError(
            f"Cannot score {len(hypotheses)} hypotheses against {len(references)} references."
        )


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
