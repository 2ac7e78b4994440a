"""Quantities that are computed only when an expression refers to them."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

QuantityFactory = Callable[[Mapping[str, Any]], Any]  # its argument is the quantities computed so far


class LazyQuantities(Mapping[str, Any]):
    def __init__(self, values: Mapping[str, Any], factories: Mapping[str, QuantityFactory]) -> None:
        self._values, self._factories = dict(values), factories
        self._names = dict.fromkeys([*values, *factories])

    def __getitem__(self, name: str) -> Any:
        if name not in self._values:
            self._values[name] = self._factories[name](self._values)
        return self._values[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
