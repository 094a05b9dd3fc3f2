"""The file of a saved model: a ZIP archive of JSON, a Parquet summary and XGBoost's own model files."""

import io
import json
import math
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import polars as pl

from twocutoff_polars._errors import FormatError
from twocutoff_polars._files import replacing
from twocutoff_polars._frame.codec import decode_roles, encode_scoring
from twocutoff_polars._frame.history import Scoring
from twocutoff_polars._model.stored import Stored
from twocutoff_polars._risk.boosting.forest import Forest
from twocutoff_polars._risk.linear.design import Design
from twocutoff_polars._risk.linear.terms import Bend, Dummy, Line, Product
from twocutoff_polars._risk.mixture.components import Mixture
from twocutoff_polars._risk.options import FitOptions
from twocutoff_polars._risk.scorer import Scorer
from twocutoff_polars._risk.start import ConstantStart, LogisticStart, Start
from twocutoff_polars._version import __version__

FORMAT = 2
Json: TypeAlias = dict[str, Any]


def write_model(model: Stored, path: str | os.PathLike[str]) -> None:
    manifest = {
        "format": FORMAT,
        "written_by": __version__,
        "roles": encode_scoring(Scoring(model.roles, model.options)),
        "levels": model.levels,
        "groups": [s and _encode_scorer(s, len(trees)) for s, trees in zip(model.scorers, model.trees, strict=True)],
    }
    summary = io.BytesIO()
    model.summary.write_parquet(summary)
    with replacing(path) as temporary, zipfile.ZipFile(temporary, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model.json", json.dumps(manifest, default=np.ndarray.tolist, allow_nan=False))
        archive.writestr("summary.parquet", summary.getvalue())
        for group, trees in enumerate(model.trees):
            for number, tree in enumerate(trees):
                archive.writestr(f"trees/{group}-{number}.ubj", tree)


def read_model(path: str | os.PathLike[str]) -> Stored:
    content = Path(path).expanduser().read_bytes()
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:  # reading a member checks its CRC
            manifest = json.loads(archive.read("model.json"))
            if manifest["format"] not in (1, FORMAT):
                raise FormatError(
                    f"{path} has model format {manifest['format']}, and this release reads up to format {FORMAT}. "
                    "Upgrade twocutoff_polars."
                )
            groups = manifest["groups"]
            if manifest["format"] == 1:
                groups = [group and _from_format_1(group) for group in groups]
            return Stored(
                decode_roles(manifest["roles"]),
                FitOptions(**manifest["roles"]["options"]),
                tuple(None if levels is None else tuple(levels) for levels in manifest["levels"]),
                pl.read_parquet(io.BytesIO(archive.read("summary.parquet"))),
                tuple(group and _decode_scorer(group) for group in groups),
                tuple(
                    tuple(archive.read(f"trees/{i}-{j}.ubj") for j in range(group["boosters"] if group else 0))
                    for i, group in enumerate(groups)
                ),
            )
    except FormatError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, TypeError, ValueError, RuntimeError, OSError) as error:
        raise FormatError(f"{path} is damaged, or is not a model saved by twocutoff_polars ({error}).") from error


def _encode_scorer(scorer: Scorer, boosters: int) -> Json:
    return {
        "mixture": _encode_mixture(scorer.mixture),
        "levels": scorer.levels,
        "ranges": scorer.ranges,
        "start": _encode_start(scorer.start),
        "rounds": scorer.forest.rounds,
        "boosters": boosters,
    }


def _decode_scorer(stored: Json) -> Scorer:
    levels = tuple(None if codes is None else np.array(codes) for codes in stored["levels"])
    ranges = tuple(ends and (ends[0], ends[1]) for ends in stored["ranges"])
    forest = Forest(rounds=stored["rounds"])
    return Scorer(_decode_mixture(stored["mixture"]), levels, _decode_start(stored["start"]), forest, ranges)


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


def _encode_start(start: Start) -> Json:
    if isinstance(start, ConstantStart):
        return {"kind": "constant", "margin": start.margin}
    assert isinstance(start, LogisticStart)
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


def _decode_start(stored: Json) -> Start:
    if stored["kind"] == "constant":
        return ConstantStart(stored["margin"])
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
    return LogisticStart(design, np.array(stored["coefficients"]))


def _from_format_1(group: Json) -> Json:
    """Format 1 had no ranges. The middle 98% that a line spans, widened by half each way, stands in for one."""
    start = _start_from_format_1(group["start"])
    spans = {line["confounder"]: line["range"] for line in start.get("lines", []) if not line["bend"]}
    widened = {place: [low - (high - low) / 2, high + (high - low) / 2] for place, (low, high) in spans.items()}
    return {**group, "start": start, "ranges": [widened.get(place) for place in range(len(group["levels"]))]}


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
