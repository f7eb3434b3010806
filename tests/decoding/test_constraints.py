import jax
import numpy as np
import pytest

from nmt_jax.decoding import beam_search
from nmt_jax.decoding.constraints import with_prefix, with_terms
from tests.decoding.chain import EOS, IDS, exhaustive, outputs, random_tables, step_of


def test_a_prefix_gives_the_best_outputs_that_start_with_it():
    tables = random_tables(0)
    step, state = with_prefix(step_of(*tables), 0, jax.numpy.array([2, 1, 0]), 2)
    found = beam_search(step, state, beam_size=8, max_length=4, **IDS)
    expected = [x for x in exhaustive(*tables) if x[1][:2] == [2, 1]]
    assert outputs(found) == [tokens for _, tokens in expected]
    np.testing.assert_allclose(found.scores[:3], [score for score, _ in expected], rtol=1e-5)


@jax.jit
def with_two_terms(log_probs, attention, cue):
    terms = jax.numpy.array([[0, 1, cue], [2, 3, -1], [-1, -1, -1]])
    continues = np.arange(5) == 4
    step, state = with_terms(
        step_of(log_probs, attention), 0, terms, continues=continues, eos_id=EOS
    )
    return beam_search(step, state, beam_size=4, max_length=12, **IDS)


@pytest.mark.parametrize("seed", range(10))
def test_every_finished_output_has_each_term_once(seed):
    found = with_two_terms(*random_tables(seed, vocab=5, length=12), 3 if seed % 2 else -1)
    assert found.finished[0]
    for tokens in outputs(found):
        assert [tokens.count(x) for x in (6, 7, 8)] == [1, 1, 0]
        assert seed % 2 == 0 or 3 not in tokens


def test_a_term_takes_the_place_of_the_whole_word_that_attends_to_it():
    own, focus = [1, 2, 4, 3, *[EOS] * 8], [1, 2, 2, 0, *[1] * 8]
    log_probs = np.log(np.eye(5)[own] * 0.95 + 0.01)[:, None].repeat(5, axis=1)
    attention = (np.eye(3)[focus] * 0.97 + 0.01)[:, None].repeat(5, axis=1)
    assert outputs(with_two_terms(log_probs, attention, 3))[0] == [1, 7, 5, 6, EOS]
