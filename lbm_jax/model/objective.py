"""What the train step and inference need of a training objective."""

import abc

from jaxtyping import Array, Bool, Float, PRNGKeyArray

from lbm_jax.model.network import Network
from lbm_jax.robot.batch import Batch, Observation, Text


class Objective(abc.ABC):
    """A loss, and the way to get action chunks from a network that was trained on it. Both run under `jax.jit`."""

    @abc.abstractmethod
    def compute_loss(
        self, network: Network, batch: Batch, text: Text, key: PRNGKeyArray, *, training: bool = True
    ) -> Float[Array, " batch"]:
        """Returns each sample's loss. Without `training`, nothing that only regularises is applied.

        A sample's randomness must depend on `key` and its `batch.draw` alone, so that the devices do not change it.
        """

    @abc.abstractmethod
    def sample_actions(
        self,
        network: Network,
        observation: Observation,
        text: Text,
        start: Float[Array, "batch time action"],
        committed: Bool[Array, "batch time"],
    ) -> Float[Array, "batch time action"]:
        """Returns an encoded chunk. `start` holds the prefix in its committed steps, and standard noise elsewhere."""
