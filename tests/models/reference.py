"""The wirings in plain NumPy, one sentence and one step at a time, from their equations."""

from typing import NamedTuple

import numpy as np


class Bounds(NamedTuple):
    cell: float
    residual: float
    logit: float


UNBOUNDED = Bounds(np.inf, np.inf, np.inf)


def clip(x, bound):
    return np.clip(x, -bound, bound)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    return np.exp(x - x.max()) / np.exp(x - x.max()).sum()


class LSTM:
    def __init__(self, weights, bounds, *more_input_rows):
        self.w = np.vstack([weights["input_kernel"], *more_input_rows, weights["recurrent_kernel"]])
        self.b, self.bound = weights["bias"], bounds.cell
        self.h = self.c = np.zeros(len(self.b) // 4)

    def __call__(self, *inputs):
        i, f, g, o = np.split(np.concatenate([*inputs, self.h]) @ self.w + self.b, 4)
        self.c = clip(sigmoid(f) * self.c + sigmoid(i) * np.tanh(g), self.bound)
        self.h = sigmoid(o) * np.tanh(self.c)
        return self.h


def encode(params, source, residual, bounds, residual_from=3):
    """The top layer's outputs, and its final h and c."""
    layers = params["encoder"]
    forward, backward = (LSTM(layers["layer_1"][x], bounds) for x in ("forward", "backward"))
    embedded = params["source_embedding"][source]
    x = np.hstack([[forward(e) for e in embedded], [backward(e) for e in embedded[::-1]][::-1]])
    final = np.hstack([[forward.h, forward.c], [backward.h, backward.c]])
    for depth in range(2, len(layers) + 1):
        lstm = LSTM(layers[f"layer_{depth}"], bounds)
        m = np.array([lstm(below) for below in x])
        x = x[:, : m.shape[1]] + x[:, m.shape[1] :] if depth == 2 else x
        m = m + x if residual and depth >= residual_from else m
        x, final = clip(m, bounds.residual), (lstm.h, lstm.c)
    return x, final


def upper_layers(decoder, bounds):
    depths = range(2, 1 + sum(name.startswith("layer_") for name in decoder))
    return {depth: LSTM(decoder[f"layer_{depth}"], bounds) for depth in depths}


def cs224n(params, source, tokens, residual, bounds=UNBOUNDED):
    """The probabilities of the next token after each of `tokens`."""
    decoder = params["decoder"]
    hiddens, (h, c) = encode(params, source, residual, bounds)
    bottom = LSTM(decoder["layer_1"], bounds, decoder["feed_kernel"])
    upper = upper_layers(decoder, bounds)
    for lstm in (bottom, *upper.values()):
        lstm.h, lstm.c = h @ params["bridge_0_kernel"], c @ params["bridge_1_kernel"]
    o, outputs = np.zeros_like(bottom.h), []
    for y in params["target_embedding"][tokens]:
        h = bottom(y, o)
        for depth, lstm in upper.items():
            h = clip(lstm(h) + (h if residual and depth >= 3 else 0), bounds.residual)
        a = softmax(hiddens @ decoder["attention"]["key_kernel"] @ h) @ hiddens
        o = np.tanh(np.concatenate([a, h]) @ decoder["combine_kernel"])
        outputs.append(softmax(clip(o @ params["softmax_kernel"], bounds.logit)))
    return np.array(outputs)


def gnmt(
    params, source, tokens, residual, bounds=UNBOUNDED, *, v2=False, mistake=None, **departures
):
    """As `cs224n`. A `mistake` takes the query from the "top layer" or the "other step"."""
    first = params["decoder"]["layer_1"]
    attention, upper = first["attention"], upper_layers(params["decoder"], bounds)
    residual_from = departures.get("residual_from", 3)
    xs, _ = encode(params, source, residual, bounds, residual_from)
    bottom = LSTM(first["cell"], bounds, *([] if v2 else [first["feed_kernel"]]))

    def attend(q):
        hidden = q @ attention["query_kernel"] + xs @ attention["key_kernel"]
        if v2:
            v = attention["g"] * attention["v"] / np.linalg.norm(attention["v"])
            return softmax(np.tanh(hidden + attention["b"]) @ v) @ xs
        return softmax(np.tanh(hidden) @ attention["v"]) @ xs

    top, a, outputs = np.zeros_like(bottom.h), np.zeros(xs.shape[1]), []
    for y in params["target_embedding"][tokens]:
        previous_q = top if mistake == "top layer" else bottom.h
        if v2:
            x = bottom(y)
            a = attend(previous_q if mistake else x)
        elif mistake == "other step" or departures.get("current_query"):
            x = bottom(y, a)
            a = attend(x)
        else:
            a = attend(previous_q)
            x = bottom(y, a)
        for depth, lstm in upper.items():
            x = clip(
                lstm(x, a) + (x if residual and depth >= residual_from else 0), bounds.residual
            )
        top = x
        x = np.concatenate([x, a]) if departures.get("softmax_context") else x
        outputs.append(softmax(clip(x @ params["softmax_kernel"], bounds.logit)))
    return np.array(outputs)


def gnmt_v2(*arguments, **options):
    return gnmt(*arguments, v2=True, **options)


class NormalizedLSTM(LSTM):
    def __init__(self, weights):
        super().__init__(weights, UNBOUNDED)
        self.gain = weights["gain"]

    def __call__(self, *inputs):
        gates = np.split(np.concatenate([*inputs, self.h]) @ self.w, 4)
        normalized = np.concatenate([(x - x.mean()) / np.sqrt(x.var() + 1e-5) for x in gates])
        i, f, g, o = np.split(self.gain * normalized + self.b, 4)
        self.c = sigmoid(f) * self.c + sigmoid(i) * np.tanh(g)
        self.h = sigmoid(o) * self.c
        return self.h


def rnmt_plus(params, source, tokens, residual):
    encoder, decoder = params["encoder"], params["decoder"]
    x = params["source_embedding"][source]
    for depth in range(1, len(encoder)):
        layer = encoder[f"layer_{depth}"]
        forward, backward = NormalizedLSTM(layer["forward"]), NormalizedLSTM(layer["backward"])
        m = np.hstack([[forward(e) for e in x], [backward(e) for e in x[::-1]][::-1]])
        x = m + x if residual and depth >= 3 else m
    xs, heads = x @ encoder["projection_kernel"], decoder["attention"]
    bottom, *upper = (NormalizedLSTM(decoder[f"layer_{i}"]) for i in range(1, len(decoder)))

    def read(q, head, share):
        return (
            softmax(np.tanh(q @ head["query_kernel"] + xs @ head["key_kernel"]) @ head["v"]) @ share
        )

    outputs = []
    for y in params["target_embedding"][tokens]:
        x = bottom(y)
        shares = enumerate(np.hsplit(xs, len(heads)), start=1)
        a = np.concatenate([read(x, heads[f"head_{i}"], share) for i, share in shares])
        for depth, lstm in enumerate(upper, start=2):
            x = lstm(x, a) + (x if residual and depth >= 3 else 0)
        outputs.append(softmax(np.concatenate([x, a]) @ params["softmax_kernel"]))
    return np.array(outputs)
