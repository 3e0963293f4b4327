"""Speed and memory, beside the limit and the peers. `tools/bench` runs them."""
