"""Columns whose values could identify a person. No message, figure or report shows those values."""

import re
from collections.abc import Mapping

import polars as pl

from twocutoff_polars._errors import listing
from twocutoff_polars._frame.labels import as_text, key_text

FEW = 20  # so few different values are categories, whatever the column is called
HIDDEN = "(not shown, since they may identify people)"
_MOST_VISITS = 4  # with no more rows than this for each value, the values are people
_DATE = (
    r"^\s*(\d{4}[-/.]\d{1,2}[-/.]\d{1,2}|\d{1,2}[-/.]\d{1,2}[-/.]\d{2,4}|\d{1,2}[- ]?[A-Za-z]{3,9}[- ]?\d{2,4}"
    r"|[A-Za-z]{3,9}\.? \d{1,2}, \d{4})([T ].*)?$"
)
_PERSON = (
    r"(u?subj|subject|patient|pat|pt|person|participant|sample|record|nhs)[\W_]?(id|no|number|name)"
    r"|(first|last|full|sur)_?name|e?_?mail|(accession|barcode)([\W_]?(id|no|number))?"
)
_PERSON_NAME = re.compile(rf"(?i)^(id|name|patient|subject|person|participant)$|(^|[\W_])(rid|mrn|seqn|ssn|{_PERSON})$")
_ANY_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|identifier))$|[a-z]I[Dd]$")  # such as site_id


def named_like_identifier(name: str) -> bool:
    return bool(_PERSON_NAME.search(name) or _ANY_ID_NAME.search(name))


def holds_dates(distinct: pl.Series) -> bool:
    if distinct.dtype in (pl.Date, pl.Datetime):
        return True
    return not distinct.dtype.is_numeric() and as_text(distinct).str.contains(_DATE).sum() > len(distinct) / 2


def is_date(text: str) -> bool:
    return re.match(_DATE, text) is not None


def one_for_each_person(values: int, rows: int) -> bool:
    return values > FEW and rows <= _MOST_VISITS * values


def is_private(name: str, distinct: pl.Series, rows: int) -> bool:
    """Whether a column with these different values, in so many rows, looks like an identifier or holds dates."""
    return bool(_PERSON_NAME.search(name)) or one_for_each_person(len(distinct), rows) or holds_dates(distinct)


def examples(values: pl.Series, column: pl.Series | None = None) -> str:
    """A few of some values, for a message, unless they are most of a private `column`."""
    distinct = values.alias("value").unique(maintain_order=True)
    if column is not None and is_private(column.name, distinct, len(column)):
        return HIDDEN
    return listing(map(repr, distinct.head(5).to_list()), total=len(distinct))


def shown_keys(keys: Mapping[str, pl.Series], rows: int, subject: str | None = None) -> dict[str, pl.Series]:
    """The keys of groups that hold so many rows, with the values of a private key numbered: #1, #2."""
    shown = {name: key.alias("key") for name, key in keys.items()}
    for name, key in keys.items():
        distinct = shown[name].unique().drop_nulls()
        if key.name != "biomarker" and (key.name == subject or is_private(key.name, distinct, rows)):
            shown[name] = "#" + shown[name].rank("dense").cast(pl.String)
    return shown


def shown_labels(keys: Mapping[str, pl.Series], rows: int, subject: str | None = None) -> list[tuple[str | None, ...]]:
    shown = shown_keys(keys, rows, subject)
    return list(zip(*(key_text(key.alias(name)) for name, key in shown.items()), strict=True))
