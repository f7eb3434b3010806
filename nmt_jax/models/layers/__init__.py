"""The parts that wirings are made of."""
