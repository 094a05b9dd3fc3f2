"""`derive` and `classify`. Each checks its outputs' places first, computes, and only then writes."""

from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

import duckdb
import polars as pl

import twocutoff_polars as tc
from twocutoff_polars._command import folder
from twocutoff_polars._command.folder import Columns, StoredRule
from twocutoff_polars._command.tables import Coding, read_table, write_csv
from twocutoff_polars._errors import DataError, OptionError
from twocutoff_polars._files import replacing
from twocutoff_polars._frame.columns import find_columns
from twocutoff_polars._frame.groups import have_no_site
from twocutoff_polars._frame.history import CHECKSUM_COLUMN, ROLES_COLUMN
from twocutoff_polars._frame.labels import name_text

type Results = dict[str, pl.DataFrame]  # tables to print, by heading


def derive(options: Namespace) -> Results:
    if options.pooled and (options.confounders or not options.by):
        raise OptionError("--pooled needs --by, and no --confounders, since a model gives a new site no risk.")
    folder.check_free(options.out, options.overwrite)
    columns = Columns(
        options.biomarker, options.outcome, options.by, options.confounders, options.subject, options.weights
    )
    numeric = [columns.biomarker, *filter(None, [columns.weights])]
    rows = read_table(options, [*numeric, columns.outcome, *columns.by, *columns.confounders, *_subject(options)])
    coding = Coding().with_options(options, rows)
    rows = coding.applied(rows, numeric, columns.confounders, options.decimal)

    zones, model = _study(rows, columns.by, options)
    cutoffs, baseline = tc.cutoffs(zones), tc.baseline(zones)
    if options.pooled:
        pooled, _ = _study(rows, [], options)
        cutoffs = _with_pooled(cutoffs, tc.cutoffs(pooled), columns)
        baseline = _with_pooled(baseline, tc.baseline(pooled), columns)

    with folder.writing(options.out, options.overwrite) as new:
        StoredRule(columns, coding, cutoffs, baseline, model).save(new)
        tc.report(zones, new / folder.REPORT)
        tc.to_duckdb(zones, new / folder.MIRROR, run="study", model=model)
    shown = ("rule_out_sensitivity", "rule_in_specificity", "pct_indeterminate", "cases", "controls", "n_excluded")
    return {
        "Cutoffs": _narrowed(cutoffs, "method", "direction", "c_L", "c_H", "applies_to", "flags"),
        "In the study's own rows": _narrowed(tc.evaluate(zones), "method", *shown),
    }


def _study(rows: pl.DataFrame, by: list[str], options: Namespace) -> tuple[pl.DataFrame, tc.Model | None]:
    targets = {"sens_target": options.sens_target, "spec_target": options.spec_target}
    names = ("outcome", "direction", "positive", "negative", "subject", "weights", "verification")
    roles: dict[str, Any] = {name: getattr(options, name) or None for name in names}
    if not options.confounders:
        return tc.cutoffs_empirical(rows, options.biomarker, by=by, **targets, **roles), None
    model = tc.fit(rows, options.biomarker, confounders=options.confounders, by=by, device="cpu", **roles)
    return tc.cutoffs_empirical(model.data, "adjusted_risk", **targets), model


def _with_pooled(sites: pl.DataFrame, pooled: pl.DataFrame, columns: Columns) -> pl.DataFrame:
    """The pooled rows have null keys, so they take the place of those of the patients with no site."""
    keys = {name: sites.get_column(name) for name in find_columns("by", columns.by, sites)}
    no_site = pl.Series(have_no_site(keys, sites.height), dtype=pl.Boolean)
    return pl.concat([sites.filter(~no_site), pooled], how="diagonal")


def classify(options: Namespace) -> Results:
    _check_outputs(options)
    rule = StoredRule.load(options.rule)
    columns = rule.columns
    needed = [columns.biomarker, *columns.by, *columns.confounders]
    rows = read_table(options, [*needed, *options.by, *_subject(options)])
    marker, *_ = find_columns("The rule", needed, rows)
    by = list(dict.fromkeys((*find_columns("by", columns.by, rows), *find_columns("by", options.by, rows))))
    rows = rule.coding.with_options(options, rows).applied(rows, [marker], columns.confounders, options.decimal)

    # The few outcomes of a registry are a selected sample, so they are only passed on, as are the study's weights.
    unused = {name_text(name) for name in (columns.outcome, columns.weights) if name} - set(map(name_text, by))
    aside = [column for column in rows if name_text(column.name) in unused]
    zones = pl.DataFrame([column for column in rows if name_text(column.name) not in unused])
    known = (name for name in rows.columns if columns.subject and name_text(name) == name_text(columns.subject))
    if rule.model:
        zones, marker = rule.model.predict(zones), "adjusted_risk"
    zones = tc.classify(zones, marker, cutoffs=rule.cutoffs, by=by, subject=options.subject or next(known, None))
    if not (classified := zones["zone"].count()):
        raise DataError(
            f"No row can be classified: each lacks {columns.biomarker!r}, or is of a group that has no rule."
        )
    counts, monitored = tc.count_zones(zones), tc.monitor(zones, rule.baseline)

    with replacing(options.out) as temporary:
        _write_rows(zones.hstack(aside), rows.columns, temporary, options.out.suffix.lower())
        _check_outputs(options)  # another job may have finished since
        if options.duckdb:
            _store(zones, rule, options)
    return {f"Zones of {classified:,} rows; {len(zones) - classified:,} have none": counts, "Monitor": monitored}


def _write_rows(zones: pl.DataFrame, first: list[str], path: Path, suffix: str) -> None:
    names = [name for name in dict.fromkeys((*first, *zones.columns)) if name in zones.columns]
    if suffix == ".csv":
        write_csv(pl.DataFrame([zones[name] for name in names if name not in (ROLES_COLUMN, CHECKSUM_COLUMN)]), path)
    else:
        pl.DataFrame([zones[name] for name in names]).write_parquet(path)


def _store(zones: pl.DataFrame, rule: StoredRule, options: Namespace) -> None:
    """An existing database has its transaction. A new one appears only once it holds the run."""
    if options.duckdb.exists():
        tc.to_duckdb(zones, options.duckdb, run=options.run, baseline=rule.baseline)
        return
    with replacing(options.duckdb) as temporary:
        tc.to_duckdb(zones, temporary, run=options.run, baseline=rule.baseline)
        if options.duckdb.exists():
            raise OptionError(f"Another job has just made {options.duckdb}. Run this one again.")


def _check_outputs(options: Namespace) -> None:
    out: Path = options.out
    if out.suffix.lower() not in (".parquet", ".csv") or out.is_dir():
        raise OptionError(f"--out takes a file whose name ends in .parquet or .csv, got {out}.")
    others = (options.data, *folder.files_of(options.rule), *filter(None, [options.duckdb]))
    if any(
        out.resolve() == path.resolve() or (out.exists() and path.exists() and out.samefile(path)) for path in others
    ):
        raise OptionError(f"--out would replace {out}, which is the data, the database or a part of the rule.")
    if bool(options.duckdb) != bool(options.run):
        raise OptionError("--duckdb and --run go together: the database, and a name for these results in it.")
    if options.overwrite:
        return
    if out.exists():
        raise OptionError(f"{out} exists. Choose another --out, or pass --overwrite.")
    if options.duckdb and options.run in _runs(options.duckdb):
        raise OptionError(f"{options.duckdb} has a run {options.run!r}. Choose another --run, or pass --overwrite.")


def _runs(path: Path) -> list[str]:
    if not path.exists() or not path.stat().st_size:
        return []
    try:
        with duckdb.connect(path.absolute(), read_only=True) as connection, suppress(duckdb.CatalogException):
            return [run for (run,) in connection.execute("SELECT run FROM tc_stored_runs").fetchall()]
    except duckdb.Error as error:
        raise OptionError(f"{path} is not a DuckDB database, or another program has it open ({error}).") from error
    return []


def _subject(options: Namespace) -> list[str]:
    return [options.subject] if options.subject else []


def _narrowed(summary: pl.DataFrame, first: str, *names: str) -> pl.DataFrame:
    """The keys, which stand before `first`, and these columns."""
    return summary[[*summary.columns[: summary.columns.index(first)], first, *names]]


def show(results: Results) -> None:
    for heading, table in results.items():
        print(heading)
        tc.show(table, rows=len(table), width=1000)
        print()
