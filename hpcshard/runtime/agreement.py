"""The check that begins every communicating call: do all ranks mean the same thing?

Ranks compare a hash of the call's signature. Only if the hashes differ do they exchange the
signatures themselves, to raise the same, readable error everywhere.
"""

from collections.abc import Mapping
from typing import NoReturn

from .answers import Answers, allgather_answers
from .call_names import users_name
from .clock import running_time
from .eager import MOST_EAGER_RANKS, eager_buffers_of
from .group import Group
from .hashes import (
    HASH_BYTES,
    IN_STEP,
    MISMATCH,
    Signature,
    combined,
    flags_in,
    hash_of,
    with_flags,
)
from .ranks import Runs, from_runs, name_ranks
from .tasks import NOTHING, Steps, begun

_ERROR, _KIND, _ASKS, _OFFER = "(error)", "(kind of error)", "(asks)", "(offer)"
_WITHDRAWN, _AFTER_INTERRUPT, _CALLED = "(withdrawn)", "(after an interrupt)", "(called)"
_HAS_WITHDRAWN, _IS_AFTER, _IS_BEFORE = 2, 4, 8  # flags
_TIME_FOR_A_SIGNAL = 1.0  # seconds by which Ctrl-C may reach one rank later than another
_MOST_SHOWN = 4


class RankError(RuntimeError):
    """Ranks disagree about a call, or some found their own arguments bad.

    All ranks of a collective call raise it. The call has changed nothing, and the job can go on.

    >>> try:
    ...     _ = hs.all_reduce(np.ones(1 + hs.get_rank()))
    ... except hs.RankError as error:
    ...     assert "all_reduce: ranks disagree on shape: (1,) on rank 0, (2,) on" in str(error)
    """

    __module__ = "hpcshard"


def compare_hashes(group: Group, call_hash: bytes) -> Steps[int | None]:
    """Tell every member which flags any has raised; or None, if their hashes differ."""
    if group.whole_segment is not None:
        return (yield from group.whole_segment.compare(call_hash))
    if group.size <= MOST_EAGER_RANKS:
        buffers = eager_buffers_of(group)
        return (yield from buffers.exchange(call_hash, buffers.bare))
    theirs = bytearray(HASH_BYTES)
    for ahead, behind in group.partners(group.members):
        requests = [group.receive(theirs, behind), group.send(call_hash, ahead)]
        yield from group.wait((requests, [behind, ahead]))
        if theirs != call_hash:
            call_hash = combined(call_hash, bytes(theirs))
    return flags_in(call_hash)


def compare(group: Group, digest: bytes) -> Steps[bool]:
    """Tell every member whether all have the same digest."""
    return (yield from compare_hashes(group, with_flags(digest, 0))) is not None


def allreduce_flags(group: Group, flags: int) -> Steps[int]:
    """Tell members that are known to be in the same call which flags any of them has raised."""
    raised = yield from compare_hashes(group, with_flags(IN_STEP, flags))
    if raised is None:
        raise RankError("the ranks are in different calls; unset HPCSHARD_CHECK to see which")
    return raised


def agree(group: Group, signature: Signature) -> Steps[None]:
    """Return on all members if they have the same signature, else raise on all."""
    while not (yield from compare(group, hash_of(signature))):
        yield from raise_mismatch(group, signature)


def agree_to_begin(group: Group, signature: Signature) -> Steps[None]:
    """Do `agree` for a call that has further steps, which a rank that has withdrawn would skip.

    A save after Ctrl-C may look just like one that the signal is about to interrupt on a peer.
    """
    scheduler, queue = group.scheduler, group.queue_name
    while True:
        yield from agree(group, signature)
        standing = _IS_AFTER if scheduler.is_after_interrupt(queue) else _IS_BEFORE
        mine = _HAS_WITHDRAWN if scheduler.is_withdrawn(queue) else standing
        flags = yield from begun(allreduce_flags(group, mine))
        if flags == _IS_AFTER | _IS_BEFORE:
            yield from _time_for_a_signal(group) if standing == _IS_BEFORE else ()
            mine = _HAS_WITHDRAWN if scheduler.is_withdrawn(queue) else standing
            flags = yield from begun(allreduce_flags(group, mine))
        if mine == _HAS_WITHDRAWN:
            raise RankError(f"{users_name(signature['operation'])} was interrupted")
        if not flags & _HAS_WITHDRAWN:
            return


def raise_mismatch(group: Group, signature: Signature, offer: str = "") -> Steps[None]:
    """Follow up a failed comparison by raising the reason.

    It returns only if the comparison is to be repeated: because some ranks `ask`, who have then
    been given ``offer``, or because some were still in a call that they have withdrawn from.
    """
    if answers := (yield from _allgather_unless_withdrawn(group, {**signature, _OFFER: offer})):
        _raise_any_fault(signature["operation"], answers)


def ask(group: Group, operation: str, offer: str) -> Steps[list[str]]:
    """Take part in a call's check without its whole signature, and learn the others' offers."""
    answers = yield from _show_mismatch(group, {"operation": operation, _ASKS: "", _OFFER: offer})
    _raise_any_fault(operation, answers)
    return list(answers[_OFFER])


def raise_on_all_ranks(group: Group, operation: str, error: Exception) -> Steps[NoReturn]:
    """Take part in a call's check, to say that this rank's arguments are bad.

    If all ranks made the same kind of mistake each raises its own error, else a `RankError`.
    """
    kind = type(error).__name__
    mine = {"operation": operation, _KIND: kind, _ERROR: f"{kind}: {error}"}
    answers = yield from _show_mismatch(group, mine)
    if len(from_runs(answers[_KIND][kind])) == group.size:
        raise error
    raise RankError(f"{users_name(operation)}: {list_errors(answers[_ERROR])}") from error


def list_errors(errors: Mapping[str, Runs]) -> str:
    """Say which ranks failed, and how."""
    return _some([f"{name_ranks(runs)} failed with {text}" for text, runs in errors.items()], "; ")


def list_differences(values: Mapping[str, Runs]) -> str:
    """Say which ranks have which value."""
    return _some([f"{text} on {name_ranks(runs)}" for text, runs in values.items()], ", ")


def _show_mismatch(group: Group, mine: Signature) -> Steps[Answers]:
    while True:
        yield from compare(group, MISMATCH)
        if answers := (yield from _allgather_unless_withdrawn(group, mine)):
            return answers


def _allgather_unless_withdrawn(group: Group, mine: Signature) -> Steps[Answers | None]:
    """Gather answers after a mismatch; or return None, if the check is to be repeated.

    A call ends here if its rank has been interrupted. So does one that meets the call which
    another rank makes after its interrupt, as that rank has skipped this one.
    """
    scheduler, queue, name = group.scheduler, group.queue_name, users_name(mine["operation"])
    if scheduler.is_withdrawn(queue):
        scheduler.withdraw_first(queue)
        yield from begun(allgather_answers(group, {_WITHDRAWN: ""}))
        raise RankError(f"{name} was interrupted, and the other ranks never made it")
    is_after = scheduler.is_after_interrupt(queue)
    told = {**mine, _AFTER_INTERRUPT: str(is_after), _CALLED: name}
    answers = yield from begun(allgather_answers(group, told))
    if _WITHDRAWN in answers:
        return None
    after, called = answers.pop(_AFTER_INTERRUPT), answers.pop(_CALLED)
    if len(answers["operation"]) > 1:
        answers["operation"] = called
    if len(after) == 1 or _ASKS in answers or _ERROR in answers:
        return answers
    if is_after:
        return None
    yield from _time_for_a_signal(group)
    scheduler.withdraw_first(queue)
    raise RankError(f"{name}: {name_ranks(after['True'])} skipped it after a KeyboardInterrupt")


def _time_for_a_signal(group: Group) -> Steps[None]:
    deadline = running_time() + _TIME_FOR_A_SIGNAL
    while running_time() < deadline and not group.scheduler.is_withdrawn(group.queue_name):
        yield NOTHING


def _raise_any_fault(operation: str, answers: Answers) -> None:
    operation = users_name(operation)
    if _ERROR in answers:
        raise RankError(f"{operation}: {list_errors(answers[_ERROR])}")
    for name, values in answers.items():
        if len(values) > 1 and name != _OFFER:
            raise RankError(f"{operation}: ranks disagree on {name}: {list_differences(values)}")
    if _ASKS not in answers:
        raise RankError(f"{operation}: ranks disagree on the form of the call's arguments")


def _some(items: list[str], separator: str) -> str:
    more = [f"and {len(items) - _MOST_SHOWN} more"] if len(items) > _MOST_SHOWN else []
    return separator.join(items[:_MOST_SHOWN] + more)
