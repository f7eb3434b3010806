"""What `experiments.benchmark` compares. Each module measures one toolkit, in its own process."""
