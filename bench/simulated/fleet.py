"""A seeded fleet for the report. Its readings are this machine's real ones, varied."""

import copy
import random

from batchyard.lifecycle.history import Usage
from batchyard.probing.store import Reading
from batchyard.survey.gather import Fleet, Row
from batchyard.survey.scores import Scaling, Score, Step

MODELS = {
    "Intel(R) Xeon(R) CPU E5-2630 v3 @ 2.40GHz": (3, 32, 17),
    "Intel(R) Xeon(R) Gold 6230 CPU @ 2.10GHz": (4, 80, 21),
    "Intel(R) Xeon(R) CPU X5650 @ 2.67GHz": (2, 24, 11),
    "AMD EPYC 7452 32-Core Processor": (3, 128, 27),
    "AMD EPYC 9654 96-Core Processor": (4, 384, 38),
}
SYSTEMS = [
    ("almalinux", "9.4", "5.14.0-427.el9"),
    ("rocky", "9.5", "5.14.0-503.el9"),
    ("debian", "12", "6.1.0-28-amd64"),
]


def fleet(results, nodes, sites, seed=1):
    chance, made = random.Random(seed), Fleet()
    for site in (f"site-{number:02}" for number in range(sites)):
        system, pools = chance.choice(SYSTEMS), chance.sample(list(MODELS), 3)
        for number in range(nodes // sites + (int(site[5:]) < nodes % sites)):
            pool, model, own = "abc"[number % 3], pools[number % 3], copy.deepcopy(results)
            (level, cores, speed), name = MODELS[model], f"{pool}-{number // 3 + 1}"
            flags = [
                flag for flag in own["cpu"]["flags"] if not flag.startswith({2: "avx", 3: "avx512", 4: "-"}[level])
            ]
            own["cpu"] |= {
                "model": model,
                "vendor": model[:5].split()[0],
                "level": level,
                "cores": cores,
                "flags": flags,
            }
            own["os"] = {"id": system[0], "version": system[1], "name": f"{system[0]} {system[1]}"}
            own["kernel"]["release"] = system[2] if chance.random() > 0.02 else "5.14.0-284.el9"
            own["memory"] |= {"gib": cores * 1.96, "now": {"available_gib": chance.uniform(0, cores * 1.9)}}
            own["disks"]["now"]["root_free_gib"] = chance.uniform(1, 200)
            own["clock"]["offset"] = 0.0 if chance.random() > 0.005 else chance.uniform(-90, 90)
            own["cvmfs"]["present"] = chance.random() > 0.01
            about = {"node": name, "pool": pool, "site": site, "identity": f"{chance.getrandbits(64):016x}"}
            speed *= 1 if chance.random() > 0.005 else 0.6
            scores = [chance.gauss(speed, speed / 40) for _ in range(cores)]
            health = chance.choices(["well", "drained", "down"], [95, 3, 2])[0]
            state = "running", {"well": "busy", "drained": "draining", "down": "down"}[health], ""
            score = Score(model=model, python="3.11", scores=scores, wall_scores=scores, **about)
            made.rows.append(Row("grid", site, pool, name, health, *state, Reading(results=own, **about), score))
        made.usage += [("grid", Usage(site, pool, 9e4, 3, 1e8, 40, 600, 0.9999)) for pool in (*"abc", None)]
    steps = [Step(nodes=count, bytes=count * 10**9, seconds=max(9, count * 0.8)) for count in (1, 2, 4, 8, 16, 32)]
    made.storage.append(("grid", Scaling(url="root://eos.example.org//data/run1.root", steps=steps)))
    return made
