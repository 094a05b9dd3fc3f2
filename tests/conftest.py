import pytest

import twocutoff_polars as tc

pytest.register_assert_rewrite("support")


@pytest.fixture(scope="session")
def registry():
    return tc.datasets.registry(3, 500, seed=1)


@pytest.fixture(scope="session")
def adjusted(registry):
    return registry.twocutoff.adjust("ptau217", "amyloid", ["age", "sex", "egfr"], by="site")


@pytest.fixture(scope="session")
def zones(adjusted):
    return adjusted.twocutoff.cutoffs_percentile()
