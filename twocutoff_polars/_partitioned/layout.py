"""Which files belong to which site."""

from collections.abc import Sequence
from pathlib import Path

from twocutoff_polars._errors import OptionError

RESULT = "twocutoff.parquet"
SCRATCH = "_incomplete"


def find_sites(source: Path, destination: Path, keys: Sequence[str]) -> dict[str, list[Path]]:
    """The files in each partition's folder."""
    if destination.is_relative_to(source) or source.is_relative_to(destination):
        raise OptionError("source and destination must be separate folders, and neither may hold the other.")
    folders = sorted(path for path in source.iterdir() if path.is_dir() and "=" in path.name)
    sites = {folder.name: files for folder in folders if (files := sorted(folder.rglob("[!._]*.parquet")))}
    if not keys or not sites or any(name.partition("=")[0] != keys[0] for name in sites):
        raise OptionError(
            f"{source} must hold a folder for each value of the first key in by={list(keys)}, as in "
            "site=Lund/part.parquet. Polars writes this with frame.write_parquet(path, partition_by='site')."
        )
    if loose := next(source.glob("[!._]*.parquet"), None):
        raise OptionError(f"{loose} lies outside the sites' folders, so its rows would be missed. Move it.")
    return sites


def hive_keys(path: Path) -> dict[str, str]:
    return dict(part.split("=", 1) for part in path.parent.parts if "=" in part)
