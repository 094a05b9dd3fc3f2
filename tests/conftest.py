import pytest

import twocutoff_polars as tc

pytest.register_assert_rewrite("support")


def pytest_configure(config):
    """Leave out the slow tests, unless the command chooses tests itself: by path, with -m or with -k."""
    if config.args_source != config.ArgsSource.ARGS and not (config.option.markexpr or config.option.keyword):
        config.option.markexpr = "not slow"


@pytest.fixture(scope="session")
def registry():
    return tc.datasets.registry(3, 500, seed=1)


@pytest.fixture(scope="session")
def adjusted(registry):
    return registry.twocutoff.adjust("ptau217", "amyloid", ["age", "sex", "egfr"], by="site")


@pytest.fixture(scope="session")
def zones(adjusted):
    return adjusted.twocutoff.cutoffs_percentile()
