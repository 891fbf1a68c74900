"""Sizes that only a run knows, as products of symbols. They prove that a size is one of rows."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple


class Symbol(NamedTuple):
    """One dimension of a graph's value, or one of its elements."""

    value: int
    place: int
    is_element: bool = False


@dataclass(frozen=True)
class Product:
    factor: int
    symbols: tuple[Symbol, ...]

    def __mul__(self, other: "Size") -> "Size":
        factor, symbols = _parts(other)
        return _size(self.factor * factor, self.symbols + symbols)

    __rmul__ = __mul__

    def __add__(self, other: "Size") -> "Size":
        factor, symbols = _parts(other)
        if factor and symbols != self.symbols:
            raise ArithmeticError
        return _size(self.factor + factor, self.symbols)

    __radd__ = __add__


Size = int | Product
Dims = tuple[Size, ...]

ROWS = Product(1, (Symbol(-1, 0),))


def unknown(symbol: Symbol) -> Product:
    return Product(1, (symbol,))


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def quotient(size: Size, divisor: Size) -> Size | None:
    """None unless it is sure to leave no remainder."""
    (factor, symbols), (other_factor, others) = _parts(size), _parts(divisor)
    if not other_factor or factor % other_factor or Counter(others) - Counter(symbols):
        return None
    return _size(factor // other_factor, (Counter(symbols) - Counter(others)).elements())


def is_multiple(size: Size, divisor: Size) -> bool:
    return _parts(size)[0] > 0 and quotient(size, divisor) is not None


def is_dimension(size: Size) -> bool:
    """Whether it cannot be negative, as an element of a tensor can."""
    factor, symbols = _parts(size)
    return factor >= 0 and not any(each.is_element for each in symbols)


def order(size: Size) -> tuple[int, tuple[Symbol, ...]]:
    """Among equal sizes, the plainest and earliest comes first."""
    symbols = _parts(size)[1]
    return len(symbols), symbols


def _parts(size: Size) -> tuple[int, tuple[Symbol, ...]]:
    return (size.factor, size.symbols) if isinstance(size, Product) else (int(size), ())


def _size(factor: int, symbols: Iterable[Symbol]) -> Size:
    ordered = tuple(sorted(symbols))
    return Product(factor, ordered) if factor and ordered else factor
