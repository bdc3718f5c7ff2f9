"""The factor by which a loss is multiplied, so that small fp16 gradients do not vanish."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from zpp_optim._arguments import check_count, check_flag, check_positive


class MinimumScaleError(RuntimeError):
    """No loss scale makes the gradients finite. All ranks raise it in the same step."""


@dataclass(frozen=True)
class StaticLossScaler:
    """A scale that never changes. A step that overflows is still skipped.

    Attributes:
        scale: the factor by which the loss is multiplied.

    Raises:
        ValueError: `scale` is not positive and finite.
    """

    scale: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "scale", check_positive("scale", self.scale))

    def update(self, overflow: bool) -> None:
        """Do nothing, since the scale is fixed.

        Args:
            overflow: is ignored.
        """

    def state_dict(self) -> dict[str, Any]:
        """As `torch.amp.GradScaler.state_dict`, but always empty."""
        return {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """As `torch.amp.GradScaler.load_state_dict`, but the scale is a setting, so it stays."""


@dataclass
class DynamicLossScaler:
    """Keeps the scale just below the one at which gradients overflow, by DeepSpeed's rule.

    Attributes:
        initial_scale: the scale of the first step.
        window: the clean step that follows each run of so many clean steps doubles the scale, and
            refills the hysteresis.
        min_scale: the scale is never halved to less than this.
        hysteresis: an overflow spends one of these units. On the last, it halves the scale instead.
        consecutive_hysteresis: whether every clean step refills the hysteresis.
        scale: the current scale. It is not an argument.

    Raises:
        ValueError: a setting is invalid, or `min_scale` is above `initial_scale`.
    """

    initial_scale: float = 2.0**16
    window: int = 1000
    min_scale: float = 1.0
    hysteresis: int = 2
    consecutive_hysteresis: bool = False
    scale: float = field(init=False)
    _clean_steps: int = field(init=False, repr=False, default=0)
    _hysteresis_left: int = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.initial_scale = check_positive("initial_scale", self.initial_scale)
        self.min_scale = check_positive("min_scale", self.min_scale)
        if self.min_scale > self.initial_scale:
            raise ValueError(
                f"min_scale is {self.min_scale:g}; it must not be above initial_scale, "
                f"{self.initial_scale:g}"
            )
        check_count("window", self.window)
        check_count("hysteresis", self.hysteresis)
        check_flag("consecutive_hysteresis", self.consecutive_hysteresis)
        self.scale, self._hysteresis_left = self.initial_scale, self.hysteresis

    def update(self, overflow: bool) -> None:
        """Adjust the scale. Call this once for each step, applied or not.

        Args:
            overflow: whether a gradient of the step was not finite.

        Raises:
            RuntimeError: the scale would be halved, but is `min_scale` already.
        """
        if overflow:
            self._back_off()
            return
        ends_window = self._clean_steps > 0 and self._clean_steps % self.window == 0
        if ends_window and 2 * self.scale < math.inf:
            self.scale *= 2
        if ends_window or self.consecutive_hysteresis:
            self._hysteresis_left = self.hysteresis
        self._clean_steps += 1

    def _back_off(self) -> None:
        if self._hysteresis_left > 1:
            self._hysteresis_left -= 1
        elif self.scale > self.min_scale:
            self.scale = max(self.scale / 2, self.min_scale)
        else:
            raise MinimumScaleError(
                f"gradients are not finite even at the minimum loss scale, {self.min_scale:g}; "
                f"look for a NaN or inf in the data and the loss, lower the learning rate, or "
                f"train in bf16"
            )
        self._clean_steps = 0

    def state_dict(self) -> dict[str, Any]:
        """Save the state, without the settings.

        Returns:
            The scale, the count of clean steps and the hysteresis that is left.
        """
        return {
            "scale": self.scale,
            "clean_steps": self._clean_steps,
            "hysteresis_left": self._hysteresis_left,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore the state. The settings stay.

        Args:
            state_dict: a result of `state_dict`. A static scaler's, which is empty, changes
                nothing.

        Raises:
            ValueError: a saved value is missing or invalid.
        """
        if not state_dict:
            return
        scale = check_positive("the saved loss scale", state_dict.get("scale"))
        clean_steps = check_count("clean_steps", state_dict.get("clean_steps"), least=0)
        left = check_count("hysteresis_left", state_dict.get("hysteresis_left"))
        self.scale, self._clean_steps = max(scale, self.min_scale), clean_steps
        self._hysteresis_left = min(left, self.hysteresis)


LossScaler = StaticLossScaler | DynamicLossScaler
