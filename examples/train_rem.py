"""Trains REM in a plain Optax loop: `python examples/train_rem.py DATASET`.

The dataset needs vector observations and one discrete action, numbered from 0.
"""

import sys
from collections.abc import Callable
from typing import Any

import jax
import optax

import rem_tsrl
from rem_tsrl import losses, networks


def train_rem(data: Any, steps: int = 20_000, ensemble_size: int = 16) -> Callable[..., jax.Array]:
    """Returns a function from a batch of observations to values of shape (batch, K, actions)."""
    dataset = rem_tsrl.load_dataset(data)
    arrays = dataset.to_arrays()
    mean = arrays["observations"].mean(axis=0, keepdims=True)
    std = arrays["observations"].std(axis=0, keepdims=True) + 1e-3
    action_count = int(arrays["actions"].max()) + 1
    network = networks.MLP((64, 64), ensemble_size * action_count)
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, steps))

    def compute_q(params: Any, observations: Any) -> Any:
        outputs: Any = network.apply(params, (observations - mean) / std)
        return outputs.reshape(-1, ensemble_size, action_count)

    @jax.jit
    def update(params: Any, target_params: Any, optimizer_state: Any, batch: Any, step: int) -> Any:
        def compute_loss(params: Any) -> jax.Array:
            q = compute_q(params, batch.observation)
            q_next = compute_q(target_params, batch.next_observation)
            return losses.rem_loss(q, q_next, batch, jax.random.fold_in(key, step))

        updates, optimizer_state = optimizer.update(jax.grad(compute_loss)(params), optimizer_state)
        return optax.apply_updates(params, updates), optimizer_state

    key, init_key = jax.random.split(jax.random.key(0))
    params = target_params = network.init(init_key, mean)
    optimizer_state = optimizer.init(params)
    for step, batch in zip(range(steps), dataset.iterate_batches(128, gamma=0.99), strict=False):
        params, optimizer_state = update(params, target_params, optimizer_state, batch, step)
        if step % 100 == 0:
            target_params = params
    return lambda observations: compute_q(params, observations)


if __name__ == "__main__":
    batch = next(rem_tsrl.load_dataset(sys.argv[1]).iterate_batches(5))
    print("Greedy actions:", train_rem(sys.argv[1])(batch.observation).mean(axis=1).argmax(axis=1))
