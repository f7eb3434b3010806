"""Gives the log-probability of each translation in a corpus of any size, in nats.

  python -m experiments.score --model_dir=runs/es-en --source=mined.es --target=mined.en

Each pair gives one line. A pair with more than 1,024 tokens on a side is not scored: its line
is -inf, or in JSON Lines has null for the log-probability.
"""

import json
import logging
import math
from collections.abc import Sequence
from typing import Any

from absl import flags

from experiments import process
from experiments.arguments import Arguments, one_file
from experiments.outputs import open_output
from nmt_jax import PairScore, Translator, UserError
from nmt_jax.bundle import find_bundle
from nmt_jax.config import describe
from nmt_jax.data.corpus import stream_pairs
from nmt_jax.data.text import STANDARD_STREAM
from nmt_jax.data.tokenizers.base import MAX_TOKENS
from nmt_jax.decoding import DecodeConfig
from nmt_jax.files import contents
from nmt_jax.progress import shown
from nmt_jax.translator import SCORING_SETTINGS

logger = logging.getLogger("nmt_jax")


def main(argv: Sequence[str]) -> None:
    arguments = Arguments(__doc__)
    add = arguments.add
    model_help = "A model, a workdir or builtin:es-en. Repeat it for an ensemble."
    add(flags.DEFINE_multi_string, "model_dir", [], model_help, required=True)
    add(one_file, "source", None, "Sentences, one a line. It may be compressed.", required=True)
    add(one_file, "target", None, "Their translations, line by line.", required=True)
    add(one_file, "output", STANDARD_STREAM, "Where the scores go; - is standard output.")
    add(flags.DEFINE_string, "encoding", "utf-8", "The encoding of the two files.")
    format_help = "jsonl adds the target's number of tokens, with </s>, and each one's value."
    add(flags.DEFINE_enum, "format", "text", ["text", "jsonl"], format_help)
    others = [name for name in describe(DecodeConfig) if name not in SCORING_SETTINGS]
    arguments.add_settings(DecodeConfig, show_defaults=False, omit=others)
    given = arguments.parse(argv)
    if given.source == given.target == STANDARD_STREAM:
        raise UserError("Only one of --source and --target can be standard input.")

    translator = Translator.load(given.model_dir)
    pairs = stream_pairs(given.source, given.target, given.encoding)
    settings: dict[str, Any] = dict(arguments.changes)
    scores = translator.stream_scores(pairs, **settings)
    models = [x for model in given.model_dir for x in contents(find_bundle(model))]
    inputs, skipped = [given.source, given.target, *models, *arguments.files_read], 0
    with open_output(given.output, inputs) as output, shown("Scoring", None, "pairs"):
        for score in scores:
            skipped += not score.token_log_probs
            line = _as_json(score) if given.format == "jsonl" else f"{score.log_prob:.6f}"
            output.write(f"{line}\n".encode())
    if skipped:
        logger.warning("%d pairs have over %d tokens on a side, and no score.", skipped, MAX_TOKENS)


def _as_json(score: PairScore) -> str:
    record = {
        "log_prob": score.log_prob if math.isfinite(score.log_prob) else None,
        "tokens": len(score.pieces),
        "pieces": score.pieces,
        "token_log_probs": score.token_log_probs,
    }
    return json.dumps(record, ensure_ascii=False)


if __name__ == "__main__":
    process.run(main)
