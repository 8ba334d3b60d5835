"""The paper's definitions in mpmath, written as naively as 120 digits allow."""

from collections import Counter

import mpmath as mp
import numpy as np

mp.mp.dps = 120


def exact(x):
    return x if isinstance(x, mp.mpf) else mp.mpf(float(x))


class Instance:
    def __init__(self, costs, weights=None, normalize=True):
        weights = np.ones(len(costs)) if weights is None else weights
        # Python's floats hash much faster than NumPy's.
        self.pairs = list(zip(*(np.asarray(x).tolist() for x in (costs, weights)), strict=True))
        counts = Counter(self.pairs)  # Equal candidates are summed once.
        self.normalize = normalize
        self.total = mp.fsum(n * exact(w) for (_, w), n in counts.items()) if normalize else 1
        self.groups = [
            (exact(c), n * exact(w) / self.total) for (c, w), n in counts.items() if w != 0
        ]
        self.min = min(c for c, _ in self.groups)

    def factor(self, cost, inv_temp):
        if cost == self.min:
            return mp.mpf(1)
        return mp.mpf(0) if cost == mp.inf else mp.exp(-exact(inv_temp) * (cost - self.min))

    def partition(self, inv_temp):
        return mp.fsum(w * self.factor(c, inv_temp) for c, w in self.groups)

    def error(self, inv_temp):
        if inv_temp == np.inf:
            return mp.mpf(0)
        if inv_temp == 0 and self.normalize:
            return mp.fsum(w * (c - self.min) for c, w in self.groups)
        if inv_temp == 0:
            return mp.inf if self.partition(0) > 1 else mp.mpf(0)
        if all(c == self.min for c, _ in self.groups) and self.normalize:
            return mp.mpf(0)
        return abs(mp.log(self.partition(inv_temp))) / exact(inv_temp)

    def value(self, inv_temp):
        return self.min + self.error(inv_temp) * (1 if self.normalize else -1)

    def gibbs(self, inv_temp):
        scale = self.partition(inv_temp) * self.total
        weights = {
            (c, w): w and exact(w) * self.factor(exact(c), inv_temp) / scale
            for c, w in set(self.pairs)
        }
        return [weights[pair] for pair in self.pairs]

    def slope(self, inv_temp):
        """∂D/∂λ, by a forward difference."""
        step = mp.mpf(10) ** -30 * (exact(inv_temp) or 1)
        return (self.value(exact(inv_temp) + step) - self.value(inv_temp)) / step

    def threshold(self, tol):
        if self.error(0) <= exact(tol):
            return mp.mpf(0)
        low, high = mp.mpf(0), 100 / exact(tol)
        for _ in range(240):
            middle = (low + high) / 2
            low, high = (low, middle) if self.error(middle) <= exact(tol) else (middle, high)
        return high


def floats(x):
    return np.array(x, dtype=object).astype(np.float64)


def thresholds(costs, tol):
    """Many uniform thresholds at once, by bisection in float64."""
    excess = costs.astype(np.float64) - costs.min(-1, keepdims=True)
    low, high = np.zeros(len(costs)), np.full(len(costs), np.log(costs.shape[-1]) / tol)
    for _ in range(60):
        middle = (low + high) / 2
        meets = errors(excess, middle[:, None]) <= tol
        low, high = np.where(meets, low, middle), np.where(meets, middle, high)
    return np.where(excess.mean(-1) <= tol, 0, high)


def errors(costs, inv_temp):
    """Many uniform errors at once, in float64."""
    excess = costs.astype(np.float64) - costs.min(-1, keepdims=True)
    inv_temp = np.asarray(inv_temp, np.float64)
    return (-np.log1p(np.expm1(-inv_temp * excess).mean(-1, keepdims=True)) / inv_temp)[..., 0]


def measure(criterion, instance, inv_temp):
    """The criterion in mpmath. An infinite cost keeps its prior mass, and is never chosen."""
    partition = instance.partition(inv_temp)
    triples = [
        (c - instance.min, w, w * instance.factor(c, inv_temp) / partition)
        for c, w in instance.groups
        if c < mp.inf
    ]
    if criterion == "regret":
        return mp.fsum(p * excess for excess, _, p in triples)
    if criterion == "ess":
        return 1 / mp.fsum(p * p / w for _, w, p in triples)
    divergence = mp.fsum(p * mp.log(p / w) for _, w, p in triples if p)
    return divergence if criterion == "kl" else mp.log(instance.total) - divergence


def assert_safe(instance, root, tol, dtype):
    error = instance.error(root) / exact(tol)
    assert error - 1 <= 1e-100
    assert root == 0 or error >= 1 - (1e-4 if dtype is np.float32 else 1e-12)
