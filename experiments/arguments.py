"""A command's own absl flags: made from settings, read from flagfiles, and shown by `--help`."""

import importlib
import itertools
import re
import textwrap
from collections.abc import Sequence
from typing import Any

from absl import flags

from experiments import flagfiles
from nmt_jax.config import IMPORT_ADVICE, Setting, as_text, describe
from nmt_jax.errors import UserError
from nmt_jax.recipes import recipe_settings

_COMMON_FLAGS = {
    "flagfile": "Read flags from a file, one a line.",
    "import": "Import a module that registers your own parts.",
}
_HELP_COLUMN, _HELP_WIDTH = 38, 100


class _SettingFlag(flags.Flag):
    """Records each use in order, because a later setting may unset an earlier one."""

    def __init__(self, field: Setting, changes: list[tuple[str, str]]) -> None:
        choices = f" One of {', '.join(field.options)}." if field.options else ""
        parts: tuple[Any, Any] = flags.ArgumentParser(), flags.ArgumentSerializer()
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
        self._shown_defaults: dict[str, str] = {}
        self._settings: list[tuple[type, bool, Sequence[str]]] = []
        self.changes: list[tuple[str, str]] = []
        for name, help in _COMMON_FLAGS.items():
            self.add(flags.DEFINE_multi_string, name, [], help)

    def add(self, define: Any, name: str, default: Any, *args: Any, required: bool = False) -> None:
        """Defines a flag with one of absl's `DEFINE_` functions."""
        define(name, default, *args, flag_values=self._values)
        self._shown_defaults[name] = _shown(default)
        if required:
            self._required.append(name)

    def add_settings(
        self, cls: type, *, show_defaults: bool = True, omit: Sequence[str] = ()
    ) -> None:
        """Asks for a flag for each setting of a class, those of imported parts included."""
        self._settings.append((cls, show_defaults, omit))

    def parse(self, argv: Sequence[str]) -> Any:
        """The flags' values as attributes. A recipe comes first, so other flags override it."""
        arguments = list(flagfiles.expand(argv))
        _import_modules(arguments)
        self._define_settings()
        if {"--help", "-help", "-h", "--helpfull", "--helpshort"} & set(arguments):
            print(self._help())
            raise SystemExit(0)
        self._parse(arguments)
        if "recipe" in self._values and self._values.recipe:
            self.changes[:0] = recipe_settings(self._values.recipe)
        for name in self._required:
            if not self._values[name].value:
                raise UserError(f"--{name} is required. See --help.")
        return self._values

    def _define_settings(self) -> None:
        for cls, show_defaults, omit in self._settings:
            for name, field in describe(cls).items():
                if name not in omit:
                    self._values[name] = _SettingFlag(field, self.changes)
                    self._shown_defaults[name] = _shown(field.default) if show_defaults else ""

    def _parse(self, arguments: list[str]) -> None:
        try:
            leftover = self._values(["", *arguments])[1:]
        except flags.UnrecognizedFlagError as error:
            advice = f". If it is a part's own, {IMPORT_ADVICE}." * (error.flagname.count(".") > 1)
            raise UserError(f"{error}{advice}") from None
        except flags.Error as error:
            raise UserError(str(error)) from None
        except RecursionError:  # From absl's search for a similar name.
            raise UserError("A flag has an unknown name, of hundreds of characters.") from None
        if leftover:
            raise UserError(
                f"Unexpected argument {leftover[0]!r}. Write flags as --name=value, "
                "true and false included."
            )

    def _help(self) -> str:
        """The command's own flags, then the common ones, then each group of settings."""
        lines, group, indent = [self._usage], None, " " * _HELP_COLUMN
        for name in sorted(self._shown_defaults, key=lambda x: ("." in x, x in _COMMON_FLAGS)):
            if (prefix := name.rpartition(".")[0]) != group:
                lines.append(f"\n{prefix or 'flags'}:")
                group = prefix
            default = self._shown_defaults[name]
            flag = (f"  --{name}={default} " if default else f"  --{name} ").ljust(_HELP_COLUMN)
            text = self._values[name].help.partition(";\n")[0]  # absl appends a note on repeating.
            if enum := re.fullmatch(r"<(.*)>: (.*)", text):
                text = f"{enum[2]} One of {enum[1].replace('|', ', ')}."
            if name in self._required:
                text += " Required."
            lines += textwrap.wrap(text, _HELP_WIDTH, initial_indent=flag, subsequent_indent=indent)
        return "\n".join(lines)


def _import_modules(arguments: Sequence[str]) -> None:
    """It comes before parsing, because a module may add flags."""
    for argument, following in itertools.pairwise([*arguments, ""]):
        name, equals, module = argument.partition("=")
        if name in ("--import", "-import"):
            module = module if equals else following
            try:
                importlib.import_module(module)
            except UserError:
                raise
            except (ImportError, ValueError, TypeError) as error:
                advice = " Name a module, such as my_parts for my_parts.py." * module.endswith(
                    ".py"
                )
                raise UserError(f"Cannot import {module!r}: {error}.{advice}") from None


def _shown(default: Any) -> str:
    if isinstance(default, list):
        return ",".join(default)
    return f"{default:.4g}" if isinstance(default, float) else as_text(default)
