"""Names for replaceable parts, so that a saved model can refer to code without importing it."""

import re
from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from nmt_jax.config import IMPORT_ADVICE, Settings, check_settings_class
from nmt_jax.errors import UserError

Part = TypeVar("Part", bound=Callable[..., Any])
Registered = TypeVar("Registered", bound=Callable[..., Any])
Idle = Callable[[Any], Mapping[str, str]]

on_replacement: list[Callable[[], object]] = []
"""Called when a name gets another part, to forget what was compiled with the old one."""

_registering_modules: list[str] = []


def user_modules() -> list[str]:
    """The importable modules outside this package that have registered a part."""
    modules = dict.fromkeys(_registering_modules)
    return [name for name in modules if name.partition(".")[0] not in ("nmt_jax", "__main__")]


def has_user_parts() -> bool:
    """Those of a script or a notebook count too."""
    return any(name.partition(".")[0] != "nmt_jax" for name in _registering_modules)


def ignores(names: str, reason: str) -> Idle:
    """The `idle` of a part that never reads these settings."""
    return lambda _: dict.fromkeys(names.split(), reason)


class _Entry(NamedTuple):
    part: Any
    settings: type[Settings] | None
    idle: Idle | None


class Registry(Generic[Part]):
    """The known classes or functions of one kind, such as cells or rewards."""

    def __init__(self, kind: str, *, yielding: tuple[str, ...] = ()) -> None:
        """`yielding` are names that we added after users could take them. Theirs come first."""
        self._kind, self._yielding = kind, yielding
        self._entries: dict[str, _Entry] = {}

    def register(
        self, name: str, *, settings: type[Settings] | None = None, idle: Idle | None = None
    ) -> Callable[[Registered], Registered]:
        """Returns a decorator that makes a part available under `name`.

        Args:
            settings: The part's own. Each field becomes a flag, such as `--model.NAME.FIELD`, and
                the part reads them with `config.part(settings)`.
            idle: From the part's group of settings, such as a `ModelConfig`, to the flags that
                change nothing there, each with the reason. `ablate` runs such cells once.
        """
        if settings is not None:
            check_settings_class(settings)
            if not re.fullmatch(r"[\w-]+", name):
                raise UserError(f"{name!r} cannot be part of a flag. Use letters, digits, _ and -.")

        def add(part: Registered) -> Registered:
            known = _origin(self._entries[name].part if name in self._entries else part)
            yields = name in self._yielding and known[0].startswith("nmt_jax.")
            # A part may replace its earlier self, as when a notebook cell runs again.
            if known != _origin(part) and not yields:
                raise UserError(f"The {self._kind} name {name!r} is taken by {known[1]}.")
            if name in self._entries and self._entries[name].part is not part:
                for forget in on_replacement:
                    forget()
            self._entries[name] = _Entry(part, settings, idle)
            _registering_modules.append(_origin(part)[0])
            return part

        return add

    def __getitem__(self, name: str) -> Part:
        if name not in self._entries:
            raise UserError(
                f"Unknown {self._kind} {name!r}. Choose from {', '.join(sorted(self._entries))}, "
                f"or {IMPORT_ADVICE}."
            )
        return self._entries[name].part

    def names(self) -> list[str]:
        return list(self._entries)

    def name_of(self, part: Part) -> str:
        return next(name for name, known in self._entries.items() if known.part is part)

    def is_packaged(self, name: str) -> bool:
        return _origin(self[name])[0].startswith("nmt_jax.")

    def settings_of(self, name: str) -> type[Settings] | None:
        return self._entries[name].settings if name in self._entries else None

    def idle_in(self, name: str, config: Settings) -> Mapping[str, str]:
        idle = self._entries[name].idle if name in self._entries else None
        return idle(config) if idle else {}


def _origin(part: Any) -> tuple[str, str]:
    """The module and name of a class or a function, or of a callable object's class."""
    named = part if hasattr(part, "__qualname__") else type(part)
    return named.__module__, named.__qualname__
