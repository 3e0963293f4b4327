import json

from tests.expected import Expected
from tests.sources.hdf5_files import flags, noise, write


def build(folder):
    arrays, episodes = {}, []
    for number, length in ((0, 5), (2, 8), (10, 4)):
        longer = {
            ("obs/agent/qpos", "observations/agent/qpos"): noise(length + 1, 9),
            ("obs/sensor_data/base/rgb", "frames/sensor_data/base/rgb"): noise(
                length + 1, 8, 6, 3, dtype="uint8"
            ),
            ("env_states/actors/cube",) * 2: noise(length + 1, 13),
        }
        # Success ends nothing here, so `terminated` may be set on any step.
        steps = {"actions": noise(length, 2), "terminated": flags(length, 1, length - 1)}
        steps |= {"truncated": flags(length), "success": flags(length, 1)}
        own = steps | {key: rows for (key, _), rows in longer.items()}
        arrays |= {f"traj_{number}/{key}": rows for key, rows in own.items()}
        fields = steps | {name: rows[:-1] for (_, name), rows in longer.items()}
        final = {name: rows[-1] for (_, name), rows in longer.items()}
        episodes.append(Expected(fields, final, {"env_id": "PickCube-v1", "episode_seed": number}))
    write(folder / "trajectory.h5", arrays)
    described = [{"episode_id": number, "episode_seed": number} for number in (0, 2, 10)]
    description = {"env_info": {"env_id": "PickCube-v1"}, "episodes": described}
    (folder / "trajectory.json").write_text(json.dumps(description))
    return episodes
