"""Faults to plant in an episode, each at three strengths.

A function changes the episode in place and returns the steps that it spoilt, or None if the
episode has nothing to plant that fault in. It also says, from the data alone, if a plot would not
show the fault: see `Site.is_visible`.
"""

import numpy as np

FAULTS = {}
"""By name: the function, its three strengths, and the kinds of finding that count as found."""


def fault(strengths, *kinds):
    def register(plant):
        FAULTS[plant.__name__] = plant, strengths, kinds
        return plant

    return register


class Site:
    """An episode, and what the planting needs to know of its dataset."""

    def __init__(self, episode, peers, random):
        self.episode, self.random = episode, random
        self.length = len(episode["actions"])
        self.usual_length = np.median([len(peer["actions"]) for peer in peers])
        self.state = [name for name in episode if name.startswith("observations")]
        self.main_state = max(self.state, key=lambda name: "state" in name, default=None)
        self.cameras = [name for name in episode if name.startswith("frames/")]
        self._peers = peers
        self.is_visible = True
        """Not if it lasts under 4 steps, or is no larger than what most untouched episodes have."""

    def must_exceed(self, size, measure):
        self.is_visible = size > np.median([measure(peer) for peer in self._peers])

    def show(self, name, frames):
        """Replace a camera's frames, which shows if they differ by more than the peers' do."""
        first = self.episode[name][0].astype(np.float32)
        change = np.abs(frames[0] - first).mean()
        self.must_exceed(change, lambda peer: np.abs(peer[name][0] - first).mean())
        self.episode[name] = frames

    def share(self, share):
        return max(1, round(share * self.usual_length))

    def dimension(self, name):
        """One that moves, and its least and greatest value in the dataset."""
        values = np.concatenate([peer[name] for peer in self._peers])
        moving = np.ptp(self.episode[name], axis=0) > np.ptp(values, axis=0).max() / 300
        is_switch = [len(np.unique(column)) <= 3 for column in values.T]
        at = self.random.choice(np.flatnonzero(moving & ~np.array(is_switch)))
        return at, values[:, at].min(), values[:, at].max()

    def stretch(self, size, name="actions"):
        """Steps in which that field moves at least half as much as usual, or nobody would see."""
        values = self.episode[name].reshape(self.length, -1)[:, :: 7 if "frames" in name else 1]
        speeds = np.abs(np.diff(values.astype(np.float32), axis=0)).sum(axis=1)
        size = min(size, self.length - 3)
        self.is_visible = size >= 4
        means = np.convolve(speeds, np.ones(size) / size, "valid")[1:-1]
        start = 2 + self.random.choice(np.flatnonzero(means >= min(speeds.mean() / 2, means.max())))
        return int(start), int(start + size)

    def camera(self):
        return self.cameras[self.random.integers(len(self.cameras))]

    def take(self, steps, names=None):
        for name in names or [name for name in self.episode if name != "timestamp"]:
            self.episode[name] = self.episode[name][steps]
        if not names:
            self.episode["timestamp"] = np.arange(len(steps)) * self.episode["timestamp"][1]
        return 0, len(steps)

    def delay(self, names, steps):
        if steps > self.length / 4:
            return None
        return self.take((np.arange(self.length) - steps).clip(0), names)

    def rest(self, at, share):
        """One step repeats, under a sensor's noise."""
        size = self.share(share)
        self.is_visible = size >= 4
        self.take(np.insert(np.arange(self.length), at, np.full(size, at)))
        for name in self.state:
            values = self.episode[name]
            noise = self.random.normal(size=values[at : at + size].shape)
            values[at : at + size] += noise * np.ptp(values, axis=0) / 5000
        return at, at + size + 1


@fault((0.2, 0.4, 0.8), "idle")
def idle_start(site, share):
    return site.rest(0, share)


@fault((0.2, 0.4, 0.8), "idle")
def idle_end(site, share):
    return site.rest(site.length - 1, share)


@fault((0.2, 0.4, 0.8), "idle")
def pause(site, share):
    return site.rest(site.stretch(1)[0], share)


def _leap(site, name, share, lasts):
    if name is None:
        return None
    (at, low, high), step = site.dimension(name), int(site.random.integers(2, site.length - 2))
    sign = 1 if site.episode[name][step, at] < (low + high) / 2 else -1
    site.episode[name][step : None if lasts else step + 1, at] += sign * share * (high - low)
    size = share * (high - low)
    site.must_exceed(size, lambda peer: np.abs(np.diff(peer[name][:, at])).max(initial=0))
    return step, step + 1


@fault((0.25, 0.5, 1), "spike")
def action_spike(site, share):
    return _leap(site, "actions", share, lasts=False)


@fault((0.25, 0.5, 1), "spike")
def state_spike(site, share):
    return _leap(site, site.main_state, share, lasts=False)


@fault((0.25, 0.5, 1), "jump")
def action_jump(site, share):
    return _leap(site, "actions", share, lasts=True)


@fault((0.25, 0.5, 1), "jump")
def state_jump(site, share):
    return _leap(site, site.main_state, share, lasts=True)


@fault((0.1, 0.2, 0.4), "stuck")
def stuck_action(site, share):
    (at, _, high), (start, stop) = site.dimension("actions"), site.stretch(site.share(share))
    site.episode["actions"][start:stop, at] = high
    return start, stop


@fault((0.15, 0.3, 0.6), "not_following")
def state_stops(site, share):
    if not site.state:
        return None
    start, stop = site.stretch(site.share(share))
    for name in site.state:
        site.episode[name][start:stop] = site.episode[name][start - 1]
    return start, stop


@fault((2, 4, 8), "action_lag")
def state_lags(site, steps):
    return site.delay(site.state + site.cameras, steps) if site.state else None


@fault((2, 4, 8), "camera_lag")
def camera_lags(site, steps):
    return site.delay([site.camera()], steps) if site.cameras else None


@fault((0.1, 0.2, 0.4), "frozen")
def camera_freezes(site, share):
    if not site.cameras:
        return None
    frames = site.episode[name := site.camera()]
    start, stop = site.stretch(site.share(share), name)
    frames[start:stop] = frames[start - 1]
    return start, stop


@fault((1, 3, 10), "time_gap")
def lost_steps(site, count):
    times, step = site.episode["timestamp"], int(site.random.integers(2, site.length - 2))
    times[step:] += count * times[1]
    return step - 1, step + 1


@fault((1, 3, 10), "time_reversal")
def clock_set_back(site, count):
    times, step = site.episode["timestamp"], int(site.random.integers(2, site.length - 2))
    times[step:] -= (count + 1) * times[1]
    return step - 1, step + 1


@fault((0.35, 0.2, 0.1), "short")
def cut_short(site, share):
    return site.take(np.arange(min(site.length, max(2, site.share(share)))))


@fault((3, 4, 6), "long")
def far_too_long(site, times):
    """It goes back and forth."""
    steps = np.arange(site.share(times)) % (2 * site.length - 2)
    return site.take(np.minimum(steps, 2 * site.length - 2 - steps))


@fault((0.01, 0.001, 0), "never_moves")
def gripper_unused(site, share):
    """Its motion shrinks to that share. It is the last dimension of an arm that has one."""
    actions = site.episode["actions"]
    at = 6 if actions.shape[1] == 14 else -1
    if actions.shape[1] < 4 or not np.ptp(actions[:, at]):
        return None
    actions[:, at] = actions[0, at] + share * (actions[:, at] - actions[0, at])
    return 0, site.length


@fault((1, 1, 1), "cameras_swapped")
def cameras_swapped(site, _):
    if len(site.cameras) < 2:
        return None
    one, other = site.random.choice(site.cameras, 2, replace=False)
    frames, site.episode[other] = site.episode[other], site.episode[one]
    site.show(one, frames)
    return 0, site.length


@fault((0.04, 0.08, 0.16), "camera_moved")
def camera_moved(site, share):
    """The first camera, which is not on a wrist."""
    if not site.cameras:
        return None
    frames = site.episode[site.cameras[0]]
    rows, columns = ((np.arange(n) - round(share * n)).clip(0) for n in frames.shape[1:3])
    site.show(site.cameras[0], frames[:, rows][:, :, columns])
    return 0, site.length


@fault((0.25, 0.5, 1), "covered", "camera_moved", "black")
def camera_covered(site, share):
    """That share of the picture, from the middle of the episode on."""
    if not site.cameras:
        return None
    frames = site.episode[site.camera()]
    hidden = frames[site.length // 2 :, :, : round(share * frames.shape[2])]
    hidden[:] = site.random.integers(35, 45, hidden.shape, np.uint8)
    return site.length // 2, site.length


@fault((1, 1, 1), "colours_swapped")
def red_and_blue_swapped(site, _):
    if not site.cameras:
        return None
    frames = site.episode[name := site.camera()]
    site.episode[name] = frames.reshape(*frames.shape[:3], -1, 3)[..., ::-1].reshape(frames.shape)
    return 0, site.length


@fault(("misspelt", "test 2", ""), "odd_task", "missing_task")
def task_text(site, text):
    usual = site.episode.attrs["task"]
    site.episode.attrs["task"] = usual[:5] + usual[6:] if text == "misspelt" else text
    return 0, site.length
