"""One compute stream beside the communicators, each of which serves one collective at a time."""


class Timeline:
    """In seconds from the start of a unit's pass. A communicator has the name of its axis."""

    def __init__(self) -> None:
        self.now = 0.0  # when the compute stream is next free
        self.computing = 0.0
        self.communicating = 0.0
        self.first_use: dict[str, float] = {}
        self._free_at: dict[str, float] = {}

    @property
    def exposed(self) -> float:
        return self.now - self.computing

    def compute(self, seconds: float) -> None:
        self.now += seconds
        self.computing += seconds

    def start(self, axis: str, seconds: float) -> float:
        """Launches a collective, and returns when it will end."""
        if not seconds:
            return self.now
        self.first_use.setdefault(axis, self.now)
        self.communicating += seconds
        self._free_at[axis] = max(self._free_at.get(axis, 0), self.now) + seconds
        return self._free_at[axis]

    def wait(self, end: float) -> None:
        self.now = max(self.now, end)

    def communicate(self, axis: str, seconds: float) -> None:
        """A collective that nothing runs beside."""
        self.wait(self.start(axis, seconds))
