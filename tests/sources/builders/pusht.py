import pickle

import numpy as np

from tests.expected import Expected


def save(value, path, **options):
    import torch

    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(torch.from_numpy(value) if isinstance(value, np.ndarray) else value, path, **options)


def padded(episodes):
    """Padding is not zero, so that a reader that keeps it is found out."""
    first = episodes[0]
    table = np.full((len(episodes), max(map(len, episodes)), *first.shape[1:]), 77, first.dtype)
    for row, episode in zip(table, episodes, strict=True):
        row[: len(episode)] = episode
    return table


def save_dynamo(folder, episodes):
    """Episodes, as dicts of store fields, in DynaMo's layout. Relative actions are negated."""
    actions = padded([episode["actions"] for episode in episodes])
    save(padded([episode["states"] for episode in episodes]), folder / "states.pth")
    save(actions, folder / "abs_actions.pth")
    save(-actions, folder / "rel_actions.pth")
    (folder / "seq_lengths.pkl").write_bytes(pickle.dumps([len(e["actions"]) for e in episodes]))
    for index, episode in enumerate(episodes):
        save(episode["frames/obses"], folder / "obses" / f"episode_{index:03d}.pth")


def random_episodes(lengths, size=(12, 16), seed=0):
    rng = np.random.default_rng(seed)
    return [
        {
            "frames/obses": rng.integers(0, 256, (length, *size, 3), np.uint8),
            "actions": rng.random((length, 2), np.float32),
            "states": rng.random((length, 5)),
        }
        for length in lengths
    ]


def build(folder):
    expected = []
    for split, lengths in (("train", [5, 1, 9]), ("val", [4, 2])):
        episodes = random_episodes(lengths, seed=len(lengths))
        save_dynamo(folder / split, episodes)
        expected += [Expected(episode, attrs={"splits": [split]}) for episode in episodes]
    return expected
