"""A reliable SQL-backed queue, with cron workers and resumable batches."""

import logging

from queue_service.backends.sql.schema import include_name
from queue_service.batch.catalog import Batch
from queue_service.batch.context import Context
from queue_service.batch.progress import Progress, RowError
from queue_service.batch.results import BatchOutcome
from queue_service.batch.sources.base import SourceError
from queue_service.batch.sources.csv_rows import CsvRows
from queue_service.batch.sources.query_rows import QueryRows
from queue_service.batch.sources.xlsx_rows import XlsxRows
from queue_service.errors import (
    CommitUnknown,
    DatabaseBusy,
    DatabaseError,
    DatabaseUnavailable,
    ItemFailed,
    NotFoundError,
    PayloadError,
    QueueServiceError,
    SetupError,
    UsageError,
)
from queue_service.outcomes import Fail, Requeue, SuspendQueue
from queue_service.queues.item import Item, ItemInfo, Stats
from queue_service.queues.queue import Queue
from queue_service.queues.tasks import Task
from queue_service.runner.report import Report
from queue_service.schedule import Schedule
from queue_service.service import QueueService

__all__ = [
    "Batch",
    "BatchOutcome",
    "CommitUnknown",
    "Context",
    "CsvRows",
    "DatabaseBusy",
    "DatabaseError",
    "DatabaseUnavailable",
    "Fail",
    "Item",
    "ItemFailed",
    "ItemInfo",
    "NotFoundError",
    "PayloadError",
    "Progress",
    "QueryRows",
    "Queue",
    "QueueService",
    "QueueServiceError",
    "Report",
    "Requeue",
    "RowError",
    "Schedule",
    "SetupError",
    "SourceError",
    "Stats",
    "SuspendQueue",
    "Task",
    "UsageError",
    "XlsxRows",
    "include_name",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())
