"""The destination's files: reading them, and telling ours from everything else."""

import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import polars as pl

from twocutoff_polars._errors import DataError, OptionError
from twocutoff_polars._frame.codec import history_of
from twocutoff_polars._frame.labels import name_text
from twocutoff_polars._frame.roles import Roles

RESULT = "twocutoff.parquet"
SCRATCH = "_incomplete"
METADATA = "twocutoff_partition"
_OUR_SCRATCH = re.compile(rf"\.{RESULT}\.[0-9a-f]{{32}}\.tmp")


def scan_results(files: Sequence[Path]) -> pl.LazyFrame:
    """Sites need not agree on the types of the columns that they bring along."""
    scans = [pl.scan_parquet(file, hive_partitioning=False, glob=False) for file in files]
    return pl.concat(scans, how="diagonal_relaxed")


def metadata_of(result: Path) -> dict[str, Any] | None:
    """What a result says of itself: nothing if it is someone else's Parquet file, and None if it cannot be read."""
    try:
        return dict(json.loads(pl.read_parquet_metadata(result).get(METADATA, "{}")))
    except (OSError, ValueError, pl.exceptions.PolarsError):
        return None


def our_results(destination: Path) -> list[Path]:
    return sorted(path for path in destination.glob(f"*=*/{RESULT}") if metadata_of(path))


def check_destination(destination: Path, roles: Roles, sites: Collection[str], empty_sites: Collection[str]) -> None:
    """Refuse to overwrite or delete results that a rerun of this analysis would not make again."""
    earlier = our_results(destination)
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


def tidy_up(destination: Path, current: Collection[Path]) -> None:
    """Delete our results for sites that have left, and what an interrupted run left half written."""
    leftovers = (path for path in destination.glob(f"{SCRATCH}/.*") if _OUR_SCRATCH.fullmatch(path.name))
    departed = set(our_results(destination)) - set(current)
    for path in [*leftovers, *departed]:
        path.unlink()
    for folder in (destination / SCRATCH, *(path.parent for path in departed)):
        with suppress(OSError):  # it holds something else
            folder.rmdir()
