"""Small training problems with a minimum in them, for `benchmarks.layer_trials`.

`TUNING` was used to choose the layer's schedule. `SET_ASIDE` was fixed before its last change, and
first run after it. Keep it so: a task that informs a change moves to `TUNING`.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, logsumexp
from sklearn.datasets import load_digits, load_sample_image

ROWS, HIDDEN = 6144, 16


class Task(NamedTuple):
    """Training lowers the mean soft minimum of `costs`, and the best candidate's cost is judged.

    Attributes:
      data: An array, or a tuple of them, with a row for each example.
      init: The parameters, from a key.
      costs: A matrix of instances by candidates, from the parameters and some rows of `data`.
      steps: The length of the run.
      rate: Adam's first learning rate.
      reference: What is taken off a likelihood, which has no natural zero; see `_true_loss`.
      weight_loss: If given, this is trained on and judged instead. It is a function of the
        parameters, the rows and the logarithms of the Gibbs weights.
      batch: The rows in a batch.
    """

    data: Any
    init: Callable
    costs: Callable
    steps: int
    rate: float
    reference: float = 0.0
    weight_loss: Callable | None = None
    batch: int = 64


def _gaps(points, centres):
    """For each coordinate, the matrix of differences between points and centres."""
    return [points[:, i, None] - centres[..., i] for i in range(points.shape[1])]


def _squared(centres, points):
    return sum(gap**2 for gap in _gaps(points, centres))


def _distance(centres, points):
    return jnp.sqrt(_squared(centres, points) + 1e-12)


def _on_data(data, heads):
    return lambda key: jnp.asarray(data, "float32")[jax.random.randint(key, heads, 0, 1000)]


def _near(centre, width, shape):
    return lambda key: centre + width * jax.random.normal(key, shape)


def _mlp(inputs, outputs, scale=0.1):
    def init(key):
        first, second, third = jax.random.split(key, 3)
        return (
            jax.random.normal(first, (inputs, HIDDEN)) / inputs**0.5,
            scale * jax.random.normal(second, (HIDDEN, outputs)) / HIDDEN**0.5,
            scale * jax.random.normal(third, (outputs,)),
        )

    return init


def _predict(params, x):
    return jnp.tanh(x @ params[0]) @ params[1] + params[2]


def _squared_errors(params, rows):
    return (_predict(params, rows[0]) - rows[1]) ** 2


def _blobs(rng, clusters, dimensions, width):
    centres = rng.normal(0, 2, (clusters, dimensions))
    return centres[rng.integers(clusters, size=ROWS)] + rng.normal(0, width, (ROWS, dimensions))


def _pixels(rng, image):
    return rng.choice(load_sample_image(image).reshape(-1, 3), ROWS).astype(float)


def _digits(rng, components):
    images = rng.permutation(load_digits().data)
    images -= images.mean(0)
    return images @ np.linalg.svd(images, full_matrices=False)[2][:components].T


def _true_loss(costs, shares, heads):
    """The true mixture's negative log-likelihood, less log(heads).

    The best head's loss exceeds it by at least the KL divergence to the heads' equal mixture.
    """
    return float(-logsumexp(-costs, -1, b=shares).mean() - np.log(heads))


def _chamfer(cloud, points):
    """Both directions, as instances of one layer. The clouds are of one size."""
    costs = _squared(cloud, points)
    return jnp.concatenate([costs, costs.T])


def colours(rng):
    pixels = _pixels(rng, "china.jpg")
    return Task(pixels, _near(128.0, 40.0, (16, 3)), _squared, 800, 8.0)


def blobs_from_afar(rng):
    return Task(4 + _blobs(rng, 16, 4, 0.3), _near(0.0, 0.1, (16, 4)), _squared, 600, 0.1)


def spare_heads(rng):
    points = _blobs(rng, 8, 3, 0.2)
    return Task(points, _on_data(points, 24), _squared, 1000, 0.05)


def digits(rng):
    return Task(_digits(rng, 6), _near(0.0, 1.0, (16, 6)), _squared, 300, 1.5)


def k_medians_in_metres(rng):
    towns, sizes = rng.uniform(0, 1e5, (20, 2)), rng.dirichlet(np.ones(20))
    homes = towns[rng.choice(20, ROWS, p=sizes)] + rng.laplace(0, 1e3, (ROWS, 2))

    def costs(depots, homes):
        return sum(map(jnp.abs, _gaps(homes, depots)))

    return Task(homes, _near(0.0, 1e4, (12, 2)), costs, 2000, 2e3)


def four_branches(rng):
    x = rng.uniform(-1, 1, (ROWS, 2))
    y = np.sin(2 * x[:, :1]) + rng.choice([-2, 0, 1, 3], (ROWS, 1)) * (1 + x[:, 1:] / 2)
    return Task((x, y + rng.normal(0, 0.1, y.shape)), _mlp(2, 4), _squared_errors, 1200, 0.03)


def rare_modes(rng):
    x = rng.uniform(-1, 1, (ROWS, 2))
    mode = rng.choice([0, 2, -3, 6], (ROWS, 1), p=[0.8, 0.14, 0.05, 0.01])
    y = x[:, :1] ** 2 + mode * (1 + x[:, 1:] / 4) + rng.normal(0, 0.1, (ROWS, 1))
    return Task((x, y), _mlp(2, 6), _squared_errors, 5000, 0.01)


def chamfer_spiral(rng):
    turn = rng.uniform(1, 10, (ROWS, 1))
    points = np.hstack([np.cos(turn), np.sin(turn)]) * turn / 10
    return Task(points, _near(2.0, 0.1, (32, 2)), _chamfer, 500, 0.05, batch=32)


def gaussian_mixture(rng):
    def costs(params, points):
        centres, log_widths = params
        scaled = _squared(centres, points) * jnp.exp(-2 * log_widths) / 2
        return scaled + 2 * log_widths + np.log(2 * np.pi)

    centres, widths = rng.normal(0, 4, (8, 2)), rng.uniform(0.2, 0.7, 8)
    shares = rng.dirichlet(np.full(8, 4.0))
    which = rng.choice(8, ROWS, p=shares)
    points = centres[which] + widths[which, None] * rng.normal(size=(ROWS, 2))
    reference = _true_loss(costs((centres, np.log(widths)), points), shares, 8)

    def init(key):
        return jax.random.normal(key, (8, 2)), jnp.zeros(8)

    return Task(points, init, costs, 1500, 0.05, reference)


def barred_facilities(rng):
    """Each customer may use only the half of the facilities that are of its own firm."""

    def costs(sites, rows):
        return jnp.where(rows[1] == jnp.arange(16) % 2, _distance(sites, rows[0]), 31_415.0)

    data = _blobs(rng, 10, 2, 0.15), rng.integers(2, size=(ROWS, 1))
    return Task(data, _near(3.0, 0.5, (16, 2)), costs, 3000, 0.05)


def contrastive(rng, noise=0.7):
    """Each row's first view must pick its second view among those of the batch."""
    source = rng.normal(size=(ROWS, 4))
    views = [source @ rng.normal(size=(4, 8)) + rng.normal(0, noise, (ROWS, 8)) for _ in range(2)]

    def costs(params, rows):
        first, second = map(_predict, params, rows)
        return -first @ second.T

    def init(key):
        return tuple(map(_mlp(8, 6, 0.5), jax.random.split(key)))

    def cross_entropy(params, rows, log_weights):
        return -jnp.diagonal(log_weights).mean()

    return Task(tuple(views), init, costs, 600, 0.01, weight_loss=cross_entropy, batch=32)


def cosine_contrastive(rng):
    """Cleaner views, and costs that the model cannot rescale."""

    def costs(params, rows):
        views = map(_predict, params, rows)
        first, second = (x / jnp.linalg.norm(x, axis=-1, keepdims=True) for x in views)
        return -first @ second.T

    return contrastive(rng, 0.2)._replace(costs=costs)


def routing(rng):
    """A gate mixes eight linear experts, to fit a function with six linear pieces."""
    x = rng.normal(size=(ROWS, 3))
    piece = (x @ rng.normal(size=(3, 6))).argmax(-1)
    y = (x * rng.normal(size=(6, 3))[piece]).sum(-1) + rng.normal(0, 0.2, ROWS)

    def squared_error(params, rows, log_weights):
        return jnp.mean(((jnp.exp(log_weights) * (rows[0] @ params[1])).sum(-1) - rows[1]) ** 2)

    def costs(params, rows):
        return rows[0] @ params[0]

    return Task((x, y), _near(0.0, 0.3, (2, 3, 8)), costs, 1500, 0.03, weight_loss=squared_error)


def cosine_clusters(rng):
    def costs(centres, points):
        return 1 - points @ (centres / jnp.linalg.norm(centres, axis=-1, keepdims=True)).T

    points = _digits(rng, 10)
    points /= np.linalg.norm(points, axis=-1, keepdims=True)
    return Task(points, _near(0.0, 1.0, (12, 10)), costs, 400, 0.1)


def junction(rng):
    """Where a car is after a junction, in metres: ahead, left, right, stopped or turned back."""
    x = rng.uniform(-1, 1, (ROWS, 2))
    moves = np.array([[0, 20], [-10, 8], [10, 6], [0, 1], [-4, -6]])
    move = moves[rng.choice(5, ROWS, p=[0.6, 0.15, 0.15, 0.08, 0.02])]
    y = move * (1 + x[:, :1] / 3) + x[:, 1:] * [2, 0] + rng.normal(0, 0.3, (ROWS, 2))

    def costs(params, rows):
        return _distance(10 * _predict(params, rows[0]).reshape(-1, 6, 2), rows[1])

    return Task((x, y), _mlp(2, 12), costs, 3000, 0.01)


def chamfer_rings(rng):
    turn, ring = rng.uniform(0, 2 * np.pi, ROWS), rng.integers(3, size=ROWS)
    points = 20 * np.stack([np.cos(turn) + 3 * ring, np.sin(turn), ring % 2], -1)
    return Task(points, _near(-30.0, 2.0, (32, 3)), _chamfer, 1000, 2.0, batch=32)


def poisson_mixture(rng):
    def costs(log_rates, counts):
        constant = gammaln(counts + 1.0).sum(-1, keepdims=True)
        return jnp.exp(log_rates).sum(-1) - counts @ log_rates.T + constant

    log_rates, shares = rng.normal(2.5, 1, (10, 5)), rng.dirichlet(np.full(10, 4.0))
    counts = rng.poisson(np.exp(log_rates)[rng.choice(10, ROWS, p=shares)]).astype(float)
    reference = _true_loss(costs(log_rates, counts), shares, 10)
    return Task(counts, _near(0.0, 0.3, (10, 5)), costs, 700, 0.1, reference)


def attention(rng):
    """A query is a noisy, mixed copy of one of eight keys, and must fetch that key's value."""
    keys, values = rng.normal(size=(ROWS, 8, 4)), rng.normal(size=(ROWS, 8))
    query = keys[:, 0] @ rng.normal(size=(4, 6)) + rng.normal(0, 0.5, (ROWS, 6))

    def costs(params, rows):
        return -(rows[1] * (rows[0] @ params)[:, None]).sum(-1)

    def squared_error(params, rows, log_weights):
        return jnp.mean(((jnp.exp(log_weights) * rows[2]).sum(-1) - rows[2][:, 0]) ** 2)

    data = query, keys, values
    return Task(data, _near(0.0, 0.1, (6, 4)), costs, 300, 0.03, weight_loss=squared_error)


def codebook(rng):
    """A vector quantiser for heavy-tailed residuals, in small units."""
    residuals = 1e-2 * rng.standard_t(5, (ROWS, 2))
    return Task(residuals, _near(0.0, 3e-2, (32, 2)), _squared, 2500, 1e-3)


def unequal_blobs(rng):
    centres, shares = rng.normal(0, 3, (12, 5)), 0.75 ** np.arange(12)
    points = centres[rng.choice(12, ROWS, p=shares / shares.sum())] + rng.normal(0, 0.5, (ROWS, 5))
    return Task(points, _near(0.0, 0.5, (12, 5)), _squared, 400, 0.2)


def lines(rng):
    """Each head is a line, and its cost is the absolute residual."""
    x, slopes = np.c_[rng.uniform(-2, 2, ROWS), np.ones(ROWS)], rng.normal(0, 2, (5, 2))
    y = (x * slopes[rng.integers(5, size=ROWS)]).sum(-1, keepdims=True)

    def costs(params, rows):
        return jnp.abs(rows[0] @ params - rows[1])

    return Task((x, y + rng.laplace(0, 0.1, y.shape)), _near(0.0, 0.1, (2, 5)), costs, 800, 0.05)


def delays(rng):
    """A journey's time in minutes, which is now and then far longer."""
    x = rng.uniform(-1, 1, (ROWS, 2))
    extra = rng.choice([0, 10, 45], (ROWS, 1), p=[0.85, 0.12, 0.03])
    y = 20 + 8 * x[:, :1] + extra * (1 + x[:, 1:] / 3) + rng.normal(0, 1, (ROWS, 1))

    def costs(params, rows):
        return jnp.abs(20 * _predict(params, rows[0]) - rows[1])

    return Task((x, y), _mlp(2, 4), costs, 2000, 0.01)


def bernoulli_mixture(rng):
    def costs(logits, bits):
        return jax.nn.softplus(logits).sum(-1) - bits @ logits.T

    logits, shares = rng.normal(0, 2.5, (8, 20)), rng.dirichlet(np.full(8, 4.0))
    bits = 1.0 * (rng.logistic(size=(ROWS, 20)) < logits[rng.choice(8, ROWS, p=shares)])
    reference = _true_loss(costs(logits, bits), shares, 8)
    return Task(bits, _near(0.0, 0.1, (8, 20)), costs, 1000, 0.1, reference)


def prototypes(rng):
    """A classifier of digits: the weights over one prototype a class are its probabilities."""
    images, labels = load_digits(return_X_y=True)
    order = rng.permutation(len(images))
    data = images[order] @ rng.normal(0, 0.02, (64, 12)), np.eye(10)[labels[order]]

    def costs(centres, rows):
        return _squared(centres, rows[0])

    def cross_entropy(params, rows, log_weights):
        return -(rows[1] * log_weights).sum(-1).mean()

    return Task(data, _near(0.0, 0.1, (10, 12)), costs, 1000, 0.05, weight_loss=cross_entropy)


def subspaces(rng):
    """Each head is a line through the origin, and its cost is the squared distance from it."""

    def costs(axes, points):
        along = points @ (axes / jnp.linalg.norm(axes, axis=0))
        return (points**2).sum(-1, keepdims=True) - along**2

    points = rng.normal(size=(10, 4))[rng.integers(10, size=ROWS)] * rng.normal(size=(ROWS, 1))
    return Task(points + rng.normal(0, 0.1, (ROWS, 4)), _near(0.0, 1.0, (4, 10)), costs, 600, 0.1)


def circles(rng):
    """Each head is a circle, under a loss that forgives outliers."""

    def costs(params, points):
        return jnp.log1p(25 * (_distance(params[:, :2], points) - params[:, 2]) ** 2)

    which, turn = rng.integers(5, size=ROWS), rng.uniform(0, 2 * np.pi, ROWS)
    radii = rng.uniform(0.5, 1.5, (5, 1))[which] + rng.normal(0, 0.08, (ROWS, 1))
    points = rng.normal(0, 2, (5, 2))[which] + radii * np.c_[np.cos(turn), np.sin(turn)]
    return Task(points, _near(np.array([0.0, 0.0, 1.0]), 0.3, (6, 3)), costs, 1500, 0.05)


def shifted_signal(rng):
    """One template explains noisy copies of itself. The candidates are its cyclic shifts."""
    shifts = (np.arange(12)[:, None] + np.arange(12)) % 12
    copies = rng.normal(size=12)[shifts[rng.integers(12, size=ROWS)]]

    def costs(template, rows):
        return (rows**2).sum(-1, keepdims=True) - 2 * rows @ template[shifts] + template @ template

    return Task(copies + rng.normal(0, 0.5, copies.shape), _near(0.0, 0.1, (12,)), costs, 300, 0.05)


def unordered_sources(rng):
    """Three sources are unmixed, but labelled in any order. The candidates are the six orders."""
    sources, orders = rng.laplace(size=(ROWS, 3)), np.array(list(itertools.permutations(range(3))))
    mixed = sources @ rng.normal(size=(3, 5)) + rng.normal(0, 0.2, (ROWS, 5))

    def costs(params, rows):
        return jnp.abs((rows[0] @ params)[:, orders] - rows[1][:, None]).sum(-1)

    return Task((mixed, rng.permuted(sources, axis=1)), _near(0.0, 0.1, (5, 3)), costs, 1000, 0.02)


def bags(rng):
    """A label belongs to one item of a bag of six. The candidates are the items."""
    items = rng.uniform(-1, 1, (ROWS, 6, 2))
    label = np.sin(3 * items[:, 0, :1]) + items[:, 0, 1:] + rng.normal(0, 0.05, (ROWS, 1))

    def costs(params, rows):
        return (_predict(params, rows[0])[..., 0] - rows[1]) ** 2

    return Task((items, label), _mlp(2, 1), costs, 1000, 0.03, batch=32)


def registration(rng):
    """A scan is turned and moved onto a model, whose points are the candidates."""
    model = rng.normal(size=(24, 2)) * [60, 25]
    turn = np.array([[np.cos(0.9), np.sin(0.9)], [-np.sin(0.9), np.cos(0.9)]])
    scan = (model[rng.integers(24, size=ROWS)] + rng.normal(0, 3, (ROWS, 2))) @ turn + [40, -70]

    def costs(pose, scan):
        cos, sin = jnp.cos(pose[0]), jnp.sin(pose[0])
        return _squared(model, scan @ jnp.array([[cos, sin], [-sin, cos]]) + 100 * pose[1:])

    return Task(scan, _near(0.0, 0.7, (3,)), costs, 400, 0.03)


def anchor_boxes(rng):
    """Nine box shapes cover a detector's objects. The cost is 1 less intersection over union."""

    def costs(log_anchors, boxes):
        anchors = jnp.exp(log_anchors)
        shared = jnp.minimum(boxes[:, None], anchors).prod(-1)
        return 1 - shared / (boxes.prod(-1)[:, None] + anchors.prod(-1) - shared)

    boxes = np.exp(rng.normal(4, 0.8, (ROWS, 1)) + rng.normal(0, 0.35, (ROWS, 2)))
    return Task(boxes, _near(2.0, 0.3, (9, 2)), costs, 2000, 0.05)


def markov_chains(rng):
    """Each head is a chain on four states, and a row counts the transitions of one walk."""

    def costs(logits, counts):
        return -counts @ jax.nn.log_softmax(logits).reshape(6, 16).T

    logits, shares = rng.normal(0, 1.2, (6, 4, 4)), rng.dirichlet(np.full(6, 3.0))
    which, now = rng.choice(6, ROWS, p=shares), rng.integers(4, size=ROWS)
    counts = np.zeros((ROWS, 16))
    for _ in range(40):
        then = (logits[which, now] + rng.gumbel(size=(ROWS, 4))).argmax(-1)
        counts[np.arange(ROWS), 4 * now + then] += 1
        now = then
    reference = _true_loss(costs(logits, counts), shares, 6)
    return Task(counts, _near(0.0, 0.1, (6, 4, 4)), costs, 800, 0.1, reference)


def specialists(rng):
    """Three linear classifiers share twelve overlapping classes. The best one's answer counts."""
    labels = rng.integers(12, size=ROWS)
    x = np.c_[rng.normal(size=(12, 3))[labels] + rng.normal(0, 0.7, (ROWS, 3)), np.ones(ROWS)]

    def costs(params, rows):
        return -(jax.nn.log_softmax(rows[0] @ params) * rows[1]).sum(-1).T

    return Task((x, np.eye(12)[labels]), _near(0.0, 0.1, (3, 4, 12)), costs, 700, 0.05)


def storm_tracks(rng):
    """Forecasts of three positions in kilometres, judged by their mean distance from the truth."""
    x, hours = rng.uniform(-1, 1, (ROWS, 2)), np.arange(1, 4)
    bend = rng.choice([0, 0.5, -0.4, 1], (ROWS, 1), p=[0.5, 0.25, 0.2, 0.05])
    track = np.cumsum((80 + 20 * x[:, :1]) * np.exp(1j * (x[:, 1:] / 2 + bend * hours)), -1)
    track = np.stack([track.real, track.imag], -1) + rng.normal(0, 5, (ROWS, 3, 2))

    def costs(params, rows):
        forecasts = 100 * _predict(params, rows[0]).reshape(-1, 3, 5, 2)
        return sum(_distance(forecasts[:, i], rows[1][:, i]) for i in range(3)) / 3

    return Task((x, track), _mlp(2, 30), costs, 3000, 0.01, batch=32)


def kernel_regression(rng):
    """Learned keys and values, blended by the weights, fit a surface."""
    x = rng.uniform(0, 50, (ROWS, 2))
    y = np.sin(x[:, 0] / 8) * np.cos(x[:, 1] / 10) + rng.normal(0, 0.1, ROWS)

    def costs(params, rows):
        return _squared(25 + 10 * params[:, :2], rows[0])

    def squared_error(params, rows, log_weights):
        return jnp.mean((jnp.exp(log_weights) @ params[:, 2] - rows[1]) ** 2)

    return Task((x, y), _near(0.0, 0.5, (16, 3)), costs, 1200, 0.03, weight_loss=squared_error)


def next_token(rng):
    """A bigram model, whose two embeddings start as small as a transformer's."""
    logits, now = rng.normal(size=(24, 4)) @ rng.normal(size=(4, 24)), rng.integers(24, size=ROWS)
    then = (logits[now] + rng.gumbel(size=(ROWS, 24))).argmax(-1)

    def costs(params, rows):
        return -rows[0] @ params[0] @ params[1].T

    def cross_entropy(params, rows, log_weights):
        return -(rows[1] * log_weights).sum(-1).mean()

    data = np.eye(24)[now], np.eye(24)[then]
    return Task(data, _near(0.0, 0.02, (2, 24, 6)), costs, 800, 0.01, weight_loss=cross_entropy)


TUNING = [
    colours,
    blobs_from_afar,
    spare_heads,
    digits,
    k_medians_in_metres,
    four_branches,
    rare_modes,
    chamfer_spiral,
    gaussian_mixture,
    barred_facilities,
    contrastive,
    cosine_contrastive,
    routing,
    cosine_clusters,
    junction,
    chamfer_rings,
    poisson_mixture,
    attention,
    codebook,
    unequal_blobs,
    lines,
    delays,
    bernoulli_mixture,
    prototypes,
]
SET_ASIDE = [
    subspaces,
    circles,
    shifted_signal,
    unordered_sources,
    bags,
    registration,
    anchor_boxes,
    markov_chains,
    specialists,
    storm_tracks,
    kernel_regression,
    next_token,
]
