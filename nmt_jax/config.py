"""Frozen dataclasses of settings, to and from dotted names.

Each group of settings lives beside the code that reads it. This one conversion serves flags,
recipes, resume checks and bundles: `flatten` gives a dictionary that JSON can hold, and `update`
takes one back.
"""

import dataclasses
import difflib
import functools
import math
import reprlib
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from nmt_jax.errors import UserError

_BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_LARGEST: dict[type, float] = {bool: 1, int: 2**31 - 1, float: 3e38}  # What 32 bits hold.


@dataclasses.dataclass(frozen=True)
class Setting:
    """What is known about one field.

    Attributes:
        resumable: Whether a resumed run may change it.
        replaces: Settings of the same group that are unset when `update` gives this one.
    """

    name: str
    type: type
    optional: bool
    default: Any
    help: str
    choices: Sequence[str] = ()
    at_least: float = -math.inf
    above: float = -math.inf
    at_most: float = math.inf
    below: float = math.inf
    resumable: bool = False
    replaces: Sequence[str] = ()

    def parse(self, text: str) -> Any:
        """Reads a flag's value. An empty value or `none` unsets an optional setting."""
        if self.optional and text.strip().lower() in ("", "none"):
            return None
        try:
            return _BOOLEANS[text.strip().lower()] if self.type is bool else self.type(text)
        except (KeyError, ValueError):
            raise self._refusal(_TYPE_NAMES[self.type], text) from None

    def check(self, value: Any) -> None:
        """Refuses a value of the wrong type or outside the setting's range."""
        if value is None and self.optional:
            return
        accepted = (int, float) if self.type is float else self.type
        if not isinstance(value, accepted) or isinstance(value, bool) != (self.type is bool):
            raise self._refusal(_TYPE_NAMES[self.type], value)
        if self.choices and value not in self.choices:
            raise self._refusal(f"one of {', '.join(self.choices)}", value)
        if isinstance(value, int | float):
            for holds, wanted in (
                (-math.inf < value < math.inf, "finite"),
                (value >= self.at_least, f"at least {self.at_least}"),
                (value > self.above, f"above {self.above}"),
                (value <= self.at_most, f"at most {self.at_most}"),
                (value < self.below, f"below {self.below}"),
                (abs(value) <= _LARGEST[self.type], f"at most {_LARGEST[self.type]}"),
            ):
                if not holds:
                    raise self._refusal(wanted, value)

    def _refusal(self, wanted: str, value: Any) -> UserError:
        return UserError(f"{self.name} must be {wanted}, not {reprlib.repr(value)}.")


def setting(default: Any, help: str, **rules: Any) -> Any:
    """Declares a field of a `Settings` class. `rules` are the optional attributes of `Setting`."""
    return dataclasses.field(default=default, metadata={"help": help, **rules})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Base of every group of settings. A field is either a `setting` or another group."""

    def __post_init__(self) -> None:
        for name, field in describe(type(self)).items():
            if "." not in name:
                field.check(getattr(self, name))

    def flatten(self) -> dict[str, Any]:
        """Every value, by dotted name."""
        return {
            name: functools.reduce(getattr, name.split("."), self) for name in describe(type(self))
        }

    def update(self, changes: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> Self:
        """A copy with `changes` applied in order. Values may be text, as flags give them."""
        fields, values = describe(type(self)), self.flatten()
        for name, value in changes.items() if isinstance(changes, Mapping) else changes:
            if name not in fields:
                close = difflib.get_close_matches(name, fields, n=1)
                hint = f" Did you mean {close[0]}?" if close else ""
                raise UserError(f"There is no setting {name!r}.{hint}")
            field = fields[name]
            value = value.item() if isinstance(value, np.generic) else value
            values[name] = field.parse(value) if isinstance(value, str) else value
            field.check(values[name])
            if values[name] is not None:
                group = name[: name.rfind(".") + 1]
                values.update({group + other: None for other in field.replaces})
        return _assemble(type(self), values, "")


def describe(cls: type, prefix: str = "") -> dict[str, Setting]:
    """The settings of a `Settings` class and of the groups inside it, by dotted name."""
    found = {}
    for field in dataclasses.fields(cls):
        name = prefix + field.name
        if _is_group(field.type):
            found.update(describe(typing.cast(type, field.type), name + "."))
        else:
            kinds = typing.get_args(field.type) or (field.type,)
            optional = type(None) in kinds
            found[name] = Setting(name, kinds[0], optional, field.default, **field.metadata)
    return found


def as_text(value: Any) -> str:
    """A value as a flag spells it: the inverse of `Setting.parse`."""
    if value is None:
        return ""
    return str(value).lower() if isinstance(value, bool) else str(value)


def _is_group(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Settings)


def _assemble(cls: Any, values: Mapping[str, Any], prefix: str) -> Any:
    arguments = {
        field.name: _assemble(field.type, values, f"{prefix}{field.name}.")
        if _is_group(field.type)
        else values[prefix + field.name]
        for field in dataclasses.fields(cls)
    }
    return cls(**arguments)
