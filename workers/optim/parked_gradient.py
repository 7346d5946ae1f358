"""The gradient of a whole model, in host memory while the engine has the device."""

from torch import Tensor, nn

from workers.runtime.offload import HOST


class ParkedGradient:
    """A gradient that is taken off its parameters, so that they can be offloaded without it."""

    def __init__(self, model: nn.Module) -> None:
        self._gradients: dict[nn.Parameter, Tensor] = {}
        for parameter in model.parameters():
            if parameter.grad is not None:
                self._gradients[parameter] = parameter.grad.to(HOST)
                parameter.grad = None

    def put_back(self) -> None:
        for parameter, gradient in self._gradients.items():
            parameter.grad = gradient.to(parameter.device)
