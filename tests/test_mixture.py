import array_api_strict
import numpy as np
import pytest
from scipy.stats import norm
from sklearn.mixture import GaussianMixture

from twocutoff_polars._risk.mixture import Problem, fit_mixtures, pose
from twocutoff_polars._runtime.arrays import expit
from twocutoff_polars._runtime.device import Processor


def problem(seed, n=600, k=2, skewed=True):
    rng = np.random.default_rng(seed)
    y = rng.random(n) < 0.35
    x = np.exp(rng.normal(1.3 * y, 0.5)) if skewed else rng.normal(2.5 * y, 1 + 0.4 * y)
    return pose(np.sort(x), np.sort(x[y]), np.sort(x[~y]), k)


def fit(posed, maxit=1000, processor=None):
    return fit_mixtures([posed], maxit, 1e-8, processor or Processor())[0]


def densities(mixture, x):
    return mixture.weights * norm.pdf(x[:, None], mixture.means, mixture.sds)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "n", "k", "skewed"),
    [(0, 600, 2, True), (1, 300, 2, False), (2, 900, 3, True), (3, 20_000, 2, False), (4, 8192, 2, True)],
)
def test_it_reaches_the_optimum_of_plain_em(seed, n, k, skewed):
    posed = problem(seed, n, k, skewed)
    weights, means, sds = posed.start
    start = {"weights_init": weights, "means_init": means[:, None], "precisions_init": sds**-2}
    plain = GaussianMixture(k, covariance_type="spherical", tol=1e-12, reg_covar=0, max_iter=20_000, **start)
    plain.fit(posed.values[:, None])
    mixture = fit(posed)
    assert mixture.loglik == pytest.approx(plain.score(posed.values[:, None]) * n, abs=1e-4)
    assert mixture.loglik == pytest.approx(np.log(densities(mixture, posed.values).sum(axis=1)).sum(), abs=1e-7)
    assert mixture.reliable
    assert mixture.iterations < plain.n_iter_


@pytest.mark.parametrize("seed", range(4))
def test_the_likelihood_never_falls(seed):
    posed = problem(seed, skewed=seed % 2)
    assert (np.diff([fit(posed, maxit).loglik for maxit in range(1, 15)]) > -1e-9).all()


def test_running_out_of_iterations_is_unreliable():
    assert not fit(problem(0), maxit=1).reliable


@pytest.mark.parametrize("n", [500, 10_000, 8192])
def test_a_second_array_back_end_agrees(n):
    posed = problem(5, n)
    strict = Problem(array_api_strict.asarray(posed.values), posed.start, posed.sd_floor)
    ours, theirs = fit(posed), fit(strict, processor=Processor(array_api_strict))
    np.testing.assert_allclose([theirs.weights, theirs.means, theirs.sds], [ours.weights, ours.means, ours.sds])


def test_a_batch_gives_each_group_its_own_result_bit_for_bit():
    problems = [problem(seed, n) for seed, n in enumerate([100, 110, 120, 700, 720, 5000])]
    for posed, together in zip(problems, fit_mixtures(problems, 1000, 1e-8, Processor(threads=2)), strict=True):
        alone = fit(posed)
        assert (together.loglik, *together.means) == (alone.loglik, *alone.means)


def test_a_spike_sits_on_the_floor():
    rng = np.random.default_rng(0)
    cases, controls = np.sort(rng.lognormal(1, 0.5, 200)), np.sort(np.maximum(rng.lognormal(-1, 0.5, 400), 0.5))
    values = np.sort(np.r_[cases, controls])
    mixture = fit(pose(values, cases, controls, 2))
    assert mixture.sds[0] == pytest.approx(0.01 * np.ptp(np.quantile(values, [0.25, 0.75])))
    assert not mixture.reliable


@pytest.mark.parametrize(("seed", "k"), [(0, 2), (1, 2), (2, 3), (3, 4)])
def test_the_posterior_is_bayes_rule_held_flat_where_it_would_turn(seed, k):
    mixture = fit(problem(seed, k=k)).flattened()
    x = np.linspace(-5, 15, 4001)
    held, joint = expit(mixture.held_log_odds(x)), densities(mixture, x)
    inside = (x >= mixture.low) & (x <= mixture.high)
    np.testing.assert_allclose(held[inside], (joint[:, -1] / joint.sum(axis=1))[inside], atol=1e-12)
    assert (np.diff(held) >= 0).all()
    assert mixture.log_odds(np.array([mixture.low - 0.05]))[0] > mixture.log_odds(np.array([mixture.low]))[0]
