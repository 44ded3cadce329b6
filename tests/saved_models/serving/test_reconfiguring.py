"""The list of models changes, by the configuration file or by a request."""

import pytest
from google.protobuf import text_format
from tensorflow_serving.apis.model_management_pb2 import ReloadConfigRequest

from jax2tf.saved_models.serving.options import ConfigError
from tests.support.serving import (
    failure,
    model_list,
    only,
    publish,
    serving,
    wait_for,
    write_config,
)

ANY_LABEL = {"allow_version_labels_for_unavailable_models": True}


def reload(client, *models):
    message = ReloadConfigRequest()
    text_format.Parse(model_list(*models), message.config)
    return client.model.HandleReloadConfigRequest(message, 120)


def test_the_server_follows_its_config_file(scales, tmp_path, caplog):
    path = tmp_path / "models.config"
    write_config(path, ("m", scales, only(1, stable=1)))
    flags = {"model_config_file": str(path), "model_config_file_poll_wait_seconds": 0.02}
    with serving(**flags, **ANY_LABEL) as client:
        write_config(path, ("m", scales, only(1, 2, stable=1)), ("naïve model", scales, ""))
        wait_for(lambda: client.factor("na%C3%AFve%20model") == 3)
        write_config(path, ("m", scales, only(2, stable=2)))
        seen = set()
        wait_for(lambda: seen.add(client.factor("m/labels/stable")) or 2 in seen)
        assert seen <= {1, 2}
        wait_for(lambda: client.factor("na%C3%AFve%20model") == 404)

        write_config(path, ("m", scales, only(3, stable=3)))
        wait_for(lambda: "points at version 3" in caplog.text)
        assert (client.factor("m/labels/stable"), client.factor()) == (2, 2)

        path.write_text("")
        wait_for(lambda: "has no model_config_list" in caplog.text)
        assert client.factor("m/labels/stable") == 2

        publish(scales / "1", tmp_path / "elsewhere", 3)
        write_config(path, ("m", tmp_path / "elsewhere", ""))
        wait_for(lambda: client.factor("m/versions/3") == 1)


def test_a_label_at_start_up_needs_its_flag(scales, tmp_path):
    path = write_config(tmp_path / "c", ("m", scales, only(1, stable=1)))
    with pytest.raises(ConfigError, match=r"'stable' .* --allow"), serving(model_config_file=path):
        pass


@pytest.mark.parametrize("allows_new", [False, True])
def test_a_label_moves_only_to_a_version_that_is_available(scales, tmp_path, allows_new):
    for version in (1, 2):
        publish(scales / str(version), tmp_path, version)
    flags = {"allow_reload_config_requests": True, **(ANY_LABEL if allows_new else {})}
    with serving(tmp_path, **flags) as client:
        reload(client, ("m", tmp_path, only(2, stable=2)))
        (tmp_path / "0").mkdir()
        reload(client, ("m", tmp_path, only(0, 2, stable=2)))
        assert client.states() == {2: "AVAILABLE", 0: "END"}
        for broken_or_new in (0, 1):
            moved = ("m", tmp_path, only(0, 1, 2, stable=broken_or_new))
            assert failure(reload, client, moved)[0] == "FAILED_PRECONDITION"
        assert (client.factor("m/labels/stable"), client.factor("m/versions/1")) == (2, 404)

        added = ("m", tmp_path, only(1, 2, canary=1, later=9))
        if allows_new:
            reload(client, added)
            assert (client.factor("m/labels/canary"), client.factor("m/labels/later")) == (1, 404)
        else:
            assert failure(reload, client, added)[0] == "FAILED_PRECONDITION"


def test_reload_requests_are_off_by_default(scales):
    with serving(scales) as client:
        code, message = failure(reload, client, ("other", scales, ""))
        assert (code, client.factor("other")) == ("UNIMPLEMENTED", 404)
        assert "--allow_reload_config_requests" in message


def test_a_reload_request_returns_when_its_models_answer(scales, tmp_path):
    with serving(scales, allow_reload_config_requests=True) as client:
        assert reload(client, ("other", scales, only(1))).status.error_code == 0
        assert (client.factor("other"), client.factor("m")) == (1, 404)
        empty = ReloadConfigRequest()
        assert failure(client.model.HandleReloadConfigRequest, empty)[0] == "INVALID_ARGUMENT"
        code, message = failure(reload, client, ("other", scales, only(1)), ("new", tmp_path, ""))
        assert (code, "holds no version" in message) == ("UNKNOWN", True)
        assert client.factor("other") == 1
