"""Fine-tunes the built-in model on one's own pairs, in which a "gato" is a car jack.

A few pairs teach it the word. Alone, they also make it forget, so mix general pairs into real data.
"""

from pathlib import Path

from nmt_jax import Translator
from nmt_jax.training import RunConfig, train

PAIRS = {
    "train": [
        ("Necesito un gato.", "I need a jack."),
        ("El gato está en el coche.", "The jack is in the car."),
        ("Este gato es muy pesado.", "This jack is very heavy."),
        ("¿Puedes traer el gato?", "Can you bring the jack?"),
        ("Ayer compré un gato nuevo.", "I bought a new jack yesterday."),
        ("No encuentro mi gato.", "I can't find my jack."),
    ],
    "dev": [("Tu gato es muy viejo.", "Your jack is very old.")],
    "test": [("¿Dónde está el gato?", "Where is the jack?")],
}


def main(folder):
    settings = {
        "train.init_from": "builtin:es-en",
        "train.max_steps": 20,
        "train.buckets": 1,
        "schedule.kind": "constant",
        "schedule.learning_rate": 0.002,
        "schedule.warmup_steps": 0,
    }
    folder.mkdir(parents=True, exist_ok=True)
    for split, pairs in PAIRS.items():
        path = folder / f"{split}.tsv"
        path.write_text("".join(f"{source}\t{target}\n" for source, target in pairs), "utf-8")
        settings[f"data.{split}_tsv"] = str(path)
    train(RunConfig().update(settings), folder / "run")

    for when, model in (("Before", "builtin:es-en"), ("After", folder / "run")):
        print(f"{when}: {Translator.load(model).translate(['¿Dónde está el gato?'])[0]}")


if __name__ == "__main__":
    main(Path("runs/jack"))
