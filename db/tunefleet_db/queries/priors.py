"""What each device class's own trials have added to the shipped prior."""

from collections.abc import Sequence

from sqlalchemy import exists, func, select
from sqlalchemy.orm import Session

from tunefleet.search.messages import Retrained
from tunefleet.search.prior import shipped_key
from tunefleet_db.columns import now, upsert
from tunefleet_db.tables import FleetPrior, Task, Trial

_FEWEST_NEW_TRIALS = 500
_GROWTH = 4
"""It is trained again after one new trial for every so many that it was trained on."""
_MOST_TASKS = 200


def current(session: Session) -> dict[str, FleetPrior]:
    """By class. One from before an upgrade that changed the shipped prior does not count."""
    found = session.scalars(select(FleetPrior).filter_by(shipped_key=shipped_key()))
    return {prior.class_name: prior for prior in found}


def trees_of(session: Session, class_name: str) -> bytes | None:
    own = select(FleetPrior.trees).filter_by(class_name=class_name, shipped_key=shipped_key())
    return session.scalar(own)


def is_due(session: Session, class_name: str) -> bool:
    last = current(session).get(class_name)
    after, needed = (last.last_trial, last.trials // _GROWTH) if last else (0, 0)
    newer = select(Trial.id).join(Task).where(Task.class_name == class_name, Trial.id > after)
    return session.scalar(newer.offset(max(needed, _FEWEST_NEW_TRIALS) - 1).limit(1)) is not None


def last_trial(session: Session) -> int:
    return session.scalar(select(func.max(Trial.id))) or 0


def latest_tasks(session: Session, class_name: str) -> Sequence[Task]:
    """Those with results, the oldest first."""
    has_results = exists().where(Trial.task_id == Task.id, Trial.is_anchor)
    query = select(Task).where(Task.class_name == class_name, has_results)
    return session.scalars(query.order_by(Task.id.desc()).limit(_MOST_TASKS)).all()[::-1]


def store(
    session: Session, class_name: str, last_trial: int, trials: int, found: Retrained | None
) -> None:
    """Even if there was too little to train on, so that the next try waits for more."""
    values = dict.fromkeys(Retrained.__annotations__) | (vars(found) if found else {})
    values |= {"last_trial": last_trial, "trials": trials}
    values |= {"shipped_key": shipped_key(), "trained_at": now(session)}
    added = upsert(session, FleetPrior).values(class_name=class_name, **values)
    session.execute(added.on_conflict_do_update(index_elements=["class_name"], set_=values))
