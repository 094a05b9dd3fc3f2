"""The cutoff rules. A new rule is a subclass of `Rule` in a file of its own, and an entry here."""

from twocutoff_polars._rules.base import Rule
from twocutoff_polars._rules.empirical import Empirical
from twocutoff_polars._rules.fixed import Fixed
from twocutoff_polars._rules.percentile import Percentile
from twocutoff_polars._rules.reflex import Reflex
from twocutoff_polars._rules.sensspec import SensSpec
from twocutoff_polars._rules.single import Single

RULES: dict[str, type[Rule]] = {rule.name: rule for rule in (Percentile, SensSpec, Empirical, Fixed, Single, Reflex)}
