"""The work on one site, which runs on a worker."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
lazy import xgboost

from twocutoff_polars._errors import DataError, OptionError, as_list
from twocutoff_polars._files import replacing
from twocutoff_polars._frame.call import prepare
from twocutoff_polars._frame.columns import find_columns
from twocutoff_polars._frame.direction import WORDS
from twocutoff_polars._frame.lazy import FrameT, gather
from twocutoff_polars._frame.outcomes import distinct_outcomes
from twocutoff_polars._frame.roles import Names, Overrides
from twocutoff_polars._frame.verification import ByBiomarker, selection_evidence, strata_of
from twocutoff_polars._model.fitting import Fitting, Scores
from twocutoff_polars._partitioned.folders import METADATA, RESULT, SCRATCH, DataFile, metadata_of, scan_results
from twocutoff_polars._rules.base import Rule
from twocutoff_polars._rules.empirical import Empirical
from twocutoff_polars._steps.adjust import Adjustment, FitRequest, plan_adjustment
from twocutoff_polars._steps.derivation import derive_cutoffs
from twocutoff_polars._summaries.common import classified, summarise
from twocutoff_polars._summaries.cutoffs import cutoffs
from twocutoff_polars._summaries.performance import evaluate_table
from twocutoff_polars._version import __version__

_FORMAT = 2  # of the record in a result's metadata; a site with another is fitted again
type Decisions = Mapping[str | None, tuple[int, bool]]  # each biomarker's sign, and whether it is in doubt


@dataclass(frozen=True)
class Survey:
    """What the driver needs to know of a site before any is fitted."""

    fingerprint: str
    biomarkers: list[str | None]  # of each group
    wilcoxons: list[list[float]]
    labels: list[str]  # of the outcome
    selection: list[tuple[str | None, list[list[float]]]]  # each biomarker's evidence of selective verification


@dataclass(frozen=True)
class Job:
    """What is the same for every site."""

    request: FitRequest
    rule: Rule
    vary_with: Names | None
    destination: Path

    def adjustment(self, frame: FrameT) -> Adjustment[FrameT]:
        planned = plan_adjustment(frame, self.request)
        # One site need not show every label or biomarker that the call named; the driver checks them over all.
        return replace(planned, call=replace(planned.call, overrides=Overrides()))


@dataclass(frozen=True)
class Site:
    job: Job
    name: str
    files: Sequence[DataFile]
    values: Sequence[Mapping[str, pl.Series]]  # for each file, the columns that its folders stand for

    @property
    def result(self) -> Path:
        return self.job.destination / self.name / RESULT

    def survey(self) -> Survey:
        with self._reading():
            fingerprint, (earlier, *_) = self._fingerprint(), self._earlier()
            if earlier and earlier.fingerprint == fingerprint:
                return earlier
            adjustment = self.job.adjustment(self.scan())
            call = adjustment.call
            table = call.table(gather(call.frame, call.reads(*call.roles.confounders)))
        wilcoxons = Fitting(table, adjustment.options, adjustment.workers).evidence().wilcoxons.tolist()
        labels = distinct_outcomes(table.column(str(call.roles.outcome))).cast(pl.String).to_list()
        evidence = {} if table.roles.verification else selection_evidence(table)
        selection = [(name, own.tolist()) for name, own in evidence.items()]
        return Survey(fingerprint, table.groups.biomarkers, wilcoxons, labels, selection)

    def strata(self, decided: Decisions) -> ByBiomarker:
        """Who was verified in each zone, of cutoffs that need no model."""
        rule = self.job.rule
        if "risk" in rule.needs:
            rule = Empirical(rule.targets["sens_target"], rule.targets["spec_target"])
        with self._reading():
            call = self.job.adjustment(self.scan().collect()).call
        ways = {str(name): str(WORDS[sign]) for name, (sign, _) in decided.items()}
        zones = derive_cutoffs(replace(call, roles=replace(call.roles, direction=ways)), rule, whole=False)
        table = prepare(zones, Overrides()).table(zones)
        return strata_of(table, table.zone)

    def finish(self, survey: Survey, decided: Decisions) -> tuple[pl.DataFrame, pl.DataFrame, bool]:
        """The site's cutoffs and performance, and whether it had to be fitted."""
        signs, doubts = ([decided[name][part] for name in survey.biomarkers] for part in (0, 1))
        stale = self._earlier() != (survey, signs, doubts)
        if stale:

            def score(fitting: Fitting) -> Scores:
                return fitting.run(decided=(np.array(signs, np.int8), list(map(bool, doubts))))[0]

            with self._reading():
                source = self.scan().collect()
            adjusted = self.job.adjustment(source).apply(score)
            call = prepare(adjusted.lazy(), Overrides())  # lazy, so that every site reads its columns alike
            zones = derive_cutoffs(call, self.job.rule, whole=False, vary_with=self.job.vary_with).collect()
            with replacing(self.result, self.job.destination / SCRATCH) as temporary:
                zones.write_parquet(temporary, metadata={METADATA: _encode(survey, signs, doubts)})
        rows = zones.lazy() if stale else scan_results([self.result])
        found, performance = pl.collect_all(
            [cutoffs(rows), summarise(classified(rows, Overrides()), evaluate_table, about=None)]
        )
        return found, performance, stale

    def scan(self) -> pl.LazyFrame:
        """Every file must have every column that the analysis uses."""
        scans = []
        for file, values in zip(self.files, self.values, strict=True):
            with self._reading():
                scan = pl.scan_parquet(file.path, hive_partitioning=False, glob=False)
                scans.append(scan.with_columns(pl.lit(value).first().alias(name) for name, value in values.items()))
                scans[-1].collect_schema()
            try:
                self.job.adjustment(scans[-1])
            except OptionError as error:
                raise OptionError(f"In {file.path}: {error}") from None
        return pl.concat(scans, how="diagonal_relaxed")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, pl.exceptions.PolarsError) as error:
            raise DataError(f"The site {self.name} cannot be read ({error}). Its earlier result stays.") from error

    def _fingerprint(self) -> str:
        job, keys = self.job, [{name: (v.dtype, v.item()) for name, v in own.items()} for own in self.values]
        call = job.adjustment(self.scan()).call
        vary_with = None if job.vary_with is None else find_columns("vary_with", job.vary_with, call.frame)
        settings = [__version__, xgboost.__version__, call.roles, job.request.options, job.rule, vary_with, keys]
        biomarkers = as_list(job.request.overrides.biomarker)  # the roles have only the name of a computed one
        settings += [one.meta.serialize() for one in biomarkers if isinstance(one, pl.Expr)]
        digest = hashlib.sha256(repr(settings).encode())
        for file in self.files:
            with file.path.open("rb") as content:
                digest.update(hashlib.file_digest(content, "sha256").digest())
        return digest.hexdigest()

    def _earlier(self) -> tuple[Survey | None, list[int], list[int]]:
        """The survey, the signs and the doubts of the site's finished result, if it has one in this format."""
        stored = metadata_of(self.result) or {}
        return _decode(stored) if stored.get("format") == _FORMAT else (None, [], [])


def _encode(survey: Survey, signs: list[int], doubts: list[int]) -> str:
    stored = {"fingerprint": survey.fingerprint, "biomarkers": survey.biomarkers, "leans": survey.wilcoxons}
    outcomes = {"labels": survey.labels, "selection": survey.selection}
    return json.dumps({"format": _FORMAT, **stored, **outcomes, "signs": signs, "doubts": doubts})


def _decode(stored: Mapping[str, Any]) -> tuple[Survey, list[int], list[int]]:
    selection = [(name, own) for name, own in stored["selection"]]
    survey = Survey(stored["fingerprint"], stored["biomarkers"], stored["leans"], stored["labels"], selection)
    return survey, stored["signs"], stored["doubts"]
