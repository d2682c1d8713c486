"""A push-broom camera that turns reflectance into raw counts."""

import numpy as np

from fidnet_runtime.core.arrays import Array


class SimulatedCamera:
    """Twelve bits, a lamp, vignetting, a fixed pattern, and some dead and some hot pixels."""

    def __init__(self, columns: int, bands: int, peak: float, seed: int = 0) -> None:
        self.draw = rng = np.random.default_rng(seed)
        lamp = 0.1 + np.exp(-0.5 * ((np.arange(bands) / bands - 0.5) / 0.27) ** 2)
        vignetting = 1 - 0.3 * np.linspace(-1, 1, columns)[:, None] ** 2
        self.response = peak * lamp * vignetting * rng.normal(1, 0.02, (columns, bands))
        self.dark = rng.normal(240, 6, (columns, bands))
        self.dead, self.hot = rng.random((2, columns, bands)) < 0.003

    def take(self, scene: Array, is_perfect: bool = False) -> Array:
        light = scene * self.response
        light = light if is_perfect else light * ~self.dead + 1200 * self.hot
        counts = self.draw.normal(self.draw.poisson(light) + self.dark, 4)
        return counts.round().clip(0, 4095).astype(np.uint16)

    def capture_references(self, rows: int = 64) -> dict[str, Array]:
        shape = (rows, *self.dark.shape)
        return {"dark": self.take(np.zeros(shape)), "white": self.take(np.ones(shape))}

    def capture_ideal(self, scene: Array) -> Array:
        """Return the reflectance that it would give with no bad pixels and perfect references."""
        return ((self.take(scene, is_perfect=True) - self.dark) / self.response).astype("f4")
