"""Where a replay is, and how it moves."""

from dataclasses import dataclass, replace

from dmon.model.timeline import Timeline

# A log without times plays this many readings a second at speed 1.
READINGS_PER_S = 5.0
# Without --speed, a replay takes the lowest of these at which it ends within a minute.
SPEEDS = (0.25, 0.5, 1, 2, 5, 10, 30, 100, 300, 1000, 3000, 10_000, 30_000, 100_000)
USUAL_LENGTH_S = 60.0


@dataclass(frozen=True)
class Playback:
    """A position on a run's timeline, a speed, and whether it is playing or paused."""

    position: float
    speed: float
    playing: bool

    @staticmethod
    def of(timeline: Timeline, position: float, playing: bool, speed: float | None = None) -> "Playback":
        length_s = (timeline.end - timeline.start) / _rate(timeline)
        usual = next((each for each in SPEEDS if each >= max(length_s / USUAL_LENGTH_S, 1)), SPEEDS[-1])
        return Playback(position, speed or usual, playing)

    def at(self, position: float, timeline: Timeline) -> "Playback":
        return replace(self, position=min(max(position, timeline.start), timeline.end))

    def after(self, seconds: float, timeline: Timeline) -> "Playback":
        """Where it is after playing for this long."""
        moved = self.at(self.position + seconds * self.speed * _rate(timeline), timeline)
        return replace(moved, playing=moved.position < timeline.end)

    def toggled(self, timeline: Timeline) -> "Playback":
        """Playing from the end starts again."""
        again = not self.playing and self.position >= timeline.end
        return Playback(timeline.start if again else self.position, self.speed, not self.playing)

    def shifted(self, faster: bool) -> "Playback":
        speeds = [each for each in SPEEDS if (each > self.speed if faster else each < self.speed)]
        return replace(self, speed=speeds[0 if faster else -1]) if speeds else self


def _rate(timeline: Timeline) -> float:
    return 1.0 if timeline.timed else READINGS_PER_S
