"""Lists the public names with their arguments, and every command's flags.

`python -m tests.public_surface` rewrites the pinned list and the flag reference.
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import re
from unittest import mock

import nmt_jax_cli
from nmt_jax.registry import Registry
from tests.tiny import ROOT

MODULES = [
    "ablation",
    "bundle",
    "contracts",
    "data",
    "decoding",
    "evaluation",
    "exporting",
    "importers",
    "models",
]
MODULES += ["planning", "training", "tuning"]
MODULES = ["nmt_jax", *(f"nmt_jax.{x}" for x in MODULES)]
PINNED, REFERENCE = ROOT / "tests/fixtures/public_surface.txt", ROOT / "docs/flags.md"


def public_objects():
    for module in map(importlib.import_module, MODULES):
        yield from ((f"{module.__name__}.{x}", getattr(module, x)) for x in module.__all__)


def arguments(name, function):
    """A line for each argument, so that one more at the end or by keyword changes no other."""
    yield name
    parameters = inspect.signature(function).parameters.values()
    given = [x for x in parameters if x.name not in ("self", "parent", "name")]  # Two are Flax's.
    given = [x for x in given if not x.name.startswith("_")]
    for i, x in enumerate(given):
        place = x.kind.description if x.kind != x.POSITIONAL_OR_KEYWORD else f"number {i + 1}"
        yield f"{name}({x.name}): {place}{'' if x.default is x.empty else ', optional'}"


def members(name, cls):
    has_constructor = dataclasses.is_dataclass(cls) or {"__init__", "__new__"} & set(vars(cls))
    yield from arguments(name, cls) if has_constructor else [name]
    for member in documented_members().get(cls.__name__, []):
        yield from arguments(f"{name}.{member}", getattr(cls, member))


def documented_members():
    """The table of methods in the manual is what makes a method public."""
    table = (ROOT / "docs/python.md").read_text("utf-8").partition("| Class | Methods |")[2]
    rows = [
        [re.findall(r"`(\w+)`", cell) for cell in row]
        for row in re.findall(r"(?m)^\|(.*)\|(.*)\|$", table)
    ]
    return {name: methods for names, methods in rows for name in names}


def help_of(command):
    """Without the parts that other tests have registered."""

    def packaged(registry, names=Registry.names):
        return list(filter(registry.is_packaged, names(registry)))

    with (
        mock.patch.object(Registry, "names", packaged),
        contextlib.redirect_stdout(io.StringIO()) as text,
        contextlib.suppress(SystemExit),
    ):
        importlib.import_module(f"experiments.{command}").main(["--help"])
    return text.getvalue()


def surface():
    for name, x in public_objects():
        yield from members(name, x) if inspect.isclass(x) else arguments(name, x)
    for command in nmt_jax_cli.COMMANDS:
        flags = re.findall(r"(?m)^  (--[\w.]+)", help_of(command))
        yield from (f"{command} {flag}" for flag in flags)


def reference():
    parts = [
        "# Flags",
        "Each command's `--help`, which is generated from the settings. `nmt-jax COMMAND` and\n"
        "`python -m experiments.COMMAND` are the same.",
    ]
    for command in nmt_jax_cli.COMMANDS:
        text = help_of(command)
        if command in ("ablate", "plan"):
            text = text[: text.index("\ndata:")] + "\nIt also takes every setting of train.\n"
        parts += [f"## {command}", f"```text\n{text}```"]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()), "utf-8")
    REFERENCE.write_text(reference(), "utf-8")
