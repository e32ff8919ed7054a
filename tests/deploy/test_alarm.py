from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from hazardnb.deploy.alarm import AlarmFilter, EventTracker


def find_events(flags, interval):
    """Return the first and last frame of each event, for a string of flags. A None interval means stills."""
    alarm_filter = AlarmFilter()
    tracker = EventTracker()
    events = {}
    for index, flag in enumerate(flags):
        elapsed = interval if index or interval is None else 0
        seconds = None if interval is None else index * interval
        if event := tracker.update(index, seconds, alarm_filter.update(int(flag), 0.5, elapsed)):
            events[event.start_frame] = event.end_frame
    return list(events.items())


def test_event_ends_after_ten_seconds_without_a_detection():
    fire = "1" * 10
    assert find_events(fire + "0" * 99 + fire, 0.1) == [(7, 118)]
    assert find_events(fire + "0" * 100 + fire, 0.1) == [(7, 9), (116, 119)]


def test_sparse_detections_extend_an_event_but_do_not_start_one():
    assert find_events("10" * 50, 0.1) == []
    assert find_events("1" * 10 + "01" * 100, 0.1) == [(7, 209)]


def test_time_lapse_event_ends_after_three_frames():
    assert find_events("00110010001", 60) == [(2, 6), (10, 10)]


@given(st.text("01", max_size=30))
def test_each_flagged_still_is_an_event(flags):
    assert find_events(flags, None) == [(index, index) for index, flag in enumerate(flags) if flag == "1"]


@given(st.lists(st.tuples(st.sampled_from("01"), st.integers(1, 70)), max_size=10))
def test_events_cover_every_active_frame_and_are_ten_seconds_apart(runs):
    flags = "".join(flag * length for flag, length in runs)
    events = find_events(flags, 0.2)
    alarm_filter = AlarmFilter()
    for index, flag in enumerate(flags):
        if alarm_filter.update(int(flag), 0.5, 0.2 if index else 0).is_active and flag == "1":
            assert any(start <= index <= end for start, end in events)
    for (_, end), (start, _) in pairwise(events):
        assert "0" * 50 in flags[end:start]
