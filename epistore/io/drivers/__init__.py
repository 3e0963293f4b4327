"""One driver for each kind of server, imported on first use because aiohttp is slow to import."""

from epistore.core.errors import UsageError
from epistore.io.path import RemotePath
from epistore.io.url import Url


def remote_path(address: str) -> RemotePath:
    """The path of a URL. No request is made."""
    from epistore.io.drivers import file_systems, gcs, hub, s3, web

    url = Url.parse(address)
    if url.is_web:
        return RemotePath(web.Web(), url)
    if url.query:
        raise UsageError(
            f"{url}: options after a '?' are not read. Leave them out, and give an endpoint or "
            "a region in the environment, such as in AWS_ENDPOINT_URL."
        )
    if bucket := {"s3": s3.S3, "gs": gcs.Gcs}.get(url.scheme):
        return RemotePath(bucket(is_anonymous=url.login == "anonymous"), url)
    return RemotePath(hub.Hub() if url.scheme == "hf" else file_systems.FileSystem(), url)
