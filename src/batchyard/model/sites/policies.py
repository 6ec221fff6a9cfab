"""The terms on which an owner lends hypervisors."""

import re
from collections.abc import Callable, Collection, Sequence
from fnmatch import fnmatchcase
from itertools import permutations
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from batchyard.model.errors import InputError, unknown
from batchyard.model.schema import Duration, Schema, parse_size, shown_size

Gauge = Literal["cpu", "memory", "network"]
GAUGES: tuple[Gauge, ...] = ("cpu", "memory", "network")
LEAST_SECONDS = 5  # to notice a violation, and to cut the power
MOST_POLICIES = 1000
_NUMBER = r"\s*(\d{1,9}(?:\.\d+)?)\s*"


class Amount(NamedTuple):
    """Cores, bytes or bytes a second; or a share of what the host has."""

    value: float
    is_share: bool = False


def _share(value: object) -> float:
    if not (found := re.fullmatch(rf"{_NUMBER}%\s*", str(value))) or float(found[1]) > 100:
        raise ValueError(f'{value!r:.60} is not a share from "0%" to "100%"')
    return float(found[1]) / 100


def _cores(value: object) -> float:
    if not (found := re.fullmatch(rf"{_NUMBER}cores?\s*", str(value), re.IGNORECASE)):
        raise ValueError(f'{value!r:.60} needs a unit, as in "80%" or "6 cores"')
    return float(found[1])


def parse_rate(value: object) -> float:
    """Bytes a second, from `500 Mbit/s`, `1Gbps` or `50 MB/s`. As on a wire, the units are powers of 1000."""
    unit = r"([kKmMgG])(?:([bB]it(?:/s)?|bps|b/s)|(B/s|Bps))\s*"
    if not (found := re.fullmatch(_NUMBER + unit, str(value))) or not float(found[1]):
        raise ValueError(f'{value!r:.60} is not a rate such as "500 Mbit/s" or "50 MB/s"')
    return float(found[1]) * 1000.0 ** (1 + "kmg".index(found[2].lower())) / (8 if found[3] else 1)


def shown(gauge: Gauge, value: float) -> str:
    if gauge == "cpu":
        return f"{value:.1f} cores"
    return shown_size(int(value)) if gauge == "memory" else f"{value * 8 / 1e6:.0f} Mbit/s"


def _amount(parse: Callable[[object], float], *, shares: bool = True) -> PlainValidator:
    def read(value: object) -> Amount | None:
        if value is None:
            return None
        amount = Amount(_share(value), True) if shares and "%" in str(value) else Amount(parse(value))
        if not amount.value:
            raise ValueError("a limit of nothing leaves no room for any guest")
        return amount

    return PlainValidator(read)


def _names(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Rate = Annotated[float, BeforeValidator(parse_rate)]


class Policy(Schema):
    """Limits on all that a host does, the owner's work and the guests' together."""

    hosts: Annotated[tuple[str, ...], BeforeValidator(_names)] = Field(default=("*",), min_length=1)
    cpu: Annotated[Amount | None, _amount(_cores)] = None
    memory: Annotated[Amount | None, _amount(parse_size)] = None
    network: Annotated[Amount | None, _amount(parse_rate, shares=False)] = None
    within: Duration

    @model_validator(mode="after")
    def _can_be_kept(self) -> Self:
        if not self.amounts:
            raise ValueError('a policy needs a limit: "cpu", "memory" or "network"')
        if self.within < LEAST_SECONDS:
            raise ValueError(f'noticing a violation and stopping the guests takes {LEAST_SECONDS} s; raise "within"')
        return self

    @property
    def amounts(self) -> dict[Gauge, Amount]:
        return {gauge: amount for gauge in GAUGES if (amount := getattr(self, gauge))}

    def covers(self, host: str) -> bool:
        return any(fnmatchcase(host, pattern) for pattern in self.hosts)


class Terms(Schema):
    """How careful the guests are."""

    calm: Duration = Field(default="2m", le=3600)  # type: ignore[assignment]
    margin: Annotated[float, BeforeValidator(_share)] = Field(default="10%", lt=1)  # type: ignore[assignment]
    longest_suspension: Duration = Field(default="12h")  # type: ignore[assignment]
    migration_rate: Rate = Field(default="100 MB/s")  # type: ignore[assignment]
    suspension_rate: Rate = Field(default="100 MB/s")  # type: ignore[assignment]


def _clash(low: Policy, high: Policy) -> str:
    """A higher limit makes sense only if its violation must end sooner."""
    for gauge, amount in low.amounts.items():
        other = high.amounts.get(gauge)
        if not other or other.is_share != amount.is_share or (other, high.within) == (amount, low.within):
            continue
        if other.value >= amount.value and high.within >= low.within:
            said = [f"{each.value:.0%}" if each.is_share else shown(gauge, each.value) for each in (other, amount)]
            return f"{gauge} may be above {said[0]} for {high.within:g} s, but above {said[1]} for {low.within:g} s"
    return ""


def check_policies(policies: Sequence[Policy], hosts: Collection[str], at: Callable[..., str]) -> None:
    covered = [{host for host in hosts if policy.covers(host)} for policy in policies]
    for index, policy in enumerate(policies):
        for pattern in policy.hosts:
            if not any(fnmatchcase(host, pattern) for host in covered[index]):
                raise InputError(f"{at('policies', index, 'hosts')}: {unknown('hypervisor', pattern, hosts)}")
    for low, high in permutations(range(len(policies)), 2):
        if not covered[low].isdisjoint(covered[high]) and (clash := _clash(policies[low], policies[high])):
            raise InputError(
                f"{at('policies', high)}: this contradicts the policy at {at('policies', low)}. "
                f"On {min(covered[low] & covered[high])}, {clash}.\n"
                'Every policy of a host holds. Give the higher limit the shorter time, or each its own "hosts".'
            )
