"""The file of a saved model: a ZIP archive of JSON, a Parquet summary and XGBoost's own model files."""

import io
import json
import os
import zipfile
import zlib
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from twocutoff_polars._errors import FormatError
from twocutoff_polars._files import replacing
from twocutoff_polars._frame.roles import Roles
from twocutoff_polars._numeric.design import Design
from twocutoff_polars._numeric.forest import Forest
from twocutoff_polars._numeric.logistic import Start
from twocutoff_polars._numeric.mixture import Mixture
from twocutoff_polars._numeric.scorer import Scorer
from twocutoff_polars._version import __version__

FORMAT = 1


@dataclass(frozen=True)
class Stored:
    """All that a model needs. `summary`, `scorers` and `trees` have one entry per group."""

    roles: Roles
    levels: tuple[tuple[str, ...] | None, ...]  # of each categorical confounder
    summary: pl.DataFrame
    scorers: tuple[Scorer | None, ...]
    trees: tuple[tuple[bytes, ...], ...]

    @property
    def keys(self) -> list[pl.Series]:
        return self.summary.get_columns()[: 1 + len(self.roles.by)]


def write_model(model: Stored, path: str | os.PathLike[str]) -> None:
    manifest = {
        "format": FORMAT,
        "written_by": __version__,
        "roles": model.roles.to_dict(),
        "levels": model.levels,
        "groups": [s and _encode(s, len(trees)) for s, trees in zip(model.scorers, model.trees, strict=True)],
    }
    summary = io.BytesIO()
    model.summary.write_parquet(summary)
    with replacing(path) as temporary, zipfile.ZipFile(temporary, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model.json", json.dumps(manifest, default=np.ndarray.tolist))
        archive.writestr("summary.parquet", summary.getvalue())
        for group, trees in enumerate(model.trees):
            for number, tree in enumerate(trees):
                archive.writestr(f"trees/{group}-{number}.ubj", tree)


def read_model(path: str | os.PathLike[str]) -> Stored:
    content = Path(path).expanduser().read_bytes()
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:  # reading a member checks its CRC
            manifest = json.loads(archive.read("model.json"))
            if manifest["format"] != FORMAT:
                raise FormatError(
                    f"{path} has model format {manifest['format']}, and this release reads format {FORMAT}. "
                    "Upgrade twocutoff_polars."
                )
            groups = manifest["groups"]
            return Stored(
                Roles.from_dict(manifest["roles"]),
                tuple(None if levels is None else tuple(levels) for levels in manifest["levels"]),
                pl.read_parquet(io.BytesIO(archive.read("summary.parquet"))),
                tuple(group and _decode(group) for group in groups),
                tuple(
                    tuple(archive.read(f"trees/{i}-{j}.ubj") for j in range(group["boosters"] if group else 0))
                    for i, group in enumerate(groups)
                ),
            )
    except FormatError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, TypeError, ValueError, RuntimeError, OSError) as error:
        raise FormatError(f"{path} is damaged, or is not a model saved by twocutoff_polars ({error}).") from error


def _as_dict(record: Mixture | Design) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in fields(record)}


def _encode(scorer: Scorer, boosters: int) -> dict[str, Any]:
    start = scorer.start
    return {
        "mixture": _as_dict(scorer.mixture),
        "levels": scorer.levels,
        "start": {**_as_dict(start.design), "coefficients": start.coefficients} if isinstance(start, Start) else start,
        "rounds": scorer.forest.rounds,
        "boosters": boosters,
    }


def _arrays(stored: dict[str, Any]) -> dict[str, Any]:
    return {name: np.array(value) if isinstance(value, list) else value for name, value in stored.items()}


def _decode(stored: dict[str, Any]) -> Scorer:
    start = stored["start"]
    if isinstance(start, dict):
        parts = _arrays(start)
        coefficients = parts.pop("coefficients")
        parts["ramps"] = parts["ramps"].reshape(-1, 4)  # JSON does not keep the shape of an empty array
        start = Start(Design(**parts), coefficients)
    levels = tuple(None if codes is None else np.array(codes) for codes in stored["levels"])
    return Scorer(Mixture(**_arrays(stored["mixture"])), levels, start, Forest((), stored["rounds"]))
