"""Reading an outcome. Which label is the disease is never guessed."""

from collections.abc import Callable, Iterable

import numpy as np
import polars as pl

from twocutoff_polars._errors import DataError, OptionError, as_list, listing
from twocutoff_polars._frame.labels import as_text, is_text, label_text, tidy_text
from twocutoff_polars._frame.numbers import Where, nowhere, whole_numbers
from twocutoff_polars._frame.privacy import FEW, HIDDEN, holds_dates, is_private
from twocutoff_polars._frame.roles import Roles
from twocutoff_polars._runtime.arrays import Integers, Mask
from twocutoff_polars._stats.sample import CASE, CONTROL, UNLABELLED

_PLAIN = {
    **dict.fromkeys(("1", "yes", "positive", "case"), CASE),
    **dict.fromkeys(("0", "no", "negative", "control"), CONTROL),
}
_MOST_LABELS = 1000


def labels_of(option: str, given: object) -> tuple[str, ...]:
    """The labels named by `positive=` or `negative=`."""
    values = as_list(given)
    labels = [label for value in values if (label := label_text(value)) is not None]
    if not labels or len(labels) < len(values):
        raise OptionError(f"{option} must be a label of the outcome or a list of them, got {given!r}.")
    return tuple(labels)


def check_outcome_type(name: str, dtype: pl.DataType) -> None:
    if not (dtype.is_numeric() or is_text(dtype) or dtype in (pl.Boolean, pl.Null)):
        raise OptionError(f"The outcome {name!r} must hold booleans, numbers or text, but its type is {dtype}.")


def distinct_outcomes(column: pl.Series) -> pl.Series:
    return column.alias("outcome").unique().drop_nulls().sort()


def read_outcome(column: pl.Series, roles: Roles, where: Where = nowhere, *, strict: bool = False) -> Integers:
    """CASE, CONTROL or UNLABELLED for each row. `strict` refuses a named label that looks misspelt."""
    column = as_text(column) if column.dtype == pl.Binary else column.alias("outcome")
    if column.dtype == pl.Boolean:
        column = column.cast(pl.Int8)
    if column.dtype.is_integer() and not (roles.positive or roles.negative):  # the usual case, in one pass
        codes = column.cast(pl.Int8, strict=False)
        if codes.null_count() == column.null_count() and codes.min() in (0, 1) and codes.max() in (0, 1):
            return whole_numbers(codes)
    values = distinct_outcomes(column)
    if len(values) > _MOST_LABELS:
        raise DataError(
            f"The outcome {roles.outcome!r} has {len(values):,} different values. "
            "It must say who has the disease and who does not."
        )
    labels = [label_text(value) for value in values]
    spelling = {label: value for label, value in zip(labels, values, strict=True) if label is not None}

    def place_of(odd: Iterable[str]) -> str:
        wanted = set(odd)
        return where(column.is_in(values.filter([label in wanted for label in labels]).implode()).arg_true())

    private = is_private(str(roles.outcome), values, len(column)) and (len(values) > FEW or holds_dates(values))
    meaning = _meanings(spelling, roles, place_of, strict, private) if spelling else {}
    classes = [meaning.get(label or "", UNLABELLED) for label in labels]
    if not spelling:
        return np.full(len(column), UNLABELLED, np.int8)
    return column.replace_strict(values, classes, default=UNLABELLED, return_dtype=pl.Int8).to_numpy()


def read_verified(column: pl.Series, outcome: Integers, roles: Roles) -> Mask:
    """Which rows have a label. Only `positive=` and `negative=` together can leave one out of `outcome`."""
    if not (roles.positive and roles.negative):
        return outcome > UNLABELLED
    return tidy_text(column).is_not_null().to_numpy()


def _meanings(
    spelling: dict[str, object], roles: Roles, place_of: Callable[[Iterable[str]], str], strict: bool, private: bool
) -> dict[str, int]:
    def shown(labels: Iterable[str]) -> str:
        return HIDDEN if private else listing((repr(spelling[label]) for label in labels), 8)

    start = f"The outcome {roles.outcome!r} has the labels {shown(spelling)}"
    named = dict.fromkeys(roles.positive, CASE) | dict.fromkeys(roles.negative, CONTROL)
    if not named:
        if odd := [label for label in spelling if label not in _PLAIN]:
            also = (
                ", and its absence with negative=. Each takes a list, so no grade need be left out"
                if len(spelling) > 2
                else ""
            )
            raise DataError(f"{start}{place_of(odd)}. Say which one means disease with positive={also}.")
        return _PLAIN
    others = [label for label in spelling if label not in named]
    both = bool(roles.positive and roles.negative)
    if strict and len(others) > (not both):
        for option, labels in (("positive", roles.positive), ("negative", roles.negative)):
            if absent := [label for label in labels if label not in spelling]:
                raise DataError(f"{start}, but {option}= names {absent[0]!r}, which is not among them.")
    if both:
        return named
    if len(others) > 1:
        lacking = "negative" if roles.positive else "positive"
        raise DataError(
            f"{start}{place_of(others[1:])}. With more than two labels, also pass {lacking}= (a label or a list). "
            "Rows with any other label then count as having no outcome."
        )
    return named | dict.fromkeys(others, CONTROL if roles.positive else CASE)
