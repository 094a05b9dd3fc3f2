"""Exceptions, and the checks of arguments that raise them.

Each exception takes one message, because Polars rebuilds an exception from a single string.
"""

import inspect
import re
from annotationlib import Format
from collections.abc import Callable, Collection, Iterable
from difflib import get_close_matches
from functools import wraps
from numbers import Integral, Real
from typing import Any, cast, get_args

_NEAREST = 1e-12  # to 0 or 1 that a proportion may come


class TwoCutoffError(ValueError):
    """Base class of every error that this package raises on purpose."""


class OptionError(TwoCutoffError):
    """An argument is wrong: an unknown name, type or option."""


class DataError(TwoCutoffError):
    """The values in a column cannot be used as they are."""


class DeviceError(TwoCutoffError):
    """CUDA was asked for and cannot do the work."""


class FormatError(TwoCutoffError):
    """A stored model, mirror or roles column is damaged, or comes from a newer release."""


class TwoCutoffWarning(UserWarning):
    """A result was produced, but some groups need attention."""


def listing(items: Iterable[object], limit: int = 5, total: int | None = None) -> str:
    """Join the first few items, and count the rest. `total` is their number, if only some are passed."""
    texts = [str(item) for item in items]
    rest = (len(texts) if total is None else total) - limit
    return ", ".join(texts[:limit]) + (f" and {rest:,} more" if rest > 0 else "")


def suggestion(name: object, known: Collection[str]) -> str:
    """A sentence with the known name closest to `name`, or else with the known names."""
    folded = {candidate.strip().casefold(): candidate for candidate in known}
    close = get_close_matches(str(name).strip().casefold(), folded, n=1)
    return f"Did you mean {folded[close[0]]!r}?" if close else f"Choose from {listing(map(repr, known), 12)}."


def check_keywords[Function: Callable[..., Any]](function: Function) -> Function:
    """Make a public function answer a misspelt keyword with the closest one that it has."""
    known = [name for name in _spell_out_keywords(function).parameters if name != "self"]

    @wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        for name in kwargs:
            if name not in known:
                raise OptionError(f"Unknown argument {name!r} for {function.__name__}(). {suggestion(name, known)}")
        return function(*args, **kwargs)

    return cast(Function, checked)


def _spell_out_keywords(function: Any) -> inspect.Signature:
    """Put the keys of `**keywords: Unpack[...]` into the signature and the docstring, where `help` shows them.

    Each key is declared as `Annotated[type, default, description]`.
    """
    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)  # Matplotlib is not loaded yet
    parameters = list(signature.parameters.values())
    if parameters and parameters[-1].kind == inspect.Parameter.VAR_KEYWORD:
        packed, described = parameters.pop(), ""
        for name, hint in get_args(packed.annotation)[0].__annotations__.items():
            kind, default, description = get_args(hint)
            parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind))
            described += f"    {name}: {description}\n"
        function.__doc__ = re.sub(rf" +\*\*{packed.name}: .*\n", described, inspect.getdoc(function) or "")
    function.__signature__ = signature = signature.replace(parameters=parameters)
    return signature


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise OptionError(f"{name} must be one of {listing(map(repr, choices))}, got {value!r}.")


def check_proportion(name: str, value: object, *, zero: bool = False, one: bool = False) -> float:
    """Return `value` if it lies between 0 and 1; `zero` and `one` admit the ends, but nothing that rounds to them."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if _NEAREST <= number <= 1 - _NEAREST or (zero and number == 0) or (one and number == 1):
            return number
    raise OptionError(f"{name} must be a proportion between 0 and 1 (0.95 for 95%), got {value!r}.")


def check_integer(name: str, value: object, low: int, high: int = 2**31 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise OptionError(f"{name} must be a whole number from {low:,} to {high:,}, got {value!r}.")
    return int(value)


def check_switch(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise OptionError(f"{name} must be True or False, got {value!r}.")


def as_list(given: object) -> list[Any]:
    """An argument that takes one value or several."""
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def check_grid(name: str, given: object, check: Callable[[object], float]) -> list[float]:
    """One number or several, each checked, in order and without repeats."""
    if not (grid := sorted(set(map(check, as_list(given))))):
        raise OptionError(f"{name} must hold at least one number.")
    return grid
