"""Trains a TDM, and then TSRL on it, in plain Optax loops: `python examples/train_tsrl.py DATASET`.

The dataset needs vector observations, and continuous actions in [-1, 1]. For brevity there is no
augmentation (`losses.tsrl_augment`), target policy smoothing or delayed actor update.
"""

import sys
from typing import Any

import jax
import jax.numpy as jnp
import optax

import rem_tsrl
from rem_tsrl import losses, networks
from rem_tsrl.agents import TrainState


def train_tsrl(data: Any, steps: int = 10_000, **actor_weights: Any) -> Any:
    """Returns the policy, and the TDM of standardized states. See `losses.tsrl_actor_loss`."""
    dataset = rem_tsrl.load_dataset(data)
    arrays = dataset.to_arrays()
    mean = arrays["observations"].mean(axis=0, keepdims=True)
    std = arrays["observations"].std(axis=0, keepdims=True) + 1e-3
    action = arrays["actions"][:1]
    tdm = networks.Tdm(mean.size, action.size, (64,), (64, 64), "silu")
    actor_network = networks.MLP((64, 64), action.size)
    critic_network = networks.EnsembleModule(networks.Network(networks.MLP((64, 64), 1)), 2)
    tdm_key, actor_key, critic_key = jax.random.split(jax.random.key(0), 3)
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, steps))

    def run_updates(update: Any, state: Any) -> Any:
        for _, batch in zip(range(steps), dataset.iterate_batches(128, gamma=0.99), strict=False):
            s, s_next = (batch.observation - mean) / std, (batch.next_observation - mean) / std
            state = update(state, s, s_next, batch)
        return state

    def act(params: Any, s: jax.Array) -> jax.Array:
        return jnp.tanh(jnp.asarray(actor_network.apply(params, s)))

    @jax.jit
    def update_tdm(state: TrainState, s: Any, s_next: Any, batch: Any) -> TrainState:
        def compute_loss(params: Any) -> Any:
            model = networks.BoundTdm(tdm, params)
            return losses.tdm_loss(model, s, batch.action, s_next, batch.discount > 0)

        return state.minimize(compute_loss, optimizer)[0]

    @jax.jit
    def update_policy(state: Any, s: Any, s_next: Any, batch: Any) -> Any:
        actor, critic = state
        z, z_next = model.encode(s, batch.action), model.encode(s_next, act(actor.params, s_next))
        q_next = critic_network.apply(critic.target_params, z_next)[..., 0]

        def compute_critic_loss(params: Any) -> Any:
            return losses.critic_loss(critic_network.apply(params, z)[..., 0], q_next, batch), {}

        def compute_actor_loss(params: Any) -> Any:
            z_policy = model.encode(s, act(params, s))
            q = critic_network.apply(critic.params, z_policy)[..., 0].min(axis=1)
            return losses.tsrl_actor_loss(model, q, z_policy, z[1], **actor_weights)

        critic = critic.minimize(compute_critic_loss, optimizer)[0].update_target(0.005)
        return actor.minimize(compute_actor_loss, optimizer)[0], critic

    tdm_state = run_updates(update_tdm, TrainState.create(tdm.init(tdm_key), optimizer))
    model = networks.BoundTdm(tdm, tdm_state.params)
    actor = TrainState.create(actor_network.init(actor_key, mean), optimizer)
    critic_params = critic_network.init(critic_key, (mean, action))
    critic = TrainState.create(critic_params, optimizer, with_target=True)
    actor, _ = run_updates(update_policy, (actor, critic))
    return lambda observations: act(actor.params, (observations - mean) / std), model


if __name__ == "__main__":
    policy, _ = train_tsrl(sys.argv[1])
    print("Actions:", policy(rem_tsrl.load_dataset(sys.argv[1]).to_arrays()["observations"][:5]))
