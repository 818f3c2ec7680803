"""Making proposals, and deciding them."""

import time
from dataclasses import replace

from backstay.core.diffs import unified
from backstay.core.names import check_message, check_number
from backstay.core.rejections import InvalidInput, NotAllowed, ProposalClosed
from backstay.store import artifacts, notes, proposals
from backstay.store.database import Transaction
from backstay.store.proposals import Proposal
from backstay.workspace import lookup, writing
from backstay.workspace.changes import Change, Content, Write
from backstay.workspace.scope import Scope
from backstay.workspace.writing import Draft


def propose(tx: Transaction, scope: Scope, change: Change, rationale: str) -> Proposal:
    check_message(rationale, "rationale")
    head = writing.latest(tx, scope, change)
    space, path = scope.space, change.path

    def drafted(tx: Transaction) -> tuple[Draft, str]:
        draft = writing.make_draft(tx, scope, change, writing.type_of(scope, change, head))
        # A clash is told now, while the author can still mend it.
        current = artifacts.content(tx, space, path, head.version) if head else b""
        writing.reconcile(tx, scope, draft, head, current)
        before = lookup.visible(tx, space, path, draft.base or 0)
        return draft, unified(before, draft.data, path, mask=scope.mask)

    draft, diff = scope.slow.result(tx, head, drafted, writing.size_of(tx, scope, change, head))
    if draft.data is not None:
        writing.check_path_free(tx, scope, path, head)
    if not diff:
        raise InvalidInput(f"The proposal would not change {path}.")
    proposal = Proposal(
        id=proposals.next_id(tx, space),
        path=path,
        base=draft.base,
        type=draft.kind,
        author=scope.actor,
        rationale=rationale,
        diff=diff,
        run=scope.run,
        thread=scope.thread,
        at=time.time(),
    )
    proposals.add(tx, space, proposal, draft.data)
    scope.log(tx, "proposal.opened", {**_facts(proposal), "rationale": rationale})
    return proposal


def accept(
    tx: Transaction, scope: Scope, number: int, content: Content | None, base: int | None
) -> Proposal:
    proposal = _open(tx, scope, number)
    scope.require_person("accept a proposal")
    if scope.actor == proposal.author:
        raise NotAllowed(f"{scope.actor} made proposal {number}, so someone else must accept it.")
    head = artifacts.find(tx, scope.space, proposal.path)
    if content is None and base is not None:
        raise InvalidInput("A base goes with changed content. A proposal has its own.")

    def planned(tx: Transaction) -> writing.Plan:
        if content is None:
            return writing.plan(tx, scope, _as_proposed(tx, scope, proposal), head)
        change = Write(proposal.path, content, base=proposal.base if base is None else base)
        kind = writing.type_of(scope, change, head) or proposal.type
        return writing.plan(tx, scope, writing.make_draft(tx, scope, change, kind), head)

    size = writing.size_of(tx, scope, Write(proposal.path, content or proposal.diff), head)
    plan = scope.slow.result(tx, head, planned, size)
    landed = writing.add_revision(tx, scope, proposal.path, plan, head, number)
    accepted = replace(
        proposal, status="accepted", amended=content is not None, version=landed.version
    )
    return _decide(tx, scope, accepted)


def reject(tx: Transaction, scope: Scope, number: int, reason: str) -> Proposal:
    proposal = _open(tx, scope, number)
    scope.require_person("reject a proposal")
    check_message(reason, "reason")
    return _decide(tx, scope, replace(proposal, status="rejected", reason=reason))


def withdraw(tx: Transaction, scope: Scope, number: int) -> Proposal:
    proposal = _open(tx, scope, number)
    if scope.actor != proposal.author:
        raise NotAllowed(f"Only {proposal.author}, who made proposal {number}, can withdraw it.")
    return _decide(tx, scope, replace(proposal, status="withdrawn"))


def _open(tx: Transaction, scope: Scope, number: int) -> Proposal:
    proposal = proposals.get(tx, scope.space, check_number(number, "proposal's id"))
    if proposal.status != "open":
        raise ProposalClosed(f"Proposal {number} was {proposal.status} by {proposal.decided_by}.")
    return proposal


def _as_proposed(tx: Transaction, scope: Scope, proposal: Proposal) -> Draft:
    path, base = proposal.path, proposal.base
    data = proposals.content(tx, scope.space, proposal.id)
    head = artifacts.find(tx, scope.space, path)
    kind = proposal.type or (head.type if head else None)
    if data is None:
        return Draft(path, base, None, kind, action="archived")
    if proposal.type and proposal.type not in scope.types:
        # Its author's handle validated it. Only a merge would need the type again.
        return Draft(path, base, data, kind)
    return writing.validated(
        scope, path, base, data, kind or scope.types.name_at(path), stored=True
    )


def _decide(tx: Transaction, scope: Scope, proposal: Proposal) -> Proposal:
    proposal = replace(proposal, decided_by=scope.actor)
    proposals.update(tx, scope.space, proposal)
    outcome = {"reason": proposal.reason, "amended": proposal.amended, "version": proposal.version}
    seq = scope.log(tx, f"proposal.{proposal.status}", {**_facts(proposal), **outcome})
    if proposal.thread:
        notes.deliver(tx, scope.space, proposal.thread, seq)
    return proposal


def _facts(proposal: Proposal) -> dict[str, object]:
    named = {name: getattr(proposal, name) for name in ("author", "thread", "path", "base")}
    return {"proposal": proposal.id, **named}
