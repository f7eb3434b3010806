import jax
import numpy as np
from flax import linen as nn
from flax import traverse_util

from nmt_jax import Translator
from nmt_jax.bundle import Bundle
from nmt_jax.models import (
    ModelConfig,
    Role,
    build_model,
    initialize,
    register_architecture,
    weight_roles,
)
from tests.outside_model import BagOfWords
from tests.tiny import random_bundle, tiny_model


@register_architecture("zoo")
class Zoo(BagOfWords):
    def setup(self):
        self.targets = self.sources = nn.Embed(self.target_vocab_size, 8)

    @nn.compact
    def decode(self, memory, state, tokens, *, dropout=None):
        x = nn.MultiHeadDotProductAttention(2, name="heads")(self.embed_target(tokens))
        x = nn.RMSNorm(name="norm")(nn.Conv(8, (3,), name="conv")(x))
        layers = nn.scan(
            lambda layer, x, _: (layer(x), None),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=3,
        )
        x, _ = layers(nn.Dense(8, name="stack"), x, None)
        x = nn.Dense(12, name="as_wide_as_the_vocabulary")(x)
        x = nn.remat(nn.Dense)(self.target_vocab_size, name="output")(x)
        self.param("raw", nn.initializers.ones, (3, 4))
        self.declare_weight("positions_kernel", Role("embedding"), nn.initializers.ones, (3, 4))
        return x, None, state

    def log_probs(self, features):
        return features


def roles_of(model):
    return traverse_util.flatten_dict(weight_roles(model), sep="/")


def test_stock_layers_get_their_usual_roles_and_a_declared_one_wins():
    roles = roles_of(build_model(ModelConfig(architecture="zoo"), 12, 12))
    assert {name: x for name, x in roles.items() if x != Role("vector")} == {
        "targets/embedding": Role("embedding"),
        **{f"heads/{x}/kernel": Role("matrix", outputs=2) for x in ("query", "key", "value")},
        "heads/out/kernel": Role("matrix", inputs=2),
        "conv/kernel": Role("matrix", inputs=2),
        "output/kernel": Role("output"),
        "norm/scale": Role("gain"),
        "as_wide_as_the_vocabulary/kernel": Role("matrix"),
        "stack/kernel": Role("matrix"),
        "raw": Role("matrix"),
        "positions_kernel": Role("embedding"),
    }


def test_our_layers_declare_theirs_under_rematerialisation_too():
    model, _ = tiny_model("rnmt_plus", tie_embeddings=False)
    roles = roles_of(model.clone(remat=True))
    assert roles == roles_of(model)
    names = (
        "softmax_kernel",
        "target_embedding",
        "encoder/layer_1/forward/gain",
        "decoder/layer_2/input_kernel",
    )
    assert [roles[x].kind for x in names] == ["output", "embedding", "gain", "matrix"]


def test_a_range_for_first_weights_leaves_gains_at_one():
    params = initialize(tiny_model("bag", init_range=0.01)[0], jax.random.key(0))["params"]
    assert (params["norm"]["scale"] == 1).all() and np.abs(params["hidden"]["kernel"]).max() <= 0.01


def test_stock_layers_are_saved_in_8_bits(tmp_path):
    bundle, pair = random_bundle("bag"), (["El gato."], ["The cat."])
    bundle.quantized().save(tmp_path / "new")
    with np.load(tmp_path / "new/weights.npz") as saved:
        assert {saved[x].dtype.name for x in saved if saved[x].ndim == 2} == {"int8"}
    rounded, exact = Translator.load(tmp_path / "new").score(*pair), Translator(bundle).score(*pair)
    np.testing.assert_allclose(rounded, Translator(bundle.quantized()).score(*pair), rtol=1e-6)
    assert 0 < abs(rounded[0] / exact[0] - 1) < 0.01

    bundle.save(tmp_path / "old")  # Format 1 left them in floats.
    bundle.quantized().save_settings(tmp_path / "old")
    jax.tree.map(
        np.testing.assert_array_equal, Bundle.load(tmp_path / "old").variables, bundle.variables
    )
