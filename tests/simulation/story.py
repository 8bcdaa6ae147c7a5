"""What happened in a run, and what it means for a promise to break."""


class Broken(AssertionError):
    def __init__(self, promise, detail, job=None):
        super().__init__(f"{promise}: {detail}")
        self.promise, self.job = promise, job


class Story:
    def __init__(self, clock):
        self._clock = clock
        self._lines = []

    def add(self, text, job=None):
        self._lines.append((self._clock.now, job, text))

    def told(self, job=None):
        """One job's lines among the faults and elections, or all lines."""
        lines = (line for line in self._lines if job is None or line[1] in (None, job))
        return "\n".join(f"{at:8.3f} {'  ' if about else '! '}{text}" for at, about, text in lines)
