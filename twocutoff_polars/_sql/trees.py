"""XGBoost's trees as CASE expressions."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from twocutoff_polars._errors import OptionError
from twocutoff_polars._risk.boosting.forest import Forest
from twocutoff_polars._sql.dialects import Dialect
from twocutoff_polars._sql.syntax import Sql, case

MOST_SPLITS = 200_000  # such a query has about 20 MB of text, which a database parses each time
_LEAF = -1  # in place of a child


class Tree:
    """One tree of XGBoost's JSON format. Its nodes are numbered from 0, the root."""

    def __init__(self, stored: Mapping[str, Any]) -> None:
        self._left, self._right = stored["left_children"], stored["right_children"]
        self._feature, self._missing_goes_left = stored["split_indices"], stored["default_left"]
        self._value = stored["split_conditions"]  # a split point, or a leaf's margin
        spans = zip(stored["categories_nodes"], stored["categories_segments"], stored["categories_sizes"], strict=True)
        self._codes_going_right = {node: stored["categories"][first : first + size] for node, first, size in spans}

    @property
    def splits(self) -> int:
        return len(self._left) - int(self._left.count(_LEAF))

    def depth(self, node: int = 0) -> int:
        return 0 if self._left[node] == _LEAF else 1 + max(map(self.depth, (self._left[node], self._right[node])))

    def margin(self, dialect: Dialect, features: Sequence[Sql], node: int = 0) -> Sql:
        branches = []
        while self._left[node] != _LEAF:
            condition, taken, node = self._split(dialect, features[self._feature[node]], node)
            branches.append((condition, self.margin(dialect, features, taken)))
        return case(branches, dialect.number(self._value[node]))

    def _split(self, dialect: Dialect, feature: Sql, node: int) -> tuple[Sql, int, int]:
        """A condition, the child for which it holds, and the other child, which a null reaches."""
        if node in self._codes_going_right:
            goes_right = dialect.is_among(feature, [str(code) for code in self._codes_going_right[node]])
            goes_left = f"NOT {goes_right}"
        else:
            threshold = dialect.number(_first_double_at(self._value[node]))
            goes_left, goes_right = f"{feature} < {threshold}", f"{feature} >= {threshold}"
        if self._missing_goes_left[node]:
            return goes_right, self._right[node], self._left[node]
        return goes_left, self._left[node], self._right[node]


def read_trees(dumps: Sequence[bytes]) -> list[Tree]:
    models = (json.loads(booster.save_raw("json")) for booster, _ in Forest.load(dumps, 0, 1).boosters)
    return [Tree(tree) for model in models for tree in model["learner"]["gradient_booster"]["model"]["trees"]]


def check_limits(dialect: Dialect, trees: Sequence[Tree]) -> None:
    if (depth := max((tree.depth() for tree in trees), default=0)) > dialect.deepest_tree:
        raise OptionError(
            f"The model has a tree of depth {depth}, and the limit for {dialect.title} is {dialect.deepest_tree}. "
            "Fit it with a lower max_depth in xgb_params."
        )
    if (splits := sum(tree.splits for tree in trees)) > MOST_SPLITS:
        raise OptionError(
            f"The model's trees have {splits:,} splits, and the limit for a query is {MOST_SPLITS:,}. "
            "Fit it with borrow=True, so that the sites share their trees, or with a higher eta in xgb_params."
        )


def _first_double_at(split: float) -> float:
    """XGBoost rounds a value to float32, and then compares. This is the least double that rounds to the split point."""
    point = np.float32(split)
    halfway = (float(np.nextafter(point, np.float32(-np.inf))) + float(point)) / 2
    return halfway if np.float32(halfway) == point else float(np.nextafter(halfway, np.inf))
