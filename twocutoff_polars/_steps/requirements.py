"""Which rules accept which roles. The cutoff steps, `cross_validate` and `run_partitioned` all ask here."""

from twocutoff_polars._errors import DataError, OptionError
from twocutoff_polars._frame.history import History, Zoning
from twocutoff_polars._frame.roles import Roles
from twocutoff_polars._frame.table import Table

MOST_VARYING = 3  # columns in `vary_with`


def check_roles_suit(zoning: Zoning, roles: Roles, history: History) -> None:
    """Before any row is read."""
    rule = zoning.rule
    if roles.second and (zoning.on_risk or roles.name_column or zoning.vary_with):
        raise OptionError(
            "A second test follows one marker with one pair of cutoffs for each group, so not a risk, a list of "
            "biomarkers, long data or cutoffs that vary. Give each of the two tests a column of its own."
        )
    if not rule.from_data:
        return
    if rule.targets["confidence"] and any(roles.weighting):
        raise OptionError(
            "The guarantee of confidence= holds for rows that count alike, so not with weights= or "
            'verification="correct". Leave it out, and take the outer limit of the cutoff from intervals().'
        )
    if zoning.borrow:
        check_has_sites(roles)
    if zoning.borrow and (zoning.vary_with or rule.targets["confidence"]):
        raise OptionError(
            "Cutoffs with vary_with= or confidence= come from a group's own rows, so they cannot borrow. Pass "
            "borrow=False, and by=[] too if the sites should be pooled."
        )
    if len(zoning.vary_with) > MOST_VARYING:
        raise OptionError(f"vary_with takes up to {MOST_VARYING} columns. For more, classify on the risk of adjust.")
    if zoning.vary_with and rule.promises != ["sens_target", "spec_target"]:
        raise OptionError("vary_with holds sens_target and spec_target, so not npv_target, ppv_target or confidence.")
    for name in zoning.vary_with:
        if name in (roles.marker, roles.outcome, roles.subject, *roles.keys, *history.columns):
            raise OptionError(f"vary_with cannot have {name!r}, which has another role or is a step's result.")
        if taken := {f"{name}_is", f"{name}_from", f"{name}_below"} & {*roles.keys}:
            raise OptionError(f"The key {taken.pop()!r} has the name of a column of {name!r}'s bands. Rename it first.")


def check_has_sites(roles: Roles) -> None:
    if not roles.by:
        raise OptionError("borrow=True needs sites to borrow from. Name their column with by=.")


def check_risk_suits(zoning: Zoning, table: Table) -> None:
    """A rule that reads the risk, and no outcome, needs a risk that is calibrated in the weighted population."""
    scoring, needs = table.history.scoring, zoning.rule.needs
    if "risk" not in needs or "outcome" in needs or table.overrides.risk is not None:
        return
    if scoring and scoring.options and scoring.roles.weights != table.roles.weights and table.weight is not None:
        raise DataError(
            f"The risk was fitted without the weights {table.roles.weights!r}, so it is not that of the population. "
            "Pass weights= to adjust."
        )
