"""The event classes: their traits, pairs, text and equality."""

import copy
import pickle

import attrs
import pytest

from kprof import events as ev

HOST = ev.AllocDescriptor("Host", "grid", 0x7F00AB10, 64)
DEVICE = ev.AllocDescriptor("Cuda", "grid copy", 0x7F00CD20, 64)
BEGINS = [
    ev.BeginParallelForEvent,
    ev.BeginParallelReduceEvent,
    ev.BeginParallelScanEvent,
    ev.BeginFenceEvent,
]
ENDS = [
    ev.EndParallelForEvent,
    ev.EndParallelReduceEvent,
    ev.EndParallelScanEvent,
    ev.EndFenceEvent,
]
DATA = [ev.AllocateDataEvent, ev.DeallocateDataEvent]
SECTION_USES = [
    ev.StartProfileSectionEvent,
    ev.StopProfileSectionEvent,
    ev.DestroyProfileSectionEvent,
]
EXAMPLES = [
    *((t("axpy", 3, 9), '{name = "axpy", dev_id = 3, event_id = 9}') for t in BEGINS),
    *((t(9), "{event_id = 9}") for t in ENDS),
    *((t(HOST), '{name = "grid", space = "Host", ptr = 0x7f00ab10, size = 64}') for t in DATA),
    (
        ev.BeginDeepCopyEvent(DEVICE, HOST),
        '{src = "grid" (Host, 0x7f00ab10) -> dst = "grid copy" (Cuda, 0x7f00cd20) of size 64}',
    ),
    (ev.EndDeepCopyEvent(), "{}"),
    (ev.CreateProfileSectionEvent("halo", 4), '{name = "halo", section_id = 4}'),
    *((t(4), "{section_id = 4}") for t in SECTION_USES),
    (ev.PushRegionEvent("solve"), '{name = "solve"}'),
    (ev.PopRegionEvent(), "{}"),
    (ev.ProfileEvent("converged"), '{name = "converged"}'),
]
for_each_example = pytest.mark.parametrize(
    "event", [e for e, _ in EXAMPLES], ids=lambda e: type(e).__name__
)


def test_there_are_19_core_types_and_six_more():
    assert len(ev.EVENT_TYPES) == 19
    assert set(ev.EVENT_TYPES) == {type(event) for event, _ in EXAMPLES}
    kprof_types = (ev.BeginCompileEvent, ev.EndCompileEvent, ev.DeviceTimeEvent)
    other_kokkos_types = (ev.DualViewModifyEvent, ev.DualViewSyncEvent, ev.DeclareMetadataEvent)
    assert (*ev.EVENT_TYPES, *kprof_types, *other_kokkos_types) == ev.ALL_EVENT_TYPES


@pytest.mark.parametrize(
    ("trait", "members"),
    [
        (ev.Event, ev.EVENT_TYPES),
        (ev.BeginEvent, BEGINS),
        (ev.EndEvent, ENDS),
        (ev.DataEvent, DATA),
        (ev.ProfileSectionManipulationEvent, SECTION_USES),
        (
            ev.NamedEvent,
            [*BEGINS, ev.CreateProfileSectionEvent, ev.PushRegionEvent, ev.ProfileEvent],
        ),
    ],
)
def test_each_trait_has_exactly_its_subclasses(trait, members):
    assert {t for t in ev.EVENT_TYPES if issubclass(t, trait)} == set(members)
    assert {type(e) for e, _ in EXAMPLES if isinstance(e, trait)} == set(members)


def test_traits_work_in_match():
    match ev.BeginFenceEvent("wait", 2, 7):
        case ev.EndEvent():
            fields_matched = None
        case ev.BeginEvent(name, event_id=event_id):
            fields_matched = (name, event_id)
    assert fields_matched == ("wait", 7)


def test_get_name_gives_the_name_that_a_type_is_exported_by():
    assert ev.get_name(ev.DestroyProfileSectionEvent) == "DestroyProfileSectionEvent"
    assert all(getattr(ev, ev.get_name(t)) is t for t in ev.ALL_EVENT_TYPES)
    with pytest.raises(TypeError, match=r"kprof\.events"):
        ev.get_name(int)


@pytest.mark.parametrize(
    ("opening", "closing"),
    [
        *zip(BEGINS, ENDS, strict=True),
        DATA,
        (ev.BeginDeepCopyEvent, ev.EndDeepCopyEvent),
        (ev.CreateProfileSectionEvent, ev.DestroyProfileSectionEvent),
        (ev.StartProfileSectionEvent, ev.StopProfileSectionEvent),
        (ev.PushRegionEvent, ev.PopRegionEvent),
        (ev.BeginCompileEvent, ev.EndCompileEvent),
    ],
)
def test_paired_event_gives_the_end_type(opening, closing):
    assert ev.paired_event(opening) is closing


def test_a_mark_has_no_pair():
    with pytest.raises(TypeError, match="ProfileEvent opens nothing"):
        ev.paired_event(ev.ProfileEvent)


@pytest.mark.parametrize(("event", "text"), EXAMPLES)
def test_exact_text(event, text):
    assert str(event) == f"{ev.get_name(type(event))}: {text}"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ('say "hi"', r"say \"hi\""),
        ("C:\\new", r"C:\\new"),
        ("a\nb\x1b[2J", r"a\nb\x1b[2J"),
        ("\ud800 \u202e", r"\ud800 \u202e"),
        ("求解 👩‍🔬", "求解 👩‍🔬"),
    ],
)
def test_names_are_escaped_wherever_they_appear(name, text):
    block = ev.AllocDescriptor(name=name)
    assert str(ev.PushRegionEvent(name)) == f'PushRegionEvent: {{name = "{text}"}}'
    assert f'name = "{text}"' in str(ev.AllocateDataEvent(block))
    assert str(ev.BeginDeepCopyEvent(block, block)).count(f'"{text}"') == 2


@for_each_example
def test_an_event_is_a_plain_value(event):
    assert type(event)(**attrs.asdict(event, recurse=False)) == event
    assert copy.copy(event) == pickle.loads(pickle.dumps(event)) == event
    assert isinstance(type(event)(), ev.Event)
    assert [other for other, _ in EXAMPLES if other == event] == [event]
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        event.time_ns = 1


@for_each_example
def test_time_pid_and_track_do_not_affect_equality_hash_or_text(event):
    elsewhere = attrs.evolve(event, time_ns=5, pid=6, track_id=7)
    assert (elsewhere, hash(elsewhere), str(elsewhere)) == (event, hash(event), str(event))
    assert (elsewhere.time_ns, elsewhere.pid, elsewhere.track_id) == (5, 6, 7)


def test_every_other_field_affects_equality():
    variants = [("a", 1, 2), ("b", 1, 2), ("a", 0, 2), ("a", 1, 0)]
    assert len({ev.BeginParallelForEvent(*fields) for fields in variants}) == 4
    with pytest.raises(TypeError):
        ev.ProfileEvent("a", 5)


def test_device_ids_have_the_layout_of_kokkos():
    assert ev.device_id("OpenMP") == 0x01000001
    assert ev.device_id("Cuda", device=3, instance=5) == 0x02060005
    assert [ev.space_name(i) for i in (1, 0x06000001, 0xFF000000)] == [
        "Serial",
        "Threads",
        "Unknown",
    ]
    with pytest.raises(ValueError, match="0 to 127"):
        ev.device_id("Cuda", device=128)
    with pytest.raises(ValueError, match="use one of Serial"):
        ev.device_id("GPU")
