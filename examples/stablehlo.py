"""Translates standard input with an exported search, and without nmt_jax.

nmt-jax export --model_dir=builtin:es-en --format=stablehlo --output=es-en
pip install jax flatbuffers sentencepiece
python examples/stablehlo.py es-en < examples/spanish.txt
"""

import sys
import unicodedata
from pathlib import Path

import jax
import numpy as np
import sentencepiece


def normalize(text):
    return " ".join(unicodedata.normalize("NFC", text.replace("\0", "")).split())


folder = Path(sys.argv[1])
search = jax.export.deserialize(bytearray((folder / "search.stablehlo").read_bytes()))
weights = jax.device_put(list(np.load(folder / "weights.npz").values()))
tokenizer = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))

sentences = [tokenizer.encode(normalize(line.decode("utf-8-sig"))) for line in sys.stdin.buffer]
for start in range(0, len(sentences), 64):
    batch = sentences[start : start + 64]
    lengths = np.array([len(ids) for ids in batch], np.int32)
    width = 16 * (lengths.max() // 16 + 1)  # Each new shape is compiled.
    padded = np.array([ids + [0] * (width - len(ids)) for ids in batch], np.int32)
    for ids, length in zip(*jax.device_get(search.call(weights, padded, lengths)), strict=True):
        print(normalize(tokenizer.decode(ids[:length].tolist())))
