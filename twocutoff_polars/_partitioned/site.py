"""The work on one site, which runs on a worker."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from twocutoff_polars._files import replacing
from twocutoff_polars._frame.call import prepare
from twocutoff_polars._frame.lazy import FrameT, gather
from twocutoff_polars._frame.outcomes import distinct_outcomes
from twocutoff_polars._frame.roles import Names, Overrides
from twocutoff_polars._model.fitting import Fitting, Scores
from twocutoff_polars._partitioned.layout import RESULT, SCRATCH, hive_keys
from twocutoff_polars._risk.options import FitOptions
from twocutoff_polars._rules.base import Rule
from twocutoff_polars._runtime.workers import InlineExecutor, Workers
from twocutoff_polars._steps.adjustment import Adjustment, plan_adjustment
from twocutoff_polars._steps.derivation import derive_cutoffs
from twocutoff_polars._summaries.performance import cutoffs, evaluate
from twocutoff_polars._version import __version__

_METADATA = "twocutoff_partition"


@dataclass(frozen=True)
class Survey:
    """What the driver needs to know of a site before any is fitted."""

    fingerprint: str
    biomarkers: list[str | None]  # of each group
    leans: list[float]
    labels: list[str]  # of the outcome


@dataclass(frozen=True)
class Job:
    """What is the same for every site."""

    roles: Overrides
    confounders: Names | None
    options: FitOptions
    rule: Rule
    schema: pl.Schema
    destination: Path
    alone: bool  # whether a site has the machine to itself

    def adjustment(self, frame: FrameT) -> Adjustment[FrameT]:
        workers = Workers(None if self.alone else InlineExecutor(), progress=False)
        planned = plan_adjustment(frame, self.roles, self.confounders, self.options, workers)
        # One site need not show every label or biomarker that the call named; the driver checks them over all.
        return replace(planned, call=replace(planned.call, overrides=Overrides()))


@dataclass(frozen=True)
class Site:
    job: Job
    name: str
    files: Sequence[Path]

    @property
    def result(self) -> Path:
        return self.job.destination / self.name / RESULT

    def survey(self) -> Survey:
        fingerprint, (earlier, _) = self._fingerprint(), self._earlier()
        if earlier and earlier.fingerprint == fingerprint:
            return earlier
        adjustment = self.job.adjustment(self._scan())
        call = adjustment.call
        table = call.table(gather(call.frame, call.reads(*call.roles.confounders)))
        leans = Fitting(table, adjustment.options, adjustment.workers).evidence().leans
        labels = distinct_outcomes(table.column(str(call.roles.outcome))).cast(pl.String).to_list()
        return Survey(fingerprint, table.groups.biomarkers, leans, labels)

    def finish(self, survey: Survey, decided: Mapping[str | None, int]) -> tuple[pl.DataFrame, pl.DataFrame, bool]:
        """The site's cutoffs and performance, and whether it had to be fitted."""
        signs = [decided[name] for name in survey.biomarkers]
        stale = self._earlier() != (survey, signs)
        if stale:

            def score(fitting: Fitting) -> Scores:
                return fitting.run(signs=np.array(signs, np.int8))[0]

            adjusted = self.job.adjustment(self._scan().collect()).apply(score)
            zones = derive_cutoffs(prepare(adjusted, Overrides()), self.job.rule, whole=False)
            with replacing(self.result, self.job.destination / SCRATCH) as temporary:
                zones.write_parquet(temporary, metadata={_METADATA: _encode(survey, signs)})
        rows = zones.lazy() if stale else scan_results([self.result])
        found, performance = pl.collect_all([cutoffs(rows), evaluate(rows)])
        return found, performance, stale

    def _scan(self) -> pl.LazyFrame:
        # The key's type is fixed for all sites, or "007" would be text at one and a number at another.
        hive = {name: self.job.schema[name] for name in hive_keys(self.files[0]) if name in self.job.schema}
        return pl.scan_parquet(list(self.files), hive_partitioning=True, hive_schema=hive, glob=False)

    def _fingerprint(self) -> str:
        job = self.job
        roles = job.adjustment(pl.LazyFrame(schema=job.schema)).call.roles
        digest = hashlib.sha256(repr([__version__, roles, job.options, job.rule, job.schema]).encode())
        for path in self.files:
            with path.open("rb") as file:
                digest.update(str(hive_keys(path)).encode() + hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def _earlier(self) -> tuple[Survey | None, list[int]]:
        """The survey and the signs of the site's finished result, if this release wrote one that can be read."""
        try:
            return _decode(json.loads(pl.read_parquet_metadata(self.result)[_METADATA]))
        except (OSError, KeyError, pl.exceptions.PolarsError):
            return None, []


def scan_results(files: Sequence[Path]) -> pl.LazyFrame:
    return pl.scan_parquet(list(files), hive_partitioning=False, glob=False)


def _encode(survey: Survey, signs: list[int]) -> str:
    stored = {"fingerprint": survey.fingerprint, "biomarkers": survey.biomarkers, "leans": survey.leans}
    return json.dumps({"format": 2, **stored, "labels": survey.labels, "signs": signs})


def _decode(stored: Mapping[str, Any]) -> tuple[Survey, list[int]]:
    return Survey(stored["fingerprint"], stored["biomarkers"], stored["leans"], stored["labels"]), stored["signs"]
