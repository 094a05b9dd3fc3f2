"""The rule's folder: what `derive` writes and `classify` reads."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from twocutoff_polars._command.tables import Coding, read_parquet, write_csv
from twocutoff_polars._errors import FormatError, OptionError, listing
from twocutoff_polars._model.model import Model, load
from twocutoff_polars._version import __version__

FORMAT = 1
MIRROR, REPORT = "mirror.duckdb", "report.html"
_INDEX, _MODEL, _COPY = "rule.json", "model.zip", "cutoffs.csv"
_CUTOFFS, _BASELINE = "cutoffs.parquet", "baseline.parquet"
_FILES = (_INDEX, _CUTOFFS, _BASELINE, _MODEL, _COPY, MIRROR, REPORT)


@dataclass(frozen=True)
class Columns:
    """The study's columns, by role."""

    biomarker: str
    outcome: str
    by: list[str]
    confounders: list[str]
    subject: str | None
    weights: str | None


@dataclass(frozen=True)
class StoredRule:
    columns: Columns
    coding: Coding
    cutoffs: pl.DataFrame
    baseline: pl.DataFrame
    model: Model | None

    def save(self, folder: Path) -> None:
        self.cutoffs.write_parquet(folder / _CUTOFFS)
        self.baseline.write_parquet(folder / _BASELINE)
        write_csv(self.cutoffs, folder / _COPY)
        if self.model:
            self.model.save(folder / _MODEL)
        names = [_CUTOFFS, _BASELINE, _COPY, *([_MODEL] if self.model else [])]
        index = {"format": FORMAT, "version": __version__, "columns": asdict(self.columns)}
        index |= {"coding": asdict(self.coding), "sha256": {name: _checksum(folder / name) for name in names}}
        (folder / _INDEX).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> StoredRule:
        if not (folder / _INDEX).is_file():
            raise OptionError(f"--rule takes a folder that derive wrote, and there is no {folder / _INDEX}.")
        try:
            index = json.loads((folder / _INDEX).read_text(encoding="utf-8"))
            if index["format"] > FORMAT:
                raise FormatError(
                    f"The rule in {folder} has format {index['format']}, and this release reads format {FORMAT}. "
                    "Upgrade twocutoff_polars."
                )
            columns, coding, checksums = Columns(**index["columns"]), Coding(**index["coding"]), dict(index["sha256"])
        except (KeyError, TypeError, json.JSONDecodeError, UnicodeError) as error:
            raise FormatError(f"{folder / _INDEX} is damaged. Restore it, or derive the rule again.") from error
        for name, checksum in checksums.items():
            if (name != _COPY or (folder / name).exists()) and _checksum(folder / name) != checksum:
                remedy = "It is a copy to read, and editing it changes no cutoff. Delete it"
                raise FormatError(
                    f"{folder / name} has changed since derive wrote it. "
                    f"{remedy if name == _COPY else 'Restore it'}, or derive the rule again."
                )
        model = load(folder / _MODEL) if columns.confounders else None
        return cls(columns, coding, read_parquet(folder / _CUTOFFS), read_parquet(folder / _BASELINE), model)


def files_of(folder: Path) -> list[Path]:
    return [folder / name for name in _FILES]


def check_free(folder: Path, overwrite: bool) -> None:
    """Even when asked, only a rule is replaced, and never a file of the user's own."""
    if folder.resolve() == Path.cwd() or folder.is_file():
        raise OptionError(f"--out takes a folder for the rule alone, and {folder} is a file or the current folder.")
    if not (names := sorted(path.name for path in folder.glob("*"))):
        return
    if others := [name for name in names if name not in _FILES or _INDEX not in names]:
        raise OptionError(f"{folder} holds files that are no part of a rule ({listing(others)}). Choose another --out.")
    if not overwrite:
        raise OptionError(f"{folder} holds a rule already. Choose another --out, or pass --overwrite.")


@contextmanager
def writing(folder: Path, overwrite: bool) -> Iterator[Path]:
    """Gives a temporary folder, which takes the place of `folder` once it is whole. An earlier mirror's runs stay."""
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(".tmp", f".{folder.name}.", folder.parent) as private:
        new, old = Path(private, "new"), Path(private, "old")
        new.mkdir()
        if (folder / MIRROR).exists():
            shutil.copy(folder / MIRROR, new)
        yield new
        check_free(folder, overwrite)
        try:
            if folder.exists():
                shutil.copymode(folder, new)
                folder.rename(old)
            new.rename(folder)
        finally:
            if old.exists() and not folder.exists():
                old.rename(folder)


def _checksum(path: Path) -> str:
    content = path.read_bytes()
    return hashlib.sha256(content.replace(b"\r\n", b"\n") if path.suffix == ".csv" else content).hexdigest()
