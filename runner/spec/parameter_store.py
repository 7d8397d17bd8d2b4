"""Where a network's parameters are kept while the rest of it is being built."""

import contextlib

from torch import Tensor, nn


class ParameterStore:
    """This one leaves them in their layers. FSDP's keeps only this rank's rows, so a large network fits."""

    def take(self, layer: nn.Module) -> None:
        """The example has gone through the layer. From now on, its parameters need only their shapes."""

    def overwriting(self, tensor: Tensor) -> contextlib.AbstractContextManager[object]:
        """Within this, an initializer sets every element of the tensor."""
        return contextlib.nullcontext()


IN_LAYERS = ParameterStore()
