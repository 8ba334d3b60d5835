"""A criterion is a monotone function of λ, which a temperature must hold within a tolerance.

Each is one file that defines a `Criterion`, and has its public name in the table below.
"""

from jsoftmin._criteria.criterion import Criterion
from jsoftmin._criteria.entropy import ENTROPY
from jsoftmin._criteria.error import ERROR
from jsoftmin._criteria.ess import ESS
from jsoftmin._criteria.kl import KL
from jsoftmin._criteria.regret import REGRET
from jsoftmin._criteria.unnormalized_error import UNNORMALIZED_ERROR

CRITERIA = {"error": ERROR, "regret": REGRET, "kl": KL, "ess": ESS, "entropy": ENTROPY}


def get_criterion(name: str, normalize: bool, has_prior: bool = False) -> Criterion:
    """Looks a criterion up by its public name."""
    if not isinstance(name, str) or name not in CRITERIA:
        raise ValueError(f"criterion must be one of {list(CRITERIA)}, got {name!r}.")
    if has_prior and not CRITERIA[name].takes_prior:
        raise ValueError(
            f"criterion={name!r} takes no weights: under a prior it is not monotone in inv_temp. "
            "Use criterion='kl', the divergence from the prior."
        )
    # The other criteria depend only on the Gibbs weights, which are the same in both forms.
    return UNNORMALIZED_ERROR if name == "error" and not normalize else CRITERIA[name]
