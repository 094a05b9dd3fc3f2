"""What to tell someone whose numbers hold text. The advice must never throw a result away."""

import re

import polars as pl

from twocutoff_polars._frame.privacy import HIDDEN, examples, is_date

_LOW = re.compile(r"(?i)^[<≤]|\b(bel(ow)?|under|less|undetect\w*|(not|non)[\W_]*detect\w*|b?l?lo[dq]|b[ld][ql]|bql)\b")
_HIGH = re.compile(r"(?i)^[>≥]|\b(above|over|greater|ulo[dq]|alq|aql|tntc)\b")
_NO_RESULT = re.compile(
    r"(?i)[-–—?]+|none|n\.a\.?|qns|tnp|.*\b(missing|unknown|pending|cancell?ed|error|failed|invalid|lost|rejected|refused"
    r"|clotted|h(a?e)mol\w+|insufficient|not (done|measured|tested|available|run)|no (sample|result|data))\b.*"
)
_CENSORED = re.compile(r"([<>]=?|[≤≥])\s*[-−]?[\d.,]*\d(e[-+]?\d+)?")
_WITH_COMMA = re.compile(r"[<>≤≥]?=?\s*[-−]?[\d.]*\d,[\d.,]*\d")
_THOUSANDS = re.compile(r"\D*[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_MOST_WORDS = 8


def not_numbers(column: pl.Series, bad: pl.Series, good: pl.Series, place: str = "", decimal: str = ".") -> str:
    """The message for a column of which `bad` could not be read, and `good` could."""
    shown = examples(bad, column if len(bad) > len(good) else None)
    if any(map(is_date, bad.head(1000))):
        return f"Column {column.name!r} has dates among its numbers{place}, as when a spreadsheet converts a cell."
    start = f"Column {column.name!r} has text that is not a number in {len(bad):,} row(s){place}: {shown}."
    if shown == HIDDEN and not bad.str.contains(_WITH_COMMA.pattern).any():
        return f"{start} If it is the right column, remove units and the like, or see pl.col(...).twocutoff.parse."
    texts = bad.unique(maintain_order=True).head(1000).to_list()
    commas = [text for text in texts if _WITH_COMMA.fullmatch(text)] if decimal == "." else []
    censored = [text for text in texts if _CENSORED.fullmatch(text)]
    points = [text for text in texts if decimal == "," and re.fullmatch(r"[<>≤≥=\s]*-?[\d.,]*\d", text)]
    words = [text for text in texts if text not in {*commas, *censored, *points}][:_MOST_WORDS]
    fixes = ['censored="limit"'] if censored else []
    fixes += ['decimal=","'] if commas else ['decimal="."'] if points else []
    notes = []
    if points or (commas and all(_THOUSANDS.fullmatch(text) for text in commas)):
        removal = f".str.replace_all({'.' if points else ','!r}, '', literal=True)"
        notes.append(f"If those marks separate thousands, remove them instead, with {removal}.")
    no_result = [word for word in words if _NO_RESULT.fullmatch(word)]
    if results := [word for word in words if word not in no_result]:
        fixes.append("values={" + ", ".join(f"{word!r}: {_value_for(word, good)}" for word in results) + "}")
        notes.append(
            "Keep every word that is a result: one beyond the assay's limit needs a value beyond all others, and "
            "grades need numbers in their order. Remove any units first. A word for no result is a missing code."
        )
    if no_result:
        fixes.append(f"missing={no_result}")
        notes.append("List a word in missing= only if it means that there is no result; otherwise put it in values=.")
    advice = f"Say how to read it, for example with pl.col({column.name!r}).twocutoff.parse({', '.join(fixes)})."
    return " ".join([start, advice, *notes])


def _value_for(word: str, good: pl.Series) -> str:
    """The number to suggest for a word that may be a result, or dots for the user to fill in."""
    measured = good.filter(good.is_finite()).to_numpy()
    if not len(measured):
        return "..."
    lowest, highest = float(measured.min()), float(measured.max())
    if _LOW.search(word):
        return f"{lowest / 2 if lowest > 0 else 2 * lowest - 1:.3g}"
    if _HIGH.search(word):
        return f"{2 * highest if highest > 0 else 1:.3g}"
    return "..."
