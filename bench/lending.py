"""How violations end on a simulated farm: batchyard's decision beside two baselines, and beside an exact solver."""

import argparse
import time
from collections import Counter
from statistics import median

from batchyard.leases.relief import relieve
from farm.rivals import exact, hill_climbing, stop_all
from farm.scenes import small_scene
from farm.world import TIGHTEST, World

DECIDERS = {
    "batchyard": lambda scene, sources: relieve(scene, sources, time.process_time),
    "hill climbing": hill_climbing,
    "stop all": stop_all,
}
COUNTS = ("violations", "missed limits", "migrations", "suspensions", "stops")
HOURS = ("core-hours run", "core-hours lost", "weighted by priority")


def farm(seeds):
    print(
        f"224 hosts and 1,000 leases for 12 hours, seeds {seeds[0]} to {seeds[-1]}; the tightest limit is {TIGHTEST} s"
    )
    for name, decider in DECIDERS.items():
        worlds = [World(seed, decider).run() for seed in seeds]
        tally, seconds = sum((world.tally for world in worlds), Counter()), [s for w in worlds for s in w.decisions]
        print(f"  {name}: " + ", ".join(f"{tally[key]:,.0f} {key}" for key in (*COUNTS, *HOURS)))
        print(f"    lost in each: {', '.join(format(world.tally['core-hours lost'], '.0f') for world in worlds)}")
        print(f"    a decision: median {median(seconds) * 1000:.1f} ms, at most {max(seconds):.2f} s", flush=True)


def queue():
    for leases in (1000, 10_000):
        print(
            f"Serving {leases:,} waiting leases on 224 hosts: {World(1, None, leases=leases).admission_seconds():.2f} s"
        )


def small(seeds):
    scenes = [scene for scene in map(small_scene, seeds) if scene.violated]
    least = [exact(scene, scene.violated).cost for scene in scenes]
    print(f"Cost above the least, on {len(scenes)} small scenes (target: 5%)")
    for name, decider in DECIDERS.items():
        costs = [decider(scene, scene.violated).cost for scene in scenes]
        gaps = [cost / best - 1 for cost, best in zip(costs, least, strict=True)]
        counts = f"{sum(gap < 1e-9 for gap in gaps)} are exact, {sum(gap > 0.05 for gap in gaps)} above 5%"
        print(f"  {name}: in all {sum(costs) / sum(least) - 1:.2%}, {counts}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="The first.")
    parser.add_argument("--farms", type=int, default=5)
    parser.add_argument("--scenes", type=int, default=1000)
    given = parser.parse_args()
    queue()
    if given.scenes:
        small(range(given.seed, given.seed + given.scenes))
    if given.farms:
        farm(range(given.seed, given.seed + given.farms))
