"""The repair stage: the E-steps that move outliers and missing samples to their predictions.

The graph `predict` gives every sample's residual. All else runs on the samples that it flags.
"""

import math
from typing import cast

import numpy as np

from fidnet_runtime.backends.graph_engine import GraphEngine
from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.devices import to_host
from fidnet_runtime.core.thresholds import OUTLIER_RAMP_WIDTH
from fidnet_runtime.inference.observation import ObservedSamples
from fidnet_runtime.inference.outlier_weights import Candidates, OutlierWeigher, PixelSums
from fidnet_runtime.inference.parameters import Lines, OutlierParameters
from fidnet_runtime.inference.patches import Mosaic
from fidnet_runtime.inference.rows import InputRows, RepairedRows
from fidnet_runtime.inference.samples import SampleList, SampleSet, find_samples
from fidnet_runtime.inference.stages import describe_projection

MAX_RELAXATION = 1.9  # filling several bands at once converges for any factor below 2
# Of the sum over a pixel's bands of what one step moved them by: where its refinement starts, and
# where it stops.
MIN_REFINED_CHANGE_SIGMA, MAX_CONVERGED_CHANGE_SIGMA = 15.0, 3.0
MAX_REFINED_FRACTION, MIN_REFINED_COUNT = 0.03, 128  # of the pixels that moved most
MAX_REFINEMENT_COUNT = 8
MAX_GATHERED_FRACTION = 0.2  # of the pixels; beyond it, a step on all of them is faster


class Repair:
    """The E-steps on the active bands' `values`. The buffers are in the normalized unit.

    The steps start from `previous` if it is given, and overwrite its weights.
    """

    _residuals: Array
    _outliers: SampleSet

    def __init__(
        self,
        engine: GraphEngine,
        rows: InputRows,
        values: Array,
        lines: Lines,
        model: OutlierParameters,
        previous: "Repair | None" = None,
    ) -> None:
        self._engine, self._rows, self._values, self._model = engine, rows, values, model
        if previous:
            del previous._residuals  # so that the new buffers reuse its memory
        self._weigher = OutlierWeigher(engine, model, rows.normalization)
        self._limit = np.sqrt(model.threshold - OUTLIER_RAMP_WIDTH / 2)
        self._observed = observed = ObservedSamples(engine, rows, values, lines)
        filled = observed.normalize_all()
        self._dead_count = sum(int(line.is_dead.sum()) for line in lines)
        # A fit only ever adds dead lines.
        is_known = previous and previous._dead_count == self._dead_count
        self._missing: SampleSet = (
            previous._missing if previous and is_known else observed.find_missing(filled)
        )
        missing = self._missing
        self._filled = filled if previous else missing.scatter(filled, 0.0)
        if previous:
            self._weight: Array = previous._weight
            outliers = previous._outliers
            self._outliers = outliers.keep(abs(observed.gather(outliers)) < math.inf)
            for samples in (missing, self._outliers):
                samples.scatter(filled, samples.gather(previous._filled))
        else:
            self._weight = rows.create_unit_weights(filled)
            self._outliers = missing.keep(missing.gather(self._weight) < 0)
        self._weight = self._missing.scatter(self._weight, 0.0)
        self._missing_count = self._missing.sum_by_pixel(1 - self._missing.gather(self._weight))
        self._material_mask = 0 * rows.pixel_mask
        self._converged: list[SampleSet] = []

    def run(self) -> RepairedRows:
        """Run the model's number of steps on all pixels, and more where they are needed."""
        engine = self._engine
        for _ in range(self._model.iteration_count):
            change = self._run_step()
            if not engine.is_traced and not change.any():
                break
        if not engine.is_traced:
            self._refine_pixels(change)
        return self._get_result()

    def set_lines(self, lines: Lines) -> None:
        """Take the offsets that the caller has subtracted from the result of `run` in place."""
        self._observed = ObservedSamples(self._engine, self._rows, self._values, lines)

    def release_outliers(self, model: OutlierParameters) -> RepairedRows:
        """After `run`, weigh the outliers again under a `model` that differs only in exceptions."""
        self._model, self._weigher = (
            model,
            OutlierWeigher(self._engine, model, self._rows.normalization),
        )
        counts = self._outliers.sum_by_pixel(1 - self._outliers.gather(self._weight))
        rows, columns = np.nonzero(to_host(counts)[:, 0])
        is_few = 0 < len(rows) < MAX_GATHERED_FRACTION * counts.size
        self._refine_pixels(self._run_step((rows, columns) if is_few else None))
        return self._get_result()

    def _run_step(self, pixels: tuple[Array, Array] | None = None) -> Array:
        """Run one E-step, on all pixels or on those at these rows and columns.

        Returns:
            The map of how far each pixel's samples have moved in all, in sigmas.
        """
        model, missing, outliers = self._model, self._missing, self._outliers
        energy, magnitude = self._project(pixels)
        if pixels:
            is_selected = self._engine.array_module.zeros_like(energy, bool)
            is_selected[pixels[0], 0, pixels[1]] = True
            missing = missing.keep(missing.gather(is_selected))
            self._converged.append(outliers.keep(~outliers.gather(is_selected)))
            outliers = outliers.keep(outliers.gather(is_selected))
        # The graph has measured the filled samples. A replaced one counts with its own weight.
        weight_sum, predictions = len(model.bias) + 0 * energy, self._predict(missing)
        for samples in (missing, outliers):
            misfit, weight = samples.gather(self._residuals), samples.gather(self._weight)
            residual = 0 * misfit
            if samples is outliers:
                residual = misfit + self._measure_replacement(
                    samples, self._observed.gather(samples)
                )
            weighted, inflation = residual * weight, samples.select(model.inflation)
            energy = energy + samples.sum_by_pixel((weighted**2 - misfit**2) / inflation)
            magnitude = magnitude + samples.sum_by_pixel(abs(weighted) - abs(misfit))
            weight_sum = weight_sum + samples.sum_by_pixel(weight - 1)
            self._residuals = samples.scatter(self._residuals, residual)
        deviant = find_samples(self._engine, self._residuals, self._limit, pixels)
        observed = self._observed.gather(deviant)
        candidates = Candidates(
            deviant,
            observed,
            self._predict(deviant, self._measure_replacement(deviant, observed)),
            deviant.gather(self._residuals),
            deviant.gather(self._weight),
        )
        sums = PixelSums(energy, magnitude, weight_sum, self._missing_count)
        weight = self._weigher.weigh(candidates, self._filled, self._residuals, sums)
        released = outliers.keep(
            abs(outliers.gather(self._residuals)) < outliers.select(self._limit)
        )
        weight = self._update_weights(candidates, weight, released)
        self._outliers = deviant.keep(weight < 1)
        filled = candidates.estimate + weight * (candidates.observed - candidates.estimate)
        change = self._move_samples(missing, predictions) + self._move_samples(deviant, filled)
        return cast(Array, change + self._move_samples(released, self._observed.gather(released)))

    def _refine_pixels(self, change: Array) -> None:
        """Run further E-steps at the pixels that still move, given the last step's `change`.

        The largest outlier of a pixel hides the next one, so each step uncovers only some of them.
        """
        if not self._model.synthesis.any():  # then no band depends on another
            return
        change = to_host(change)
        max_count = max(MIN_REFINED_COUNT, int(MAX_REFINED_FRACTION * change.size))
        index = np.flatnonzero(change > MIN_REFINED_CHANGE_SIGMA)
        index = np.sort(index[np.argsort(-change.ravel()[index], kind="stable")[:max_count]])
        for _ in range(MAX_REFINEMENT_COUNT):
            if not len(index):
                break
            change = to_host(self._run_step(np.divmod(index, change.shape[-1])))
            index = index[change.ravel()[index] > MAX_CONVERGED_CHANGE_SIGMA]

    def _get_result(self) -> RepairedRows:
        self._outliers, self._converged = self._outliers.join(self._converged), []
        pixel_mask = self._rows.pixel_mask
        fractions = 1 / self._model.inflation / (1 / self._model.inflation).sum()
        residual_weight, replaced_weight = pixel_mask, 0 * pixel_mask
        weight_sum = np.full(len(fractions), 1.0 * self._rows.pixel_count)
        for samples in (self._missing, self._outliers):
            replaced = 1 - samples.gather(self._weight)
            replaced_weight = replaced_weight + samples.sum_by_pixel(replaced)
            residual_weight = residual_weight - samples.sum_by_pixel(
                replaced * samples.select(fractions)
            )
            if isinstance(samples, SampleList):
                weight_sum -= to_host(samples.sum_by_band(replaced))
        return RepairedRows(
            self._filled,
            self._weight,
            replaced_weight > 0,
            residual_weight.clip(0),
            weight_sum,
        )

    def _project(self, pixels: tuple[Array, Array] | None) -> tuple[Array, Array]:
        """Update the residuals of the filled samples, and return their energy and magnitude."""
        engine, model = self._engine, self._model
        filled, pixel_mask = self._filled, self._rows.pixel_mask
        if pixels:
            mosaic = Mosaic(engine, *pixels, (1, 1), filled.shape[::2])
            filled, pixel_mask = mosaic.gather(filled), mosaic.gather(pixel_mask)
        outputs = engine.run(
            "predict",
            **describe_projection(model.analysis, model.synthesis, model.bias),
            filled=filled,
            pixel_mask=pixel_mask,
            residual_scale=model.inflation * model.residual_scale,
            energy_weight=1 / model.inflation,
        )
        sums = outputs["energy"], outputs["magnitude"]
        if not pixels:
            self._residuals = outputs["residual"]
            return sums
        mosaic.scatter(outputs["residual"], self._residuals)
        maps = 0 * self._rows.pixel_mask, 0 * self._rows.pixel_mask
        for part, target in zip(sums, maps, strict=True):
            mosaic.scatter(part, target)
        return maps

    def _measure_replacement(self, samples: SampleSet, observed: Array) -> Array:
        """Return by how many sigmas the observed samples exceed the filled ones."""
        excess: Array = observed - samples.gather(self._filled)
        return excess * samples.select(self._model.residual_scale)

    def _predict(self, samples: SampleSet, replacement: Array | float = 0.0) -> Array:
        """Return the estimate from the other bands, if the residuals include `replacement`."""
        model = self._model
        step = model.inflation.clip(0, MAX_RELAXATION) / (model.inflation * model.residual_scale)
        misfit = samples.gather(self._residuals) - replacement
        estimate: Array = samples.gather(self._filled) - misfit * samples.select(step)
        return estimate

    def _update_weights(self, candidates: Candidates, weight: Array, released: SampleSet) -> Array:
        """Store and return the candidates' `weight`, which is 1 in the pixels of a rare material.

        Such a pixel has converged to more separate runs of outliers than chance gives it.
        """
        engine, samples = self._engine, candidates.samples
        if (max_count := float(self._model.max_run_count[0])) < math.inf:
            flip_count = samples.sum_by_pixel(
                engine.to_device(abs(weight - candidates.weight) > 0.5)
            )
            flip_count = flip_count + released.sum_by_pixel(
                engine.to_device(released.gather(self._weight) < 0.5)
            )
        self._weight = samples.scatter(released.scatter(self._weight, 1.0), weight)
        if max_count < math.inf:
            run_count = self._weigher.count_runs(samples, self._weight, self._residuals)
            is_material = (run_count > max_count) & (flip_count < 0.5)
            self._material_mask = self._material_mask + engine.to_device(is_material)
            weight = (weight + samples.gather(self._material_mask)).clip(0, 1)
            self._weight = samples.scatter(self._weight, weight)
        return weight

    def _move_samples(self, samples: SampleSet, values: Array) -> Array:
        """Write `values` into the filled samples, and return each pixel's change in sigmas."""
        steps = abs(values - samples.gather(self._filled))
        self._filled = samples.scatter(self._filled, values)
        return samples.sum_by_pixel(steps * samples.select(self._model.residual_scale))
