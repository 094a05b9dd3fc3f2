"""Registries that no single machine holds: Parquet partitioned by site, worked site by site."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

import polars as pl

from twocutoff_polars import _flags
from twocutoff_polars._errors import DataError, OptionError, check_choice, suggestion
from twocutoff_polars._files import replacing
from twocutoff_polars._frame.arguments import Names
from twocutoff_polars._frame.groups import describe
from twocutoff_polars._frame.lazy import gather
from twocutoff_polars._frame.outcomes import distinct_outcomes, read_outcome
from twocutoff_polars._numeric.parallel import InlineExecutor, Workers, run_all
from twocutoff_polars._numeric.roc import Auc
from twocutoff_polars._numeric.rules import RULES, Rule
from twocutoff_polars._outputs.inputs import collected
from twocutoff_polars._outputs.mirror import Target, check_run, write_mirror
from twocutoff_polars._steps.adjust import Request, request
from twocutoff_polars._steps.cutoffs import derived
from twocutoff_polars._steps.direction import decide
from twocutoff_polars._summaries.performance import cutoffs as cutoffs_of
from twocutoff_polars._summaries.performance import evaluate
from twocutoff_polars._version import __version__

R = TypeVar("R")
_RESULT = "twocutoff.parquet"
_SCRATCH = "_incomplete"
_METADATA = "twocutoff_partition"


@dataclass(frozen=True)
class PartitionedRun:
    """What `run_partitioned` leaves with the driver: summaries, and where the rows are."""

    cutoffs: pl.DataFrame
    performance: pl.DataFrame
    files: tuple[Path, ...] = field(repr=False)  # one per site
    fitted: int  # sites that this call fitted
    skipped: int  # sites whose earlier result still held

    def scan(self) -> pl.LazyFrame:
        """All classified rows, with their roles."""
        return pl.scan_parquet(list(self.files), hive_partitioning=False, glob=False)

    def to_duckdb(self, target: Target, *, run: str = "default", keep: Names = ()) -> None:
        """Build the DuckDB mirror in one transaction, holding one site at a time."""
        check_run(run)
        kept = [keep] if isinstance(keep, str) else list(keep)
        sites = (pl.scan_parquet(file, hive_partitioning=False, glob=False) for file in self.files)
        write_mirror(target, run, (collected([site], {}, keep=kept) for site in sites), kept)


def run_partitioned(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    biomarker: Names,
    outcome: str,
    confounders: Names | None = None,
    *,
    by: Names = "site",
    cutoffs: Literal["percentile", "sensspec", "empirical"] = "percentile",
    cutoff_options: Mapping[str, Any] | None = None,
    executor: Executor | None = None,
    progress: bool | None = None,
    **options: Any,
) -> PartitionedRun:
    """`adjust` and a cutoff step on Parquet that is partitioned by site, as in `source/site=Lund/*.parquet`.

    Each worker reads its own sites and writes their results under `destination`; both folders must be visible to
    every worker. The direction is decided once, over all sites. A rerun skips the sites whose input and options are
    unchanged. `by` starts with the partition key, `cutoff_options` are the arguments of the `cutoffs` step, and
    `options` are those of `adjust`.
    """
    check_choice("cutoffs", cutoffs, RULES)
    known = asdict(RULES[cutoffs]())
    if unknown := [name for name in cutoff_options or {} if name not in known]:
        raise OptionError(f"Unknown option {unknown[0]!r} for {cutoffs} cutoffs. {suggestion(unknown[0], known)}")
    workers = Workers(executor, progress)
    keys = [by] if isinstance(by, str) else list(by)
    source, destination = Path(source).expanduser().resolve(), Path(destination).expanduser().resolve()
    sites = _sites(source, destination, keys)
    everything = pl.scan_parquet(
        [file for files in sites.values() for file in files], hive_partitioning=True, glob=False
    )
    job = _Job(
        {"biomarker": biomarker, "outcome": outcome, "confounders": confounders, "by": keys, **options},
        RULES[cutoffs](**(cutoff_options or {})),
        everything.collect_schema(),
        destination,
        alone=executor is None,
    )
    roles = job.request(pl.LazyFrame(schema=job.schema), device="cpu").roles

    surveys = _each(workers, _survey, [(job, name, files) for name, files in sites.items()])
    read_outcome(pl.Series(sorted({label for survey in surveys for label in survey["labels"]}), dtype=pl.String), roles)
    evidence = [entry for survey in surveys for entry in survey["aucs"]]
    decided = decide(roles, [entry[0] for entry in evidence], [Auc(*entry[1:]) for entry in evidence])

    (destination / _SCRATCH).mkdir(parents=True, exist_ok=True)
    tasks = [(job, name, files, survey, decided) for (name, files), survey in zip(sites.items(), surveys, strict=True)]
    results = _each(workers, _finish, tasks)
    shutil.rmtree(destination / _SCRATCH)
    for stale in destination.glob(f"*/{_RESULT}"):
        if stale.parent.name not in sites:  # the site has left the source
            stale.unlink()

    all_cutoffs, all_performance, refitted = zip(*results, strict=True)
    found, performance = _sorted(pl.concat(all_cutoffs)), _sorted(pl.concat(all_performance))
    if found["c_L"].null_count() == found.height:
        raise DataError(f"No site can be fitted ({_flags.joined(found['flags'])}). Check the outcome and positive=.")
    names = found.select(pl.nth(range(found.columns.index("method"))))
    _flags.announce([_flags.split(text) for text in found["flags"]], lambda i: describe(names.row(i, named=True)))
    files = tuple(destination / name / _RESULT for name in sites)
    return PartitionedRun(found, performance, files, sum(refitted), len(sites) - sum(refitted))


def _sites(source: Path, destination: Path, keys: Sequence[str]) -> dict[str, list[Path]]:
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


def _each(workers: Workers, function: Callable[[Any], R], tasks: Sequence[Any]) -> list[R]:
    results = {}
    with workers.bar(len(tasks), "site") as advance:
        for number, result in run_all(workers.executor or InlineExecutor(), function, tasks):
            results[number] = result
            advance(1)
    return [results[number] for number in range(len(tasks))]


def _sorted(summary: pl.DataFrame) -> pl.DataFrame:
    return summary.sort(pl.nth(range(summary.columns.index("method"))), nulls_last=True)


@dataclass(frozen=True)
class _Job:
    arguments: Mapping[str, Any]
    rule: Rule
    schema: pl.Schema
    destination: Path
    alone: bool  # whether a site has the machine to itself

    def request(self, frame: pl.DataFrame | pl.LazyFrame, **overrides: Any) -> Request:
        executor = None if self.alone else InlineExecutor()
        return request(frame, **{**self.arguments, **overrides}, executor=executor, progress=False)

    def scan(self, files: Sequence[Path]) -> pl.LazyFrame:
        # The key's type is fixed for all sites, or "007" would be text at one and a number at another.
        hive = {name: self.schema[name] for name in _hive_keys(files[0]) if name in self.schema}
        return pl.scan_parquet(list(files), hive_partitioning=True, hive_schema=hive, glob=False)

    def fingerprint(self, files: Sequence[Path]) -> str:
        roles = self.request(pl.LazyFrame(schema=self.schema), device="cpu").roles
        recipe = [__version__, roles.to_json(), self.arguments.get("device"), repr(self.rule), str(self.schema)]
        digest = hashlib.sha256(json.dumps(recipe).encode())
        for path in files:
            with path.open("rb") as file:
                digest.update(str(_hive_keys(path)).encode() + hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def earlier(self, site: str) -> dict[str, Any]:
        """What the site's finished result says of itself, if there is one that can be read."""
        try:
            return dict(json.loads(pl.read_parquet_metadata(self.destination / site / _RESULT)[_METADATA]))
        except (OSError, KeyError, pl.exceptions.PolarsError):
            return {}


def _hive_keys(path: Path) -> dict[str, str]:
    return dict(part.split("=", 1) for part in path.parent.parts if "=" in part)


def _survey(task: tuple[_Job, str, Sequence[Path]]) -> dict[str, Any]:
    """What the driver needs to know of a site before any is fitted."""
    job, site, files = task
    fingerprint, earlier = job.fingerprint(files), job.earlier(site)
    if earlier.get("survey", {}).get("fingerprint") == fingerprint:
        return dict(earlier["survey"])
    call = job.request(job.scan(files), device="cpu")
    fitting = call.part(gather(call.frame, call.reads))
    aucs = [
        [name, a.value, a.variance, a.cases, a.controls]
        for name, a in zip(fitting.groups.biomarkers, fitting.aucs, strict=True)
    ]
    labels = distinct_outcomes(fitting.table.column(str(call.roles.outcome))).cast(pl.String).to_list()
    return {"fingerprint": fingerprint, "aucs": aucs, "labels": labels}


def _finish(
    task: tuple[_Job, str, Sequence[Path], dict[str, Any], Mapping[str | None, int]],
) -> tuple[pl.DataFrame, pl.DataFrame, bool]:
    """A site's summaries, and whether it had to be fitted."""
    job, site, files, survey, decided = task
    path, earlier = job.destination / site / _RESULT, job.earlier(site)
    signs = [decided[entry[0]] for entry in survey["aucs"]]
    stale = (earlier.get("survey", {}).get("fingerprint"), earlier.get("signs")) != (survey["fingerprint"], signs)
    if stale:
        call = job.request(job.scan(files).collect())

        def compute(rows: pl.DataFrame) -> pl.DataFrame:
            fitting = call.part(rows)
            return fitting.columns(fitting.run(decided=decided)[0])

        zones = derived(call.apply(compute), job.rule, {}, whole=False)
        assert isinstance(zones, pl.DataFrame)
        with replacing(path, job.destination / _SCRATCH) as temporary:
            zones.write_parquet(temporary, metadata={_METADATA: json.dumps({"survey": survey, "signs": signs})})
    else:
        zones = pl.scan_parquet(path, hive_partitioning=False, glob=False)
    found, performance = pl.collect_all([cutoffs_of(zones).lazy(), evaluate(zones).lazy()])
    return found, performance, stale
