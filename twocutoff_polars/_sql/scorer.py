"""One group's model as SQL: the twin of `Scorer.score`. tests/test_sql.py holds the two together."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from twocutoff_polars._risk.linear.design import Design
from twocutoff_polars._risk.linear.terms import MISSING, Dummy, Line
from twocutoff_polars._risk.scorer import Scorer
from twocutoff_polars._risk.start import ConstantStart, LogisticStart
from twocutoff_polars._sql.dialects import Dialect
from twocutoff_polars._sql.syntax import Sql, case, total
from twocutoff_polars._stats.sample import LARGEST

_WIDEST_EXPONENT = 700  # beyond it, PostgreSQL's exp() stops with an error
_UNUSED = "0"  # for a column that this model does not read


@dataclass(frozen=True)
class ScorerSql:
    """Each method gives a column, from `marker`, the confounders, and those that earlier methods are named for."""

    dialect: Dialect
    scorer: Scorer
    confounders: Sequence[Sql]  # categories as the group's own codes

    def aligned(self) -> Sql:
        alignment, number = self.scorer.alignment, self.dialect.number
        if alignment is None:
            return "marker"
        scaled = f"asinh(marker / {number(alignment.scale.knee)})"
        return f"{self.dialect.minus(scaled, alignment.centre)} / {number(alignment.unit)}"

    def held(self) -> Sql:
        """The marker within the range over which the posterior changes."""
        mixture = self.scorer.mixture
        reach = 1e6 * float(mixture.sds.max())
        low, high = max(mixture.low, mixture.means[0] - reach), min(mixture.high, mixture.means[-1] + reach)
        return self.dialect.clipped("aligned", low, high)

    def winsorised(self) -> Sql:
        design = self._design
        return self.dialect.clipped("aligned", design.knots[0], design.knots[-1]) if design else _UNUSED

    def p_disease(self) -> Sql:
        mixture = self.scorer.mixture
        *others, disease = map(self._log_density, mixture.weights, mixture.means, mixture.sds)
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

    def start_margin(self, shared: Mapping[Sql, str]) -> Sql:
        """`shared` names the terms that are columns already."""
        start, number = self.scorer.start, self.dialect.number
        if isinstance(start, ConstantStart):
            return number(start.margin)
        assert isinstance(start, LogisticStart)
        intercept, *weights = start.coefficients.mean(axis=0).tolist()
        terms = [*self._marker_terms(start.design), *(shared.get(term, term) for term in self.confounder_terms)]
        weighted = (
            f"{number(weight)} * {term}" for weight, term in zip(weights, terms, strict=True) if weight and term
        )
        return total([number(intercept), *weighted])

    def risk(self) -> Sql:
        if not self.scorer.spread:
            return f"1 / (1 + {self._exp('-margin')})"
        shares = (
            f"{self.dialect.number(weight)} / (1 + {self._exp(self.dialect.minus('-margin', shift))})"
            for shift, weight in self.scorer.site_shifts
        )
        return total(list(shares))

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
        return self.scorer.start.design if isinstance(self.scorer.start, LogisticStart) else None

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
