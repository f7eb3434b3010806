"""A new attention, registered and compared with the course's over two seeds.

From this folder, the command does the same:

    nmt-jax ablate --import=new_attention --recipe=quickstart --workdir=runs/attention \\
        --vary=model.attention=multiplicative,scaled --seeds=2
"""

import jax.numpy as jnp

from nmt_jax.ablation import ablate
from nmt_jax.models import Attention, register_attention
from nmt_jax.training import RunConfig


@register_attention("scaled")
class ScaledDotProduct(Attention):
    """The Transformer's score. The base class projects the keys, masks, and takes the softmax."""

    def make_weights(self):
        return self.linear("query", self.query_size, self.size)

    @staticmethod
    def score(weights, queries, keys):
        return jnp.einsum("btk,bsk->bts", weights(queries), keys) / keys.shape[-1] ** 0.5


def main(config, workdir):
    report = ablate(config, workdir, {"model.attention": ["multiplicative", "scaled"]}, seeds=2)
    for cell in report["cells"]:
        print(f"{cell['values']['model.attention']}: BLEU {cell['bleu']['mean']:.1f}")
    print(f"The interval of the difference is in {workdir}/report.md.")


if __name__ == "__main__":
    main(RunConfig.from_recipe("quickstart"), "runs/attention")
