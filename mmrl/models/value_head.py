"""The critic, which estimates a context's expected return."""

from torch import Tensor, nn
from torch.nn import functional


class ValueHead(nn.Linear):
    """A linear critic on the state that predicts an action's first token, detached so as not to train the backbone."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__(hidden_size, 1, device="cpu")

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, hidden: Tensor) -> Tensor:
        # States have unit length here, so that one learning rate suits every model.
        return (functional.normalize(hidden.detach().float(), dim=-1) * self.weight).sum(-1) + self.bias
