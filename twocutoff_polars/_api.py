"""The public names. The package imports this module on first use, so that importing it is quick."""

from twocutoff_polars import datasets
from twocutoff_polars._errors import DataError, DeviceError, FormatError, OptionError, TwoCutoffError, TwoCutoffWarning
from twocutoff_polars._laboratory.bridge import bridge, plot_bridge, transfer
from twocutoff_polars._laboratory.robustness import allowable_bias, plot_robustness, robustness
from twocutoff_polars._laboratory.sample_size import derivation_size, sample_size
from twocutoff_polars._model.model import Model, load
from twocutoff_polars._outputs.figures.monitor import plot_monitor
from twocutoff_polars._outputs.figures.plots import (
    plot,
    plot_calibration,
    plot_cutoffs,
    plot_dca,
    plot_forest,
    plot_roc,
    plot_sites,
)
from twocutoff_polars._outputs.manuscript import tabulate
from twocutoff_polars._outputs.mirror.write import to_duckdb
from twocutoff_polars._outputs.printing import show
from twocutoff_polars._outputs.report.write import report
from twocutoff_polars._partitioned.runner import PartitionedRun, run_partitioned
from twocutoff_polars._sql.acceptance import acceptance_cases
from twocutoff_polars._sql.query import to_sql
from twocutoff_polars._steps.adjust import adjust, fit
from twocutoff_polars._steps.classify import classify
from twocutoff_polars._steps.cross_validate import cross_validate
from twocutoff_polars._steps.cutoffs import (
    cutoffs_empirical,
    cutoffs_percentile,
    cutoffs_reflex,
    cutoffs_sensspec,
    cutoffs_single,
)
from twocutoff_polars._summaries.audit import audit
from twocutoff_polars._summaries.baseline import baseline
from twocutoff_polars._summaries.borrowing import borrowing
from twocutoff_polars._summaries.calibration import calibration
from twocutoff_polars._summaries.cohort import cohort
from twocutoff_polars._summaries.comparisons import compare_biomarkers, compare_groups, compare_rules
from twocutoff_polars._summaries.curves import auc, dca, roc
from twocutoff_polars._summaries.cutoffs import cutoffs
from twocutoff_polars._summaries.heterogeneity import heterogeneity
from twocutoff_polars._summaries.intervals import intervals
from twocutoff_polars._summaries.monitor import monitor
from twocutoff_polars._summaries.performance import compare, confusion, evaluate
from twocutoff_polars._summaries.verdict import verdict
from twocutoff_polars._summaries.zone_counts import count_zones

__all__ = [
    "DataError",
    "DeviceError",
    "FormatError",
    "Model",
    "OptionError",
    "PartitionedRun",
    "TwoCutoffError",
    "TwoCutoffWarning",
    "acceptance_cases",
    "adjust",
    "allowable_bias",
    "auc",
    "audit",
    "baseline",
    "borrowing",
    "bridge",
    "calibration",
    "classify",
    "cohort",
    "compare",
    "compare_biomarkers",
    "compare_groups",
    "compare_rules",
    "confusion",
    "count_zones",
    "cross_validate",
    "cutoffs",
    "cutoffs_empirical",
    "cutoffs_percentile",
    "cutoffs_reflex",
    "cutoffs_sensspec",
    "cutoffs_single",
    "datasets",
    "dca",
    "derivation_size",
    "evaluate",
    "fit",
    "heterogeneity",
    "intervals",
    "load",
    "monitor",
    "plot",
    "plot_bridge",
    "plot_calibration",
    "plot_cutoffs",
    "plot_dca",
    "plot_forest",
    "plot_monitor",
    "plot_robustness",
    "plot_roc",
    "plot_sites",
    "report",
    "robustness",
    "roc",
    "run_partitioned",
    "sample_size",
    "show",
    "tabulate",
    "to_duckdb",
    "to_sql",
    "transfer",
    "verdict",
]
