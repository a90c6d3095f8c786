"""A step's time: what each resource needs at its peak rate, and what turns those times into the step's price."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Work:
    """Seconds on the busiest device."""

    hbm: dict[str, float] = field(default_factory=dict)  # by what is read, with any wait to unpack it
    matrix: float = 0
    links: float = 0
    hidden: float = 0  # in which an operation multiplies while it reads, so that two of the above count them
    overhead: float = 0  # by which operations outlast their slowest resource: fixed costs, whole tiles, vector work

    @classmethod
    def of_operation(cls, name: str, *, hbm: float, matrix: float = 0, seconds: float = 0) -> "Work":
        """`name` is what it reads. It takes `seconds`, if that is longer than either resource needs."""
        return cls({name: hbm}, matrix, hidden=min(hbm, matrix), overhead=max(seconds - max(hbm, matrix), 0))

    def __add__(self, other: "Work") -> "Work":
        return Work(
            {name: self.hbm.get(name, 0) + other.hbm.get(name, 0) for name in self.hbm | other.hbm},
            self.matrix + other.matrix,
            self.links + other.links,
            self.hidden + other.hidden,
            self.overhead + other.overhead,
        )

    def __rmul__(self, times: float) -> "Work":
        hbm = {name: times * seconds for name, seconds in self.hbm.items()}
        return Work(hbm, times * self.matrix, times * self.links, times * self.hidden, times * self.overhead)

    @property
    def by_resource(self) -> dict[str, float]:
        return {"HBM": sum(self.hbm.values()), "matrix units": self.matrix, "links": self.links}

    @property
    def bound_by(self) -> str:
        resource = max(self.by_resource, key=self.by_resource.__getitem__)
        return f"HBM: {max(self.hbm, key=self.hbm.__getitem__)}" if resource == "HBM" else resource


def overlapped(work: Work) -> float:
    """The bound: all resources are busy at once, at their peak rates."""
    return max(work.by_resource.values())


def added_up(work: Work) -> float:
    """The price: operations run one after another."""
    return sum(work.by_resource.values()) - work.hidden + work.overhead
