"""Names for replaceable parts, so that a saved model can refer to code without importing it."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from nmt_jax.errors import UserError

Part = TypeVar("Part", bound=Callable[..., Any])

_registering_modules: list[str] = []


def user_modules() -> list[str]:
    """The importable modules outside this package that have registered a part."""
    modules = dict.fromkeys(_registering_modules)
    return [name for name in modules if name.partition(".")[0] not in ("nmt_jax", "__main__")]


class Registry(Generic[Part]):
    """The known classes or functions of one kind, such as cells or rewards."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._parts: dict[str, Part] = {}

    def register(self, name: str) -> Callable[[Part], Part]:
        """Returns a decorator that makes a part available under `name`."""

        def add(part: Part) -> Part:
            known = self._parts.get(name, part)
            # A part may replace its earlier self, as when a notebook cell runs again.
            if _origin(known) != _origin(part):
                raise UserError(f"The {self._kind} name {name!r} is taken by {_origin(known)[1]}.")
            self._parts[name] = part
            _registering_modules.append(_origin(part)[0])
            return part

        return add

    def __getitem__(self, name: str) -> Part:
        if name not in self._parts:
            raise UserError(
                f"Unknown {self._kind} {name!r}. Choose from {', '.join(sorted(self._parts))}, "
                "or import the module that registers it (--import=MODULE)."
            )
        return self._parts[name]

    def name_of(self, part: Part) -> str:
        return next(name for name, known in self._parts.items() if known is part)


def _origin(part: Any) -> tuple[str, str]:
    """The module and name of a class or a function, or of a callable object's class."""
    named = part if hasattr(part, "__qualname__") else type(part)
    return named.__module__, named.__qualname__
