"""A Maze dataset as its generator writes it."""

import json

import numpy as np
from PIL import Image

from tests.expected import Expected


def play(images, moves, first_image):
    """The lines of an episode, and the episode. Its images are saved in the folder `images`."""
    rng = np.random.default_rng(first_image)
    images.mkdir(parents=True, exist_ok=True)
    maze = f"[(0, 1), (1, {first_image})];(0, 0);(4, 4)"
    lines, frames = [], []
    for step in range(moves + 1):
        number = first_image + step
        Image.fromarray(rng.integers(256, size=(24, 32, 3), dtype=np.uint8)).save(
            images / f"{number}.jpg"
        )
        with Image.open(images / f"{number}.jpg") as image:
            frames.append(np.asarray(image))
        move = {
            "actions": int(rng.integers(4)),
            "rewards": 1 if step == moves - 1 else -0.004,
            "episode_starts": float(step == 0),
            "maze": maze,
        }
        lines.append({**(move if step < moves else lines[-1]), "obs": f"{number}.npy"})
    fields = {
        "frames/image": np.stack(frames),
        "actions": np.array([line["actions"] for line in lines], np.int32),
        "rewards": np.array([line["rewards"] for line in lines], np.float32),
    }
    return lines, Expected(fields, attrs={"maze": maze, "incomplete": None})


def write(file, lines):
    file.write_text("".join(f"{x if isinstance(x, str) else json.dumps(x)}\n" for x in lines))
    return file


def build(folder):
    played = [play(folder / "images", *each) for each in ((3, 0), (1, 8), (5, 12), (2, 100))]
    write(folder / "dataset.jsonl", [line for lines, _ in played for line in lines])
    for _, episode in played:
        episode.attrs["splits"] = ["dataset"]
    return [episode for _, episode in played]
