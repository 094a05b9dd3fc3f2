"""Which values fall in which zone, in words. What a zone is worth is for the verdict to say."""

import math

from twocutoff_polars._frame.history import History
from twocutoff_polars._outputs.report.grid import FEW_GROUPS, cutoff_text, group_names
from twocutoff_polars._summaries.analysis import Analysis


def sentences(analysis: Analysis) -> list[tuple[str, str]]:
    """Names, each with its sentence. Many groups, or cutoffs that differ between rows, share one."""
    groups, history = analysis.table.together.groups, analysis.table.history
    directions, pairs = analysis.summary("cutoffs")["direction"].to_list(), analysis.printed_cutoffs.tolist()
    if history.vary_with and history.zoning and history.zoning.cross_validation:
        return [("Every group", "Each held-out part had its own look-up table, so none is shown.")]
    if len(groups) > FEW_GROUPS or history.vary_with:
        ways = [way for way in ("higher", "lower") if way in directions]
        subject = "A risk" if history.on_risk else "A value"
        return [
            (
                f"Where disease goes with {way} values",
                _sentence(subject, way, "the lower cutoff", "the upper cutoff", history),
            )
            for way in ways
        ]
    rows = zip(group_names(groups), groups.shown_labels, directions, pairs, strict=True)
    named = [(name, _of_group(str(label[0]), way, *pair, history=history)) for name, label, way, pair in rows]
    return [("Every group", named[0][1])] if len(named) > len({text for _, text in named}) == 1 else named


def _of_group(biomarker: str, direction: str, low: float, high: float, *, history: History) -> str:
    if math.isnan(low) or math.isnan(high):
        return "No single pair of cutoffs can be given."
    subject = f"An adjusted risk (from {biomarker})" if history.on_risk else f"A value of {biomarker}"
    if low == high and math.isinf(low):
        return "The cutoff is infinite, so everyone is in one zone."
    texts = [cutoff_text(value) if math.isfinite(value) else None for value in (low, high)]
    return _sentence(subject, direction, texts[0], texts[1], history)


def _sentence(subject: str, direction: str, low: str | None, high: str | None, history: History) -> str:
    """A cutoff of None is infinite."""
    if_low, if_high = ("Positive", "Negative") if direction == "lower" else ("Negative", "Positive")
    closed = history.boundary
    if closed == "positive":
        closed = "right" if direction == "lower" else "left"
    below = "below" if closed in ("both", "left") else "at or below"
    above = "above" if closed in ("both", "right") else "at or above"
    first = f"{subject} {below} {low} is {if_low}" if low else f"No value is {if_low}"
    second = f"one {above} {high} is {if_high}" if high else f"no value is {if_high}"
    nothing_between = low is not None and low == high and closed != "both"
    return f"{first}; {second}." + ("" if nothing_between else " Anything else is Indeterminate.")
