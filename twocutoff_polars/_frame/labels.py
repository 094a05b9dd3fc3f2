"""Labels: what text means missing, and when two spellings are the same label."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal

import polars as pl

from twocutoff_polars._errors import DataError

# The usual words, Stata's and SAS's . and .a to .z, and a spreadsheet's error cells in any language.
_MISSING = r"(?i)^(|na|n/a|nan|null|<na>|\.[a-z_]?|#n/?[abdv]|#[^\s#]+[!?]|err:\d+)$"
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,2})?", re.ASCII)
_TIMESTAMP = re.compile(r"(\d{4}-\d\d-\d\d)[ t](\d\d:\d\d)(?:(?::00|(:\d\d))?(?:\.0+)?|(:\d\d\.\d*[1-9])0*)")
_READ_AS_LOGICAL = {"true": "1", "t": "1", "yes": "1", "false": "0", "f": "0", "no": "0"}  # by DuckDB
SAS_ZERO = 16.0**-65  # what pandas reads for a 0 in a SAS transport file
LOGICALS = {"true": "1", "false": "0"}


def is_text(dtype: pl.DataType) -> bool:
    """Bytes count, since pandas reads SAS's text as bytes."""
    return isinstance(dtype, pl.String | pl.Categorical | pl.Enum | pl.Binary)


def as_text(column: pl.Series) -> pl.Series:
    """Any plain column as text, under a name that Polars cannot take for a pattern."""
    if column.dtype == pl.Duration:
        return column.alias("text").dt.to_string("polars")
    try:
        return column.alias("text").cast(pl.String)
    except pl.exceptions.PolarsError:
        raise DataError(
            f"The column {column.name!r} holds bytes that are not UTF-8 text. Give the file's encoding when you read "
            'it, as in pandas.read_sas(path, encoding="latin-1").'
        ) from None


def tidy_text(column: pl.Series) -> pl.Series:
    """Text without its padding, and null where it spells a missing value."""
    text = pl.first().str.strip_chars()
    return as_text(column).to_frame().select(pl.when(~text.str.contains(_MISSING)).then(text)).to_series()


def is_missing(text: str | None) -> bool:
    return text is None or re.match(_MISSING, text.strip()) is not None


def label_text(value: object) -> str | None:
    """One spelling for each label: 1, 1.0, " 01" and True agree, and letter case does not count."""
    text = " ".join(str(value).split()).casefold()
    if value is None or is_missing(text):
        return None
    if time := _TIMESTAMP.fullmatch(text):
        return time.expand(r"\1 \2\3\4").removesuffix(" 00:00")
    if not _NUMBER.fullmatch(text):
        return LOGICALS.get(text, text)
    number = Decimal(text)
    if float(number) == SAS_ZERO:
        return "0"
    return str(int(number)) if number == int(number) else str(float(number))


def name_text(name: str) -> str:
    """A column's name, without its letter case and its padding, which may hold a byte order mark."""
    return name.replace("\ufeff", "").strip().casefold()


def name_labels(column: pl.Series) -> pl.Series:
    """The names of biomarkers, as text. Only a blank one is missing, since Na is sodium."""
    names = as_text(column)
    return names.set(names.str.strip_chars() == "", None)


def key_text(column: pl.Series) -> list[str | None]:
    """Keys as text, and None where they are missing. The site 3 and the site 3.0 agree."""
    if column.name == "biomarker":
        return name_labels(column).to_list()
    texts = [None if is_missing(text) else text for text in as_text(column).to_list()]
    return [text and text.removesuffix(".0") for text in texts] if column.dtype.is_float() else texts


def _logical_text(text: str) -> str:
    """Programs write logical values in their own letter case."""
    return text.casefold() if text.casefold() in LOGICALS else text


def _truth(text: str) -> str:
    return _READ_AS_LOGICAL[text.casefold()]


def same_labels(name: str, texts: Sequence[str | None], known: Iterable[str | None], typed: bool) -> list[str | None]:
    """Each text as `known` spells it, or unchanged if it is not among them.

    `typed` says that one side was read as numbers, logicals or dates, which loses the spelling: 7 may be "007".
    """
    known = list(known)
    meaning: Callable[[str], str | None] = label_text if typed else _logical_text
    if typed and all(text is None or text.casefold() in _READ_AS_LOGICAL for text in {*texts, *known}):
        meaning = _truth
    theirs, own = _by_meaning(known, meaning), _by_meaning(texts, meaning)
    spelling: dict[str | None, str | None] = {}
    for label in theirs.keys() & own.keys():
        if len(theirs[label]) == 1 and (len(own[label]) == 1 or not typed):
            spelling |= dict.fromkeys(own[label], theirs[label].pop())
        elif typed:
            raise DataError(
                f"The column {name!r} was read as text in one place and as numbers in another, and some of its labels "
                "differ only as text, as '01' and '1' do. Read it as text in both, with schema_overrides=."
            )
    return [spelling.get(text, text) for text in texts]


def same_names(texts: Sequence[str | None], known: Iterable[str | None]) -> list[str | None]:
    """Each column name as `known` spells it, if it is there or only one fits."""
    theirs = _by_meaning(known, name_text)
    fitting = (theirs.get(name_text(text or ""), set()) for text in texts)
    return [next(iter(found)) if len(found) == 1 else text for text, found in zip(texts, fitting, strict=True)]


def _by_meaning(texts: Iterable[str | None], meaning: Callable[[str], str | None]) -> dict[str | None, set[str]]:
    spellings = defaultdict(set)
    for text in set(texts):
        if text is not None:
            spellings[meaning(text)].add(text)
    return spellings
