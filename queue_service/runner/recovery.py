"""Looks after the claims of a process that is dead, or too stuck to renew them itself."""

from collections.abc import Sequence
from time import monotonic

from queue_service.runner.board import Beacon, Board, Cause, fingerprint
from queue_service.runner.claim import Settlement
from queue_service.runner.outcomes import Outcome
from queue_service.runner.shift import Casualty
from queue_service.runner.worker import Worker
from queue_service.storage import leases
from queue_service.storage.database import RUNNER_PATIENCE
from queue_service.storage.transaction import Row, Transaction
from queue_service.times import micros


def settle(tx: Transaction, worker: Worker, casualties: Sequence[Casualty]) -> list[Settlement]:
    """The running items get the blame that is theirs, and the rest are given back at once."""
    settlements = []
    running = {casualty.beacon.item_id for casualty in casualties}
    for casualty in casualties:
        token = casualty.beacon.token
        worker.queue.database.terminate(token ^ casualty.beacon.item_id)
        rows = leases.lock_held(tx, token, [casualty.beacon.item_id])
        outcomes = [_outcome(worker, casualty, row) for row in rows]
        others = [
            item_id for item_id in _held(tx, worker, casualty.beacon) if item_id not in running
        ]
        running.update(others)
        settlements.append(Settlement(token, rows, outcomes, others, length=casualty.length))
    return settlements


def death(worker: Worker, row: Row, ending: str = "ended or lost its lease") -> Outcome:
    return worker.blame(row, f"The process {ending} while running only this item.", killer=True)


def renew_overdue(workers: Sequence[Worker], board: Board) -> float | None:
    """Renew what the runner should have. Return when to do so again, or None if it is back."""
    by_fingerprint = {fingerprint(worker.queue.name): worker for worker in workers}
    overdue = [beacon for beacon in board.beacons() if beacon.renew_by < monotonic()]
    for beacon in overdue:
        if worker := by_fingerprint.get(beacon.queue):
            _renew(worker, beacon)
    return min((beacon.lease_time / 4 for beacon in overdue), default=None)


def _renew(worker: Worker, beacon: Beacon) -> None:
    def renew(tx: Transaction) -> None:
        ids = list({beacon.item_id, *_held(tx, worker, beacon)})
        leases.extend(tx, beacon.token, ids, micros(beacon.lease_time))

    worker.queue.database.write(renew, patience=RUNNER_PATIENCE)


def _held(tx: Transaction, worker: Worker, beacon: Beacon) -> list[int]:
    return leases.held_by(tx, worker.queue.name, beacon.token, micros(beacon.lease_time + 1))


def _outcome(worker: Worker, casualty: Casualty, row: Row) -> Outcome:
    if casualty.cause is Cause.CRASHED and casualty.beacon.alone:
        return death(worker, row, casualty.ending)
    return worker.interrupted(row, casualty.cause)
