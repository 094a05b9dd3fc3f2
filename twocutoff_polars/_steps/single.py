"""The public step that derives one cutoff."""

from typing import Unpack

from twocutoff_polars._errors import check_keywords
from twocutoff_polars._frame.lazy import ArrowStream, FrameT
from twocutoff_polars._frame.preparation import prepare
from twocutoff_polars._frame.roles import (
    Names,
    Overrides,
    RolesWithDirection,
)
from twocutoff_polars._rules.single import Single
from twocutoff_polars._steps.derivation import derive_cutoffs


@check_keywords
def cutoffs_single(
    frame: FrameT | ArrowStream,
    biomarker: Names | None = None,
    outcome: str | None = None,
    *,
    sens_target: float | None = None,
    spec_target: float | None = None,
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
    rule = Single(sens_target, spec_target)
    overrides = Overrides(biomarker, outcome, by, **roles)
    return derive_cutoffs(prepare(frame, overrides), rule, borrow=borrow)
