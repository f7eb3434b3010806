"""Our parts and the examples keep their contracts, and each usual mistake is named."""

import itertools

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen as nn

import examples.own_training
import examples.transformer  # noqa: F401
from nmt_jax import UserError
from nmt_jax.contracts import check_part
from nmt_jax.data import register_data_set, register_tokenizer
from nmt_jax.data.tokenizers.words import WordTokenizer
from nmt_jax.models import register_architecture
from nmt_jax.training import (
    MaximumLikelihood,
    Totals,
    register_objective,
    register_optimizer,
    register_schedule,
)
from tests.outside_model import BagOfWords, BagSettings

PARTS = {
    "model.architecture": "rnmt_plus transformer bag copies",
    "model.cell": "gru",
    "tokenizer.kind": "wordpiece word char mixed tokens cs224n",
    "data.name": "toy-es-en",
    "objective.kind": "covering mixed",
    "optimizer.kind": "muon adam sgd lion",
    "schedule.kind": "patience linear halving constant inverse_sqrt",
}
ON_A_BAG = {"model.architecture": "bag"}  # It compiles at once.


@pytest.mark.parametrize(("flag", "name"), [(x, y) for x in PARTS for y in PARTS[x].split()])
def test_a_part_keeps_its_contract(flag, name):
    settings = {"model.layers": 1} if flag != "model.architecture" else {}
    check_part(flag, name, settings=ON_A_BAG if name == "mixed" or "optim" in flag else settings)


@register_architecture("reads_padding", settings=BagSettings)
class ReadsPadding(BagOfWords):
    def encode(self, source, mask, *, dropout=None):
        return super().encode(source, mask | True)


@register_architecture("looks_ahead", settings=BagSettings)
class LooksAhead(BagOfWords):
    def embed_target(self, tokens):
        return super().embed_target(tokens) + super().embed_target(tokens[:, -1:])


@register_architecture("forgets_its_state", settings=BagSettings)
class Forgets(BagOfWords):
    def decode(self, memory, state, tokens, *, dropout=None):
        return *super().decode(memory, state, tokens)[:2], state


@register_architecture("gives_logits", settings=BagSettings)
class GivesLogits(BagOfWords):
    def log_probs(self, features):
        return self.output(features)


@register_architecture("cuts_its_gradient", settings=BagSettings)
class CutsGradient(BagOfWords):
    def log_probs(self, features):
        return super().log_probs(0.5 * (features + jax.lax.stop_gradient(features)))


@register_objective("a mean")
class Mean(MaximumLikelihood):
    def sum_losses(self, *arguments):
        totals = super().sum_losses(*arguments)
        return Totals(totals.loss / jnp.maximum(totals.count, 1), totals.count, {})


@register_tokenizer("reads specials")
class ReadsSpecials(WordTokenizer):
    def encode(self, text):
        return [
            1 if x == "s" else i
            for x, i in zip(self.split(text), super().encode(text), strict=True)
        ]


@register_architecture("copies", settings=BagSettings)
class Copies(BagOfWords):
    """Its features bring the source's ids, and its methods need their `dropout`."""

    def encode(self, source, mask, *, dropout):
        memory, state = super().encode(source, mask)
        return (dropout(memory, "memory"), source * mask), state

    def decode(self, memory, state, tokens, *, dropout):
        hidden, _, state = super().decode(memory[0], state, tokens)
        return (dropout(hidden, "hidden"), memory[1]), None, state

    def log_probs(self, features):
        hidden, source = features
        present = jax.nn.one_hot(source, self.target_vocab_size).at[..., 0].set(0).sum(axis=1)
        return nn.log_softmax(self.output(hidden) + present[:, None])


CALLS = itertools.count()
register_optimizer("own rate")(lambda config, rate, roles: optax.adam(0.1))
register_optimizer("uphill")(lambda config, rate, roles: optax.scale(rate))
register_schedule("counts calls")(lambda config, step, horizon: 1 / (1 + next(CALLS)))
register_data_set("changes")(lambda config: [[("a", str(next(CALLS)))]] * 3)


@pytest.mark.parametrize(
    ("flag", "name", "promise"),
    [
        ("model.architecture", "reads_padding", "under the source's mask"),
        ("model.architecture", "looks_ahead", "later target token"),
        ("model.architecture", "forgets_its_state", "a token at a time"),
        ("model.architecture", "gives_logits", "add up to 1"),
        ("model.architecture", "cuts_its_gradient", "the slope of the loss"),
        ("objective.kind", "a mean", "sums, not means"),
        ("optimizer.kind", "own rate", "a rate of 0"),
        ("optimizer.kind", "uphill", "down the gradient"),
        ("schedule.kind", "counts calls", "its arguments alone"),
        ("tokenizer.kind", "reads specials", "never gives ids 0 to 2"),
        ("data.name", "changes", "the same pairs"),
    ],
)
def test_a_broken_promise_is_named(flag, name, promise):
    with pytest.raises(AssertionError, match=promise):
        check_part(flag, name, settings={} if flag == "model.architecture" else ON_A_BAG)


def test_a_flag_that_chooses_no_part_is_refused():
    with pytest.raises(UserError, match=r"Those that do are model\.architecture"):
        check_part("cell", "gru")
