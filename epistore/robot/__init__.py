"""From training to the robot. All but `description` needs only NumPy and Pillow.

`description` turns the samplers of some windows into a JSON document. From that document
`Preprocessing` builds the same samplers again, over the robot's latest steps in place of a store.
So there is no second way to pad, rename, map or widen a sample that could drift from the first.

A stage is one `rename`, `map` or `mix` that was applied to the windows.
"""
