"""What an ingest does with Ray: it runs its tasks on a cluster, or reads a `ray.data.Dataset`."""
