"""Small random scenes, with every kind of obstacle."""

from random import Random

from batchyard.leases.scene import Guest, Host, Limit, Load, Scene, Stake
from batchyard.providers.placement import Room
from batchyard.providers.protocol import Shape

GIB = 1 << 30


def small_scene(seed, most_guests=4):
    """Up to three hosts whose owners are busy, and up to three whose owners are not."""
    random, hosts = Random(seed), {}
    stakes = {
        number: Stake(
            random.choice((1, 2, 4, 8)),
            random.choice((0, 0, 1, 5, 20)),
            work=random.expovariate(1 / 20000),
            sleepless=random.choice(("", "", "it is interactive")),
        )
        for number in range(1, 9)
    }
    busy = random.randint(1, 3)
    for index in range(busy + random.randint(0, 3)):
        name, guests = f"hv{index}", []
        room = Room(name, 64, 60 * GIB, [random.choice((30, 500, 500)) * GIB], closed=random.random() < 0.05)
        for slot in range(random.randint(1, most_guests) if index < busy else random.randint(0, 2)):
            size = random.choice((1, 2, 4)), random.choice((1, 2, 4, 8)) * GIB, 10 * GIB
            shape = Shape(f"w{index}-{slot}", "", *size, {}, "apart" * (random.random() < 0.1))
            load = Load(
                shape.cpus * random.uniform(0.3, 1), shape.memory * random.uniform(0.5, 1), random.uniform(0, 5e6)
            )
            pinned = "it has its host's GPU" * (random.random() < 0.05)
            guests.append(Guest(shape, random.choice(list(stakes)), load, random.randrange(GIB), "image", pinned))
            room.give(shape)
        limits = [
            Limit("cpu", 13, random.choice((20, 60, 120, 300))),
            Limit("memory", 48 * GIB, random.choice((30, 120))),
        ]
        limits += [Limit("cpu", 15.5, 10)] * (random.random() < 0.3) + [Limit("network", 1e8, 60)] * (
            random.random() < 0.2
        )
        cpu = random.uniform(8, 14) if index < busy else random.uniform(0, 4)
        owner = Load(cpu, random.uniform(2, 44 if index < busy else 30) * GIB, random.uniform(0, 8e7))
        lasted = {limit: limit.within / 6 for limit in limits}
        lacking = {"image": GIB} if random.random() < 0.2 else {}
        hosts[name] = Host(room, tuple(limits), owner, tuple(guests), owner, lasted, lacking=lacking)
    return Scene(hosts, stakes, random.choice((1e8, 3e8, 1e9)), random.choice((1e8, 5e8)), 0.1)
