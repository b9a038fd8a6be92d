"""TSRL (Cheng et al., https://arxiv.org/abs/2306.04220): a TDM, then TD3 on its latents."""

import dataclasses
import functools
from typing import Any, NamedTuple, override

import jax
import jax.numpy as jnp

from rem_tsrl import errors, losses, networks, optimizers, specs
from rem_tsrl.agents import schedules
from rem_tsrl.agents.actor_critic import TD3, TD3_PRESET
from rem_tsrl.agents.base import MAX_STEPS, Phase
from rem_tsrl.agents.train_state import Metrics, TrainState
from rem_tsrl.checkpoint_keys import declare_keys
from rem_tsrl.settings import setting


@declare_keys(z_s_std="z_s_std", threshold="threshold")
class Calibration(NamedTuple):
    """Statistics of the trained TDM on the dataset, for augmentation.

    Attributes:
        z_s_std: The standard deviation of the latent state, shape (latent state size,).
        threshold: The scalar T-symmetry loss below which a synthetic transition is accepted.
    """

    z_s_std: jax.Array
    threshold: jax.Array


@declare_keys(actor="actor", critic="critic", tdm="tdm", calibration="calibration")
class State(NamedTuple):
    """The state of `TSRL`.

    Attributes:
        actor: The policy networks and their targets.
        critic: The critics and their targets.
        tdm: The T-symmetric dynamics model, which is frozen in the policy phase.
        calibration: The statistics that are computed between the two phases.
    """

    actor: TrainState
    critic: TrainState
    tdm: TrainState
    calibration: Calibration


class AugmentedBatch(NamedTuple):
    """Logged transitions, followed by any synthetic ones.

    Attributes:
        batch: The transitions.
        latents: Their latent states and latent actions.
        weights: 0 for a rejected synthetic transition and 1 for any other, shape (rows,).
    """

    batch: specs.Batch
    latents: tuple[jax.Array, jax.Array]
    weights: jax.Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class TSRL(TD3):
    """T-symmetry regularized offline RL. It trains the TDM first, and then the policy."""

    lambda_action: float = setting(
        0.02, "Weight of the distance to the logged action's latent.", symbol="λ₁"
    )
    lambda_t_sym: float = setting(1.0, "Weight of the policy's T-symmetry loss.", symbol="λ₂")
    lambda_clone: float = setting(1.0, "Weight of the distance to the logged action itself.")
    latent_critic: bool = setting(True, "The critics take the latents, not the state and action.")
    augmentation: str = setting(
        "anchored",
        "`latent` perturbs z_s and decodes. `anchored` perturbs state and action, and shifts the "
        "logged successor by the change that the model predicts.",
        choices=("anchored", "latent", "none"),
    )
    augmentation_noise: float = setting(0.002, "Noise on the state, in its standard deviations.")
    augmentation_action_noise: float = setting(0.1, "Noise on the action, which spans [-1, 1].")
    augmentation_quantile: float = setting(
        0.9, "Synthetic steps must be below this quantile of the data's T-symmetry loss.", high=1
    )
    tdm_steps: int = setting(6000, "Updates of the TDM.", low=1, high=MAX_STEPS, traced=True)
    tdm_batch_size: int = setting(128, "Transitions in each update of the TDM.", low=1)
    tdm_learning_rate: float = setting(4e-3, "The TDM's initial learning rate.")
    tdm_final_learning_rate: float = setting(
        0.0, "Fraction of `tdm_learning_rate` at which its cosine decay ends.", high=1
    )
    tdm_encoder_hidden: tuple[int, ...] = setting(
        (128,), "Widths of the encoder's layers. The decoders mirror them.", low=1
    )
    tdm_dynamics_hidden: tuple[int, ...] = setting((128, 128), "Widths of f and g.", low=1)
    tdm_activation: str = setting(
        "silu", "The TDM's activation.", choices=tuple(networks.ACTIVATIONS)
    )
    tdm_warmup: float = setting(0.1, "Fraction of the TDM's updates without fwd and rvs.", high=1)
    tdm_rec: float = setting(1.0, "Weight of the reconstruction term.")
    tdm_ds: float = setting(1.0, "Weight of the state-difference term.")
    tdm_fwd: float = setting(0.1, "Weight of the forward term.")
    tdm_rvs: float = setting(0.1, "Weight of the reverse term.")
    tdm_t_sym: float = setting(0.1, "Weight of the T-symmetry term.")
    tdm_l1: float = setting(1e-5, "Weight of the L1 norm of f and g.")

    supports_images = False
    paper_preset = TD3_PRESET | {
        "tdm_steps": 40_000,  # 2,000 epochs of 10,000 transitions.
        "tdm_batch_size": 512,
        "tdm_learning_rate": 3e-4,
        "tdm_final_learning_rate": 1.0,
        "tdm_encoder_hidden": (512, 256, 128),
        "tdm_dynamics_hidden": (512, 512, 512),
        "tdm_activation": "relu",
        "actor_hidden": (512, 512),
        "critic_hidden": (512, 512),
        "dropout": 0.1,
        "lambda_action": 100.0,
        "lambda_t_sym": 100.0,
        "lambda_clone": 0.0,
        "augmentation": "latent",
        "augmentation_noise": 0.01,
        "augmentation_quantile": 0.7,
        "bfloat16": True,
    }

    @override
    def phases(self) -> list[Phase]:
        (policy_phase,) = super().phases()
        return [
            Phase("tdm", self.tdm_steps, self.tdm_batch_size, self.update_tdm),
            policy_phase._replace(begin=self.calibrate),
        ]

    @override
    def init(self, key: jax.Array) -> State:
        if self.n_step > 1 and self.augmentation == "latent":
            raise errors.InputError(
                f"augmentation=latent predicts one step, so it needs n_step=1, not {self.n_step}."
            )
        tdm_key, critic_key = jax.random.split(jax.random.fold_in(key, 1))
        return State(
            self.init_actor(key, with_target=True),
            self.init_critics(critic_key),
            TrainState.create(self._create_tdm().init(tdm_key), optimizers.create_optimizer()),
            Calibration(jnp.zeros(self.task.input_size), jnp.zeros(())),
        )

    def bind_tdm(self, state: State, *, use_bfloat16: bool = False) -> networks.BoundTdm:
        """Returns the TDM with its current parameters, in normalized units.

        Args:
            state: The agent's state.
            use_bfloat16: Whether a CPU multiplies its wide layers in bfloat16.
        """
        return networks.BoundTdm(self._create_tdm(use_bfloat16), state.tdm.params)

    def compute_tdm_loss(
        self, model: networks.BoundTdm, batch: specs.Batch, step: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        """Computes the TDM's objective. To add a term, override this and call `super()`.

        Args:
            model: The TDM, bound to the parameters that are differentiated.
            batch: The transitions.
            step: The scalar number of earlier updates of the TDM.

        Returns:
            The scalar loss, and the scalar terms to record as metrics.
        """
        is_warmed_up: Any = step >= self.tdm_warmup * self.tdm_steps
        return losses.tdm_loss(
            model,
            batch.observation,
            batch.action,
            batch.next_observation,
            batch.has_successor,
            rec=self.tdm_rec,
            ds=self.tdm_ds,
            fwd=is_warmed_up * self.tdm_fwd,
            rvs=is_warmed_up * self.tdm_rvs,
            t_sym=self.tdm_t_sym,
            l1_weight=self.tdm_l1,
        )

    def update_tdm(
        self, state: State, batch: specs.Batch, key: jax.Array, step: jax.Array
    ) -> tuple[State, Metrics]:
        """Takes one gradient step on `compute_tdm_loss`.

        Args:
            state: The agent's state.
            batch: `tdm_batch_size` transitions.
            key: A PRNG key, which is not used.
            step: The scalar number of earlier updates of the TDM.

        Returns:
            The new state, and the loss and its terms.
        """

        def compute_loss(params: Any) -> tuple[jax.Array, Metrics]:
            model = networks.BoundTdm(self._create_tdm(), params)
            loss, terms = self.compute_tdm_loss(model, batch, step)
            return loss, {"tdm_loss": loss, **terms}

        decay = schedules.compute_cosine_decay(step, self.tdm_steps, self.tdm_final_learning_rate)
        optimizer = optimizers.create_optimizer("adam", decay * self.tdm_learning_rate)
        tdm, metrics = state.tdm.minimize(compute_loss, optimizer)
        return state._replace(tdm=tdm), metrics

    def calibrate(self, state: State, batch: specs.Batch) -> State:
        """Returns the state with the `Calibration` of its trained TDM.

        Args:
            state: The agent's state.
            batch: Transitions that represent the dataset.
        """
        z_s, _ = self._bind_frozen_tdm(state).encode(batch.observation, batch.action)
        t_sym = self.ood_score(state, batch.observation, batch.action)
        threshold = jnp.quantile(t_sym, self.augmentation_quantile)
        return state._replace(calibration=Calibration(z_s.std(axis=0), threshold))

    @override
    def update(
        self, state: State, batch: specs.Batch, key: jax.Array, step: jax.Array
    ) -> tuple[State, Metrics]:
        batch_key, dropout_key, noise_key, augmentation_key = jax.random.split(key, 4)
        batch, actor_batch = self.split_batch(batch, batch_key)
        model = self._bind_frozen_tdm(state)

        critic_data = self.augment(state, batch, augmentation_key, self.augmentation_action_noise)
        next_observations = critic_data.batch.next_observation
        next_actions = self.sample_target_actions(state, next_observations, noise_key)
        next_inputs = self.encode_critic_inputs(state, next_observations, next_actions)
        q_next = self.apply_critics(state.critic.target_params, next_inputs)
        critic_inputs = critic_data.latents if self.latent_critic else None
        state, metrics = self.update_critics(
            state, critic_data.batch, q_next, step, critic_inputs, critic_data.weights
        )
        if self.augmentation != "none":
            metrics["augmented_kept"] = critic_data.weights[len(batch.reward) :].mean()

        def compute_actor_loss(params: Any) -> tuple[jax.Array, Metrics]:
            data = critic_data
            if self.is_enabled("favour_best") or self.augmentation == "anchored":
                # Action noise shows the critics its effect, but the actor must not clone it.
                data = self.augment(state, actor_batch, augmentation_key, action_noise=0)
            observations = data.batch.observation
            output = self.apply_actor(params, observations, dropout_key)
            actions = self.compute_actions(output)
            z_policy = model.encode(observations, actions)
            inputs = z_policy if self.latent_critic else (observations, actions)
            loss, terms = losses.tsrl_actor_loss(
                model,
                self.evaluate_actions(state, observations, output, inputs),
                z_policy,
                data.latents[1],
                data.weights,
                alpha=self.alpha,
                lambda_action=self.lambda_action,
                lambda_t_sym=self.lambda_t_sym,
            )
            cloning_losses = self.compute_cloning_loss(output, data.batch.action)
            clone = self.lambda_clone * jnp.average(cloning_losses, weights=data.weights)
            return loss + clone, terms | {"clone": clone}

        new_state, actor_metrics = self.update_actor_and_targets(state, compute_actor_loss, step)
        return new_state, metrics | actor_metrics

    @override
    def encode_critic_inputs(self, state: State, observations: Any, actions: Any) -> Any:
        if not self.latent_critic:
            return observations, actions
        return self._bind_frozen_tdm(state).encode(observations, actions)

    @override
    def ood_score(self, state: State, observations: jax.Array, actions: jax.Array) -> jax.Array:
        """Computes the T-symmetry loss of each observation and action, shape (batch,)."""
        model = self._bind_frozen_tdm(state)
        latents = model.encode(observations, actions)
        return jax.vmap(functools.partial(losses.t_symmetry, model))(*latents)

    def augment(
        self, state: State, batch: specs.Batch, key: jax.Array, action_noise: float
    ) -> AugmentedBatch:
        """Appends a synthetic copy of each transition, unless `augmentation` is "none".

        Args:
            state: The agent's state, after `calibrate`.
            batch: Logged transitions.
            key: A PRNG key.
            action_noise: The standard deviation of the "anchored" augmentation's action noise.

        Returns:
            The logged and the synthetic transitions, with their latents and weights.
        """
        latents = self._bind_frozen_tdm(state).encode(batch.observation, batch.action)
        logged = AugmentedBatch(batch, latents, jnp.ones_like(batch.reward))
        if self.augmentation == "none":
            return logged
        if self.augmentation == "latent":
            synthetic = self._augment_latents(state, logged, key)
        else:
            synthetic = self._augment_anchored(state, batch, key, action_noise)
        return jax.tree.map(lambda *halves: jnp.concatenate(halves), logged, synthetic)

    def _augment_latents(
        self, state: State, logged: AugmentedBatch, key: jax.Array
    ) -> AugmentedBatch:
        """Perturbs z_s, takes a step with f, and decodes both latent states, as in the paper."""
        model = self._bind_frozen_tdm(state)
        z_s_std, threshold = state.calibration
        z_s, z_a = logged.latents
        noise = self.augmentation_noise * z_s_std[None] * jax.random.normal(key, z_s.shape)
        augment_row = functools.partial(losses.tsrl_augment, model, threshold=threshold)
        z_s, z_s_next, is_accepted = jax.vmap(augment_row)(z_s, z_a, noise)
        batch = logged.batch._replace(
            observation=model.decode_state(z_s, 0.0),
            next_observation=model.decode_state(z_s_next, 0.0),
        )
        return AugmentedBatch(batch, (z_s, z_a), is_accepted.astype(jnp.float32))

    def _augment_anchored(
        self, state: State, batch: specs.Batch, key: jax.Array, action_noise: float
    ) -> AugmentedBatch:
        """Shifts the logged successor by a difference of predictions, so model bias cancels."""
        model = self._bind_frozen_tdm(state)
        state_key, action_key = jax.random.split(key)
        noise = jax.random.normal(state_key, batch.observation.shape)
        observations = batch.observation + self.augmentation_noise * noise
        noise = jax.random.normal(action_key, batch.action.shape)
        actions = self.perturb_actions(batch.action, action_noise * noise)

        def predict_successors(states: jax.Array, actions: jax.Array) -> jax.Array:
            return states + model.decode_state(model.forward(*model.encode(states, actions)), 1.0)

        shift = predict_successors(observations, actions)
        shift -= predict_successors(batch.observation, batch.action)
        is_accepted = self.ood_score(state, observations, actions) < state.calibration.threshold
        successors = batch.next_observation + shift
        batch = batch._replace(
            observation=observations, action=actions, next_observation=successors
        )
        latents = model.encode(observations, actions)
        return AugmentedBatch(batch, latents, is_accepted.astype(jnp.float32))

    def _bind_frozen_tdm(self, state: State) -> networks.BoundTdm:
        return self.bind_tdm(state, use_bfloat16=self.bfloat16)

    def _create_tdm(self, use_bfloat16: bool = False) -> networks.Tdm:
        sizes = self.task.input_size, self.task.action_size
        widths = self.tdm_encoder_hidden, self.tdm_dynamics_hidden
        return networks.Tdm(*sizes, *widths, self.tdm_activation, use_bfloat16)
