"""The two recipes for a risk: ours, and the R package's literal one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from twocutoff_polars._pooling.mixed_model import fit_departures
from twocutoff_polars._risk.boosting import SMALL_GROUP, Forest, Schedule, Trainer
from twocutoff_polars._risk.link import PLAIN_LINK, Link, fit_link
from twocutoff_polars._risk.mixture import Mixture
from twocutoff_polars._runtime.arrays import Floats, Integers
from twocutoff_polars._runtime.device import Processor
from twocutoff_polars._stats.base_margin import FOLDS, BaseMargin, ConstantMargin, LogisticMargin, fit_folds
from twocutoff_polars._stats.design import plan_design
from twocutoff_polars._stats.sample import Sample

XGB_DEFAULTS = {"max_depth": 3, "eta": 0.05, "subsample": 0.8, "colsample_bytree": 0.8}  # the R package's
# The robust recipe's schedule serves the time and the error against the true risk in benchmarks/pipeline.py.
_TINY_GROUP = 500  # below this, trees change the error against the true risk by about 1%, either way
_LEAST_GAIN = 2e-5  # in log loss, per round
_LARGEST_ETA = 0.3  # XGBoost's own default


class Recipe(ABC):
    monotone: ClassVar[bool]  # whether the risk rises with the marker
    takes_case_weight: ClassVar[bool]  # whether XGBoost's scale_pos_weight has its effect
    description: ClassVar[str]  # for the report

    @abstractmethod
    def posterior_of(self, mixture: Mixture) -> Mixture:
        """The mixture whose posterior the trees see."""

    @abstractmethod
    def base_margin(self, labelled: Sample, fold: Integers, processor: Processor) -> BaseMargin:
        """The margins to boost from. The sample is sorted by its marker."""

    @abstractmethod
    def schedule(self, rows: int, xgb_params: Mapping[str, Any]) -> Schedule:
        """How a group with this many labelled rows is boosted."""

    @abstractmethod
    def grow(self, trainer: Trainer, base_margin: BaseMargin) -> tuple[Forest, Floats]:
        """The trees, and the training rows' out-of-fold margins. With none, they are scored as any other rows are."""

    @abstractmethod
    def link_fitter(self, labelled: Sample, processor: Processor) -> Callable[[Floats], Link]:
        """What gives the link for those margins. It keeps little of the sample, whose memory the boosting needs."""


class Robust(Recipe):
    monotone = True
    takes_case_weight = False
    description = (
        "Boosting started from a logistic regression, risk was constrained to be monotone in the biomarker, and each "
        "training row's risk came from a fold that had not seen its outcome. Where a likelihood-ratio test on those "
        "risks called for it, they were recalibrated to lie between a fitted floor and ceiling."
    )

    def posterior_of(self, mixture: Mixture) -> Mixture:
        return mixture.flattened()

    def base_margin(self, labelled: Sample, fold: Integers, processor: Processor) -> BaseMargin:
        design = plan_design(labelled, pieces=3 if len(labelled) < SMALL_GROUP else 5)
        labelled = _weighted_by_people(labelled, processor)
        shared = LogisticMargin(*fit_folds(design, labelled, fold, FOLDS, processor))
        return shared if labelled.site is None else fit_departures(shared, labelled, fold, processor)

    def schedule(self, rows: int, xgb_params: Mapping[str, Any]) -> Schedule:
        small, usual = rows < SMALL_GROUP, XGB_DEFAULTS["eta"]
        params: dict[str, Any] = {
            **XGB_DEFAULTS,
            # Short steps average out the noise in the leaves, which falls with the root of the rows.
            "eta": usual if small else min(usual * math.sqrt(rows / SMALL_GROUP), _LARGEST_ETA),
            "max_bin": min(64, max(16, rows // 10)) if small else 256,
            **xgb_params,
            "monotone_constraints": "(1,1)",  # the posterior and the marker
        }
        return Schedule(
            params,
            every=3,
            patience=3 if small else 6,  # a small group's loss is noisy, and waiting for it to fall would reward luck
            least_gain=_LEAST_GAIN * min(1.0, params["eta"] / usual),
            most_rounds=2000,
            trial=2 if rows < _TINY_GROUP else 1,
        )

    def grow(self, trainer: Trainer, base_margin: BaseMargin) -> tuple[Forest, Floats]:
        return trainer.cross_validate()

    def link_fitter(self, labelled: Sample, processor: Processor) -> Callable[[Floats], Link]:
        return partial(fit_link, labelled.outcome, _weighted_by_people(labelled, processor).weight, processor=processor)


class Original(Recipe):
    monotone = False
    takes_case_weight = True
    description = "The original recipe was used, so risks are in-sample and look better than they are."

    def posterior_of(self, mixture: Mixture) -> Mixture:
        return mixture

    def base_margin(self, labelled: Sample, fold: Integers, processor: Processor) -> BaseMargin:
        prevalence = float(processor.xp.average(labelled.outcome, weights=labelled.weight))
        return ConstantMargin(float(np.log(prevalence / (1 - prevalence))))

    def schedule(self, rows: int, xgb_params: Mapping[str, Any]) -> Schedule:
        params = {**XGB_DEFAULTS, "max_bin": 256, **xgb_params}
        return Schedule(params, every=1, patience=20, least_gain=0.0, most_rounds=500, trial=None)

    def grow(self, trainer: Trainer, base_margin: BaseMargin) -> tuple[Forest, Floats]:
        assert isinstance(base_margin, ConstantMargin)
        forest, margins = trainer.refit(base_margin.margin, trainer.cross_validate()[0].rounds)
        return forest, margins[:0]  # they are rounded otherwise than a prediction, which would part tied risks

    def link_fitter(self, labelled: Sample, processor: Processor) -> Callable[[Floats], Link]:
        return lambda _: PLAIN_LINK


def _weighted_by_people(sample: Sample, processor: Processor) -> Sample:
    """Repeat visits are little further evidence, so the weights sum to the people, against whom the penalties weigh."""
    if sample.subject is None or sample.copied or (people := len(processor.xp.unique(sample.subject))) == len(sample):
        return sample
    weight = processor.xp.ones(len(sample)) if sample.weight is None else sample.weight
    return replace(sample, weight=weight * (people / len(sample)))


RECIPES: dict[str, Recipe] = {"robust": Robust(), "original": Original()}
