"""`beam_search` over a model that is not ours: a character trigram model of a few words."""

import jax
import jax.numpy as jnp
import numpy as np

from nmt_jax.decoding import beam_search

LETTERS = "^$abcdefghijklmnopqrstuvwxyz"  # The first two start and end a word.
COUNTS = {"cat": 4, "cap": 3, "cab": 2, "cod": 6}


def trigram_log_probs():
    counts = np.full((len(LETTERS),) * 3, 1e-9)
    for word, count in COUNTS.items():
        ids = [LETTERS.index(letter) for letter in f"^^{word}$"]
        np.add.at(counts, (ids[:-2], ids[1:-1], ids[2:]), count)
    return jnp.log(counts / counts.sum(axis=2, keepdims=True))


def main():
    table = trigram_log_probs()

    def step(previous, token):
        """The next token's log-probabilities, attention if there is any, and the next state."""
        return table[previous, token], None, token

    # Greedy search takes "a", which 9 of the 15 words have, and so misses the likeliest word.
    for beam_size in (1, 3):
        found = beam_search(
            step, jnp.int32(0), bos_id=0, eos_id=1, beam_size=beam_size, max_length=8
        )
        found = jax.device_get(found)
        word = "".join(LETTERS[i] for i in found.tokens[0, : found.lengths[0] - 1])
        print(f"Beam {beam_size}: {word}, with probability {np.exp(found.log_probs[0]):.2f}")


if __name__ == "__main__":
    main()
