"""The definitions and their first derivatives for many instances at once, in long double.

It is quick enough for a search, and `test_search` holds it against mpmath.
"""

import math
from typing import NamedTuple

import numpy as np

inf, Long = np.inf, np.longdouble


def total(x):
    return x.sum(-1, keepdims=True)


class Sum(NamedTuple):
    """A value, and the size of the terms that may cancel in it."""

    value: np.ndarray
    size: np.ndarray

    @classmethod
    def of(cls, *terms):
        return cls(sum(terms), sum(map(abs, terms)))

    def times(self, x):
        return Sum(self.value * x, self.size * abs(x))

    def plus(self, other):
        return Sum(self.value + other.value, self.size + other.size)

    def summed(self):
        return Sum(total(self.value), total(self.size))


class Slopes(NamedTuple):
    """Derivatives in the costs, the logarithms of the weights, and λ or τ."""

    costs: Sum
    log_weights: Sum
    parameter: Sum


class Rows:
    """Instances to minimise, with 0 for the weight of an absent candidate, and one λ each."""

    def __init__(self, costs, weights, inv_temp, info, normalize=True):
        self.given, self.info, self.normalize = (costs, weights), info, normalize
        self.inv_temp = inv_temp = inv_temp.astype(Long)
        self.present = weights > 0
        costs = np.where(self.present, costs.astype(Long), inf)
        self.best = costs.min(-1, keepdims=True)
        self.is_empty = self.best == inf
        self.finite = costs - self.best <= info.max
        self.excess = np.where(self.finite, costs - self.best, 0)
        weights = weights.astype(Long)
        self.prior = np.nan_to_num(weights / total(weights))
        self.lost = total(self.prior * ~self.finite)
        self.is_tied = self.finite & (self.excess == 0)
        self.share = np.nan_to_num(self.prior * self.is_tied / total(self.prior * self.is_tied))

        self.exponent = np.where(
            self.is_tied, 0, np.where(self.finite, -inv_temp * self.excess, -inf)
        )
        self.terms = np.exp(self.exponent)
        partition = total(self.prior * self.terms)
        near_one = np.log1p(total(self.prior * np.expm1(self.exponent)))
        self.log_partition = np.where(partition > 0.5, near_one, np.log(partition))
        self.p = np.where(self.is_empty, 0, self.prior * self.terms / partition)
        self.log_density = np.where(self.finite, self.exponent - self.log_partition, -inf)
        # A term may underflow before it is divided by the sum.
        self.p_size = self.finite * (self.p + info.tiny / info.eps / partition)
        self.regret = total(self.p * self.excess)

    def at(self, inv_temp):
        return Rows(*self.given, inv_temp, self.info, self.normalize)

    def finite_only(self, inv_temp):
        return Rows(self.given[0], self.given[1] * self.finite, inv_temp, self.info)

    def error(self):
        if self.normalize:
            log_sum = -self.log_partition
            limit = np.where(self.lost > 0, inf, total(self.prior * self.excess))
        else:
            log_sum = np.log1p(total(self.terms * ~self.is_tied) + (total(self.is_tied) - 1))
            limit = np.where(total(self.finite) > 1, inf, 0)
        error = np.where(self.inv_temp == 0, limit, log_sum / self.inv_temp)
        return np.where(self.is_empty, 0, error)

    def divergence(self):
        u = np.clip(self.log_density, -1e4, None)
        series = sum((k + 1) / Long(math.factorial(k + 2)) * u**k for k in range(5))
        terms = np.where(abs(u) < 1e-3, u * u * series, u * np.exp(u) - np.expm1(u))
        return total(np.where(self.present, self.prior * terms, 0))

    def measure(self, criterion):
        if criterion in ("error", "regret"):
            return self.error() if criterion == "error" else self.regret
        if criterion == "kl":
            return self.divergence()
        if criterion == "entropy":
            log_sum = np.log1p(total(self.terms * ~self.is_tied) + (total(self.is_tied) - 1))
            return log_sum + np.where(self.regret > 0, self.inv_temp * self.regret, 0)
        return 1 / total(np.where(self.finite, self.p**2 / self.prior, 0))

    def variance(self):
        return total(self.p * (self.excess - self.regret) ** 2)

    def less_share(self, x):
        """x − share, for an x that sums to 1."""
        alone = self.is_tied & (total(self.is_tied) == 1)
        rest, plain = Sum(*(total(part * ~alone) for part in x)), x.plus(Sum.of(-self.share))
        return Sum(*(np.where(alone, a, b) for a, b in zip(rest.times(-1), plain, strict=True)))

    def slopes(self, criterion):
        rate, p = self.inv_temp, Sum(self.p, self.p_size)
        centred = Sum.of(self.excess, -self.regret)
        moment = Sum(p.value * centred.value, p.size * centred.size)
        variance = Sum(self.variance(), total(moment.size * centred.size))
        if criterion == "regret":
            return Slopes(self.less_share(p).plus(moment.times(-rate)), moment, variance.times(-1))
        if criterion == "kl":
            by_weight = moment.times(-rate).plus(p.times(-1)).plus(Sum.of(self.prior))
            return Slopes(moment.times(rate**2), by_weight, variance.times(rate))
        if criterion == "entropy":  # Under a uniform prior it is log N − KL.
            return Slopes(*(x.times(-1) for x in self.slopes("kl")))
        if criterion == "ess":
            twice, size = self.at(2 * rate), self.measure("ess")
            by_cost = Sum.of(self.p, -twice.p).plus(Sum(0, self.p_size)).times(-2 * rate)
            by_weight = Sum.of(2 * self.p, -twice.p, -self.prior)
            by_rate = Sum.of(2 * twice.regret, -2 * self.regret)
            return Slopes(*(x.times(size) for x in (by_cost, by_weight, by_rate)))
        if not self.normalize:
            by_rate = Sum(-(self.error() + self.regret), self.error() + total(moment.size))
            return Slopes(self.less_share(p).times(-1), Sum.of(0 * self.p), by_rate.times(1 / rate))
        by_rate = np.where(rate == 0, -self.variance() / 2, -self.divergence() / rate**2)
        by_weight = np.where(rate == 0, centred.value, -np.expm1(self.log_density) / rate)
        by_weight = Sum(by_weight * self.prior, abs(by_weight * self.prior) + moment.size)
        return Slopes(self.less_share(p), by_weight, Sum.of(by_rate))

    def centred(self, x):
        """x − Σ p·x, measured from the likeliest candidate so that 1 − p is never formed."""
        is_top = np.arange(self.p.shape[-1]) == self.p.argmax(-1)[..., None]
        others, top = self.finite & ~is_top, total(np.where(is_top, x, 0))
        x, size = np.where(others, x - top, 0), np.where(others, abs(x) + abs(top), 0)
        size += total(self.p_size * size) + self.info.eps * abs(top)
        return Sum(x - total(self.p * x), size)
