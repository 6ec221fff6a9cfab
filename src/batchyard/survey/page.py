"""The report as one page, which needs no network and runs no script but its own."""

import base64
import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from batchyard.model.errors import printable
from batchyard.model.schema import shown_duration, shown_time
from batchyard.survey import plots, sheet
from batchyard.survey.compare import as_text
from batchyard.survey.gather import HEALTH, Fleet
from batchyard.survey.scores import by_site_and_model, overheads

MOST_CHARTS = 100  # further properties get their counts as text
_BARS = 10
_FIRST_COLUMNS = "name site pool health os.name kernel.release cpu.model cpu.level cpu.cores memory.gib db12"


@dataclass(frozen=True)
class Distribution:
    name: str
    nodes: int  # that have a value
    counts: dict[str, int]
    caption: str = ""
    numbers: Sequence[float] = ()

    @property
    def chart(self) -> str:
        return plots.histogram(self.numbers) if self.numbers else plots.bars(self.counts)


def _distribution(name: str, values: list[Any]) -> Distribution:
    counts, caption = Counter(values := [value for value in values if value is not None]), ""
    if len(counts) > 1 and all(isinstance(value, tuple) for value in counts):
        items: Counter[str] = Counter()
        for value, times in counts.items():
            items.update(dict.fromkeys(value, times))
        rare = Counter({item: times for item, times in items.items() if times < len(values)})
        caption = f"The items that some lack; all have {len(items) - len(rare)} others."
        counts = rare or counts
    elif len(counts) > _BARS and all(type(value) in (int, float) for value in counts):
        return Distribution(name, len(values), {f"{min(values):g} to {max(values):g}": len(values)}, numbers=values)
    shown: Counter[str] = Counter()
    is_numeric = all(type(value) in (int, float) for value in counts)
    for value, times in sorted(counts.items()) if is_numeric else counts.most_common(_BARS):
        shown[as_text(value) or "(empty)"] += times
    if len(counts) > _BARS:
        caption = f"{caption} The commonest {_BARS} of {len(counts):,}."
    return Distribution(name, len(values), dict(shown), caption.strip())


def _encoded(columns: dict[str, list[Any]]) -> list[dict[str, Any]]:
    """Each column's few values once, and for each row a number."""
    table = []
    for name, cells in columns.items():
        numbers = {cell: number for number, cell in enumerate(dict.fromkeys(cells))}
        values = [cell if cell is None or type(cell) in (int, float) else as_text(cell) for cell in numbers]
        table.append({"name": name, "values": values, "rows": [numbers[cell] for cell in cells]})
    return table


def _text(value: object) -> object:
    return printable(value) if type(value) is str else "" if value is None else value


def page(fleet: Fleet) -> str:
    own, columns = files(__package__), sheet.columns(fleet.rows)
    names, left_out = sheet.properties(fleet.rows)
    found = [_distribution(name, columns[name]) for name in names if name not in ("clock.time", "clock.within")]
    varying = [each for each in found if each.numbers or len(each.counts) > 1 or each.caption]
    charted = {each.name for each in varying[:MOST_CHARTS]}
    cores: defaultdict[str, list[float]] = defaultdict(list)
    for score in sorted(fleet.scores, key=lambda score: (score.site, score.model)):
        cores[f"{score.site}: {'the host ' + score.node if score.is_host else score.model}"] += score.scores
    odd = {key: [getattr(each, key) for each in fleet.outliers] for key in ("node", "site", "cluster")}
    odd["finding"] = [each.text for each in fleet.outliers]
    script = own.joinpath("page.js").read_text()
    templates = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, finalize=_text
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    templates.filters |= {"time": shown_time, "duration": lambda seconds: seconds and shown_duration(seconds)}
    return templates.from_string(own.joinpath("page.html.j2").read_text()).render(
        fleet=fleet,
        words=HEALTH,
        totals=Counter(row.health for row in fleet.rows),
        charted=[each for each in varying if each.name in charted],
        plain=[each for each in found if each.name not in charted],
        left_out=left_out,
        cpu=by_site_and_model(fleet.scores),
        cpu_chart=plots.boxes(cores) if cores else "",
        overheads=overheads(fleet.scores),
        storage=[(cluster, each, plots.scaling(each)) for cluster, each in fleet.storage],
        tables={
            "nodes": {"columns": _encoded(columns), "shown": _FIRST_COLUMNS.split()},
            "outliers": {"columns": _encoded(odd), "shown": list(odd)},
        },
        style=Markup(own.joinpath("page.css").read_text()),
        script=Markup(script),
        script_sum=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
