"""The three wirings in plain NumPy, one sentence and one step at a time, from their equations."""

import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    return np.exp(x - x.max()) / np.exp(x - x.max()).sum()


class LSTM:
    def __init__(self, weights, *more_input_rows):
        self.w = np.vstack([weights["input_kernel"], *more_input_rows, weights["recurrent_kernel"]])
        self.b = weights["bias"]
        self.h = self.c = np.zeros(len(self.b) // 4)

    def __call__(self, *inputs):
        i, f, g, o = np.split(np.concatenate([*inputs, self.h]) @ self.w + self.b, 4)
        self.c = sigmoid(f) * self.c + sigmoid(i) * np.tanh(g)
        self.h = sigmoid(o) * np.tanh(self.c)
        return self.h


def encode(params, source, residual):
    """The top layer's outputs, and its final h and c."""
    layers = params["encoder"]
    forward, backward = LSTM(layers["layer_1"]["forward"]), LSTM(layers["layer_1"]["backward"])
    embedded = params["source_embedding"][source]
    x = np.hstack([[forward(e) for e in embedded], [backward(e) for e in embedded[::-1]][::-1]])
    final = np.hstack([[forward.h, forward.c], [backward.h, backward.c]])
    for depth in range(2, len(layers) + 1):
        lstm = LSTM(layers[f"layer_{depth}"])
        m = np.array([lstm(below) for below in x])
        x, final = (m + x if residual and depth >= 3 else m), (lstm.h, lstm.c)
    return x, final


def upper_layers(decoder):
    depths = range(2, 1 + sum(name.startswith("layer_") for name in decoder))
    return {depth: LSTM(decoder[f"layer_{depth}"]) for depth in depths}


def cs224n(params, source, tokens, residual):
    """The probabilities of the next token after each of `tokens`."""
    decoder = params["decoder"]
    hiddens, (h, c) = encode(params, source, residual)
    bottom, upper = LSTM(decoder["layer_1"], decoder["feed_kernel"]), upper_layers(decoder)
    for lstm in (bottom, *upper.values()):
        lstm.h, lstm.c = h @ params["bridge_0_kernel"], c @ params["bridge_1_kernel"]
    o, outputs = np.zeros_like(bottom.h), []
    for y in params["target_embedding"][tokens]:
        h = bottom(y, o)
        for depth, lstm in upper.items():
            h = lstm(h) + (h if residual and depth >= 3 else 0)
        a = softmax(hiddens @ decoder["attention"]["key_kernel"] @ h) @ hiddens
        o = np.tanh(np.concatenate([a, h]) @ decoder["combine_kernel"])
        outputs.append(softmax(o @ params["softmax_kernel"]))
    return np.array(outputs)


def gnmt(params, source, tokens, residual, *, v2=False, mistake=None):
    """As `cs224n`. A `mistake` takes the query from the "top layer" or the "other step"."""
    first = params["decoder"]["layer_1"]
    attention, upper = first["attention"], upper_layers(params["decoder"])
    xs, _ = encode(params, source, residual)
    bottom = LSTM(first["cell"], *([] if v2 else [first["feed_kernel"]]))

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
        elif mistake == "other step":
            x = bottom(y, a)
            a = attend(x)
        else:
            a = attend(previous_q)
            x = bottom(y, a)
        for depth, lstm in upper.items():
            x = lstm(x, a) + (x if residual and depth >= 3 else 0)
        top = x
        outputs.append(softmax(x @ params["softmax_kernel"]))
    return np.array(outputs)


def gnmt_v2(*arguments, **options):
    return gnmt(*arguments, v2=True, **options)
