"""A command's own absl flags: made from settings, read from flagfiles, and shown by `--help`."""

import importlib
import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from absl import flags

from nmt_jax.config import Setting, as_text, describe
from nmt_jax.data.text import read_lines
from nmt_jax.errors import UserError
from nmt_jax.recipes import recipe_path

_MOST_NESTING = 16
_HELP_COLUMN, _HELP_WIDTH = 38, 100


class _SettingFlag(flags.Flag):
    """Records each use in order, because a later setting may unset an earlier one."""

    def __init__(self, field: Setting, changes: list[tuple[str, str]]) -> None:
        choices = f" One of {', '.join(field.choices)}." if field.choices else ""
        parts = flags.ArgumentParser(), flags.ArgumentSerializer()
        default = as_text(field.default)
        super().__init__(
            *parts, field.name, default, field.help + choices, None, field.type is bool
        )
        self._changes = changes

    def parse(self, argument: Any) -> None:
        self._changes.append((self.name, as_text(argument)))


class Arguments:
    """The flags of one command. They are private to it, so commands can share a process.

    Attributes:
        changes: The settings that were given, in order, for `Settings.update`.
    """

    def __init__(self, usage: str | None) -> None:
        self._usage, self._values = (usage or "").strip(), flags.FlagValues()
        self._required: list[str] = []
        self._names: list[str] = []
        self._shown_defaults: dict[str, str] = {}
        self.changes: list[tuple[str, str]] = []
        self.add(flags.DEFINE_multi_string, "flagfile", [], "Read flags from a file, one a line.")
        self.add(
            flags.DEFINE_multi_string,
            "import",
            [],
            "Import a module that registers your own parts.",
        )

    def add(self, define: Any, name: str, default: Any, *args: Any, required: bool = False) -> None:
        """Defines a flag with one of absl's `DEFINE_` functions."""
        define(name, default, *args, flag_values=self._values)
        self._names.append(name)
        self._required += [name] * required
        shown = ",".join(default) if isinstance(default, list) else as_text(default)
        self._shown_defaults[name] = shown

    def add_settings(
        self, cls: type, *, show_defaults: bool = True, omit: Sequence[str] = ()
    ) -> None:
        """Defines a flag for each field of a `Settings` class."""
        for name, field in describe(cls).items():
            if name not in omit:
                self._values[name] = _SettingFlag(field, self.changes)
                self._names.append(name)
                value = (
                    round(field.default, 4)
                    if field.type is float and field.default
                    else field.default
                )
                self._shown_defaults[name] = as_text(value) if show_defaults else ""

    def parse(self, argv: Sequence[str]) -> Any:
        """The flags' values as attributes. A recipe comes first, so other flags override it."""
        arguments = list(_expand(argv, Path(), depth=0))
        if {"--help", "-help", "-h", "--helpfull", "--helpshort"} & set(arguments):
            print(self._help())
            raise SystemExit(0)
        self._parse(arguments)
        if "recipe" in self._values and self._values.recipe:
            explicit = self.changes.copy()
            self.changes.clear()
            self._parse(
                list(_expand([f"--flagfile={recipe_path(self._values.recipe)}"], Path(), 0))
            )
            self.changes += explicit
        for name in self._required:
            if not self._values[name].value:
                raise UserError(f"--{name} is required. See --help.")
        for module in self._values["import"].value:
            try:
                importlib.import_module(module)
            except (ImportError, ValueError, TypeError) as error:
                raise UserError(f"Cannot import {module!r}: {error}.") from None
        return self._values

    def _parse(self, arguments: list[str]) -> None:
        try:
            leftover = self._values(["", *arguments])[1:]
        except flags.Error as error:
            raise UserError(str(error)) from None
        if leftover:
            raise UserError(
                f"Unexpected argument {leftover[0]!r}. Write flags as --name=value, "
                "true and false included."
            )

    def _help(self) -> str:
        lines, group = [self._usage], None
        for name in sorted(
            self._names, key=lambda name: name in ("flagfile", "import") or 2 * ("." in name)
        ):
            if (prefix := name.rpartition(".")[0]) != group:
                lines.append(f"\n{prefix or 'flags'}:")
                group = prefix
            default = self._shown_defaults[name]
            flag = f"  --{name}{'=' * bool(default)}{default} ".ljust(_HELP_COLUMN)
            text = self._values[name].help.partition(";\n")[0]
            text = re.sub(
                r"^<(.*)>: (.*)", lambda m: f"{m[2]} One of {m[1].replace('|', ', ')}.", text
            )
            text += " Required." * (name in self._required)
            indent = " " * _HELP_COLUMN
            lines += textwrap.wrap(text, _HELP_WIDTH, initial_indent=flag, subsequent_indent=indent)
        return "\n".join(lines)


def _expand(arguments: Sequence[str], folder: Path, depth: int) -> Iterator[str]:
    """Puts each flagfile's lines in its place. A nested one may be beside its parent."""
    remaining = iter(arguments)
    for argument in remaining:
        name, equals, value = argument.partition("=")
        if name not in ("--flagfile", "-flagfile"):
            yield argument
            continue
        value = value if equals else next(remaining, "")
        if not value:
            raise UserError("--flagfile needs a file.")
        path = folder / value if (folder / value).exists() else value
        if depth == _MOST_NESTING:
            raise UserError(f"The flagfile {path} includes itself.")
        yield from _expand(_read_flagfile(path), Path(path).parent, depth + 1)


def _read_flagfile(path: Path | str) -> list[str]:
    found = []
    for number, line in enumerate(read_lines(path), start=1):
        line = re.sub(r"(^|\s)#.*|^\s*//.*", "", line).strip()
        if line and not re.fullmatch(r"--?[\w.]+(=.*)?", line):
            raise UserError(
                f"Line {number} of {path} is not of the form --name=value: {line[:80]!r}"
            )
        found += [line] * bool(line)
    return found
