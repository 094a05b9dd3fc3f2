"""A model's risk as SQL: the twin of `Predictor.scores`, which gives each row to its group's scorer."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping

from twocutoff_polars._frame.confounders import places_of
from twocutoff_polars._model.stored import Stored
from twocutoff_polars._risk.scorer import Scorer
from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._sql import inputs
from twocutoff_polars._sql.dialects import Dialect
from twocutoff_polars._sql.scorer import ScorerSql
from twocutoff_polars._sql.syntax import NULL, Sql, Step, case, total
from twocutoff_polars._sql.trees import check_limits, read_trees
from twocutoff_polars._sql.triage import Triage

_MOST_SHARED_TERMS = 200  # each is a column, and PostgreSQL allows 1,664
_NEGLIGIBLE = 1e-100  # a smaller value counts as 0, since PostgreSQL stops when a product underflows
_SPLITTER = 2**29 + 1  # with which Veltkamp's splitting rounds a double to the 24 bits of a float32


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
        self._scorers = [ScorerSql(dialect, scorer, self._confounders) for _, scorer in self._models]

    def steps(self) -> list[Step]:
        shared = self._shared_terms()
        numeric = [raw for raw, levels in zip(self._raw, self._stored.levels, strict=True) if levels is None]
        aligned = self._columns(ScorerSql.aligned)
        ranges = self._columns(ScorerSql.held, ScorerSql.winsorised)
        features = self._columns(ScorerSql.p_disease, ScorerSql.unitless, ScorerSql.normal_score)
        features |= {name: term for term, name in shared.items()}
        start = self._by_model(scorer.start_margin(shared) for scorer in self._scorers)
        risk = case([(self._can_be_scored(), self._by_model(scorer.risk() for scorer in self._scorers))])
        return [
            Step("tc_inputs", "The columns that the model reads", self._inputs()),
            inputs.measurements(self._dialect, ["measured", *numeric]),
            Step("tc_models", "Each row's model, and its marker, turned to rise", self._model_and_marker()),
            Step("tc_prepared", "The inputs as the model takes them", aligned | self._prepared_confounders()),
            Step("tc_ranges", "The marker within the model's ranges", ranges),
            Step("tc_features", "The mixture's posterior, and terms for the regression and the trees", features),
            Step("tc_start", "The log odds before the trees", {"start_margin": start}),
            Step("tc_trees", "The log odds after the trees", {"margin": self._margin()}),
            Step("tc_risk", "The risk", {"adjusted_risk": risk}),
        ]

    def _columns(self, *methods: Callable[[ScorerSql], Sql]) -> dict[str, Sql]:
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

    def _code(self, value: Sql, labels: Mapping[int, str], in_group: Array) -> Sql:
        """A category that the group lacked is missing."""
        own = ((code, labels[place]) for code, place in enumerate(in_group.tolist()) if place in labels)
        branches = [(inputs.has_label(self._dialect, value, label), str(code)) for code, label in own]
        return case(branches) if branches else "CAST(NULL AS INTEGER)"

    def _margin(self) -> Sql:
        dumps = [self._stored.trees[place] for place, _ in self._models]
        users = dict(zip(dumps, self._scorers, strict=True))  # sites that borrow share their trees
        forests = {dump: read_trees(dump) for dump in users}
        check_limits(self._dialect, [tree for trees in forests.values() for tree in trees])
        margins = dict.fromkeys(users, "start_margin")
        for dump, user in users.items():
            if trees := [tree.margin(self._dialect, user.features) for tree in forests[dump]]:
                margins[dump] += f" + {total(trees)} / {user.scorer.start.models}"
        return self._by_model([margins[dump] for dump in dumps])

    def _can_be_scored(self) -> Sql:
        """A category that the model never saw is not a gap."""
        needed = ["measured", "model", *(self._raw if self._stored.options.complete_cases else ())]
        return " AND ".join(f"{name} IS NOT NULL" for name in needed)
