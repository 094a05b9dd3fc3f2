"""Reading the columns of a database's table, in the way that a frame's are read."""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress

import polars as pl

from twocutoff_polars._errors import DataError, OptionError
from twocutoff_polars._frame.confounders import places_of
from twocutoff_polars._frame.labels import LOGICALS, is_text, key_text, label_text, name_text, same_labels
from twocutoff_polars._sql.dialects import Dialect
from twocutoff_polars._sql.syntax import NULL, Branch, Sql, Step, bracketed, case
from twocutoff_polars._sql.triage import Triage
from twocutoff_polars._stats.sample import LARGEST

_MOMENT = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d+)?)?)?")
_ZONED_MOMENT = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d+[-+]\d\d:\d\d")  # as Polars writes one
_IDLE_ENDING = "0:. "  # without it, a date and its midnight are one text, however many decimals the seconds have


def aliases(prefix: str, names: Iterable[str]) -> list[str]:
    """Names for some columns within a query, such as `x1_age`, which need no quotes and cannot clash."""
    return [f"{prefix}{place}_{re.sub('[^a-z0-9]', '', name.lower())[:20]}" for place, name in enumerate(names, 1)]


def read_marker(dialect: Dialect, triage: Triage) -> Sql:
    """In long data, it is null on the rows of other biomarkers."""
    value, name = _read_number(dialect, triage.marker), triage.biomarker
    if triage.model is None or triage.name_column is None:
        return value
    column = dialect.column(triage.name_column)
    named = f"{dialect.as_text(column)} = {dialect.text(name)}"
    if not any(name_text(other or "") == name_text(name) for other in set(triage.model.summary["biomarker"]) - {name}):
        cases = dict.fromkeys([name, name.lower(), name.upper()])  # most databases lower only the letters of ASCII
        named = dialect.is_among(_word(dialect, column), [_word(dialect, dialect.text(own)) for own in cases])
    return case([(named, value)])


def measurements(dialect: Dialect, names: Iterable[str]) -> Step:
    """Each of these from `any_` and its name: null if that is not finite, and an error if its size is absurd."""
    columns = {}
    for name in names:
        refusal = dialect.stop(f"'too large to be a measurement: ' || any_{name}")
        limits = [(LARGEST, f"any_{name}"), (math.inf, refusal)]  # a database that has NaN sorts it above infinity
        columns[name] = case((f"abs(any_{name}) < {dialect.number(limit)}", result) for limit, result in limits)
    return Step("tc_numbers", "The numbers that can be measurements", columns)


def read_key(dialect: Dialect, name: str, key: pl.Series) -> Sql:
    """Padding and spelling count in a key, as they do in a frame."""
    column, labels = dialect.column(name), list(dict.fromkeys(filter(None, key_text(key))))
    if key.dtype == pl.Duration or any(map(_ZONED_MOMENT.fullmatch, labels)):
        raise OptionError(
            f"The key {name!r} holds durations, or times with a time zone, which databases do not read alike. Derive "
            "the cutoffs with a name, a number or a date as that key."
        )
    text = dialect.as_text(column)
    return _read_label(dialect, column, labels, not is_text(key.dtype), text, text)


def read_covariate(dialect: Dialect, name: str, levels: Sequence[str] | None) -> Sql:
    """As a category if it has `levels`, spelt as `places_of` has them, and else as a number."""
    if levels is None:
        return _read_number(dialect, name)
    column, labels = dialect.column(name), list(places_of(levels))
    trimmed = dialect.trimmed(dialect.as_text(column))
    return _read_label(dialect, column, labels, False, trimmed, dialect.tidied(trimmed, labels))


def has_label(dialect: Dialect, value: Sql, label: str | None) -> Sql:
    return f"{value} IS NULL" if label is None else f"{value} = {dialect.text(label)}"


def in_each_group(dialect: Dialect, values: Sequence[Sql], keys: Iterable[pl.Series]) -> list[Sql]:
    """For each row of the keys, whether the values are its labels."""
    conditions = (
        [has_label(dialect, value, label) for label in key_text(key)] for value, key in zip(values, keys, strict=True)
    )
    return [" AND ".join(own) for own in zip(*conditions, strict=True)]


def _read_number(dialect: Dialect, name: str) -> Sql:
    """It may be NaN or infinite. Text that is no number stops the query."""
    column = dialect.column(name)
    branches = [*_numbers(dialect, column), (dialect.is_missing(word := _word(dialect, column)), NULL)]
    logicals = [(f"'{logical}'", digit) for logical, digit in LOGICALS.items()]
    return case(branches, case(logicals, dialect.stop(f"'not a number: ' || {dialect.as_text(column)}"), of=word))


def _read_label(dialect: Dialect, column: Sql, labels: Sequence[str], typed: bool, text: Sql, tidy: Sql) -> Sql:
    """The twin of `same_labels`: one of the labels, null for a missing value, or other text for any other.

    Two texts are compared by their spelling. If the study's column was `typed`, or this one is, the values are.
    """

    def looked_up(value: Sql, meanings: Mapping[Sql, str], always: bool) -> list[Sql]:
        found = case(((meaning, dialect.text(label)) for meaning, label in meanings.items()), of=value)
        return [found if always else case([(dialect.is_typed(column), found)])] if meanings else []

    numbers = _numbers_meant(labels)
    number = dialect.comparable(case(_numbers(dialect, column)), numbers)
    moments = {f"'{own.replace('T', ' ').rstrip(_IDLE_ENDING)}'": own for own in labels if _MOMENT.fullmatch(own)}
    moment = f"rtrim(replace({dialect.trimmed(dialect.as_iso(column))}, 'T', ' '), '{_IDLE_ENDING}')"
    words = [*LOGICALS, "t", "f", "yes", "no"] if typed else LOGICALS
    others = [dialect.text(label) for label in labels if label not in numbers.values()]
    spelt = [(dialect.is_among(dialect.as_iso(column), others), dialect.as_iso(column))] if others else []
    spelt += [(f"{column} IS NULL OR {dialect.is_missing(_word(dialect, column))}", NULL)]
    choices = [
        *looked_up(number, {dialect.number(value): label for value, label in numbers.items()}, typed),
        # Polars' own text for a timestamp stands for one, as it does in a mirror or a CSV file.
        *looked_up(moment, moments, typed or any("." in own for own in moments.values())),
        *looked_up(_word(dialect, column), _words_meant(words, labels, True), typed),
        *looked_up(f"lower({text})", {} if typed else _words_meant(words, labels, False), True),
        case([*spelt, (dialect.is_typed(column), "''")], tidy),
    ]
    label = "coalesce" + bracketed(",\n".join(choices)) if len(choices) > 1 else choices[0]
    return f"{label} COLLATE {dialect.bytewise}"


def _numbers_meant(labels: Sequence[str]) -> dict[float, str]:
    """The numbers that one label each stands for. Whole numbers too long for a double are left to their digits."""
    values = pl.Series(map(label_text, labels), dtype=pl.String).cast(pl.Float64, strict=False)
    return {
        value: label
        for value, label, alone in zip(values, labels, values.is_unique(), strict=True)
        if value is not None and alone and not (abs(value) >= 2**53 and label.lstrip("-").isdigit())
    }


def _words_meant(words: Iterable[str], labels: Collection[str], typed: bool) -> dict[Sql, str]:
    meant = {}
    for word in words:
        with suppress(DataError):  # it fits several labels
            if (label := same_labels("", [word], labels, typed)[0]) and label in labels:
                meant[f"'{word}'"] = label
    return meant


def _numbers(dialect: Dialect, column: Sql) -> list[Branch]:
    word = _word(dialect, column)
    return [*dialect.typed_numbers(column), (dialect.is_number(word), f"CAST({word} AS DOUBLE PRECISION)")]


def _word(dialect: Dialect, column: Sql) -> Sql:
    return f"lower({dialect.trimmed(dialect.as_text(column))})"
