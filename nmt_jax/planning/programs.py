"""What the compiler says of a training step."""

import functools
import re
from typing import Any, NamedTuple

_LAUNCHED = {"fusion", "custom-call", "dot", "convolution", "copy", "sort"}
_HEADER = re.compile(r"(ENTRY )?%?(\S+) \(.*\{$")
_OPERATION = re.compile(r" = .*?[\]}\)] ([a-z][\w-]*)\(")
_CALLED = re.compile(r"(?:body|to_apply|_computation)=%?([\w.-]+)|branch_computations=\{(.*?)\}")
_TRIPS = re.compile(r"known_trip_count\W+n\W+(\d+)")


class Cost(NamedTuple):
    """Of one step on one device."""

    memory_bytes: int
    kernels: int


def step_cost(gradient: Any, update: Any, idle_bytes: int) -> Cost:
    """From the two compiled programs. `idle_bytes` are held while the first runs."""
    memory = max(_memory(gradient) + idle_bytes, _memory(update))
    return Cost(memory, count_kernels(gradient.as_text()) + count_kernels(update.as_text()))


def _memory(program: Any) -> int:
    sizes = program.memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return held + sizes.temp_size_in_bytes


def count_kernels(hlo: str) -> int:
    """The launches of a compiled program: a loop's for each trip, and a choice's longest branch."""
    computations: dict[str, list[str]] = {}
    lines: list[str] = []
    for line in hlo.splitlines():
        if header := _HEADER.match(line):
            lines = computations["" if header[1] else header[2]] = []
        else:
            lines.append(line)

    @functools.cache
    def in_computation(name: str) -> int:
        return sum(map(in_line, computations[name]))

    def in_line(line: str) -> int:
        operation = found[1] if (found := _OPERATION.search(line)) else None
        if operation not in ("while", "call", "conditional"):
            return int(operation in _LAUNCHED)
        called = re.findall(r"[\w.-]+", " ".join(map("".join, _CALLED.findall(line))))
        trips = _TRIPS.search(line)
        return max(map(in_computation, called)) * (int(trips[1]) if trips else 1)

    return in_computation("")
