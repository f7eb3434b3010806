"""From gradients to weights: optimisers, their rates, and the mean of checkpoints."""
