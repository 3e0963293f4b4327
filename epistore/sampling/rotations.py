"""Rotations in the forms that robots log them in, by way of unit quaternions (x, y, z, w).

These are written out because the robot's side must need nothing but NumPy. The tests hold them
to SciPy's.
"""

from collections.abc import Callable
from functools import partial
from itertools import permutations
from typing import NamedTuple

import numpy as np

from epistore.core.rows import Array

_IDENTITY = np.array([0.0, 0.0, 0.0, 1.0])


class RotationForm(NamedTuple):
    """One way to write a rotation, as `width` numbers."""

    width: int
    to_quaternion: Callable[[Array], Array]
    """Gives some rotation for any finite values, also for the zeros of padding."""
    from_quaternion: Callable[[Array], Array]


def multiply(first: Array, second: Array) -> Array:
    """The quaternion of `second` followed by `first`, as in a product of their matrices."""
    (x, y, z, w), (i, j, k, r) = np.moveaxis(first, -1, 0), np.moveaxis(second, -1, 0)
    vector = [w * i + x * r + y * k - z * j, w * j - x * k + y * r + z * i]
    vector.append(w * k + x * j - y * i + z * r)
    return np.stack([*vector, w * r - x * i - y * j - z * k], axis=-1)


def inverse(quaternion: Array) -> Array:
    inverted: Array = quaternion * [-1, -1, -1, 1]
    return inverted


def rotate(quaternion: Array, vectors: Array) -> Array:
    twice = 2 * np.cross(quaternion[..., :3], vectors)
    rotated: Array = vectors + quaternion[..., 3:] * twice + np.cross(quaternion[..., :3], twice)
    return rotated


def shorter_way(quaternion: Array) -> Array:
    """The same rotation with w >= 0. A quaternion and its negative are one rotation."""
    return np.where(quaternion[..., 3:] < 0, -quaternion, quaternion)


def _unit(vectors: Array, if_zero: Array | float = 0.0) -> Array:
    length = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.where(length == 0, if_zero, vectors / np.where(length == 0, 1, length))


def _from_quaternion(values: Array, shift: int) -> Array:
    """`shift` is 1 for the order (w, x, y, z), and 0 for (x, y, z, w)."""
    return _unit(np.roll(values, -shift, axis=-1), _IDENTITY)


def _from_vector(vector: Array) -> Array:
    angle = np.linalg.norm(vector, axis=-1, keepdims=True)
    return np.concatenate([_unit(vector) * np.sin(angle / 2), np.cos(angle / 2)], axis=-1)


def _to_vector(quaternion: Array) -> Array:
    axis, cosine = np.split(shorter_way(quaternion), [3], axis=-1)
    sine = np.linalg.norm(axis, axis=-1, keepdims=True)
    vector: Array = _unit(axis) * 2 * np.arctan2(sine, cosine)
    return vector


def _from_rows(values: Array) -> Array:
    """From the first two rows of a matrix. They are made orthonormal, since a policy's are not."""
    first, second = _unit(values[..., :3]), values[..., 3:]
    second = _unit(second - first * (first * second).sum(axis=-1, keepdims=True))
    rows = np.concatenate([first, second, np.cross(first, second)], axis=-1)
    a, b, c, d, e, f, g, h, i = np.moveaxis(rows, -1, 0)
    # Each row of this is a multiple of the quaternion, and the one with the largest diagonal
    # entry is the most exact.
    multiples = np.array(
        [
            [1 + a - e - i, b + d, c + g, h - f],
            [b + d, 1 - a + e - i, f + h, c - g],
            [c + g, f + h, 1 - a - e + i, d - b],
            [h - f, c - g, d - b, 1 + a + e + i],
        ]
    )
    best = np.einsum("ii...->i...", multiples).argmax(axis=0)
    return _unit(np.moveaxis(np.take_along_axis(multiples, best[None, None], axis=0)[0], 0, -1))


def _to_rows(quaternion: Array) -> Array:
    return np.concatenate([rotate(inverse(quaternion), axis) for axis in np.eye(3)[:2]], axis=-1)


def _from_euler(angles: Array, axes: str) -> Array:
    rotation = _IDENTITY
    for number, letter in enumerate(axes.lower()):
        turn = _from_vector(angles[..., number, None] * np.eye(3)["xyz".index(letter)])
        rotation = multiply(turn, rotation) if axes.islower() else multiply(rotation, turn)
    return rotation


def _to_euler(quaternion: Array, axes: str) -> Array:
    """Bernardes and Viollet's method (2022), which stays exact at gimbal lock."""
    if axes.isupper():  # turns about the moving axes are those about the fixed ones, in reverse
        return _to_euler(quaternion, axes[::-1].lower())[..., ::-1]
    i, j, k = map("xyz".index, axes)
    sign = (i - j) * (j - k) * (k - i) // 2
    w, first, second, third = (quaternion[..., axis] for axis in (3, i, j, k))
    a, b, c, d = w - second, first + sign * third, w + second, sign * third - first
    middle = 2 * np.arctan2(np.hypot(c, d), np.hypot(a, b)) - np.pi / 2
    half_sum, half_difference = np.arctan2(b, a), np.arctan2(d, c)
    angles = [half_sum - half_difference, middle, sign * (half_sum + half_difference)]
    wrapped: Array = (np.stack(angles, axis=-1) + np.pi) % (2 * np.pi) - np.pi
    return wrapped


FORMS = {
    "quaternion_xyzw": RotationForm(4, partial(_from_quaternion, shift=0), np.asarray),
    "quaternion_wxyz": RotationForm(
        4, partial(_from_quaternion, shift=1), partial(np.roll, shift=1, axis=-1)
    ),
    "rotation_vector": RotationForm(3, _from_vector, _to_vector),
    "rotation_6d": RotationForm(6, _from_rows, _to_rows),
    **{
        f"euler_{axes}": RotationForm(
            3, partial(_from_euler, axes=axes), partial(_to_euler, axes=axes)
        )
        for letters in ("xyz", "XYZ")
        for axes in map("".join, permutations(letters))
    },
}
