"""Queues in a beanstalkd server. Its client is imported only when a URL asks for it."""

from queue_service.backends.base import Backend
from queue_service.errors import SetupError


def is_url(target: object) -> bool:
    return str(target).startswith(("beanstalk://", "beanstalkd://"))


def open_backend(url: str, names: list[str]) -> Backend:
    try:
        from queue_service.backends.beanstalkd.backend import BeanstalkdBackend
    except ModuleNotFoundError as error:
        raise SetupError(
            f"The client for beanstalkd is missing ({error}). Install queue-service with its"
            " [beanstalkd] extra."
        ) from None
    return BeanstalkdBackend(url, names)
