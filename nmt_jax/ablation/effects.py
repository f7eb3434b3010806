"""Which settings matter to a run, so that two cells which differ in the others are run once."""

from collections.abc import Iterator
from typing import Any

from nmt_jax.data.tokenizers.base import TOKENIZERS
from nmt_jax.models.layers.encoders import FIRST_RESIDUAL_LAYER
from nmt_jax.models.seq2seq import ARCHITECTURES
from nmt_jax.training import RunConfig

_BOOKKEEPING = (
    "train.checkpoint_every train.keep_checkpoints train.log_every train.score_test "
    "train.profile_from train.profile_steps"
)
_ONLY_FOR_SCHEDULES = {
    "schedule.follows schedule.patience schedule.trials": ("patience",),
    "schedule.decay_from": ("linear", "halving"),
    "schedule.halvings": ("halving",),
}


def effective_settings(config: RunConfig) -> dict[str, Any]:
    """The settings that matter, with unset ones worked out. The corpus stands for its paths."""
    settings = _spelled_out(config).flatten()
    idle = {*idle_settings(config), *(name for name in settings if name.startswith("data."))}
    return {x: value for x, value in settings.items() if x not in idle - {"data.max_length"}}


def idle_settings(config: RunConfig) -> dict[str, str]:
    """The settings that change nothing, given the others, each with the reason."""
    return {name: why for names, why in _idle(_spelled_out(config)) for name in names.split()}


def _spelled_out(config: RunConfig) -> RunConfig:
    model = config.model
    wiring = ARCHITECTURES[model.architecture]
    layers, decoder_layers = wiring.depths(model)
    return config.update(
        {
            "model.layers": layers,
            "model.decoder_layers": decoder_layers,
            "model.encoder_size": model.encoder_size or model.hidden_size,
            "model.attention": model.attention or wiring.default_attention,
            "model.attention_size": model.attention_size or model.hidden_size,
        }
    )


def _idle(config: RunConfig) -> Iterator[tuple[str, str]]:
    model, schedule, decode = config.model, config.schedule, config.decode
    yield _BOOKKEEPING, "it is bookkeeping"
    if config.train.init_from:
        given = [x for x in config.flatten() if x.startswith(("model.", "tokenizer."))]
        names = " ".join(x for x in given if x not in ("model.dropout", "model.clipping"))
        yield names, "--train.init_from gives the network and tokenizers"
    if max(model.layers or 0, model.decoder_layers or 0) < FIRST_RESIDUAL_LAYER:
        yield "model.residual", f"residual connections start at layer {FIRST_RESIDUAL_LAYER}"
    if model.attention == "multiplicative":
        yield "model.attention_size", "multiplicative attention has no hidden layer"
    if not TOKENIZERS[config.tokenizer.kind].shared:
        yield "model.share_embeddings", "each side has its own vocabulary"
    if config.tokenizer.kind in ("wordpiece", "char"):
        yield "tokenizer.min_count", "the vocabulary is not of words"
    if config.objective.kind == "ml":
        names = "objective.alpha objective.reward objective.samples objective.sample_length_ratio"
        yield names, "the objective is not mixed"
    if config.train.model_parallel == 1:
        yield "train.pipeline_pieces", "there is one stage"
    if config.optimizer.kind == "sgd":
        yield "optimizer.beta1 optimizer.beta2 optimizer.weight_decay", "SGD is plain"
    for names, kinds in _ONLY_FOR_SCHEDULES.items():
        if schedule.kind not in kinds:
            yield names, f"the schedule is {schedule.kind}"
    if schedule.kind in ("patience", "constant") and not (model.clipping or config.train.init_from):
        yield "schedule.steps", f"the schedule is {schedule.kind}"
    if schedule.sgd_from is None:
        yield "schedule.sgd_learning_rate", "there is no switch to SGD"

    yield "decode.batch_size", "it sets only the speed of the search"
    ranking = "decode.length_penalty decode.coverage_penalty decode.prune_margin decode.shrinking"
    if decode.temperature is not None:
        yield f"{ranking} decode.beam_size", "the output is sampled"
    else:
        yield "decode.seed", "the output is not sampled"
        if decode.beam_size == 1:
            yield ranking, "a beam of 1 ranks nothing"
    if decode.max_length:
        yield "decode.max_length_ratio", "--decode.max_length is set"
