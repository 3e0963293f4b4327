"""RLlib's behaviour cloning on CartPole, with its offline data served from a store.

Usage: python examples/rllib_cloning.py STORE [ITERATIONS]
Needs ray[rllib].
"""

import sys

import gymnasium
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.offline.offline_data import OfflineData

import epistore


class StoreData(OfflineData):
    """RLlib reads only with `ray.data`'s own functions, so it gets a list of paths as rows."""

    def __init__(self, config):
        super().__init__(config)
        transitions = epistore.open(config.input_[0]).transitions()
        self.data = epistore.ray_dataset(transitions).random_shuffle(seed=0).materialize()


def main(path, iterations=3):
    env = gymnasium.make("CartPole-v1")
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    config = (
        BCConfig()
        .environment("CartPole-v1", **spaces)
        .offline_data(
            input_=[path],
            input_read_method="from_items",
            offline_data_class=StoreData,
            map_batches_kwargs={"concurrency": 1},
            materialize_mapped_data=True,
            dataset_num_iters_per_learner=25,
        )
        .training(lr=1e-3, train_batch_size_per_learner=256)
        .evaluation(
            evaluation_interval=1, evaluation_duration=10, evaluation_config={"explore": False}
        )
        .reporting(metrics_num_episodes_for_smoothing=10)
        .debugging(seed=0)
    )
    algorithm = config.build_algo()
    for iteration in range(int(iterations) + 1):
        evaluation = algorithm.train()["evaluation"] if iteration else algorithm.evaluate()
        returns = evaluation["env_runners"]["episode_return_mean"]
        print(f"iteration {iteration}: return {returns:.1f}")
    algorithm.stop()


if __name__ == "__main__":
    main(*sys.argv[1:])
