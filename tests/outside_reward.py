"""A reward, written as a user would write it outside the package."""

from nmt_jax.training import register_reward


@register_reward("brevity")
def brevity(hypothesis, reference):
    return -len(hypothesis.split()) / len(reference.split())
