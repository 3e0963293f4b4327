import re
import runpy

import epistore
from tests.on_ray.sealed import ROOT


def test_behaviour_cloning_learns_cartpole(cluster, samples, path, capsys):
    store = epistore.ingest(samples / "rllib/cartpole_large", path)
    runpy.run_path(f"{ROOT}/examples/rllib_cloning.py")["main"](str(path))
    returns = [float(found) for found in re.findall(r"return (\S+)", capsys.readouterr().out)]
    print(f"recorded {store.returns.mean():.1f} in {store!r}, cloned {returns}")
    assert returns[0] < 50
    assert returns[-1] > 0.75 * store.returns.mean()
