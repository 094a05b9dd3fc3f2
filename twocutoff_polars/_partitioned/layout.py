"""The source's folders: which files belong to which site, and the columns that their folders stand for."""

import io
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

import polars as pl

from twocutoff_polars._errors import DataError, OptionError
from twocutoff_polars._frame.labels import is_missing, key_text, name_text

_KEY_FOLDER = re.compile(r"[^.=]+=")
_NULL = "__HIVE_DEFAULT_PARTITION__"
# What writers and file managers leave behind, and notes. Anything else must be Parquet.
_NOT_DATA = re.compile(r"(?i)^([._~]|readme)|(\.(crc|tmp|inprogress|md|log|ini|pdf)|thumbs\.db|_\$folder\$)$")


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


def key_values(files: Sequence[DataFile], in_files: pl.Schema) -> dict[str, dict[str | None, pl.Series]]:
    """For each key, the value that each label stands for, with one type for all sites."""
    labels: dict[str, dict[str | None, None]] = defaultdict(lambda: {None: None})
    for file in files:
        for name, label in file.keys.items():
            labels[name][label] = None
    typed = {name: _typed(list(own), in_files.get(name)) for name, own in labels.items()}
    return {name: {label: typed[name].slice(i, 1) for i, label in enumerate(own)} for name, own in labels.items()}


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
