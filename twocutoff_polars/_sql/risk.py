"""A model's risk as SQL, with XGBoost's trees as CASE expressions.

`RiskSql` is the twin of `Predictor.scores`, which gives each row to its group's scorer, and `_ScorerSql` that of
`Scorer.score`. The numbers that scale its terms are those of `Design`. tests/test_sql.py holds the twins together.
"""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from twocutoff_polars._errors import OptionError
from twocutoff_polars._frame.confounders import places_of
from twocutoff_polars._model.file import Stored
from twocutoff_polars._risk.boosting import Forest
from twocutoff_polars._risk.scorer import Scorer
from twocutoff_polars._runtime.arrays import Floats
from twocutoff_polars._sql import inputs
from twocutoff_polars._sql.dialects import Dialect
from twocutoff_polars._sql.syntax import NULL, Sql, Step, case, total
from twocutoff_polars._sql.triage import Triage
from twocutoff_polars._stats.base_margin import ConstantMargin, LogisticMargin
from twocutoff_polars._stats.design import MISSING, Design, Dummy, Line
from twocutoff_polars._stats.sample import LARGEST

_MOST_SHARED_TERMS = 200  # each is a column, and PostgreSQL allows 1,664
_NEGLIGIBLE = 1e-100  # a smaller value counts as 0, since PostgreSQL stops when a product underflows
_SPLITTER = 2**29 + 1  # with which Veltkamp's splitting rounds a double to the 24 bits of a float32

_WIDEST_EXPONENT = 700  # beyond it, PostgreSQL's exp() stops with an error
_UNUSED = "0"  # for a column that this model does not read

_MOST_SPLITS = 200_000  # such a query has about 20 MB of text, which a database parses each time
_LEAF = -1  # XGBoost's mark in place of a child


class RiskSql:
    """Within the query, `model` numbers the scorers: each fitted group's, and last, any for sites that are new."""

    def __init__(self, dialect: Dialect, triage: Triage, stored: Stored) -> None:
        self._dialect, self._triage, self._stored = dialect, triage, stored
        self._keys = inputs.aliases("key", stored.roles.by)
        self._raw = inputs.aliases("raw", stored.roles.confounders)
        self._confounders = inputs.aliases("x", stored.roles.confounders)
        self._groups = triage.model_groups
        self._newcomers = {place: scorer for place, scorer in stored.newcomers.items() if place in self._groups}
        self._models: list[tuple[int, Scorer]] = [*triage.scorers.items(), *self._newcomers.items()]
        self._scorers = [_ScorerSql(dialect, scorer, self._confounders) for _, scorer in self._models]

    def steps(self) -> list[Step]:
        shared = self._shared_terms()
        numeric = [raw for raw, levels in zip(self._raw, self._stored.levels, strict=True) if levels is None]
        aligned = self._columns(_ScorerSql.aligned)
        ranges = self._columns(_ScorerSql.held, _ScorerSql.winsorised)
        features = self._columns(_ScorerSql.p_disease, _ScorerSql.unitless, _ScorerSql.normal_score)
        features |= {name: term for term, name in shared.items()}
        base_margin = self._by_model(scorer.base_margin(shared) for scorer in self._scorers)
        risk = case([(self._can_be_scored(), self._by_model(scorer.risk() for scorer in self._scorers))])
        return [
            Step("tc_inputs", "The columns that the model reads", self._inputs()),
            inputs.measurements(self._dialect, ["measured", *numeric]),
            Step("tc_models", "Each row's model, and its marker, turned to rise", self._model_and_marker()),
            Step("tc_prepared", "The inputs as the model takes them", aligned | self._prepared_confounders()),
            Step("tc_ranges", "The marker within the model's ranges", ranges),
            Step("tc_features", "The mixture's posterior, and terms for the regression and the trees", features),
            Step("tc_base", "The log odds before the trees", {"base_margin": base_margin}),
            Step("tc_trees", "The log odds after the trees", {"margin": self._margin()}),
            Step("tc_risk", "The risk", {"adjusted_risk": risk}),
        ]

    def _columns(self, *methods: Callable[[_ScorerSql], Sql]) -> dict[str, Sql]:
        return {method.__name__: self._by_model(map(method, self._scorers)) for method in methods}

    def _by_model(self, choices: Iterable[Sql]) -> Sql:
        """There is a choice for each model. Those that are alike are written once."""
        numbers = defaultdict(list)
        for number, choice in enumerate(choices):
            numbers[choice].append(str(number))
        if len(numbers) == 1:
            return next(iter(numbers))
        return case((self._dialect.is_among("model", own), choice) for choice, own in numbers.items())

    def _shared_terms(self) -> dict[Sql, str]:
        """A name for each term that several models have, as sites that borrow do."""
        uses = Counter(term for scorer in self._scorers for term in scorer.confounder_terms)
        shared = (term for term, count in uses.most_common(_MOST_SHARED_TERMS) if count > 1)
        return {term: f"term_{number}" for number, term in enumerate(shared, 1)}

    def _inputs(self) -> dict[str, Sql]:
        dialect, roles = self._dialect, self._stored.roles
        columns = {"any_measured": inputs.read_marker(dialect, self._triage)}
        for alias, name, key in zip(self._keys, roles.by, self._stored.keys[1:], strict=True):
            columns[alias] = inputs.read_key(dialect, name, key)
        for alias, name, levels in zip(self._raw, roles.confounders, self._stored.levels, strict=True):
            columns[alias if levels else f"any_{alias}"] = inputs.read_covariate(dialect, name, levels)
        return columns

    def _model_and_marker(self) -> dict[str, Sql]:
        dialect, model = self._dialect, "0"
        if self._keys:
            numbers = {place: str(number) for number, place in enumerate(self._triage.scorers)}
            keys = [key.gather(self._groups) for key in self._stored.keys[1:]]
            groups = zip(inputs.in_each_group(dialect, self._keys, keys), self._groups, strict=True)
            unseen = str(len(numbers)) if self._newcomers else NULL
            model = case(((condition, numbers.get(place, NULL)) for condition, place in groups), unseen)
        marker = "measured" if self._triage.model_sign > 0 else "-measured"
        return {"model": model, "marker": case([self._negligible("measured")], marker)}

    def _prepared_confounders(self) -> dict[str, Sql]:
        columns = {}
        for index, (raw, levels) in enumerate(zip(self._raw, self._stored.levels, strict=True)):
            if levels is None:
                prepared = self._single_precision(raw)
            else:
                labels = {place: label for label, place in places_of(levels).items()}
                prepared = self._by_model([self._code(raw, labels, own.levels[index]) for _, own in self._models])
            columns[self._confounders[index]] = prepared
        return columns

    def _negligible(self, value: Sql) -> tuple[Sql, Sql]:
        return f"abs({value}) < {self._dialect.number(_NEGLIGIBLE)}", self._dialect.number(0)

    def _single_precision(self, value: Sql) -> Sql:
        """By arithmetic, since SQLite has no such type."""
        spread = f"{value} * {_SPLITTER}"
        return case([self._negligible(value)], f"{spread} - ({spread} - {value})")

    def _code(self, value: Sql, labels: Mapping[int, str], in_group: Floats | None) -> Sql:
        """A category that the group lacked is missing."""
        assert in_group is not None
        own = ((code, labels[place]) for code, place in enumerate(in_group.tolist()) if place in labels)
        branches = [(inputs.has_label(self._dialect, value, label), str(code)) for code, label in own]
        return case(branches) if branches else "CAST(NULL AS INTEGER)"

    def _margin(self) -> Sql:
        dumps = [self._stored.trees[place] for place, _ in self._models]
        users = dict(zip(dumps, self._scorers, strict=True))  # sites that borrow share their trees
        forests = {dump: _read_trees(dump) for dump in users}
        _check_limits(self._dialect, [tree for trees in forests.values() for tree in trees])
        margins = dict.fromkeys(users, "base_margin")
        for dump, user in users.items():
            if trees := [tree.margin(self._dialect, user.features) for tree in forests[dump]]:
                margins[dump] += f" + {total(trees)} / {user.scorer.base_margin.models}"
        return self._by_model([margins[dump] for dump in dumps])

    def _can_be_scored(self) -> Sql:
        """A category that the model never saw is not a gap."""
        needed = ["measured", "model", *(self._raw if self._stored.options.complete_cases else ())]
        return " AND ".join(f"{name} IS NOT NULL" for name in needed)


@dataclass(frozen=True)
class _ScorerSql:
    """Each method gives a column, from `marker`, the confounders, and those that earlier methods are named for."""

    dialect: Dialect
    scorer: Scorer
    confounders: Sequence[Sql]  # categories as the group's own codes

    def aligned(self) -> Sql:
        alignment, number = self.scorer.alignment, self.dialect.number
        if alignment is None:
            return "marker"
        scaled = f"asinh(marker / {number(alignment.scale.knee)})"
        return f"{self.dialect.minus(scaled, float(alignment.centre))} / {number(float(alignment.unit))}"

    def held(self) -> Sql:
        """The marker within the range over which the posterior changes."""
        return self.dialect.clipped("aligned", *self.scorer.mixture.held_range)

    def winsorised(self) -> Sql:
        """The marker within the range over which the base margin changes."""
        design = self._design
        return self.dialect.clipped("aligned", design.knots[0], design.knots[-1]) if design else _UNUSED

    def p_disease(self) -> Sql:
        mixture = self.scorer.mixture
        *others, disease = map(self._log_density, mixture.weights, mixture.means, mixture.sds, strict=True)
        odds_against = [self._exp(f"\n  {other}\n  - {disease}") for other in others]
        return f"1 / {total(['1', *odds_against])}"

    def unitless(self) -> Sql:
        """What the trees see of the marker."""
        if self._design is None:
            return _UNUSED
        low, high = self._design.knots[[0, -1]].tolist()
        share = f"{self.dialect.minus('aligned', low)} / {self.dialect.number(high - low)}"
        return self.dialect.clipped(share, -LARGEST, LARGEST)

    def normal_score(self) -> Sql:
        if self._design is None:
            return _UNUSED
        knots, scores, number = self._design.knots, self._design.scores, self.dialect.number
        *pieces, last = (
            f"{number(score)} + {number(slope)} * {self.dialect.minus('winsorised', knot)}"
            for knot, score, slope in zip(knots, scores, np.diff(scores) / np.diff(knots), strict=False)
        )
        return case(zip((f"winsorised < {number(knot)}" for knot in knots[1:-1]), pieces, strict=True), last)

    def base_margin(self, shared: Mapping[Sql, str]) -> Sql:
        """`shared` names the terms that are columns already."""
        start, number = self.scorer.base_margin, self.dialect.number
        if isinstance(start, ConstantMargin):
            return number(start.margin)
        assert isinstance(start, LogisticMargin)
        intercept, *weights = start.coefficients.mean(axis=0).tolist()
        terms = [*self._marker_terms(start.design), *(shared.get(term, term) for term in self.confounder_terms)]
        weighted = (
            f"{number(weight)} * {term}" for weight, term in zip(weights, terms, strict=True) if weight and term
        )
        return total([number(intercept), *weighted])

    def risk(self) -> Sql:
        link, number = self.scorer.link, self.dialect.number
        against = "-margin" if link.is_plain else f"({number(-link.intercept)} - {number(link.slope)} * margin)"
        curve = f"1 / (1 + {self._exp(against)})"
        if self.scorer.spread:
            shares = (
                f"{number(weight)} / (1 + {self._exp(self.dialect.minus(against, link.slope * shift))})"
                for shift, weight in self.scorer.site_shifts
            )
            curve = total(list(shares))
        return curve if link.is_plain else f"{number(link.floor)} + {number(link.ceiling - link.floor)} * {curve}"

    @property
    def features(self) -> list[Sql]:
        """The columns that the trees see, in their order."""
        return ["p_disease", *(["unitless"] if self._design else []), *self.confounders]

    @property
    def confounder_terms(self) -> list[Sql]:
        """In the order of `Design.terms`."""
        if (design := self._design) is None:
            return []
        terms, minus = [*map(self._line, design.lines), *map(self._dummy, design.dummies)], self.dialect.minus
        for product in design.products:
            first, second = terms[product.first], terms[product.second]
            terms.append(f"{minus(first, product.first_centre)} * {minus(second, product.second_centre)}")
        return terms

    @property
    def _design(self) -> Design | None:
        return self.scorer.base_margin.design if isinstance(self.scorer.base_margin, LogisticMargin) else None

    def _exp(self, exponent: Sql) -> Sql:
        return f"exp({self.dialect.clipped(exponent, -_WIDEST_EXPONENT, _WIDEST_EXPONENT)})"

    def _log_density(self, weight: float, mean: float, sd: float) -> Sql:
        deviation = f"{self.dialect.minus('held', mean)} / {self.dialect.number(sd)}"
        return f"({self.dialect.number(np.log(weight / sd))} - power({deviation}, 2) / 2)"

    def _marker_terms(self, design: Design) -> list[Sql | None]:
        """A marker that is not of one sign has no logarithm."""
        low, middle, high = design.knots[[0, len(design.knots) // 2, -1]].tolist()
        number = self.dialect.number
        raw = f"{self.dialect.minus('winsorised', middle)} * {number(5 / (high - low))}"
        log = f"ln(winsorised / {number(middle)}) * {number(5 / math.log(high / low))}" if low * high > 0 else None
        return [raw, log, "normal_score"]

    def _line(self, line: Line) -> Sql:
        dialect = self.dialect
        value = f"coalesce({self.confounders[line.confounder]}, {dialect.number(line.centre)})"
        centred = dialect.minus(dialect.clipped(value, line.low, line.high), line.centre)
        return f"{centred} * {dialect.number(4 / (line.high - line.low))}"

    def _dummy(self, dummy: Dummy) -> Sql:
        test = "IS NULL" if dummy.code == MISSING else f"= {dummy.code}"
        return case([(f"{self.confounders[dummy.confounder]} {test}", "2")], "0")


class _Tree:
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


def _read_trees(dumps: Sequence[bytes]) -> list[_Tree]:
    models = (json.loads(booster.save_raw("json")) for booster, _ in Forest.load(dumps, 0, 1).boosters)
    return [_Tree(tree) for model in models for tree in model["learner"]["gradient_booster"]["model"]["trees"]]


def _check_limits(dialect: Dialect, trees: Sequence[_Tree]) -> None:
    if (depth := max((tree.depth() for tree in trees), default=0)) > dialect.deepest_tree:
        raise OptionError(
            f"The model has a tree of depth {depth}, and the limit for {dialect.title} is {dialect.deepest_tree}. "
            "Fit it with a lower max_depth in xgb_params."
        )
    if (splits := sum(tree.splits for tree in trees)) > _MOST_SPLITS:
        raise OptionError(
            f"The model's trees have {splits:,} splits, and the limit for a query is {_MOST_SPLITS:,}. "
            "Fit it with borrow=True, so that the sites share their trees, or with a higher eta in xgb_params."
        )


def _first_double_at(split: float) -> float:
    """XGBoost rounds a value to float32, and then compares. This is the least double that rounds to the split point."""
    point = np.float32(split)
    halfway = (float(np.nextafter(point, np.float32(-np.inf))) + float(point)) / 2
    return halfway if np.float32(halfway) == point else float(np.nextafter(halfway, np.inf))
