"""The packaged flagfiles that `--recipe` names."""

from pathlib import Path

from nmt_jax.errors import UserError

_FOLDER = Path(__file__).parent


def recipe_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.cfg"))


def recipe_settings(name: str) -> list[tuple[str, str]]:
    """The recipe's dotted names and values. Each of its lines is a comment or `--name=value`."""
    if name not in recipe_names():
        raise UserError(f"There is no recipe {name!r}. Choose from {', '.join(recipe_names())}.")
    lines = (_FOLDER / f"{name}.cfg").read_text(encoding="utf-8").splitlines()
    parts = [line.removeprefix("--").partition("=") for line in lines if line.startswith("--")]
    return [(setting, value) for setting, _, value in parts]
