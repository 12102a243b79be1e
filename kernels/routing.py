"""How a router's logits become a token's experts and their routing weights."""

from dataclasses import dataclass
from typing import Annotated

MAX_GROUPS = 64


@dataclass(frozen=True)
class Routing:
    """An expert's weight is the softmax or the sigmoid of its logit.

    The experts lie in equal `groups`, each of which scores the sum of its `group_top` best ranks. A token chooses only
    within the best `kept_groups`. Ties go to the lower index, among groups as among experts.
    """

    normalize: bool = True  # the chosen weights are divided by their sum plus `eps`
    sigmoid: bool = False
    groups: Annotated[int, "0 < groups <= MAX_GROUPS", "E % groups == 0"] = 1
    kept_groups: Annotated[int, "0 < kept_groups <= groups"] = 1
    group_top: Annotated[int, "0 < group_top <= min(2, E // groups)"] = 1
    eps: float = 0.0
    scale: float = 1.0  # multiplies the weights last
