"""All that a model keeps of a fit, and its file: a ZIP archive of JSON, Parquet and XGBoost's own model files."""

import io
import json
import math
import os
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from twocutoff_polars import _flags
from twocutoff_polars._errors import FormatError
from twocutoff_polars._files import replacing
from twocutoff_polars._frame.confounders import in_own_order
from twocutoff_polars._frame.direction import SIGNS, WORDS
from twocutoff_polars._frame.history import decode_roles
from twocutoff_polars._frame.roles import Roles
from twocutoff_polars._frame.study_range import StudyRange, study_ranges
from twocutoff_polars._model.fitting import Fitting, Scores
from twocutoff_polars._pooling.alignment import Alignment
from twocutoff_polars._risk.boosting import Forest
from twocutoff_polars._risk.link import Link
from twocutoff_polars._risk.mixture import Mixture
from twocutoff_polars._risk.options import FitOptions
from twocutoff_polars._risk.scorer import Scorer
from twocutoff_polars._risk.stages import GroupFit
from twocutoff_polars._runtime.arrays import Array, Floats, Mask
from twocutoff_polars._stats.base_margin import BaseMargin, ConstantMargin, LogisticMargin
from twocutoff_polars._stats.design import Bend, Design, Dummy, Line, Product
from twocutoff_polars._stats.roc import areas
from twocutoff_polars._stats.scale import Scale
from twocutoff_polars._version import __version__


@dataclass(frozen=True)
class Stored:
    """`summary`, `scorers`, `trees` and `study_ranges` have one entry per group."""

    roles: Roles
    options: FitOptions
    levels: tuple[tuple[str, ...] | None, ...]  # of each categorical confounder
    shown_levels: tuple[tuple[str, ...] | None, ...]  # the same, in the order of an Enum
    summary: pl.DataFrame
    scorers: tuple[Scorer | None, ...]
    trees: tuple[tuple[bytes, ...], ...]
    newcomers: Mapping[int, Scorer]  # for unseen sites of a biomarker, by the first group that shares its model
    study_ranges: tuple[StudyRange, ...]

    @property
    def keys(self) -> list[pl.Series]:
        return self.summary.get_columns()[: 1 + len(self.roles.by)]

    @classmethod
    def of(cls, fitting: Fitting, scores: Scores, fits: Sequence[GroupFit]) -> Stored:
        table = fitting.table
        levels = tuple(confounder.levels for confounder in table.confounders)
        shown = tuple(in_own_order(own, table.named(own.name)).levels for own in table.confounders)
        scorers, trees = tuple(fit.scorer for fit in fits), tuple(fit.trees for fit in fits)
        first = {
            name: group for group, name in reversed(list(enumerate(table.groups.biomarkers))) if fits[group].newcomer
        }
        newcomers = {group: scorer for group in first.values() if (scorer := fits[group].newcomer)}
        summary = _summary(fitting, scores, fits)
        train = fitting.training.train
        samples = table.samples(table.plain_sample(table.marker), True if train is None else train)
        ranges = _completed(study_ranges(samples), scorers, summary)
        return cls(table.roles, fitting.options, levels, shown, summary, scorers, trees, newcomers, ranges)


def _completed(
    ranges: Sequence[StudyRange], scorers: Sequence[Scorer | None], summary: pl.DataFrame
) -> tuple[StudyRange, ...]:
    """An older file has no ranges, nor has a site that rests on others. Their scorers' quantiles stand in."""
    groups = zip(ranges, scorers, summary["direction"], summary["n"], strict=True)
    return tuple(
        StudyRange.spanning(SIGNS[way] * _landmarks(scorer), max(n, 1)).rounded() if scorer and not own.known else own
        for own, scorer, way, n in groups
    )


def _landmarks(scorer: Scorer) -> Floats:
    """The marker's quantiles, and the far end of the disease component, which those miss if the disease is rare."""
    margin, mixture = scorer.base_margin, scorer.mixture
    quantiles = [*scorer.marginals[:1], *([margin.design.knots] if isinstance(margin, LogisticMargin) else [])]
    quantiles = quantiles or [mixture.means - 2 * mixture.sds]  # format 1 may have none
    values = np.append(np.concatenate(quantiles), mixture.means[-1] + 2 * mixture.sds[-1])
    return scorer.alignment.back(values) if scorer.alignment else values


def _summary(fitting: Fitting, scores: Scores, fits: Sequence[GroupFit]) -> pl.DataFrame:
    table, k, train, test = fitting.table, fitting.options.k, fitting.training.train, scores.test
    components = np.full((3, k, len(fits)), np.nan)
    for group, (fit, sign) in enumerate(zip(fits, scores.signs.tolist(), strict=True)):
        if fit.scorer:
            weights, means, sds = fit.scorer.components
            components[:, :, group] = np.array([weights, sign * means, sds])[:, ::sign]

    def of_scorers(read: Callable[[Scorer], float], dtype: Any) -> pl.Series:
        return pl.Series([fit.scorer and read(fit.scorer) for fit in fits], dtype=dtype)

    def aucs(wanted: Mask | bool) -> Array:
        return areas(table.samples(table.sample(scores.risk), wanted))

    return table.groups.table(
        {
            "direction": pl.Series([WORDS[sign] for sign in scores.signs.tolist()]),
            "n": table.groups.count(fitting.measured if train is None else fitting.measured & train),
            **{
                f"{name}_{j + 1}": components[i, j] for i, name in enumerate(("weight", "mean", "sd")) for j in range(k)
            },
            "loglik": of_scorers(lambda scorer: scorer.mixture.loglik, pl.Float64),
            "iterations": of_scorers(lambda scorer: scorer.mixture.iterations, pl.Int64),
            "rounds": of_scorers(lambda scorer: scorer.forest.rounds, pl.Int64),
            **({"auc": aucs(True)} if test is None else {"auc": aucs(test), "train_auc": aucs(~test)}),
            "em_device": pl.Series([fit.devices[0] for fit in fits], dtype=pl.String),
            "xgb_device": pl.Series([fit.devices[1] for fit in fits], dtype=pl.String),
            "flags": pl.Series(
                [
                    _flags.joined([*own, *_flags.raised(unverified_range=lacking)])
                    for own, lacking in zip(scores.flags, table.uncorrectable, strict=True)
                ]
            ),
        }
    )


FORMAT = 3
type Json = dict[str, Any]


def write_model(model: Stored, path: str | os.PathLike[str]) -> None:
    groups = _encode_groups(model)
    manifest = {
        "format": FORMAT,
        "written_by": __version__,
        "roles": {**vars(model.roles), "options": vars(model.options)},
        "levels": model.levels,
        "shown_levels": model.shown_levels,
        "groups": groups,
        "newcomers": [_encode_site(scorer, group) for group, scorer in model.newcomers.items()],
        "study_ranges": [own if own.known else () for own in model.study_ranges],
    }
    summary = io.BytesIO()
    model.summary.write_parquet(summary)
    with replacing(path) as temporary, zipfile.ZipFile(temporary, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model.json", json.dumps(manifest, default=np.ndarray.tolist, allow_nan=False))
        archive.writestr("summary.parquet", summary.getvalue())
        for place, (group, trees) in enumerate(zip(groups, model.trees, strict=True)):
            for number, tree in enumerate(trees if group and "boosters" in group else ()):
                archive.writestr(f"trees/{place}-{number}.ubj", tree)


def read_model(path: str | os.PathLike[str]) -> Stored:
    content = Path(path).expanduser().read_bytes()
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:  # reading a member checks its CRC
            manifest = json.loads(archive.read("model.json"))
            if manifest["format"] not in (1, 2, FORMAT):
                raise FormatError(
                    f"{path} has model format {manifest['format']}, and this release reads up to format {FORMAT}. "
                    "Upgrade twocutoff_polars."
                )
            groups = manifest["groups"]
            if manifest["format"] == 1:
                groups = [group and _from_format_1(group) for group in groups]
            if manifest["format"] < 3:
                groups = [group and {**group, "link": Link()._asdict()} for group in groups]
            scorers, trees = _decode_groups(groups, archive)
            summary = pl.read_parquet(io.BytesIO(archive.read("summary.parquet")))
            ranges = [StudyRange(*map(float, own)) for own in manifest.get("study_ranges", [()] * len(groups))]
            return Stored(
                decode_roles(manifest["roles"]),
                FitOptions(**manifest["roles"]["options"]),
                _decode_levels(manifest["levels"]),
                _decode_levels(manifest.get("shown_levels", manifest["levels"])),
                summary,
                tuple(scorers),
                tuple(trees),
                {own["shares"]: _decode_site(own, scorers) for own in manifest.get("newcomers", [])},
                _completed(ranges, scorers, summary),
            )
    except FormatError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, TypeError, ValueError, RuntimeError, OSError) as error:
        raise FormatError(f"{path} is damaged, or is not a model saved by twocutoff_polars ({error}).") from error


def _decode_levels(stored: list[list[str] | None]) -> tuple[tuple[str, ...] | None, ...]:
    return tuple(None if levels is None else tuple(levels) for levels in stored)


def _encode_groups(model: Stored) -> list[Json | None]:
    """Of the sites that share a model, the first holds all of it, and the others what is their own."""
    groups: list[Json | None] = []
    holders: dict[str, int] = {}
    for place, (name, scorer) in enumerate(zip(model.summary["biomarker"], model.scorers, strict=True)):
        if scorer and scorer.alignment and holders.setdefault(name, place) != place:
            groups.append(_encode_site(scorer, holders[name]))
        else:
            groups.append(_encode_scorer(scorer, len(model.trees[place])) if scorer else None)
    return groups


def _decode_groups(
    groups: list[Json | None], archive: zipfile.ZipFile
) -> tuple[list[Scorer | None], list[tuple[bytes, ...]]]:
    scorers: list[Scorer | None] = []
    trees: list[tuple[bytes, ...]] = []
    for place, group in enumerate(groups):
        if group and "shares" in group:
            scorers.append(_decode_site(group, scorers))
            trees.append(trees[group["shares"]])
        else:
            scorers.append(_decode_scorer(group) if group else None)
            trees.append(
                tuple(archive.read(f"trees/{place}-{j}.ubj") for j in range(group["boosters"] if group else 0))
            )
    return scorers, trees


def _encode_site(scorer: Scorer, holder: int) -> Json:
    assert isinstance(scorer.base_margin, LogisticMargin)
    return {"shares": holder, "coefficients": scorer.base_margin.coefficients[0], **_encode_calibration(scorer)}


def _decode_site(stored: Json, scorers: list[Scorer | None]) -> Scorer:
    shared = scorers[stored["shares"]]
    assert shared is not None
    assert isinstance(shared.base_margin, LogisticMargin)
    base_margin = shared.base_margin.in_every_fold(np.array(stored["coefficients"]))
    return _calibrated(replace(shared, base_margin=base_margin), stored)


def _encode_calibration(scorer: Scorer) -> Json:
    if (alignment := scorer.alignment) is None:
        return {}
    return {"knee": alignment.scale.knee, "centre": alignment.centre, "unit": alignment.unit, "spread": scorer.spread}


def _calibrated(scorer: Scorer, stored: Json) -> Scorer:
    if "knee" not in stored:
        return scorer
    alignment = Alignment(Scale(stored["knee"]), stored["centre"], stored["unit"])
    return replace(scorer, alignment=alignment, spread=stored["spread"])


def _encode_scorer(scorer: Scorer, boosters: int) -> Json:
    return {
        "mixture": _encode_mixture(scorer.mixture),
        "levels": scorer.levels,
        "ranges": scorer.ranges,
        "marginals": [[None if math.isnan(value) else value for value in own.tolist()] for own in scorer.marginals],
        "start": _encode_start(scorer.base_margin),
        "rounds": scorer.forest.rounds,
        "boosters": boosters,
        "link": scorer.link._asdict(),
        **_encode_calibration(scorer),
    }


def _decode_scorer(stored: Json) -> Scorer:
    levels = tuple(None if codes is None else np.array(codes) for codes in stored["levels"])
    ranges = tuple(ends and (ends[0], ends[1]) for ends in stored["ranges"])
    forest = Forest(rounds=stored["rounds"])
    marginals = tuple(np.array(own, float) for own in stored["marginals"])
    scorer = Scorer(
        _decode_mixture(stored["mixture"]), levels, _decode_start(stored["start"]), forest, ranges, marginals
    )
    return _calibrated(replace(scorer, link=Link(*(float(stored["link"][name]) for name in Link._fields))), stored)


def _encode_mixture(mixture: Mixture) -> Json:
    return {
        "weights": mixture.weights,
        "means": mixture.means,
        "sds": mixture.sds,
        "loglik": mixture.loglik,
        "iterations": mixture.iterations,
        "reliable": mixture.reliable,
        "low": mixture.low if math.isfinite(mixture.low) else None,
        "high": mixture.high if math.isfinite(mixture.high) else None,
    }


def _decode_mixture(stored: Json) -> Mixture:
    return Mixture(
        weights=np.array(stored["weights"]),
        means=np.array(stored["means"]),
        sds=np.array(stored["sds"]),
        loglik=stored["loglik"],
        iterations=stored["iterations"],
        reliable=stored["reliable"],
        low=-math.inf if stored["low"] is None else stored["low"],
        high=math.inf if stored["high"] is None else stored["high"],
    )


def _encode_start(start: BaseMargin) -> Json:
    if isinstance(start, ConstantMargin):
        return {"kind": "constant", "margin": start.margin}
    assert isinstance(start, LogisticMargin)
    design = start.design
    return {
        "kind": "logistic",
        "knots": design.knots,
        "scores": design.scores,
        "lines": [
            {"confounder": t.confounder, "range": [t.low, t.high], "centre": t.centre, "bend": isinstance(t, Bend)}
            for t in design.lines
        ],
        "dummies": [{"confounder": t.confounder, "code": t.code} for t in design.dummies],
        "products": [
            {"terms": [t.first, t.second], "centres": [t.first_centre, t.second_centre]} for t in design.products
        ],
        "coefficients": start.coefficients,
    }


def _decode_start(stored: Json) -> BaseMargin:
    if stored["kind"] == "constant":
        return ConstantMargin(stored["margin"])
    lines = (
        (Bend if t["bend"] else Line)(t["confounder"], t["range"][0], t["range"][1], t["centre"])
        for t in stored["lines"]
    )
    design = Design(
        np.array(stored["knots"]),
        np.array(stored["scores"]),
        tuple(lines),
        tuple(Dummy(t["confounder"], t["code"]) for t in stored["dummies"]),
        tuple(Product(*t["terms"], *t["centres"]) for t in stored["products"]),
    )
    return LogisticMargin(design, np.array(stored["coefficients"]))


def _from_format_1(group: Json) -> Json:
    """Format 1 had no ranges. The middle 98% that a line spans, widened by half each way, stands in for one."""
    start = _start_from_format_1(group["start"])
    spans = {line["confounder"]: line["range"] for line in start.get("lines", []) if not line["bend"]}
    widened = {place: [low - (high - low) / 2, high + (high - low) / 2] for place, (low, high) in spans.items()}
    ranges = [widened.get(place) for place in range(len(group["levels"]))]
    return {**group, "start": start, "ranges": ranges, "marginals": []}


def _start_from_format_1(stored: Json | float) -> Json:
    """Format 1 had a bare number for a constant start, and rows of numbers for the terms."""
    if not isinstance(stored, dict):
        return {"kind": "constant", "margin": stored}
    ramps = zip(stored["ramps"], stored["families"], strict=False)  # a confounder had three: line, bends and dummies
    return {
        **stored,
        "kind": "logistic",
        "lines": [
            {"confounder": int(confounder), "range": ends, "centre": centre, "bend": family == 3 * confounder + 1}
            for (confounder, *ends, centre), family in ramps
        ],
        "dummies": [{"confounder": int(confounder), "code": int(code)} for confounder, code in stored["dummies"]],
        "products": [{"terms": [int(a), int(b)], "centres": centres} for a, b, *centres in stored.get("pairs", [])],
    }
