"""MCAP recordings of ROS 2, protobuf and JSON messages, put onto a grid of steps."""
