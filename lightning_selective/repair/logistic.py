"""Weighted L2 logistic regression, for several weightings of the same rows at once."""

import torch
from torch import Tensor


class Regression:
    """Works on the principal axes of the standardised features, where a few steps suffice whatever the penalty."""

    def __init__(self, features: Tensor, target: Tensor, classes: int) -> None:
        self._mean, spread = features.mean(0), features.std(0)
        # A unit that hardly ever fires would otherwise turn a new row's ordinary value into a huge one.
        self._spread = spread.clamp_min(0.1 * spread.square().mean().sqrt() + 1e-30)
        standard = (features - self._mean) / self._spread
        is_wide = standard.shape[1] > standard.shape[0]
        products = standard @ standard.T if is_wide else standard.T @ standard
        squares, axes = (part.to(features.device) for part in torch.linalg.eigh(products.cpu()))
        real = squares > 1e-6 * squares[-1]
        squares, axes = squares[real], axes[:, real]
        self._axes = standard.T @ (axes / squares.sqrt()) if is_wide else axes
        rotated = axes * squares.sqrt() if is_wide else standard @ axes
        # The last column is the bias, which has no penalty.
        self._inputs = torch.nn.functional.pad(rotated, (0, 1), value=1.0).T.contiguous()
        self._variance = self._inputs.square().mean(1)
        self._penalised = torch.nn.functional.pad(torch.ones_like(squares), (0, 1))
        self._truth = torch.nn.functional.one_hot(target, classes).T.to(features.dtype).contiguous()

    def fit(self, row_weights: Tensor, penalty: float, start: Tensor | None) -> Tensor:
        """``[F, K, axes]`` coefficients, for the ``[F, N]`` weightings. Each weighting sums to 1."""
        shape = (len(row_weights), len(self._truth), len(self._inputs))
        scale = (0.1 * self._variance + penalty * self._penalised).rsqrt()

        point = self._inputs.new_zeros(shape) if start is None else start / scale

        def objective() -> Tensor:
            coefficients = point * scale
            log_chances = self.logits(coefficients).log_softmax(1)
            loss = -((log_chances * self._truth).sum(1) * row_weights).sum()
            errors = log_chances.exp_().sub_(self._truth).mul_(row_weights[:, None])
            pull = penalty * self._penalised * coefficients
            point.grad = ((errors.flatten(0, 1) @ self._inputs.T).view(shape) + pull) * scale
            return loss + (pull * coefficients).sum() / 2

        optimizer = torch.optim.LBFGS(
            [point], max_iter=200, tolerance_change=1e-5, history_size=10, line_search_fn="strong_wolfe"
        )
        optimizer.step(objective)
        return point * scale

    def logits(self, coefficients: Tensor) -> Tensor:
        """``[F, K, N]``."""
        return (coefficients.flatten(0, 1) @ self._inputs).unflatten(0, coefficients.shape[:2])

    def as_layer(self, coefficients: Tensor) -> tuple[Tensor, Tensor]:
        """The weight and bias on the features as they were given, from ``[K, axes]`` coefficients."""
        weight = coefficients[:, :-1] @ self._axes.T / self._spread
        return weight, coefficients[:, -1] - weight @ self._mean
