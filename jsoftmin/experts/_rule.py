"""What every rule shares: the state, a round, a sequence of rounds, and the regret."""

import abc
import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsoftmin._backend.elementary import log, over_inv_temp
from jsoftmin._base import checks
from jsoftmin._base.arrays import along_axis, with_rank
from jsoftmin._base.checks import MAX_COUNT, Axis, Values
from jsoftmin._base.export import exportable
from jsoftmin._base.margins import noise
from jsoftmin._base.sums import Sum, prefixes, total
from jsoftmin._softmin.arguments import Arguments, check_arguments
from jsoftmin._softmin.prior import Prior, has_weight
from jsoftmin.experts._standing import Standing, present


@exportable
class State(NamedTuple):
    """All that a rule remembers. With `maximize`, the losses are rewards.

    Attributes:
      num_rounds: The number of rounds played, an int32 that stops at its largest value.
      expert_loss: Each expert's cumulative loss L, in the shape of one round's losses.
      expert_residual: What rounding left out of `expert_loss`.
      learner_loss: The rule's own cumulative loss, one an instance.
      learner_residual: What rounding left out of `learner_loss`.
    """

    num_rounds: Array
    expert_loss: Array
    expert_residual: Array
    learner_loss: Array
    learner_residual: Array


@exportable
class History(NamedTuple):
    """What happened in each round. The rounds lie along the first axis.

    Attributes:
      weights: The weights before the round.
      predictions: The rule's prediction; None for a rule that sees only losses.
      losses: The rule's loss.
    """

    weights: Array
    predictions: Any
    losses: Array


@dataclasses.dataclass(frozen=True, eq=False)
class Rule(abc.ABC):
    """Exponential weights for one kind of loss. It is a pytree, so it may be an argument of jit.

    Attributes:
      inv_temp: The rate λ; NaN if it was traced and voids the guarantee.
      prior: The `weights` or `log_weights` that the rule was made with.
      where: Its mask of experts.
      axis: The axis of the experts in one round's losses.
      maximize: Whether the losses are rewards.
    """

    inv_temp: Array
    prior: Prior | None
    where: Array | None
    axis: Axis = dataclasses.field(metadata={"static": True})
    maximize: bool = dataclasses.field(metadata={"static": True})
    # JAX finds two dataclasses with the same fields equal as trees, so its caches may mix them up.
    kind: str = dataclasses.field(default="", kw_only=True, repr=False, metadata={"static": True})

    _input: ClassVar[str]  # What the experts hand in.
    _event_rank: ClassVar[int] = 0  # The trailing axes of one expert's input.
    _pays_mix_loss: ClassVar[bool] = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "kind", type(self).__name__)

    def init(self, like: Values) -> State:
        """The state before the first round.

        Args:
          like: The number of experts, or an array like one round's losses, with any batch axes.
            The state takes its shape, sharding and type (float32 for half precision).
        """
        given = self._check(checks.as_example(like, "experts"))
        zeros = jnp.zeros_like(given.costs, checks.working_dtype(given.costs.dtype))
        # No two leaves share a buffer, so that the state can be donated.
        own = [zeros.sum(given.axis) for _ in range(2)]
        return State(jnp.zeros((), jnp.int32), zeros, jnp.zeros_like(zeros), *own)

    def weights(self, state: State) -> Array:
        """The weights for the next round, w ∝ π·exp(−λL). All are 0 if no L is finite."""
        return _weights(self, self._check_state(state), state)

    def regret(self, state: State) -> Array:
        """The rule's cumulative loss less each expert's; −inf if it is absent or its loss infinite.

        With `maximize` it is the expert's reward less the rule's.
        """
        return _regret(self, self._check_state(state), state)

    def regret_bound(self, state: State) -> Array:
        """What `regret` cannot exceed: log(1/π)/λ, plus λ·n·B²/8 for `bounded_loss`.

        Where rounding alone has carried `regret` past that, the bound is raised to meet it.
        """
        return _regret_bound(self, self._check_state(state), state)

    def loss_bound(self, state: State) -> Array:
        """What the rule's cumulative loss cannot exceed; with `maximize`, a floor on its reward.

        It is the soft-min −log(Σ π·exp(−λL))/λ, plus λ·n·B²/8 for `bounded_loss`, and so lies
        below L + `regret_bound` for every expert. It allows for rounding as that does.
        """
        return _loss_bound(self, self._check_state(state), state)

    @abc.abstractmethod
    def _allows(self, inputs: Any) -> Any:
        """Which experts' inputs the guarantee covers. It takes NumPy and JAX arrays alike."""

    @abc.abstractmethod
    def _allowed(self) -> str:
        """`_allows`, in words."""

    def _quoted(self, inputs: np.ndarray) -> np.ndarray:
        """For each expert, the number to quote if its input is refused."""
        return inputs

    def _allows_outcome(self, outcomes: Any, inputs: Any) -> Any:
        return self._allows(outcomes)

    def _allowed_outcome(self, inputs: Any) -> str:
        return self._allowed()

    def _expert_losses(self, inputs: Array, outcomes: Any) -> Array:
        return inputs

    def _predict(self, standing: Standing, inputs: Array) -> Array | None:
        return None

    @abc.abstractmethod
    def _own_loss(self, standing: Standing, losses: Array, prediction: Any, outcomes: Any) -> Array:
        """What the rule pays for a round."""

    def _overhead(self, count: Array, inv_temp: Array) -> Array:
        """How far the rule's cumulative loss may lie above the soft-min of the experts'."""
        return jnp.zeros_like(inv_temp)

    def _check(self, losses: Values) -> Arguments:
        given = check_arguments(
            losses, self.axis, self.prior, None, self.where, self.maximize, keep_level=True
        ).check_has_candidates()
        shape = np.shape(self.inv_temp)
        checks.check_broadcasts("inv_temp", shape, given.batch_shape, "the batch shape")
        return given

    def _check_state(self, state: State | None) -> Arguments:
        if not isinstance(state, State):
            raise TypeError(
                f"state must be an experts.State, got {type(state).__name__}. "
                "Pass what `init` or `update` returned, as the last argument."
            )
        return self._check(state.expert_loss)

    def _check_inputs(self, inputs: Any, given: Arguments, rounds: tuple[int, ...]) -> Array:
        shape = rounds + given.costs.shape
        if inputs.shape[: len(shape)] != shape or inputs.ndim != len(shape) + self._event_rank:
            event = " and then an axis of outcomes" if self._event_rank else ""
            raise ValueError(
                f"{self._input} has shape {inputs.shape}, but the state calls for {shape}{event}. "
                "Give `init` an array in the shape of one round's losses."
            )
        if (known := _concrete((self, inputs))) is not None:
            rule, values = known
            if not (valid := rule._allows(values)).all():
                if rule.where is not None:
                    valid = valid | ~rule.where
                if rule.prior is not None:
                    valid = valid | ~along_axis(
                        has_weight(rule.prior), given.axis, given.costs.ndim
                    )
                checks.require(self._input, rule._quoted(values), valid, rule._allowed())
        return checks.as_floats(self._input, inputs)

    def _check_outcomes(
        self, outcomes: Any, inputs: Array, given: Arguments, rounds: tuple[int, ...]
    ) -> Any:
        name = "outcomes" if rounds else "outcome"
        array = checks.as_real(name, outcomes)
        if array.shape[: len(rounds)] != rounds:
            raise ValueError(
                f"outcomes has shape {array.shape}, but predictions has {rounds[0]} rounds. "
                "Put the rounds on the first axis of both."
            )
        shape = array.shape[len(rounds) :]
        checks.check_broadcasts("each outcome", shape, given.batch_shape, "the batch shape")
        if (known := _concrete((self, array))) is not None:
            rule, values = known
            valid = np.asarray(rule._allows_outcome(values, inputs))
            checks.require(name, values, valid, rule._allowed_outcome(inputs))
        shape = rounds + (1,) * (len(given.batch_shape) - len(shape)) + shape
        return checks.as_floats(name, array).reshape(shape)

    def _advance(
        self, inputs: Values, outcomes: Values | None, state: State | None, *, many: bool
    ) -> tuple[History, State]:
        array = checks.as_real(self._input, inputs)
        if many and array.ndim < 2 + self._event_rank:
            raise ValueError(
                f"{self._input} has shape {array.shape}, too few axes for a sequence of rounds. "
                "Put the rounds on a first axis, or call `update` for a single round."
            )
        if many and state is None:
            state = self.init(array[:0].sum((0, *range(-self._event_rank, 0)), dtype=array.dtype))
        given = self._check_state(state)
        rounds = array.shape[:1] if many else ()
        floats, lost = self._check_inputs(array, given, rounds), None
        if isinstance(self, PredictionRule):
            outcomes = self._check_outcomes(outcomes, floats, given, rounds)
        if self._pays_mix_loss and isinstance(array, np.ndarray) and array.dtype != floats.dtype:
            # These losses have no range, so the digits that the conversion drops may matter.
            exact = np.where(np.isfinite(array), array, 0).astype(np.longdouble)
            lost = (exact - exact.astype(floats.dtype)).astype(floats.dtype)
        return _play(many, self, given, state, floats, outcomes, lost)


class LossRule(Rule):
    """A rule that sees only the experts' losses."""

    _input = "losses"

    def update(self, losses: Values, state: State) -> tuple[Array, State]:
        """Plays one round. Returns the rule's loss, under the weights before it, and the state."""
        history, state = self._advance(losses, None, state, many=False)
        return history.losses, state

    def run(self, losses: Values, state: State | None = None) -> tuple[History, State]:
        """`update` for all the rounds on the first axis at once, from `state` or from the start."""
        return self._advance(losses, None, state, many=True)


class PredictionRule(Rule):
    """A rule that averages the experts' predictions."""

    _input = "predictions"

    def predict(self, predictions: Values, state: State) -> Array:
        """The aggregate g = Σ w·f of the experts' predictions f for the next round."""
        given = self._check_state(state)
        array = self._check_inputs(checks.as_real(self._input, predictions), given, ())
        return _prediction(self, given, state, array)

    def update(self, predictions: Values, outcome: Values, state: State) -> tuple[Array, State]:
        """Plays one round. Returns the loss of what `predict` gave for it, and the state."""
        history, state = self._advance(predictions, outcome, state, many=False)
        return history.losses, state

    def run(
        self, predictions: Values, outcomes: Values, state: State | None = None
    ) -> tuple[History, State]:
        """`update` for all the rounds on the first axis at once, from `state` or from the start."""
        return self._advance(predictions, outcomes, state, many=True)

    def _predict(self, standing: Standing, inputs: Array) -> Array:
        return standing.average(inputs)

    def _own_loss(self, standing: Standing, losses: Array, prediction: Any, outcomes: Any) -> Array:
        return self._expert_losses(prediction[..., None], outcomes)[..., 0]


def standing_of(rule: Rule, given: Arguments, state: State) -> Standing:
    """The standing before the next round. Call it under jit."""
    return Standing.of(given.candidates(), _expert_sum(given, state), rule.inv_temp)


def _expert_sum(given: Arguments, state: State) -> Sum:
    return Sum(given.move_axis(given.costs), given.move_axis(state.expert_residual))


def _concrete(tree: Any) -> Any:
    """The tree in NumPy, or None if any of it is traced."""
    traced = any(map(checks.is_traced, jax.tree.leaves(tree)))
    return None if traced else jax.tree.map(np.asarray, tree)


class _Round:
    """The inputs with the experts last, an event axis first, and 0 where they do not count."""

    def __init__(self, rule: Rule, given: Arguments, now: Standing, inputs: Array) -> None:
        allowed, where = given.move_axis(rule._allows(inputs)), now.candidates.where
        is_refused = with_rank(present(now.candidates), allowed.ndim) & ~allowed
        self.is_invalid = is_refused.astype(now.tile.dtype).sum(-1) > 0  # Floats reduce faster.
        self.is_masked = False if where is None else with_rank(~where, allowed.ndim)
        self.counts = allowed if where is None else allowed & ~self.is_masked
        self.input_dtype, self.event_rank = inputs.dtype, rule._event_rank
        inputs = given.move_axis(jnp.moveaxis(inputs, -1, 0) if self.event_rank else inputs)
        counts = with_rank(self.counts, inputs.ndim)
        self.inputs = jnp.where(counts, inputs.astype(now.tile.dtype), 0)

    def as_given(self, prediction: Array) -> Array:
        """A prediction in the layout and type of the inputs."""
        prediction = jnp.where(with_rank(self.is_invalid, prediction.ndim), jnp.nan, prediction)
        prediction = jnp.moveaxis(prediction, 0, -1) if self.event_rank else prediction
        return prediction.astype(self.input_dtype)


@functools.partial(jax.jit, static_argnums=0)
def _play(
    many: bool, rule: Rule, given: Arguments, state: State, inputs: Array, outcomes: Any, lost: Any
) -> tuple[History, State]:
    standing = first = standing_of(rule, given, state)
    start = _expert_sum(given, state)
    played = _Round(rule, given, standing, inputs)
    invalid = played.is_invalid
    if outcomes is not None:
        allowed = rule._allows_outcome(outcomes, inputs)
        invalid |= ~allowed
        outcomes = jnp.where(allowed, outcomes, 0)[..., None]
    losses = rule._expert_losses(played.inputs, outcomes)

    # An expert of weight 0 may be out of range. It is then out for good, as after an infinite loss.
    terms = jnp.where(played.counts, losses, jnp.where(played.is_masked, 0, standing.worst))
    terms = jnp.where(invalid[..., None], jnp.nan, terms)
    if lost is not None:
        lost = jnp.where(played.counts, given.move_axis(lost), 0).astype(terms.dtype)
    if many:
        behind, end = prefixes(start, terms, present(first.candidates), rule.maximize)
        behind = behind if lost is None else behind + (lost.cumsum(0) - lost)
        standing = Standing(given.candidates(), rule.inv_temp, None, behind)
    else:
        end = total(start, terms[None])
    end = end if lost is None else total(end, lost if many else lost[None])

    prediction = rule._predict(standing, played.inputs)
    loss = rule._own_loss(standing, losses, prediction, outcomes)
    loss = jnp.where(standing.gibbs.tile.is_empty(), standing.worst, loss[..., None])
    loss = jnp.where(invalid, jnp.nan, standing.or_nan(loss)[..., 0])
    own = total(Sum(state.learner_loss, state.learner_residual), loss if many else loss[None])
    if rule._pays_mix_loss:
        own = _telescoped(own, state, first, Standing.of(given.candidates(), end, rule.inv_temp))
    count = jnp.minimum(len(inputs) if many else 1, MAX_COUNT - state.num_rounds)
    prediction = None if prediction is None else played.as_given(prediction)
    history = History(given.restore_axis(standing.weights), prediction, loss)
    value, residual = (given.restore_axis(x) for x in end)
    return history, State(state.num_rounds + count, value, residual, own.value, own.residual)


def _telescoped(summed: Sum, state: State, first: Standing, last: Standing) -> Sum:
    """The mix losses add up to the rise in the soft-min, which spares the rounding of each."""
    (large, small), (new_large, new_small) = first.softmin(), last.softmin()
    apart = (state.learner_loss - large) + state.learner_residual - small
    exact = total(Sum(new_large, jnp.zeros_like(new_large)), (new_small + apart)[None])
    is_finite = jnp.isfinite(exact.value) & jnp.isfinite(summed.value)
    return jax.tree.map(functools.partial(jnp.where, is_finite), exact, summed)


@jax.jit
def _prediction(rule: PredictionRule, given: Arguments, state: State, inputs: Array) -> Array:
    standing = standing_of(rule, given, state)
    played = _Round(rule, given, standing, inputs)
    return played.as_given(rule._predict(standing, played.inputs))


@jax.jit
def _weights(rule: Rule, given: Arguments, state: State) -> Array:
    return given.restore_axis(standing_of(rule, given, state).weights)


@jax.jit
def _regret(rule: Rule, given: Arguments, state: State) -> Array:
    standing, theirs = standing_of(rule, given, state), _expert_sum(given, state)
    own = Sum(state.learner_loss[..., None], state.learner_residual[..., None])
    regret = (own.value - theirs.value) + (own.residual - theirs.residual)
    regret = standing.tile.if_present(standing.candidates.signed(regret), -jnp.inf)
    regret = jnp.where(jnp.isinf(theirs.value), -jnp.inf, regret)
    return given.restore_axis(jnp.where(jnp.isnan(own.value), jnp.nan, regret))


@jax.jit
def _regret_bound(rule: Rule, given: Arguments, state: State) -> Array:
    standing = standing_of(rule, given, state)
    nats = log(standing.tile.total) - standing.tile.log_mass + jnp.zeros_like(standing.tile.gap)
    bound = over_inv_temp(nats, standing.inv_temp)
    bound += rule._overhead(state.num_rounds, standing.inv_temp)
    regret = given.move_axis(_regret(rule, given, state))
    return given.restore_axis(standing.or_nan(_allow_for_rounding(bound, regret, standing, state)))


@jax.jit
def _loss_bound(rule: Rule, given: Arguments, state: State) -> Array:
    standing = standing_of(rule, given, state)
    signed, own = standing.candidates.signed, state.learner_loss[..., None]
    bound = signed(jnp.add(*standing.softmin()))[..., None]
    bound += rule._overhead(state.num_rounds, standing.inv_temp)
    return signed(_allow_for_rounding(bound, signed(own), standing, state))[..., 0]


def _allow_for_rounding(bound: Array, found: Array, standing: Standing, state: State) -> Array:
    """Raises a bound to what was found, if no more than rounding lies between them.

    A mixture can meet its bound with equality. A larger excess, as after a change of rule, shows.
    """
    a_round = over_inv_temp(standing.tile.log_inverse_least_weight(), standing.inv_temp)
    size = jnp.abs(state.learner_loss[..., None]) + state.num_rounds.astype(bound.dtype) * a_round
    is_rounding = (found > bound) & (found <= bound + noise(bound.dtype) * size)
    finite = jnp.where(is_rounding, bound, 0)
    raised = lax.stop_gradient(found) + (finite - lax.stop_gradient(finite))
    return jnp.where(is_rounding, raised, bound)
