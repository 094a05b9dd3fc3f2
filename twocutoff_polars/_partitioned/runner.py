"""`run_partitioned`: the driver, which holds only summaries."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any, Literal, Unpack

import numpy as np
import polars as pl

from twocutoff_polars import _flags
from twocutoff_polars._errors import (
    DataError,
    OptionError,
    as_list,
    check_choice,
    check_keywords,
    check_switch,
    suggestion,
)
from twocutoff_polars._frame.columns import find_columns, names_one
from twocutoff_polars._frame.direction import asked_signs, check_direction_names, doubtful, first_known, found_signs
from twocutoff_polars._frame.groups import describe
from twocutoff_polars._frame.history import History, Zoning
from twocutoff_polars._frame.outcomes import read_outcome
from twocutoff_polars._frame.privacy import shown_keys
from twocutoff_polars._frame.roles import Column, Names, Overrides, Roles
from twocutoff_polars._frame.verification import refuse_if_moved, selective, summed
from twocutoff_polars._outputs.mirror.database import Target
from twocutoff_polars._outputs.mirror.write import check_run, write_mirror
from twocutoff_polars._partitioned.folders import (
    SCRATCH,
    DataFile,
    check_destination,
    find_sites,
    key_values,
    metadata_of,
    scan_results,
    tidy_up,
)
from twocutoff_polars._partitioned.site import Decisions, Job, Site, Survey
from twocutoff_polars._rules import RULES
from twocutoff_polars._rules.base import Rule
from twocutoff_polars._runtime.device import with_gpu
from twocutoff_polars._runtime.workers import InlineExecutor, Workers, check_not_forking, run_all
from twocutoff_polars._steps.adjust import FitKeywords, FitRequest
from twocutoff_polars._steps.requirements import check_roles_suit
from twocutoff_polars._summaries.analysis import analyses


@dataclass(frozen=True)
class PartitionedRun:
    """What `run_partitioned` leaves with the driver: summaries, and where the rows are."""

    cutoffs: pl.DataFrame
    performance: pl.DataFrame
    files: tuple[Path, ...] = field(repr=False)  # one per site
    fitted: int  # sites that this call fitted
    skipped: int  # sites whose earlier result still held
    _written: tuple[object, ...] = field(repr=False)  # what each file said of itself when the run ended

    @check_keywords
    def scan(self) -> pl.LazyFrame:
        """All classified rows.

        Returns:
            A LazyFrame that remembers its roles, so that any summary takes it.

        Examples:
            >>> tc.datasets.registry(2, 300).write_parquet("by_site", partition_by="site")
            >>> run = tc.run_partitioned("by_site", "results", "ptau217", "amyloid")
            >>> run.scan().collect().height
            600
        """
        self._check_unchanged()
        return scan_results(self.files)

    @check_keywords
    def to_duckdb(self, target: Target, *, run: str = "default", keep: Names = ()) -> None:
        """Build the DuckDB mirror in one transaction, holding one site at a time.

        Args:
            target: A path, or an open DuckDB connection.
            run: The run's name. Other runs stay as they are.
            keep: Columns to store besides those of the roles and the results.

        Returns:
            Nothing.

        Examples:
            >>> tc.datasets.registry(2, 300).write_parquet("by_site", partition_by="site")
            >>> tc.run_partitioned("by_site", "results", "ptau217", "amyloid").to_duckdb("registry.duckdb")
        """
        check_run(run)
        self._check_unchanged()
        kept = list(find_columns("keep", keep, self.scan()))
        parts = (analyses([scan_results([file])], Overrides(), about=None, keep=kept) for file in self.files)
        write_mirror(target, run, parts, kept, whole=False)

    def _check_unchanged(self) -> None:
        for file, written in zip(self.files, self._written, strict=True):
            if metadata_of(file) != written:
                raise DataError(f"{file} was replaced or removed after this run. Use the result of the latest run.")


@check_keywords
def run_partitioned(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    biomarker: Names,
    outcome: Column,
    confounders: Names | None = None,
    *,
    by: Names = "site",
    cutoffs: Literal["percentile", "sensspec", "empirical", "single"] = "percentile",
    cutoff_options: Mapping[str, Any] | None = None,
    replace: bool = False,
    **options: Unpack[FitKeywords],
) -> PartitionedRun:
    """`adjust` and a cutoff step on Parquet that is partitioned by site, without holding it all.

    Each worker reads its own sites and writes their results, so both folders must be visible to every worker. The
    direction is decided once, over all sites. A rerun skips the sites whose input and options are unchanged.
    `borrow` is refused, since a model that sites share needs all of their rows in one place.

    Args:
        source: A folder with a folder for each site, as in `source/site=Lund/part.parquet`.
        destination: The folder for the results.
        biomarker: The marker's column. A list of columns gives a row for each, named in `biomarker` and `value`.
        outcome: The column that says who has the disease. Rows without one are scored too.
        confounders: Up to 300 numeric or categorical columns to adjust for. They may have missing values.
        by: Key columns, starting with the one that the folders are named by.
        cutoffs: The cutoff rule.
        cutoff_options: The arguments of that rule's step, such as `{"sens_target": 0.95}`.
        replace: Overwrite a different analysis that the destination holds. By default that is refused.
        **options: The rarer roles and the model's options, as `adjust` takes them.

    Returns:
        A `PartitionedRun`, with every site's `cutoffs` and `performance`.

    Examples:
        >>> tc.datasets.registry(3, 300).write_parquet("by_site", partition_by="site")
        >>> run = tc.run_partitioned("by_site", "results", "ptau217", "amyloid", ["age"], cutoffs="empirical")
        >>> run.cutoffs["site"].to_list()
        ['S1', 'S2', 'S3']
    """
    by = as_list(by)
    request = FitRequest.of(biomarker, outcome, confounders, by, options)
    workers = request.workers
    cutoff_options = dict(cutoff_options or {})
    if cutoff_options.pop("borrow", False) or request.options.borrow:
        raise OptionError(
            "run_partitioned keeps each site's rows on its own worker, and borrowing needs them all in one place. "
            "Use pl.scan_parquet(source).twocutoff.adjust(..., borrow=True), which reads only the columns it needs."
        )
    vary_with = cutoff_options.pop("vary_with", None) if cutoffs == "empirical" else None
    rule = _rule(cutoffs, cutoff_options)
    source, destination = Path(source).expanduser().resolve(), Path(destination).expanduser().resolve()
    check_switch("replace", replace)
    check_not_forking(workers.executor)
    if destination.is_relative_to(source) or source.is_relative_to(destination):
        raise OptionError("source and destination must be separate folders, and neither may hold the other.")
    if not by or not names_one(by[0]):
        raise OptionError("by= must start with the key that the source's folders are named by.")
    on_a_site = Workers(None if workers.executor is None else InlineExecutor(), progress=False)
    job = Job(FitRequest(request.overrides, request.options, on_a_site), rule, vary_with, destination)
    folders = find_sites(source, by[0] if isinstance(by[0], str) else by[0].meta.output_name())
    sites = _sites(job, folders)
    in_force = job.adjustment(sites[0].scan()).call.roles
    check_roles_suit(Zoning(rule), in_force, History())
    if not replace:
        check_destination(destination, in_force, folders, [name for name, files in folders.items() if not files])
    return _run(job, in_force, sites, workers)


def _rule(name: str, options: Mapping[str, Any]) -> Rule:
    check_choice("cutoffs", name, [name for name, rule in RULES.items() if rule.from_data and rule.tests == 1])
    known = [option.name for option in fields(RULES[name]) if not option.kw_only]
    if unknown := [option for option in options if option not in known]:
        raise OptionError(f"Unknown option {unknown[0]!r} for {name} cutoffs. {suggestion(unknown[0], known)}")
    return RULES[name](**options)


def _sites(job: Job, folders: Mapping[str, Sequence[DataFile]]) -> list[Site]:
    files = [file for own in folders.values() for file in own]
    try:
        values = key_values(files, pl.scan_parquet(files[0].path, hive_partitioning=False, glob=False).collect_schema())
    except pl.exceptions.PolarsError as error:
        raise DataError(f"{files[0].path} cannot be read ({error}). Earlier results stay as they are.") from error
    return [
        Site(job, name, own, [{key: typed[file.keys.get(key)] for key, typed in values.items()} for file in own])
        for name, own in folders.items()
        if own
    ]


def _run(job: Job, roles: Roles, sites: Sequence[Site], workers: Workers) -> PartitionedRun:
    surveys = _each(workers, [site.survey for site in sites])
    labels = pl.Series(sorted({label for survey in surveys for label in survey.labels}), dtype=pl.String)
    read_outcome(labels, roles, strict=True)
    decided = _decide(roles, surveys)
    if suspects := selective(summed((name, np.array(own)) for survey in surveys for name, own in survey.selection)):
        of_sites = _each(workers, [partial(site.strata, decided) for site in sites])
        strata = summed(part for own in of_sites for part in own.items())
        refuse_if_moved(suspects, strata, "zones", job.rule.promises, roles.weights)

    (job.destination / SCRATCH).mkdir(parents=True, exist_ok=True)
    results = _each(workers, [partial(site.finish, own, decided) for site, own in zip(sites, surveys, strict=True)])
    files = tuple(site.result for site in sites)
    tidy_up(job.destination, files)

    all_cutoffs, all_performance, refitted = zip(*results, strict=True)
    found, performance = _joined(all_cutoffs), _joined(all_performance)
    if found["c_L"].null_count() == found.height:
        raise DataError(f"No site can be fitted ({_flags.joined(found['flags'])}). Check the outcome and positive=.")
    keys = {column.name: column for column in found.get_columns()[: found.columns.index("method")]}
    shown = shown_keys(keys, int((performance["n"] + performance["n_excluded"]).sum()), roles.subject)
    flags = [_flags.split(text) for text in found["flags"]]
    _flags.announce(flags, lambda group: describe({name: key[group] for name, key in shown.items()}))
    written = tuple(map(metadata_of, files))
    return PartitionedRun(found, performance, files, sum(refitted), len(sites) - sum(refitted), written)


def _decide(roles: Roles, surveys: Sequence[Survey]) -> Decisions:
    """Each biomarker's direction, by a Wilcoxon test that is stratified by site."""
    biomarkers = [name for survey in surveys for name in survey.biomarkers]
    check_direction_names(roles.direction, [str(name) for name in dict.fromkeys(biomarkers)])
    wilcoxons = np.array([wilcoxon for survey in surveys for wilcoxon in survey.wilcoxons]).reshape(-1, 2)
    signs = first_known(asked_signs(roles, biomarkers), found_signs(biomarkers, wilcoxons)).tolist()
    return dict(zip(biomarkers, zip(signs, doubtful(roles, biomarkers, wilcoxons).tolist(), strict=True), strict=True))


def _each[R](workers: Workers, tasks: Sequence[Callable[[], R]]) -> list[R]:
    results: dict[int, R] = {}
    with workers.bar(len(tasks), "site") as advance:
        for number, result in run_all(workers.executor or InlineExecutor(), partial(with_gpu, workers.gpu), tasks):
            results[number] = result
            advance(1)
    return [results[number] for number in range(len(tasks))]


def _joined(of_sites: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """The sites' summaries in the order of their keys."""
    summary = pl.concat(of_sites, how="vertical_relaxed")
    return summary.sort(pl.nth(range(summary.columns.index("method"))), nulls_last=True, maintain_order=True)
