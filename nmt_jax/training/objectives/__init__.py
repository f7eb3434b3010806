"""What training minimises. An objective returns sums, which its caller divides once."""

from nmt_jax.training.objectives import likelihood, reinforcement, risk  # noqa: F401 (they register)
