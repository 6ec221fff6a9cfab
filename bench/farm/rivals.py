"""Other deciders, on the same model of room and time as batchyard's."""

from itertools import product

from batchyard.leases.draft import Draft
from batchyard.leases.relief import plan_of, search_seconds


def stop_all(scene, sources):
    return plan_of(Draft(scene, sources))


def _keep(draft, lease):
    draft.fates[lease] = "keep"
    for guest in draft.exposed[lease]:
        if not draft.is_relieved(draft.source_of[guest.shape.node]):
            for goal in list(draft.places_for(guest)):
                draft.send(guest, goal)
                if draft.arrive_in_time(goal):
                    break
                draft.send(guest, None)
    return draft.is_sound(lease)


def _suspend(draft, lease):
    draft.fates[lease] = "suspend"
    return not draft.scene.stakes[lease].sleepless and draft.is_sound(lease)


def _climb(draft, leases):
    """Stop these, give each in turn the best fate that it can have, and keep that if it is a gain."""
    cost, fates = sum(map(draft.cost, leases)), {lease: draft.fates[lease] for lease in leases}
    goals = [(guest, draft.goals.get(guest.shape.node)) for lease in leases for guest in draft.exposed[lease]]
    for lease in leases:
        draft.stop(lease)
    for lease in leases:
        for change in (_keep, _suspend):
            if change(draft, lease):
                break
            draft.stop(lease)
    if sum(map(draft.cost, leases)) < cost:
        return True
    draft.fates.update(fates)
    for guest, goal in goals:
        draft.send(guest, goal)
    return False


def hill_climbing(scene, sources):
    """From all stopped, a step revives one lease, if need be at the cost of one of lower priority on its hosts."""
    draft, stakes = Draft(scene, sources, search_seconds(sources)), scene.stakes
    order = sorted(draft.fates, key=lambda lease: -stakes[lease].priority)
    steps = [[lease] for lease in order]
    for lease in order:
        near = dict.fromkeys(guest.lease for host in draft.sources_of(lease) for guest in host.guests)
        steps += [[lease, other] for other in near if stakes[other].priority < stakes[lease].priority]
    while sum(_climb(draft, step) for step in steps if draft.cost(step[0])):
        pass
    return plan_of(draft)


def exact(scene, sources):
    """Branch and bound over every fate and every goal. What is undecided is stopped, which spoils nothing."""
    draft = Draft(scene, sources, search_seconds(sources))
    leases, best = sorted(draft.fates, key=lambda lease: -scene.stakes[lease].stop_cost), plan_of(draft)

    def choices(lease):
        guests = draft.exposed[lease]
        for goals in product(
            [None, *(name for name, host in scene.hosts.items() if not host.violated)], repeat=len(guests)
        ):
            draft.stop(lease)
            draft.fates[lease] = "keep"
            for guest, goal in zip(guests, goals, strict=True):
                if goal and goal not in draft.places_for(guest):
                    break
                draft.send(guest, goal)
            else:
                yield
        for fate in ("stop",) if scene.stakes[lease].sleepless else ("suspend", "stop"):
            draft.stop(lease)
            draft.fates[lease] = fate
            yield

    def branch(depth, cost):
        nonlocal best
        if depth == len(leases):
            best = plan_of(draft)
            return
        for _ in choices(lease := leases[depth]):
            more = cost + draft.cost(lease)
            if more < best.cost - 1e-6 and all(draft.is_relieved(host) and draft.is_in_time(host) for host in sources):
                branch(depth + 1, more)

    branch(0, 0)
    return best
