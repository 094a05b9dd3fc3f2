"""The folders of a partitioned run: which source files belong to which site, and which results are ours."""

import io
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import polars as pl

from twocutoff_polars._errors import DataError, OptionError
from twocutoff_polars._frame.history import history_of
from twocutoff_polars._frame.labels import is_missing, key_text, name_text
from twocutoff_polars._frame.roles import Roles

_KEY_FOLDER = re.compile(r"[^.=]+=")
_NULL = "__HIVE_DEFAULT_PARTITION__"
# What writers and file managers leave behind, and notes. Anything else must be Parquet.
_NOT_DATA = re.compile(r"(?i)^([._~]|readme)|(\.(crc|tmp|inprogress|md|log|ini|pdf)|thumbs\.db|_\$folder\$)$")

RESULT = "twocutoff.parquet"
SCRATCH = "_incomplete"  # the folder in which a result is written, before it moves into place
METADATA = "twocutoff_partition"  # the key of our record in a result's Parquet metadata
_OUR_SCRATCH = re.compile(rf"\.{RESULT}\.[0-9a-f]{{32}}\.tmp")


@dataclass(frozen=True)
class DataFile:
    path: Path
    keys: Mapping[str, str | None]  # from the names of its folders below the source


def find_sites(source: Path, key: str) -> dict[str, list[DataFile]]:
    """The data files in each site's folder, which may have none."""
    sites: dict[str, list[DataFile]] = {}
    folder_of: dict[str | None, str] = {}  # two folders may spell one label, as site=NA and site= do
    try:
        for entry in _entries(source):
            name, equals, _ = entry.name.partition("=")
            files = [DataFile(path, _keys_of(path.relative_to(source), key)) for path in _files_in(entry)]
            if entry.is_dir() and equals and name_text(unquote(name)) == name_text(key):
                [label] = _keys_of(Path(entry.name, "file"), key).values()
                sites.setdefault(folder_of.setdefault(label, entry.name), []).extend(files)
            elif parquet := [file.path for file in files if _is_parquet(file.path)]:
                raise OptionError(_outside(source, key, parquet[0]))
        for file in (file for files in sites.values() for file in files):
            if not _is_parquet(file.path):
                raise DataError(
                    f"{file.path} is not a whole Parquet file, so its rows cannot be read. Mend or move it."
                )
    except OSError as error:
        raise DataError(f"{source} cannot be read in full ({error}). Earlier results stay as they are.") from error
    if not any(sites.values()):
        raise OptionError(_outside(source, key))
    return sites


def key_values(files: Sequence[DataFile], in_files: pl.Schema) -> dict[str, dict[str | None, pl.Series]]:
    """For each key, the value that each label stands for, with one type for all sites."""
    labels: dict[str, dict[str | None, None]] = defaultdict(lambda: {None: None})
    for file in files:
        for name, label in file.keys.items():
            labels[name][label] = None
    typed = {name: _typed(list(own), in_files.get(name)) for name, own in labels.items()}
    return {name: {label: typed[name].slice(i, 1) for i, label in enumerate(own)} for name, own in labels.items()}


def scan_results(files: Sequence[Path]) -> pl.LazyFrame:
    """Sites need not agree on the types of the columns that they bring along."""
    scans = [pl.scan_parquet(file, hive_partitioning=False, glob=False) for file in files]
    return pl.concat(scans, how="diagonal_relaxed")


def metadata_of(result: Path) -> dict[str, Any] | None:
    """What a result says of itself: nothing if it is someone else's Parquet file, and None if it cannot be read."""
    try:
        return dict(json.loads(pl.read_parquet_metadata(result).get(METADATA, "{}")))
    except OSError, ValueError, pl.exceptions.PolarsError:
        return None


def check_destination(destination: Path, roles: Roles, sites: Collection[str], empty_sites: Collection[str]) -> None:
    """Refuse to overwrite or delete results that a rerun of this analysis would not make again."""
    earlier = _our_results(destination)
    advice = "Choose another destination, or pass replace=True."
    for path in earlier:
        scoring = history_of(scan_results([path])).scoring
        theirs = _analysis(scoring.roles if scoring else roles)
        if other := [f"{name}={value!r}" for name, value in theirs.items() if value != _analysis(roles)[name]]:
            raise OptionError(f"{destination} holds another analysis, which has {', '.join(other)}. {advice}")
        if path.parent.name in empty_sites:
            raise DataError(
                f"The folder {path.parent.name} has no data files, but the site has an earlier result. If the site has "
                "left, remove its folder from the source."
            )
    if earlier and not any(path.parent.name in sites for path in earlier):
        raise OptionError(f"{destination} holds an analysis of wholly other sites. {advice}")
    for site in sites:
        if metadata_of(path := destination / site / RESULT) == {}:
            raise OptionError(f"{path} was not written by run_partitioned. {advice}")


def tidy_up(destination: Path, current: Collection[Path]) -> None:
    """Delete our results for sites that have left, and what an interrupted run left half written."""
    leftovers = (path for path in destination.glob(f"{SCRATCH}/.*") if _OUR_SCRATCH.fullmatch(path.name))
    departed = set(_our_results(destination)) - set(current)
    for path in [*leftovers, *departed]:
        path.unlink()
    for folder in (destination / SCRATCH, *(path.parent for path in departed)):
        with suppress(OSError):  # it holds something else
            folder.rmdir()


def _outside(source: Path, key: str, path: Path | None = None) -> str:
    stray = f" {path} lies outside them, so its rows would be missed." if path else ""
    return (
        f"{source} must hold a folder for each value of {key!r}, the first key in by=, as in {key}=Lund/part.parquet."
        f"{stray} Polars writes such folders with frame.write_parquet(path, partition_by={key!r})."
    )


def _entries(folder: Path) -> list[Path]:
    return sorted(
        entry
        for entry in folder.iterdir()
        if (_KEY_FOLDER.match(entry.name) and entry.is_dir()) or not _NOT_DATA.search(entry.name)
    )


def _files_in(entry: Path) -> Iterator[Path]:
    """Unlike `rglob`, this follows links, and fails on a folder that it may not read."""
    if entry.is_dir():
        for inner in _entries(entry):
            yield from _files_in(inner)
    else:
        yield entry


def _is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def _keys_of(relative: Path, key: str) -> dict[str, str | None]:
    pairs = (map(unquote, part.split("=", 1)) for part in relative.parent.parts if "=" in part)
    return {
        key if name_text(name) == name_text(key) else name: None if label == _NULL or is_missing(label) else label
        for name, label in pairs
    }


def _typed(labels: list[str | None], dtype: pl.DataType | None) -> pl.Series:
    """The type that the files have for the key, or a guessed one that loses no spelling: 007 stays text."""
    text = pl.Series("label", labels, pl.String)
    csv = io.StringIO(text.to_frame().with_row_index().write_csv())
    overrides = None if dtype is None else {"label": dtype}
    values = pl.read_csv(
        csv, schema_overrides=overrides, infer_schema_length=None, try_parse_dates=True, ignore_errors=True
    )["label"]
    faithful = values.n_unique() == len(labels) if dtype else key_text(values) == labels
    return values if faithful else text


def _our_results(destination: Path) -> list[Path]:
    return sorted(path for path in destination.glob(f"*=*/{RESULT}") if metadata_of(path))


def _analysis(roles: Roles) -> dict[str, object]:
    return {
        "biomarker": sorted(roles.markers),
        "biomarker_name": roles.biomarker_name,
        "outcome": roles.outcome,
        "positive": list(roles.positive),
        "negative": list(roles.negative),
        "by": list(map(name_text, roles.by)),
        "confounders": sorted(roles.confounders),
        "weights": roles.weights,
    }
