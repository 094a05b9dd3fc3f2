"""The public steps that derive cutoffs from the rows."""

from collections.abc import Mapping
from typing import Any, Literal, Unpack, cast

from twocutoff_polars._errors import check_keywords
from twocutoff_polars._frame.call import Call, prepare
from twocutoff_polars._frame.columns import find_column, with_named
from twocutoff_polars._frame.direction import check_direction_names
from twocutoff_polars._frame.labels import same_names
from twocutoff_polars._frame.lazy import ArrowStream, FrameT, as_frame
from twocutoff_polars._frame.roles import Column, Direction, Names, Overrides, RareRoles, RolesWithDirection
from twocutoff_polars._rules.empirical import Empirical
from twocutoff_polars._rules.percentile import Percentile
from twocutoff_polars._rules.reflex import Reflex
from twocutoff_polars._rules.sensspec import SensSpec
from twocutoff_polars._rules.single import Single
from twocutoff_polars._steps.derivation import derive_cutoffs


@check_keywords
def cutoffs_percentile(
    frame: FrameT | ArrowStream,
    *,
    low_thresh: float = 0.05,
    high_thresh: float = 0.70,
    low_quantile: float = 0.80,
    high_quantile: float = 0.20,
    biomarker: Names | None = None,
    outcome: Column | None = None,
    by: Names | None = None,
    **roles: Unpack[RolesWithDirection],
) -> FrameT:
    """Cutoffs from the marker's percentiles among low-risk and high-risk rows.

    With fewer than five rows in either set, or if the two cutoffs cross, they fall back to the marker's 5th and 95th
    percentiles. A role that is not given is taken from the earlier steps.

    Args:
        frame: The result of `adjust`, or a frame with a risk of its own.
        low_thresh: Rows with a risk under this are the low-risk ones.
        high_thresh: Rows with a risk of at least this are the high-risk ones.
        low_quantile: The rule-out cutoff is this quantile of the marker among the low-risk rows.
        high_quantile: The rule-in cutoff is this quantile among the high-risk rows.
        biomarker: The marker's column, or a list of them.
        outcome: The column that says who has the disease.
        by: Key columns, such as the site. `by=[]` pools all rows.
        **roles: The rarer roles, such as `subject` and `weights`.

    Returns:
        The frame with `c_L`, `c_H`, `zone`, `cutoff_flags` and `cutoff_rows`.

    Examples:
        >>> adjusted = tc.adjust(tc.datasets.registry(1, 1000), "ptau217", "amyloid", ["age"])
        >>> tc.cutoffs_percentile(adjusted)["zone"].unique().sort().to_list()
        ['Negative', 'Indeterminate', 'Positive']
    """
    rule = Percentile(low_thresh, high_thresh, low_quantile, high_quantile)
    overrides = Overrides(biomarker, outcome, by, **roles)
    return derive_cutoffs(prepare(frame, overrides), rule)


@check_keywords
def cutoffs_sensspec(
    frame: FrameT | ArrowStream,
    *,
    sens_target: float = 0.80,
    spec_target: float = 0.80,
    enforce_targets: bool = True,
    estimator: Literal["population", "sample"] = "population",
    biomarker: Names | None = None,
    outcome: Column | None = None,
    by: Names | None = None,
    **roles: Unpack[RolesWithDirection],
) -> FrameT:
    """Cutoffs from risk thresholds that meet a sensitivity and a specificity.

    The thresholds are mapped to the marker through a LOESS curve, or an isotonic one where that is not monotone.
    A role that is not given is taken from the earlier steps.

    Args:
        frame: The result of `adjust`, or a frame with a risk of its own.
        sens_target: The share of cases that must not be ruled out.
        spec_target: The share of controls that must not be ruled in.
        enforce_targets: Widen the cutoffs until both targets hold for the marker itself.
        estimator: "population" aims at the targets in new patients. "sample" meets them in these rows, as pROC does.
        biomarker: The marker's column, or a list of them.
        outcome: The column that says who has the disease.
        by: Key columns, such as the site. `by=[]` pools all rows.
        **roles: The rarer roles, such as `subject` and `weights`.

    Returns:
        The frame with `c_L`, `c_H`, the thresholds `T_L` and `T_H`, `zone`, `cutoff_flags` and `cutoff_rows`.

    Examples:
        >>> adjusted = tc.adjust(tc.datasets.registry(1, 1000), "ptau217", "amyloid", ["age"])
        >>> zones = tc.cutoffs_sensspec(adjusted, sens_target=0.95, spec_target=0.95)
        >>> tc.evaluate(zones)["rule_out_sensitivity"].item() >= 0.95
        True
    """
    rule = SensSpec(sens_target, spec_target, enforce_targets, estimator)
    overrides = Overrides(biomarker, outcome, by, **roles)
    return derive_cutoffs(prepare(frame, overrides), rule)


@check_keywords
def cutoffs_empirical(
    frame: FrameT | ArrowStream,
    biomarker: Names | None = None,
    outcome: Column | None = None,
    *,
    sens_target: float | None = None,
    spec_target: float | None = None,
    npv_target: float | None = None,
    ppv_target: float | None = None,
    prevalence: float | None = None,
    confidence: float | None = None,
    estimator: Literal["population", "sample"] = "population",
    borrow: bool | None = None,
    vary_with: Names | None = None,
    seed: int = 123,
    by: Names | None = None,
    **roles: Unpack[RolesWithDirection],
) -> FrameT:
    """Cutoffs read straight from the data, as most published studies set them. Needs no model.

    Each side takes one target, and a side with none gets 0.95 sensitivity or specificity.
    A role that is not given is taken from the earlier steps.

    Args:
        frame: A Polars frame, or anything that exports an Arrow stream.
        biomarker: The marker's column, or a list of them. "adjusted_risk" classifies on risk.
        outcome: The column that says who has the disease.
        sens_target: For the rule-out side: the share of cases that must not be ruled out.
        spec_target: For the rule-in side: the share of controls that must not be ruled in.
        npv_target: For the rule-out side: the share of Negative results that must be right.
        ppv_target: For the rule-in side: the share of Positive results that must be right.
        prevalence: The prevalence at which predictive values must hold. By default, that of the rows.
        confidence: The probability with which a sensitivity or specificity must hold in the population.
        estimator: "population" aims at the targets in new patients. "sample" meets them in these rows, as pROC does.
        borrow: Let each site take from the others, as far as they resemble it. By default, as `adjust` did.
        vary_with: Up to three columns, such as eGFR. The cutoffs become a table that holds the targets in each band.
        seed: With `confidence` and `subject`, seeds the choice of one row for each person.
        by: Key columns, such as the site. `by=[]` pools all rows.
        **roles: The rarer roles, such as `subject` and `weights`.

    Returns:
        The frame with `direction`, `c_L`, `c_H`, `zone`, `cutoff_flags` and `cutoff_rows`.

    Examples:
        >>> zones = tc.cutoffs_empirical(tc.datasets.registry(1, 1000), "ptau217", "amyloid", sens_target=0.9)
        >>> tc.evaluate(zones)["rule_out_sensitivity"].item() >= 0.9
        True
    """
    rule = Empirical(sens_target, spec_target, npv_target, ppv_target, prevalence, confidence, seed, estimator)
    overrides = Overrides(biomarker, outcome, by, **roles)
    return derive_cutoffs(prepare(frame, overrides), rule, borrow=borrow, vary_with=vary_with)


@check_keywords
def cutoffs_single(
    frame: FrameT | ArrowStream,
    biomarker: Names | None = None,
    outcome: Column | None = None,
    *,
    sens_target: float | None = None,
    spec_target: float | None = None,
    estimator: Literal["population", "sample"] = "population",
    borrow: bool | None = None,
    by: Names | None = None,
    **roles: Unpack[RolesWithDirection],
) -> FrameT:
    """One cutoff, to compare two with: by Youden's index, or at one target. Needs no model.

    Nobody is Indeterminate, since a value on the cutoff is Positive.
    A role that is not given is taken from the earlier steps.

    Args:
        frame: A Polars frame, or anything that exports an Arrow stream.
        biomarker: The marker's column, or a list of them. "adjusted_risk" classifies on risk.
        outcome: The column that says who has the disease.
        sens_target: In place of Youden's index, the share of cases that must be Positive.
        spec_target: Or the share of controls that must be Negative.
        estimator: "population" aims at the targets in new patients. "sample" meets them in these rows, as pROC does.
        borrow: Let each site take from the others, as far as they resemble it. By default, as `adjust` did.
        by: Key columns, such as the site. `by=[]` pools all rows.
        **roles: The rarer roles, such as `subject` and `weights`.

    Returns:
        The frame with `direction`, the cutoff in both `c_L` and `c_H`, `zone`, `cutoff_flags` and `cutoff_rows`.

    Examples:
        >>> rows = pl.DataFrame({"x": [1, 2, 3, 4], "ill": [0, 0, 1, 1]})
        >>> tc.cutoffs_single(rows, "x", "ill").select("c_L", "zone").rows()
        [(3.0, 'Negative'), (3.0, 'Negative'), (3.0, 'Positive'), (3.0, 'Positive')]
    """
    rule = Single(sens_target, spec_target, estimator)
    overrides = Overrides(biomarker, outcome, by, **roles)
    return derive_cutoffs(prepare(frame, overrides), rule, borrow=borrow)


@check_keywords
def cutoffs_reflex(
    frame: FrameT | ArrowStream,
    first: Column,
    second: Column,
    outcome: Column | None = None,
    *,
    sens_target: float = 0.95,
    spec_target: float = 0.95,
    first_share: float = 0.5,
    direction: Direction | None = None,
    by: Names | None = None,
    **roles: Unpack[RareRoles],
) -> FrameT:
    """Cutoffs for a first test, and for a second that settles its gray zone. The targets hold for the whole pathway.

    Those who need the second test and lack it stay Indeterminate. The targets hold once they have it, too.
    A role that is not given is taken from the earlier steps.

    Args:
        frame: A Polars frame, or anything that exports an Arrow stream.
        first: The column of the test that everyone gets.
        second: The column of the test that the gray zone is sent to. It may be missing for everyone else.
        outcome: The column that says who has the disease.
        sens_target: The share of cases that neither test may rule out.
        spec_target: The share of controls that neither test may rule in.
        first_share: The share of the allowed errors that the first test makes.
        direction: "auto", "higher" or "lower" for both tests, or a mapping from a test's column to one.
        by: Key columns, such as the site. `by=[]` pools all rows.
        **roles: The rarer roles, such as `subject` and `weights`.

    Returns:
        The columns of `cutoffs_empirical`, with the final `zone`; `reflex`, which says who needs the second test; and
        `second_direction`, `second_c_L` and `second_c_H`.

    Examples:
        >>> zones = tc.cutoffs_reflex(tc.datasets.registry(1, 2000), "gfap", "ptau217", "amyloid")
        >>> found = tc.evaluate(zones).row(0, named=True)
        >>> found["pct_indeterminate"] < found["pct_reflex"] / 2
        True
    """
    rows, first = with_named("first", first, as_frame(frame))
    rows, second = with_named("second", second, rows)
    first, second = find_column("first", first, rows), find_column("second", second, rows)
    of_first, of_second = direction, direction or "auto"
    if isinstance(direction, Mapping):
        ways = dict(zip(same_names(list(map(str, direction)), (first, second)), direction.values(), strict=True))
        check_direction_names(ways, (first, second))
        of_first, of_second = ways.get(first), ways.get(second, "auto")
    rule = Reflex(sens_target, spec_target, first_share, second_direction=str(of_second))
    call: Call[Any] = prepare(rows, Overrides(first, outcome, by, direction=of_first, **roles))
    return cast(FrameT, derive_cutoffs(call, rule, borrow=False, second=second))
