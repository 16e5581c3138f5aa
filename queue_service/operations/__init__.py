"""Looking at a service and repairing it. The commands and the web app are built on these."""

from queue_service.operations.contents import cancel, delete, items, retry, show
from queue_service.operations.health_checks import Health, Problem, health
from queue_service.operations.overview import (
    Period,
    QueueStatus,
    Status,
    held_groups,
    queue_names,
    queue_status,
    status,
    throughput,
)

__all__ = [
    "Health",
    "Period",
    "Problem",
    "QueueStatus",
    "Status",
    "cancel",
    "delete",
    "health",
    "held_groups",
    "items",
    "queue_names",
    "queue_status",
    "retry",
    "show",
    "status",
    "throughput",
]
