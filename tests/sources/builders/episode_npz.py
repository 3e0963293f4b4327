import numpy as np

from tests.expected import Expected


def build(folder):
    """As DrQ-v2 writes them. The second episode terminates, and the others run out of time."""
    rng = np.random.default_rng(0)
    episodes = []
    for number, length in zip((2, 9, 10), (4, 7, 3), strict=True):
        observation = rng.integers(256, size=(length + 1, 9, 16, 16), dtype=np.uint8)
        action = rng.random((length + 1, 2), np.float32)
        reward = rng.random((length + 1, 1), np.float32)
        discount = np.ones((length + 1, 1), np.float32)
        action[0], reward[0], discount[-1] = 0, 0, number != 9
        arrays = {"observation": observation, "action": action, "reward": reward}
        name = f"20240514T162803_{number}_{length}.npz"
        np.savez_compressed(folder / name, **arrays, discount=discount)
        frames, last = observation.transpose(0, 2, 3, 1), np.arange(length) == length - 1
        fields = {
            "frames/image": frames[:-1],
            "actions": action[1:],
            "rewards": reward[1:, 0],
            "discount": discount[1:, 0],
            "terminated": last & (number == 9),
            "truncated": last & (number != 9),
        }
        episodes.append(Expected(fields, {"frames/image": frames[-1]}))
    return episodes
