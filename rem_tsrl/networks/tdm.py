"""The five networks of the T-symmetric dynamics model (TDM)."""

from typing import Any, NamedTuple, override

import jax
import jax.numpy as jnp

from rem_tsrl.losses.tdm import LatentDynamics
from rem_tsrl.networks.mlp import MLP


class Tdm(NamedTuple):
    """The TDM's architecture. z_s is as wide as the state, and z_a as wide as the action.

    Attributes:
        state_size: The width of a state.
        action_size: The width of an action.
        encoder_hidden: The hidden widths of φ. The decoders ψ_s and ψ_a mirror them.
        dynamics_hidden: The hidden widths of f and g.
        activation: A key of `ACTIVATIONS`.
        use_bfloat16: Whether a CPU multiplies the wide layers in bfloat16. They then have no
            forward-mode derivative, which `losses.tdm_terms` needs.
    """

    state_size: int
    action_size: int
    encoder_hidden: tuple[int, ...]
    dynamics_hidden: tuple[int, ...]
    activation: str
    use_bfloat16: bool = False

    def create_modules(self) -> dict[str, tuple[MLP, int]]:
        """Returns each network and its input size, by name."""
        latent_size = self.state_size + self.action_size
        layout = {
            "encoder": (latent_size, self.encoder_hidden, latent_size),
            "state_decoder": (self.state_size + 1, self.encoder_hidden[::-1], self.state_size),
            "action_decoder": (self.action_size, self.encoder_hidden[::-1], self.action_size),
            "forward": (latent_size, self.dynamics_hidden, self.state_size),
            "reverse": (latent_size, self.dynamics_hidden, self.state_size),
        }
        return {
            name: (MLP(hidden, output_size, self.activation, use_bfloat16=self.use_bfloat16), size)
            for name, (size, hidden, output_size) in layout.items()
        }

    def init(self, key: jax.Array) -> dict[str, Any]:
        """Returns each network's initial parameters, by name.

        Args:
            key: A PRNG key.
        """
        return {
            name: module.init(jax.random.fold_in(key, index), jnp.zeros(input_size))
            for index, (name, (module, input_size)) in enumerate(self.create_modules().items())
        }


class BoundTdm(LatentDynamics):
    """A TDM with its parameters. Its methods accept any leading batch axes.

    Attributes:
        tdm: The architecture.
        params: The parameters, as `Tdm.init` returns them.
    """

    def __init__(self, tdm: Tdm, params: dict[str, Any]) -> None:
        self.tdm, self.params = tdm, params

    @override
    def encode(self, state: jax.Array, action: jax.Array) -> tuple[jax.Array, jax.Array]:
        z_s, z_a = jnp.split(self._apply("encoder", state, action), [self.tdm.state_size], axis=-1)
        return z_s, z_a

    @override
    def decode_state(self, z: jax.Array, delta: float) -> jax.Array:
        return self._apply("state_decoder", z, jnp.full_like(z[..., :1], delta))

    @override
    def decode_action(self, z_a: jax.Array) -> jax.Array:
        return self._apply("action_decoder", z_a)

    @override
    def forward(self, z_s: jax.Array, z_a: jax.Array) -> jax.Array:
        return self._apply("forward", z_s, z_a)

    @override
    def reverse(self, z_s: jax.Array, z_a: jax.Array) -> jax.Array:
        return self._apply("reverse", z_s, z_a)

    @override
    def get_dynamics_kernels(self) -> list[jax.Array]:
        networks = (self.params[name]["params"] for name in ("forward", "reverse"))
        return [layer["kernel"] for network in networks for layer in network.values()]

    def _apply(self, name: str, *inputs: jax.Array) -> Any:
        module, _ = self.tdm.create_modules()[name]
        return module.apply(self.params[name], jnp.concatenate(inputs, axis=-1))
