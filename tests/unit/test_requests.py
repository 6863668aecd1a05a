import pytest
from hypothesis import given
from hypothesis import strategies as st

from changeover import Fleet, Refused, Rollout, Suspend
from changeover.api.requests import REQUESTS
from changeover.objects import merge_patch

JSON = st.recursive(
    st.booleans() | st.integers() | st.floats() | st.text(max_size=12),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=8,
)


@pytest.mark.parametrize(
    ("typed", "seconds"), [("90", 90), (90, 90), ("5m", 300), ("1H30M", 5400), (" 1.5 s", 1.5), ("250ms", 0.25)]
)
def test_durations(typed, seconds):
    assert Suspend.parse({"target": "rayjob/a", "checkpoint_timeout": typed}).checkpoint_timeout == seconds


@pytest.mark.parametrize("typed", ["", "5 fortnights", "-1s", -1, True, "8d", "1.2.3", float("nan")])
def test_bad_durations(typed):
    with pytest.raises(Refused, match="checkpoint_timeout"):
        Suspend.parse({"target": "rayjob/a", "checkpoint_timeout": typed})


@pytest.mark.parametrize("path", ["health", "/a b", "/a/../b", "/%2e%2E/x", "/a%2f..%2fb", "/a#b", "/a\r\nHost: x"])
def test_a_probe_cannot_lead_out_of_the_pod_proxy(path):
    with pytest.raises(Refused, match="probe"):
        Rollout.parse({"target": "rayservice/a", "probe": path})


@pytest.mark.parametrize(
    "header", ["Impersonate-User: admin", "authorization: Bearer s3cret", "X: s3cret\nY: b", "s3cret"]
)
def test_a_probe_header_cannot_speak_to_the_api_server_and_is_not_quoted(header):
    with pytest.raises(Refused, match="probe_header") as raised:
        Rollout.parse({"target": "rayservice/a", "probe_header": [header]})
    assert "s3cret" not in str(raised.value)


def test_a_fleet_refuses_options_that_its_operation_does_not_take():
    with pytest.raises(Refused, match="adopt_runtime does not apply to suspend"):
        Fleet.parse({"operation": "suspend", "all": True, "adopt_runtime": True})


@given(st.data())
def test_any_input_is_accepted_unchanged_by_a_round_trip_or_refused(data):
    model = data.draw(st.sampled_from([*REQUESTS.values(), Fleet]))
    fields = data.draw(st.dictionaries(st.sampled_from(list(model.model_fields)), JSON, max_size=2))
    try:
        request = model.parse(
            ({"operation": "restart", "all": True} if model is Fleet else {"target": "rayjob/a"}) | fields
        )
    except Refused as error:
        assert len(str(error)) < 2000
    else:
        assert model.parse(request.json_value()).model_dump() == request.model_dump()


def apply(target, patch):
    if not isinstance(patch, dict):
        return patch
    base = target if isinstance(target, dict) else {}
    kept = {key: value for key, value in base.items() if key not in patch}
    return kept | {key: apply(base.get(key), value) for key, value in patch.items() if value is not None}


PLAIN = st.recursive(
    st.integers() | st.lists(st.integers()), lambda inner: st.dictionaries(st.sampled_from("abc"), inner)
)


@given(*[st.dictionaries(st.sampled_from("abc"), PLAIN)] * 2)
def test_a_merge_patch_turns_one_value_into_the_other(before, after):
    assert apply(before, merge_patch(before, after)) == after
