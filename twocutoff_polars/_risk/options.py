"""The options of a fit, checked once."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from twocutoff_polars._errors import (
    OptionError,
    check_choice,
    check_integer,
    check_proportion,
    check_switch,
    suggestion,
)
from twocutoff_polars._risk.recipes import RECIPES
from twocutoff_polars._stats.sample import LARGEST

_ALIASES = {"learning_rate": "eta", "min_split_loss": "gamma", "reg_lambda": "lambda", "reg_alpha": "alpha"}
_SHARES = ("eta", "subsample", "colsample_bytree", "colsample_bylevel", "colsample_bynode")
_AMOUNTS = ("gamma", "lambda", "alpha", "min_child_weight", "max_delta_step", "scale_pos_weight")
_LEAST_COUNTS = {
    "max_depth": 1,
    "max_leaves": 0,
    "max_bin": 2,
    "max_cat_to_onehot": 1,
    "max_cat_threshold": 1,
    "num_parallel_tree": 1,
}
_WORDS = {
    "grow_policy": ("depthwise", "lossguide"),
    "objective": ("binary:logistic",),
    "eval_metric": ("logloss",),
    "booster": ("gbtree",),
    "tree_method": ("hist",),
}
_SET_ELSEWHERE = {
    "seed": "pass seed= instead",
    "random_state": "pass seed= instead",
    "device": "pass device= instead",
    "nthread": "pass executor= to limit the cores",
    "n_jobs": "pass executor= to limit the cores",
    "nrounds": "cross-validation chooses the rounds",
    "n_estimators": "cross-validation chooses the rounds",
    "base_score": "the recipe sets the base margin",
    "monotone_constraints": "the recipe sets the constraints",
}


@dataclass(frozen=True)
class FitOptions:
    """Its fields are keywords of `adjust`, and are stored under those names."""

    k: int = 2
    maxit: int = 1000
    epsilon: float = 1e-8
    complete_cases: bool = False
    xgb_params: Mapping[str, Any] | None = None
    validate: bool = False
    test_size: float = 0.2
    seed: int = 123
    recipe: str = "robust"
    device: str = "auto"
    borrow: bool = False

    def __post_init__(self) -> None:
        check_switch("complete_cases", self.complete_cases)
        check_switch("validate", self.validate)
        check_choice("recipe", self.recipe, RECIPES)
        check_switch("borrow", self.borrow)
        if self.borrow and self.recipe == "original":
            raise OptionError('borrow=True needs recipe="robust". The original recipe fits each site alone.')
        check_choice("device", self.device, ("auto", "cpu", "cuda"))
        if not isinstance(self.xgb_params, Mapping | None):
            raise OptionError(f"xgb_params must be a dict such as {{'max_depth': 2}}, got {self.xgb_params!r}.")
        plain: dict[str, Any] = {
            "k": check_integer("k", self.k, 2, 10),
            "maxit": check_integer("maxit", self.maxit, 1),
            "seed": check_integer("seed", self.seed, 0),
            "epsilon": _check_amount("epsilon", self.epsilon),
            "test_size": check_proportion("test_size", self.test_size),
            "xgb_params": dict(_check_xgb_param(name, value) for name, value in (self.xgb_params or {}).items()),
        }
        if len(plain["xgb_params"]) < len(self.xgb_params or {}):
            raise OptionError("xgb_params sets one parameter twice, under both of its names.")
        for name, value in plain.items():
            object.__setattr__(self, name, value)

    def check_xgb_params_work(self) -> None:
        """For a new fit, refuse what would not do as XGBoost documents. A stored model may hold these."""
        params = self.xgb_params or {}
        if params.get("num_parallel_tree", 1) != 1:
            raise OptionError("xgb_params['num_parallel_tree'] cannot be set: a round's trees would all be alike.")
        if params.get("scale_pos_weight", 1) != 1 and not RECIPES[self.recipe].takes_case_weight:
            raise OptionError(
                "xgb_params['scale_pos_weight'] works only with recipe=\"original\". This recipe keeps the risk "
                "calibrated, and would discard every tree that was grown with it."
            )


def _check_amount(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise OptionError(f"{name} must be a number that is not negative, got {value!r}.")
    return float(value)


def _check_xgb_param(given: str, value: object) -> tuple[str, object]:
    name, label = _ALIASES.get(given, given), f"xgb_params[{given!r}]"
    if name in _SHARES:
        return name, check_proportion(label, value, one=True)
    if name in _AMOUNTS:
        if (amount := _check_amount(label, value)) and not 1 / LARGEST < amount < LARGEST:
            raise OptionError(f"{label} must be 0 or lie between {1 / LARGEST:g} and {LARGEST:g}, got {value!r}.")
        return name, amount
    if name in _LEAST_COUNTS:
        return name, check_integer(label, value, _LEAST_COUNTS[name], 65_536)
    if name in _WORDS:
        check_choice(label, value, _WORDS[name])
        return name, value
    if name in _SET_ELSEWHERE:
        raise OptionError(f"{label} cannot be set: {_SET_ELSEWHERE[name]}.")
    known = [*_SHARES, *_AMOUNTS, *_LEAST_COUNTS, *_WORDS, *_ALIASES]
    raise OptionError(f"Unknown parameter {given!r} in xgb_params. {suggestion(given, known)}")
