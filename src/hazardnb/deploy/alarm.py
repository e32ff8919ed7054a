"""From per-frame scores to alarms: the temporal filter that starts one, and the hysteresis that ends it."""

from collections import deque
from dataclasses import dataclass
from statistics import median

from hazardnb.data.inputs import DEFAULT_FRAME_RATE, MIN_FRAME_INTERVAL_SECONDS

WINDOW_SECONDS = 1.0
MIN_FLAGGED_FRACTION = 0.7
INTERVAL_HISTORY_LENGTH = 5
TOLERANCE_SECONDS = 1e-6
RELEASE_SECONDS = 10.0
RELEASE_FRAME_COUNT = 3  # So that one missed frame of a time-lapse does not end an event.


class Alarm:
    """Is active while frames were flagged during 70% of the last `seconds`, at any frame rate.

    A frame stands for the interval since the previous frame, with two exceptions for faulty clocks. An
    interval under 2 ms, or a negative one, is replaced by the typical (recent median) interval. The frame
    after a gap in the recording stands for one typical interval, and not for the gap.
    """

    def __init__(self, seconds: float = WINDOW_SECONDS) -> None:
        self.seconds = seconds
        self._time = 0.0
        self._previous_flagged: bool | None = None
        self._recent_intervals: deque[float] = deque(maxlen=INTERVAL_HISTORY_LENGTH)
        self._flagged_spans: deque[tuple[float, float]] = deque()  # start and end times

    def step(self, flagged: bool, elapsed: float) -> bool:
        """Process the next frame and return whether the alarm is active.

        Args:
            flagged: Whether the frame's score exceeds the threshold.
            elapsed: The seconds since the previous frame. It may be 0 for the first.
        """
        if not elapsed > MIN_FRAME_INTERVAL_SECONDS - TOLERANCE_SECONDS:
            is_first_frame = self._previous_flagged is None
            elapsed = 0.0 if is_first_frame else self._get_typical_interval(default=1 / DEFAULT_FRAME_RATE)
        duration = self._compute_frame_duration(elapsed)
        if elapsed:
            self._recent_intervals.append(elapsed)
        # A gap between two flagged frames is skipped, so that it does not interrupt an active alarm.
        self._time += duration if flagged and self._previous_flagged else elapsed
        self._previous_flagged = bool(flagged)
        if flagged:
            self._flagged_spans.append((self._time - duration, self._time))

        window_start = self._time - self.seconds
        while self._flagged_spans and self._flagged_spans[0][1] <= window_start:
            self._flagged_spans.popleft()
        flagged_seconds = sum(end - max(start, window_start) for start, end in self._flagged_spans)
        return flagged_seconds > MIN_FLAGGED_FRACTION * self.seconds - TOLERANCE_SECONDS

    def _get_typical_interval(self, default: float) -> float:
        return median(self._recent_intervals) if self._recent_intervals else default

    def _compute_frame_duration(self, elapsed: float) -> float:
        """Return the seconds that a frame stands for: `elapsed`, unless that is a gap."""
        half_window = self.seconds / 2
        typical_interval = self._get_typical_interval(default=half_window)
        is_gap = elapsed > half_window + TOLERANCE_SECONDS and elapsed > 1.5 * typical_interval
        return min(typical_interval, half_window) if is_gap else elapsed


@dataclass(frozen=True)
class AlarmState:
    """The alarm after one frame.

    Attributes:
        score: The frame's score.
        is_flagged: Whether it exceeds the threshold.
        is_active: The output of the temporal filter.
    """

    score: float
    is_flagged: bool
    is_active: bool


class AlarmFilter:
    """Applies an `Alarm` to each video in a sequence of videos and still images."""

    def __init__(self) -> None:
        self._alarm = Alarm()

    def update(self, score: float, threshold: float, elapsed: float | None) -> AlarmState:
        """Process the next frame, which is flagged if `score` exceeds `threshold`.

        `elapsed` is the seconds since the previous frame: 0 starts a video, and None marks a still image,
        whose alarm is active if it is flagged.
        """
        is_flagged = bool(score > threshold)
        if not elapsed:
            self._alarm = Alarm()
        is_active = is_flagged if elapsed is None else self._alarm.step(is_flagged, elapsed)
        return AlarmState(float(score), is_flagged, is_active)


@dataclass
class AlarmEvent:
    """One alarm, from the frame that activated it to its last flagged frame. A still image has no times."""

    start_frame: int
    end_frame: int
    start_s: float | None
    end_s: float | None
    peak_frame: int
    peak_score: float


class EventTracker:
    """Groups the frames of one file into events, with hysteresis.

    An event starts when the temporal filter becomes active, which takes sustained detections. Any flagged
    frame then extends it, until none is flagged for RELEASE_SECONDS and for RELEASE_FRAME_COUNT frames.
    Each flagged still image is an event of its own.
    """

    def __init__(self) -> None:
        self._event: AlarmEvent | None = None

    def update(self, frame_index: int, seconds: float | None, state: AlarmState) -> AlarmEvent | None:
        """Process the next frame, and return the event that it starts or extends, if any."""
        event = self._event
        if event is None or event.end_s is None or seconds is None:
            self._event = None
            if state.is_active:
                self._event = AlarmEvent(frame_index, frame_index, seconds, seconds, frame_index, state.score)
            return self._event
        if state.is_flagged:
            event.end_frame = frame_index
            event.end_s = seconds
            if state.score > event.peak_score:
                event.peak_frame = frame_index
                event.peak_score = state.score
            return event
        has_timed_out = seconds - event.end_s > RELEASE_SECONDS - TOLERANCE_SECONDS
        if has_timed_out and frame_index - event.end_frame >= RELEASE_FRAME_COUNT:
            self._event = None
        return None
