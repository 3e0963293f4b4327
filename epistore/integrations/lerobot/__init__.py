"""A store as LeRobot sees it. Nothing here imports the `lerobot` package."""
