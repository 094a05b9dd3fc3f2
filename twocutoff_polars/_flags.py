"""The flags that results carry, what each means, and the warning that announces them."""

import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from twocutoff_polars._errors import TwoCutoffWarning, listing
from twocutoff_polars._runtime.arrays import Mask

# What a flag is about decides where it carries over. That of "rows" never does, and is found anew for other rows. That
# of a "model" goes with its predictions, and that of its "fit" does so without a warning. That of a "result" also goes
# with a table of cutoffs.
type About = Literal["rows", "fit", "model", "result"]


class Flag(NamedTuple):
    meaning: str  # for a reader who does not code
    advice: str | None = None  # a flag with advice also raises a warning
    about: About = "result"

    @property
    def is_caution(self) -> bool:
        """Whether a clinician must act on it. How a fit went is for the analyst."""
        return self.advice is not None and self.about != "fit"


FLAGS = {
    "too_few": Flag(
        "Too few people with the disease, or without it, have a biomarker value, so there is no result.",
        "A model needs five of each; pool small sites, or use by=[].",
    ),
    "constant": Flag(
        "Everyone has the same biomarker value, or the same risk, so there is no result.", "Check the column."
    ),
    "opposite_direction": Flag(
        "The biomarker points the other way here than it does overall.",
        "Check the outcome's coding, pass direction=, or separate different assays with biomarker_name=.",
    ),
    "uncertain_direction": Flag(
        "These data do not show whether higher or lower values go with the disease, so the direction may be wrong.",
        "Pass direction= if it is known.",
    ),
    "unverified_range": Flag(
        "Nobody in a range of values has a diagnosis, so nothing is known of such people, and there is no result.",
        "Verify some of them, or filter out that range or site to describe the rest.",
        "rows",
    ),
    "mixture_unreliable": Flag(
        "The two-population model did not settle, often because of a pile of equal values or one wild value. "
        "The adjusted risk does not depend on it, since it also sees the biomarker.",
        "Do not use p_disease on its own; audit() may show the cause.",
        "fit",
    ),
    "gpu_out_of_memory": Flag(
        "The GPU ran out of memory, and the fit finished on the CPU.", 'Pass device="cpu" to go there at once.', "fit"
    ),
    "gpu_failed": Flag(
        "The GPU could not be used, and the fit ran on the CPU.", 'Pass device="cpu" to go there at once.', "fit"
    ),
    "unseen_group": Flag("The model has no fit for this group, so there is no risk.", "Check the group's spelling."),
    "averaged_over_sites": Flag(
        "The model has seen no outcome from this site, so the risk is the average over the sites that it has seen.",
        "Check the site's spelling, and that its assay and units are those of the others.",
    ),
    "rests_on_others": Flag(
        "This site has under five people with the disease, or without it, so its results rest on the other sites."
    ),
    "stands_alone": Flag("The model that the sites share did not suit this one, so it has a model of its own."),
    "not_varied": Flag(
        "Too few people here have the columns that the cutoffs should vary with, so one pair serves everyone.",
        "It takes ten with the disease and ten without; pool small sites with by=[].",
    ),
    "includes_prevalence": Flag(
        "Each site's risk reflects how common the disease is there, so this AUC is higher than that within a site."
    ),
    "these_sites_only": Flag(
        "The interval pools the rows of several sites. It holds for these sites together, and not for a new one."
    ),
    "unseen_level": Flag(
        "A confounder has a category that the model never saw; it was treated as missing.",
        "Check its spelling, and that no reader took F for false.",
    ),
    "fallback": Flag(
        "The low-risk and high-risk groups gave no usable cutoffs, so these are just the 5th and 95th percentiles "
        "of the biomarker.",
        "Change low_thresh or high_thresh, or use cutoffs_sensspec or cutoffs_empirical. Where the reference test is "
        "sometimes wrong, the risk has a floor and a ceiling: low_thresh must be above the lowest risk, and "
        "high_thresh below the highest.",
    ),
    "crossed": Flag(
        "The percentile cutoffs came out in the wrong order, because the confounders drive risk more than the "
        "biomarker does.",
        "Consider classifying on adjusted_risk.",
    ),
    "low_accuracy": Flag(
        "These cutoffs rule out over 20% of the people with the disease, or rule in over 20% of those without it.",
        "cutoffs_sensspec and cutoffs_empirical hold a target.",
    ),
    "isotonic": Flag("Risk did not rise smoothly with the biomarker, so a stepwise curve was used."),
    "widened": Flag("A cutoff was moved outward, so that its target holds."),
    "single_cutoff": Flag("One cutoff meets both targets, so there is no gray zone to speak of."),
    "unreachable": Flag(
        "A target cannot be met with these data, so its cutoff is infinite.", "Lower the target, or add data."
    ),
    "second_unreachable": Flag(
        "The second test cannot rule anyone out, or cannot rule anyone in, within the target. The gray zone has too "
        "few of its results, or too many of them are equal.",
        "Measure it in more of the gray zone, or pool sites. If few people have the disease, lower first_share.",
    ),
    "second_missing": Flag(
        "Many who need the second test lack it, and count as Indeterminate. The sensitivity and the specificity shown "
        "are higher than they will be once those people have it, and no target can be called met.",
        "Judge the pathway where the second test was done.",
        "rows",
    ),
    "second_extrapolated": Flag(
        "Nobody at one end of the gray zone has the second test, so the targets may not hold once they get it.",
        "Measure the second test across the whole gray zone, or narrow that zone with a higher first_share.",
    ),
    "second_direction_unclear": Flag(
        "These data do not show that the second test points the way that was taken, so its cutoffs may be of no use.",
        "Check its column, and pass direction= if it is known.",
    ),
    "empty_zone": Flag(
        "Nobody, or almost nobody, falls in the Negative zone or in the Positive zone.",
        "A pile of values at the assay's limit can cause this; see audit().",
        "rows",
    ),
    "small_sample": Flag(
        "There are so few people with, or without, the disease that this result is unreliable.",
        "Pool sites, or add data.",
    ),
    "failed_resamples": Flag(
        "Some bootstrap resamples gave no cutoffs, and the interval rests on the others.", "n_failed counts them."
    ),
    "no_cutoffs": Flag(
        "No cutoffs were supplied for this group, so its rows are not classified.",
        "Check the group's spelling and type (a reader may take F for false), or use pooled cutoffs.",
    ),
    "pooled_cutoffs": Flag(
        "The table has no cutoffs of this site's own, so it was given those of all sites together.",
        "Check the site's spelling, and that its assay and units are those of the others.",
    ),
    "far_from_study": Flag(
        "Most values here lie far outside those of the study, as they would in another unit.",
        "Check the unit and the assay before you use these results.",
        "rows",
    ),
    "marker_shift": Flag(
        "The biomarker reads clearly higher or lower than in the study, and no share of ill people explains it.",
        "Check the reagent lot, the calibration, and who is being tested; bridge() measures a change of lot.",
        "rows",
    ),
    "no_baseline": Flag(
        "There is no baseline for this group, so it cannot be monitored.",
        "A baseline needs ten cases and ten controls, with several different values. One of all sites together serves "
        "the sites that lack their own.",
        "rows",
    ),
    "pooled_baseline": Flag(
        "This site has no baseline of its own, and was compared with that of all sites.", None, "rows"
    ),
    "few_results": Flag("There are too few new results here to monitor them.", None, "rows"),
    "poor_fit": Flag(
        "No shift of the biomarker and no share of ill people explains these values, so the estimates are unreliable.",
        "Check the assay's imprecision, and whether the patients differ from the study's.",
        "rows",
    ),
    "missing_codes": Flag(
        "Some values look like codes for 'missing', such as -1 or 999. They were used as real values.",
        "audit() lists them; if they are codes, remove them with pl.col(...).twocutoff.parse(missing=[...]).",
        "rows",
    ),
    "similar_names": Flag(
        "Some names of sites or categories differ only in letter case, spaces or a final period. They were kept apart.",
        "If they are the same, make their spelling agree.",
        "rows",
    ),
    "empty_confounder": Flag(
        "A confounder is missing in every row, so the risk does not adjust for it.",
        "Check that it was read, or leave it out.",
        "model",
    ),
    "outside_data": Flag(
        "A confounder lies outside the values that the model saw, so the result is that of the nearest ones.",
        "Check its value and its unit.",
    ),
    "outside_range": Flag(
        "A cutoff lies outside the values that were measured on both lots, so its transfer is an extrapolation.",
        "Measure samples on either side of it.",
    ),
    "transferred": Flag("These cutoffs were carried over from another lot or platform."),
    "coarse_results": Flag("Rounding had tied too many slopes, so the results were spread over their last digit."),
    "not_linear": Flag(
        "The two lots do not follow a straight line, so a transferred cutoff may be off.",
        "Bridge with the samples near the cutoffs, or derive the cutoffs again.",
    ),
    "incomplete": Flag("A confounder is missing, and the model takes only complete rows, so there is no result."),
    "no_site": Flag(
        "These rows have no site, and form a group of their own.", "Fill in their site, or filter them out.", "rows"
    ),
    "assay_floor": Flag("At least 5% of the values are tied at the low end, as at a limit of detection."),
    "assay_ceiling": Flag("At least 5% of the values are tied at the high end."),
    "repeat_visits": Flag("Some people have more than one row."),
    "visits_ignored": Flag(
        "Some people have more than one row, but the analysis treated rows as independent.",
        "Pass subject= to the first step, or risks and intervals will look better than they are.",
    ),
}


def raised(**conditions: object) -> list[str]:
    """The flags whose conditions hold."""
    return [flag for flag, holds in conditions.items() if holds]


def of_groups(count: int, conditions: Mapping[str, Mask]) -> list[list[str]]:
    """Each group's flags, given the groups for which each flag's condition holds."""
    flags: list[list[str]] = [[] for _ in range(count)]
    for flag, holds in conditions.items():
        for group in holds.nonzero()[0].tolist():
            flags[group].append(flag)
    return flags


def joined(flags: Iterable[str]) -> str:
    """The comma-separated form, in a fixed order."""
    return ",".join(sorted(set(flags)))


def split(text: str | None) -> list[str]:
    return [flag for flag in (text or "").split(",") if flag]


def about(flags: Iterable[str], *kinds: About) -> list[str]:
    """Those of the flags that are about one of these."""
    return [flag for flag in flags if flag in FLAGS and FLAGS[flag].about in kinds]


def announce(
    flags: Sequence[Collection[str]],
    name_of: Callable[[int], str],
    skip: Collection[str] = (),
    notes: Iterable[str] = (),
) -> None:
    """One warning for all groups' flags that bear on how far a result can be trusted."""
    groups: dict[str, list[int]] = defaultdict(list)
    for group, own in enumerate(flags):
        for flag in set(own):
            groups[flag].append(group)
    lines = [
        f"{name} at {listing(map(name_of, groups[name][:5]), total=len(groups[name]))}: {flag.meaning} {flag.advice}"
        for name, flag in FLAGS.items()
        if flag.advice and name in groups and name not in skip
    ]
    if lines:
        warnings.warn("\n".join([*lines, *dict.fromkeys(notes)]), TwoCutoffWarning, stacklevel=_depth_of_caller())


def _depth_of_caller() -> int:
    frame, depth = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("twocutoff_polars"):
        frame, depth = frame.f_back, depth + 1
    return depth
