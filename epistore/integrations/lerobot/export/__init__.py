"""Writing a store or a view as a LeRobot folder."""
