from tests.servers import s3, web
from tests.sources.stand_ins import gcs, hub

__all__ = ["gcs", "hub", "s3", "web"]
