"""Clean scenes made of dead leaves, photographs, balls and spots, coloured with field spectra."""

import numpy as np
from numpy.random import RandomState

from fidnet.data.materials import Materials
from fidnet_runtime.training_api import Array, Float32Array, apply_spectral_matrix, blur_images

_MANY_MATERIALS_FRACTION = 0.1
_WEAVE_FRACTION = 0.12
_PIGMENT_FRACTION = 0.5
_DARK_BACKGROUND_FRACTION = 0.35


def log_uniform(rng: RandomState, low: float, high: float) -> float:
    return float(low * (high / low) ** rng.uniform())


def generate_synthetic_scene(
    materials: Materials, bands: int, side: int, rng: RandomState
) -> Float32Array:
    """(bands, side, side) in 0 to 1."""
    maximum = 100 if rng.uniform() < _MANY_MATERIALS_FRACTION else 20
    palette = _draw_palette(materials, bands, round(log_uniform(rng, maximum / 7, maximum)), rng)
    probabilities = {
        _draw_dead_leaves: 0.47,
        _draw_photograph: 0.3,
        _draw_balls: 0.15,
        _draw_spots: 0.08,
    }
    draw_abundances = list(probabilities)[
        rng.choice(len(probabilities), p=list(probabilities.values()))
    ]
    abundances = draw_abundances(materials, len(palette), side, rng)
    if rng.uniform() < _WEAVE_FRACTION:
        covered = _draw_texture(materials, side, rng) < rng.normal(0.5)
        abundances *= 1 + log_uniform(rng, 0.02, 0.5) * np.tanh(_draw_weave(side, rng)) * covered
    abundances = blur_images(abundances, log_uniform(rng, 0.2, 1.2))
    scene = apply_spectral_matrix(palette.T, abundances)
    return np.asarray(scene / max(scene.max(), 1e-6))


def _draw_palette(materials: Materials, bands: int, count: int, rng: RandomState) -> Array:
    """Field spectra as they are, or tinted like the dyes and paints of a laboratory scene."""
    library = materials.spectra[rng.randint(len(materials.spectra), size=count)]
    length = library.shape[1]
    positions = np.linspace(0, rng.uniform(0.2, 1) * (length - 1), bands)
    palette = np.array([np.interp(positions, np.arange(length), row) for row in library])
    if rng.uniform() < _PIGMENT_FRACTION:
        centers, widths = rng.uniform(size=(count, 3, 1)), rng.uniform(0.03, 0.2, (count, 3, 1))
        edges = np.tanh((np.linspace(0, 1, bands) - centers) / widths)
        palette *= np.exp((edges * rng.normal(0, 0.5, (count, 3, 1))).sum(axis=1))
    brightness = rng.uniform(0.2, 1, (count, 1))
    return np.asarray(palette / palette.mean(axis=1, keepdims=True).clip(1e-6) * brightness)


def _crop_photograph(materials: Materials, side: int, rng: RandomState) -> Float32Array:
    picture = materials.photographs[rng.randint(len(materials.photographs))] / np.float32(255)
    # Halving also averages away the photograph's own noise.
    for _ in range(rng.randint(1, 3)):
        if min(picture.shape[1:]) >= 2 * side:
            picture = _sum_pixel_pairs(picture)[:, :-1, :-1] / 4
    missing = [(0, max(0, side - size)) for size in picture.shape[1:]]
    picture = np.pad(picture, [(0, 0), *missing], mode="reflect")
    top, left = (rng.randint(size - side + 1) for size in picture.shape[1:])
    return np.asarray(picture[:, top : top + side, left : left + side], np.float32)


def _draw_photograph(materials: Materials, count: int, side: int, rng: RandomState) -> Float32Array:
    """Assign each material the pixels near one colour of a photograph, with its shading."""
    picture = _crop_photograph(materials, side, rng)
    color = blur_images(picture, 0.7)
    centers = color.reshape(len(color), -1)[:, rng.randint(side * side, size=count)]
    distances = np.square(color - centers.T[:, :, None, None]).mean(axis=1)
    fractions = np.exp((distances.min(axis=0) - distances) / log_uniform(rng, 0.003, 0.08))
    shading = picture.mean(axis=0) ** rng.uniform(0.7, 2.2)
    return np.asarray(fractions / fractions.sum(axis=0) * shading, np.float32)


def _draw_dead_leaves(
    materials: Materials, count: int, side: int, rng: RandomState
) -> Float32Array:
    """Overlapping shapes of all sizes, each a shaded and textured mix of two materials."""
    leaves = round(log_uniform(rng, 4, 600))
    labels = _draw_leaf_labels(leaves, 2 * side, rng)
    textures = np.array([_draw_texture(materials, side, rng) for _ in range(4)])
    textures = textures.repeat(2, axis=1).repeat(2, axis=2)

    def draw_field(strength: float) -> Array:
        amounts = strength * rng.exponential(size=leaves + 1) * (rng.rand(leaves + 1) < 0.7)
        choice = rng.randint(len(textures), size=leaves + 1)[labels]
        return np.asarray(np.take_along_axis(textures, choice[None], 0)[0] * amounts[labels])

    brightness = rng.uniform(0.4, 1, leaves + 1)
    if rng.uniform() < _DARK_BACKGROUND_FRACTION:
        brightness[0] = 0.02
    shading = brightness[labels] * (1 + np.tanh(draw_field(log_uniform(rng, 0.02, 0.4))))
    blend = rng.normal(-1.5, 1, leaves + 1)[labels] + draw_field(log_uniform(rng, 0.05, 1))
    second_fraction = (1 + np.tanh(blend)) / 2
    first, second = rng.randint(count, size=(2, leaves + 1))[:, labels]
    material = np.arange(count)[:, None, None]
    fractions = (first == material) * (1 - second_fraction) + (second == material) * second_fraction
    return np.asarray(_sum_pixel_pairs(fractions * shading), np.float32)


def _draw_balls(materials: Materials, count: int, side: int, rng: RandomState) -> Float32Array:
    """Smooth, lit objects with a gloss on a dark table, as in a laboratory."""
    abundances = np.zeros((count, side, side), np.float32)
    background = np.exp(log_uniform(rng, 0.02, 0.4) * _draw_texture(materials, side, rng))
    abundances[0] = log_uniform(rng, 0.005, 0.2) * background
    rows, columns = np.indices((side, side))
    light = np.array([*rng.normal(0, 0.5, 2), 1])
    for _ in range(rng.randint(1, 7)):
        radii = side * log_uniform(rng, 0.1, 0.7) * rng.uniform(0.7, 1.3, 2)
        row, column = rng.uniform(0, side, 2)
        down, across = (rows - row) / radii[0], (columns - column) / radii[1]
        inside = 1 - down**2 - across**2
        normals = np.stack([down, across, np.sqrt(inside.clip(0))])
        illumination = np.tensordot(light / np.linalg.norm(light), normals, 1).clip(0, 1)
        surface_texture = log_uniform(rng, 0.05, 1) * _draw_texture(materials, side, rng)
        blend = (1 + np.tanh(surface_texture + rng.normal(0, 1, 3) @ normals.swapaxes(0, 1))) / 2
        cover = (inside * radii.min() / 2 + 0.5).clip(0, 1)
        abundances *= 1 - cover
        gloss = rng.uniform() * illumination ** log_uniform(rng, 20, 500)
        for fraction in (blend * (illumination + 0.08), (1 - blend) * (illumination + 0.08), gloss):
            abundances[rng.randint(count)] += fraction * cover
    return abundances


def _draw_spots(materials: Materials, count: int, side: int, rng: RandomState) -> Float32Array:
    """Particles or stained cells, from one pixel across to a few."""
    shape = (count, side, side)
    spots = (rng.rand(*shape) < log_uniform(rng, 0.002, 0.1) / count) * rng.rand(*shape)
    return blur_images(spots.astype(np.float32), log_uniform(rng, 0.3, 2)) + np.float32(1e-3)


def _draw_weave(side: int, rng: RandomState) -> Array:
    """Crop rows, cloth or tiles: one or two waves, down to the finest that pixels can show."""
    rows, columns = np.indices((side, side))
    angle, period = rng.uniform(0, np.pi) * rng.randint(2), log_uniform(rng, 2.1, 12)
    bend = rng.normal(0, 1e-3) * rng.randint(2) * (rows**2 + columns**2)
    phases = [
        2 * np.pi * (rows * np.cos(turn) + columns * np.sin(turn) + bend) / period
        for turn in angle + np.pi / 2 * np.arange(rng.randint(1, 3))
    ]
    return np.asarray(np.cos(np.add(phases, rng.uniform(0, 7))).sum(axis=0))


def _draw_leaf_labels(leaves: int, side: int, rng: RandomState) -> Array:
    labels = np.zeros((side, side), int)
    rows, columns = np.indices(labels.shape, np.float32)
    grid_angle, rectangle_fraction = rng.uniform(0, np.pi) * (rng.uniform() < 0.7), rng.uniform()
    for leaf in range(1, leaves + 1):
        radius = side * 0.35 * leaf**-0.55 * log_uniform(rng, 0.5, 2)
        stretch = log_uniform(rng, 1, 12 if rng.uniform() < 0.25 else 1.6)
        row, column = rng.uniform(0, side, 2)
        extent = 1.5 * radius * stretch
        window = tuple(
            slice(max(0, int(at - extent)), int(at + extent) + 1) for at in (row, column)
        )
        is_rectangle = rng.uniform() < rectangle_fraction
        angle = grid_angle + rng.randint(2) * np.pi / 2 if is_rectangle else rng.uniform(0, np.pi)
        down, across = rows[window] - row, columns[window] - column
        along = np.abs(down * np.cos(angle) + across * np.sin(angle)) / stretch
        lateral = np.abs(across * np.cos(angle) - down * np.sin(angle)) * stretch
        distance = np.maximum(along, lateral) if is_rectangle else np.hypot(along, lateral)
        labels[window][distance < radius] = leaf
    return labels


def _draw_texture(materials: Materials, side: int, rng: RandomState) -> Array:
    """Return a weave, a photograph, or noise with a power-law spectrum; mean 0 and deviation 1."""
    if (selector := rng.uniform()) < _WEAVE_FRACTION / 2:
        texture = _draw_weave(side, rng)
    elif selector < 0.5:
        texture = _crop_photograph(materials, side, rng).mean(axis=0)
    else:
        frequency = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side)).clip(1 / side)
        spectrum = np.fft.rfft2(rng.normal(size=(side, side))) / frequency ** rng.uniform(0.8, 3)
        texture = np.fft.irfft2(spectrum, (side, side))
    return np.asarray((texture - texture.mean()) / max(texture.std(), 1e-6))


def _sum_pixel_pairs(images: Array) -> Array:
    """Halve the last two axes. An odd last row or column stays as it is."""
    for axis in (-2, -1):
        images = np.add.reduceat(images, np.arange(0, images.shape[axis], 2), axis)
    return images
