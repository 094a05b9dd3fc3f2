"""What to tell someone whose numbers hold text. The advice must never throw a result away."""

import re

import polars as pl

from twocutoff_polars._frame.privacy import HIDDEN, examples

_LOW = re.compile(r"(?i)^[<≤]|\b(bel(ow)?|under|less|undetect\w*|(not|non)[\W_]*detect\w*|b?l?lo[dq]|b[ld][ql]|bql)\b")
_HIGH = re.compile(r"(?i)^[>≥]|\b(above|over|greater|ulo[dq]|alq|aql|tntc)\b")
_GRADE = re.compile(
    r"(?i)\d|^[-+]+$|^n\.?d\.?$|^[ivx]+$|\b(neg\w*|pos\w*|trace|none|nil|absent|present|\w*normal|low|medium|high|mild"
    r"|moderate|severe|weak|strong|borderline|equivocal|elevated|\w*reactive|detected)\b"
)
_CENSORED = re.compile(r"([<>]=?|[≤≥])\s*[-−]?[\d.,]*\d(e[-+]?\d+)?")
_WITH_COMMA = re.compile(r"[<>≤≥]?=?\s*[-−]?[\d.]*\d,[\d.,]*\d")
_THOUSANDS = re.compile(r"\D*[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_MOST_WORDS = 8


def not_numbers(column: pl.Series, bad: pl.Series, good: pl.Series, place: str = "", decimal: str = ".") -> str:
    """The message for a column of which `bad` could not be read, and `good` could."""
    shown = examples(bad, column if len(bad) > len(good) else None)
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
    if values := {word: value for word in words if (value := _value_for(word, good))}:
        fixes.append("values={" + ", ".join(f"{word!r}: {value}" for word, value in values.items()) + "}")
        notes.append(
            "Those words are results, so keep them: one beyond the assay's limit needs a value beyond all others, and "
            "grades need numbers in their order. Remove any units first."
        )
    if unknown := [word for word in words if word not in values]:
        fixes.append(f"missing={unknown}")
        notes.append("List a word in missing= only if it means that there is no result; otherwise put it in values=.")
    advice = f"Say how to read it, for example with pl.col({column.name!r}).twocutoff.parse({', '.join(fixes)})."
    return " ".join([start, advice, *notes])


def _value_for(word: str, good: pl.Series) -> str | None:
    """The number to suggest for a word that is a result, or dots for the user to fill in."""
    measured = good.filter(good.is_finite()).to_numpy()
    if not len(measured):
        return "..."
    lowest, highest = float(measured.min()), float(measured.max())
    if _LOW.search(word):
        return f"{lowest / 2 if lowest > 0 else 2 * lowest - 1:.3g}"
    if _HIGH.search(word):
        return f"{2 * highest if highest > 0 else 1:.3g}"
    return "..." if _GRADE.search(word) else None
