"""The papers' losses as pure functions.

A function named `*_loss` is a whole objective for a batch, with the paper's weights as defaults.
The others are for one transition, and can be batched with `jax.vmap`.
"""

from rem_tsrl.losses.actor_critic import (
    LIKELIHOOD_SCALE,
    bound_log_std,
    cross_entropy,
    expectile,
    gaussian,
    iql_actor,
    iql_actor_loss,
    iql_value_loss,
    squared_error,
    squashed_gaussian,
    td3_bc_actor,
    td3_bc_actor_loss,
)
from rem_tsrl.losses.baselines import c51, cql, edac
from rem_tsrl.losses.batches import Transitions
from rem_tsrl.losses.ensemble import penalized, uncertainty
from rem_tsrl.losses.mixture import gaussian_mixture
from rem_tsrl.losses.model_based import (
    absolute_regression,
    noisy_regression,
    pinball,
    rollout_actor,
)
from rem_tsrl.losses.q_learning import (
    averaged_ensemble_dqn,
    conservative,
    dqn,
    ensemble_dqn,
    huber,
    qr_dqn,
    rem,
)
from rem_tsrl.losses.q_learning_objectives import (
    averaged_ensemble_dqn_loss,
    dqn_loss,
    ensemble_dqn_loss,
    q_learning_loss,
    qr_dqn_loss,
    rem_loss,
    sample_mixture_weights,
)
from rem_tsrl.losses.tdm import LatentDynamics, TdmTerms, l1, t_symmetry, tdm_loss, tdm_terms
from rem_tsrl.losses.tsrl import (
    ActorTerms,
    Augmented,
    critic_loss,
    tsrl_actor,
    tsrl_actor_loss,
    tsrl_augment,
    tsrl_critic,
)

__all__ = [
    "LIKELIHOOD_SCALE",
    "ActorTerms",
    "Augmented",
    "LatentDynamics",
    "TdmTerms",
    "Transitions",
    "absolute_regression",
    "averaged_ensemble_dqn",
    "averaged_ensemble_dqn_loss",
    "bound_log_std",
    "c51",
    "conservative",
    "cql",
    "critic_loss",
    "cross_entropy",
    "dqn",
    "dqn_loss",
    "edac",
    "ensemble_dqn",
    "ensemble_dqn_loss",
    "expectile",
    "gaussian",
    "gaussian_mixture",
    "huber",
    "iql_actor",
    "iql_actor_loss",
    "iql_value_loss",
    "l1",
    "noisy_regression",
    "penalized",
    "pinball",
    "q_learning_loss",
    "qr_dqn",
    "qr_dqn_loss",
    "rem",
    "rem_loss",
    "rollout_actor",
    "sample_mixture_weights",
    "squared_error",
    "squashed_gaussian",
    "t_symmetry",
    "td3_bc_actor",
    "td3_bc_actor_loss",
    "tdm_loss",
    "tdm_terms",
    "tsrl_actor",
    "tsrl_actor_loss",
    "tsrl_augment",
    "tsrl_critic",
    "uncertainty",
]
