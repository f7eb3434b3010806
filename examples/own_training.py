"""Your own loss, metric, optimiser and callback, in a run that still resumes and uses every device.

The first three also work from the command:

    nmt-jax train --import=examples.own_training --recipe=quickstart --workdir=runs/covering \\
        --objective.kind=covering --objective.covering.weight=0.2 \\
        --optimizer.kind=lion --schedule.learning_rate=0.003
"""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from nmt_jax import Settings, Translator, setting
from nmt_jax.training import (
    MaximumLikelihood,
    RunConfig,
    Totals,
    register_objective,
    register_optimizer,
    train,
)


@dataclasses.dataclass(frozen=True)
class CoveringSettings(Settings):
    weight: float = setting(0.1, "Of the penalty on unread source tokens.", at_least=0)


@register_objective("covering", settings=CoveringSettings)
class Covering(MaximumLikelihood):
    """Adds a penalty for each source token that gets less than 1 of attention in all."""

    def sum_losses(self, model, batch, features, attention):
        likelihood = super().sum_losses(model, batch, features, attention)
        received = jnp.sum(attention, axis=1, where=(batch.target != 0)[..., None])  # 0 is padding.
        unread = jnp.sum(jax.nn.relu(1 - received) ** 2, where=batch.source != 0)
        loss = likelihood.loss + self.config.part(CoveringSettings).weight * unread
        return Totals(loss, likelihood.count, likelihood.metrics | {"unread": unread})


@register_optimizer("lion")
def lion(config, rate, roles):
    decays = jax.tree.map(lambda role: role.kind == "matrix", roles)
    return optax.lion(
        rate, config.beta1, config.beta2, weight_decay=config.weight_decay, mask=decays
    )


def stop_at(bleu):
    """A callback that follows one sentence's probability, and stops when dev is good enough."""

    def callback(moment):
        if "dev_bleu" in moment.metrics:
            [log_prob] = Translator(moment.bundle()).score(["El gato come."], ["The cat eats."])
            moment.record("example_log_prob", log_prob)
            if moment.metrics["dev_bleu"] >= bleu:
                moment.stop(f"dev BLEU reached {bleu}")

    return callback


def main(config, workdir, bleu):
    own = {"objective.kind": "covering", "optimizer.kind": "lion", "schedule.learning_rate": 0.003}
    results = train(config.update(own), workdir, callbacks=[stop_at(bleu)])
    print(f"Stopped after {results['steps']} steps, at dev BLEU {results['dev']['bleu']:.1f}.")
    print(f"{workdir}/metrics.jsonl has the metrics unread and example_log_prob.")


if __name__ == "__main__":
    main(RunConfig.from_recipe("quickstart"), "runs/covering", bleu=50)
