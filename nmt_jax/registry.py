"""Names for replaceable parts, so that a saved model can refer to code without importing it."""

from collections.abc import Callable
from typing import Generic, TypeVar

from nmt_jax.errors import UserError

Part = TypeVar("Part")

_registering_modules: list[str] = []


def user_modules() -> list[str]:
    """The importable modules outside this package that have registered a part."""
    modules = dict.fromkeys(_registering_modules)
    return [name for name in modules if name.partition(".")[0] not in ("nmt_jax", "__main__")]


class Registry(Generic[Part]):
    """The known classes of one kind of part: architectures, cells, attentions or tokenizers."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._classes: dict[str, type[Part]] = {}

    def register(self, name: str) -> Callable[[type[Part]], type[Part]]:
        """Returns a class decorator that makes the class available under `name`."""

        def add(cls: type[Part]) -> type[Part]:
            known = self._classes.get(name, cls)
            # A class may replace its earlier self, as when a notebook cell runs again.
            if (known.__module__, known.__qualname__) != (cls.__module__, cls.__qualname__):
                raise UserError(f"The {self._kind} name {name!r} is taken by {known.__qualname__}.")
            self._classes[name] = cls
            _registering_modules.append(cls.__module__)
            return cls

        return add

    def __getitem__(self, name: str) -> type[Part]:
        if name not in self._classes:
            raise UserError(
                f"Unknown {self._kind} {name!r}. Choose from {', '.join(sorted(self._classes))}, "
                "or import the module that registers it (--import=MODULE)."
            )
        return self._classes[name]

    def name_of(self, part: Part) -> str:
        """The name under which the class of `part` was registered."""
        return next(name for name, cls in self._classes.items() if cls is type(part))
