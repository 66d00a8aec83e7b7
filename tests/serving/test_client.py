"""The REST client, against a mock server on loopback and, if installed, the real server."""

import json
import re
import shutil
import socket
import subprocess
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
import requests
import tensorflow as tf
from google.protobuf.json_format import MessageToDict
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import tfnetlocal as nl
from tests.paths import STORED
from tfnetlocal.contextuality.tasks.datasets import cycle_data
from tfnetlocal.io.context_data import write_dataset
from tfnetlocal.serving import client
from tfnetlocal.serving.exporting import export
from tfnetlocal.serving.loading import load_model
from tfnetlocal.serving.predictor import PredictionFailed

ROUTE = re.compile(r"/v1/models/(\w+)(?:/versions/(\d+))?(/metadata|:predict)")
QUEUE_TIMEOUT = 429, {"error": "Run() timeout exceeded while waiting in batching queue"}


class MockServingHandler(BaseHTTPRequestHandler):
    """The metadata and columnar predict calls of TF Serving's documented API."""

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.paths.append(self.path)
        status, response = self.create_response(body)
        content = response if isinstance(response, bytes) else json.dumps(response).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_GET

    def create_response(self, body):
        if not (route := ROUTE.fullmatch(self.path)):
            return 400, {"error": f"Malformed request: {self.command} {self.path}"}
        name = route[1]
        versions = self.server.models.get(name, {})
        version = int(route[2] or max(versions, default=0))
        if version not in versions:
            return 404, {"error": f"Servable not found for request: Specific({name}, {version})"}
        signature_defs, saved_model = versions[version]
        if (self.command, route[3]) == ("GET", "/metadata"):
            signatures = {
                key: MessageToDict(definition, preserving_proto_field_name=True)
                for key, definition in signature_defs.items()
            }
            return 200, {
                "model_spec": {"name": name, "signature_name": "", "version": str(version)},
                "metadata": {"signature_def": {"signature_def": signatures}},
            }
        request = json.loads(body)
        specs = signature_defs[request["signature_name"]].inputs
        inputs = {
            key: tf.constant(values, specs[key].dtype) for key, values in request["inputs"].items()
        }
        row_count = len(next(iter(inputs.values())))
        if request["signature_name"] != "describe":
            if error_response := self.server.get_error_response(row_count):
                return error_response
            # Batching concatenates the rows of several requests, and splits the outputs.
            for key, other_rows in self.server.other_request.items():
                inputs[key] = tf.concat([inputs[key], other_rows], 0)
        try:
            tensors = saved_model.signatures[request["signature_name"]](**inputs)
        except tf.errors.InvalidArgumentError as error:
            return 400, {"error": error.message}
        outputs = {key: convert_to_json_list(tensor[:row_count]) for key, tensor in tensors.items()}
        return 200, {"outputs": outputs if len(outputs) > 1 else outputs.popitem()[1]}

    def log_message(self, *_):
        pass


def convert_to_json_list(tensor):
    values = tensor.numpy().tolist()
    return [value.decode() for value in values] if tensor.dtype == tf.string else values


def load_version(directory):
    (graph,) = SavedModel.FromString((directory / "saved_model.pb").read_bytes()).meta_graphs
    return dict(graph.signature_def), tf.saved_model.load(str(directory))


def find_free_port():
    with socket.socket() as port_socket:
        port_socket.bind(("127.0.0.1", 0))
        return port_socket.getsockname()[1]


@pytest.fixture(scope="module")
def model_directories(saved_models_directory, create_untrained_fit, tmp_path_factory):
    single_party = tmp_path_factory.mktemp("single_party")
    export(create_untrained_fit(nl.Network({"s": ["A"]}, outputs=3, settings=2)), single_party)
    names = ("elegant", "fritz", "kcbs", "triangle")
    return {name: saved_models_directory / name for name in names} | {"single_party": single_party}


@pytest.fixture(autouse=True)
def delays(monkeypatch):
    """The client's sleeps, recorded instead of performed."""
    delays = []
    clock = SimpleNamespace(monotonic=time.monotonic, sleep=delays.append)
    monkeypatch.setattr(client, "time", clock)
    return delays


@pytest.fixture(scope="module")
def mock_server(model_directories):
    with ThreadingHTTPServer(("127.0.0.1", 0), MockServingHandler) as server:
        server.paths = []
        server.get_error_response = lambda row_count: None
        server.other_request = {}
        server.models = {
            name: {1: load_version(directory / "1")}
            for name, directory in model_directories.items()
        }
        server.url = f"http://127.0.0.1:{server.server_port}/v1/models"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@contextmanager
def start_real_server(saved_models_directory, model_directories, temporary_directory):
    config = (saved_models_directory / "models.config").read_text()
    config = config.replace('"/models/', f'"{saved_models_directory}/')
    base_path = model_directories["single_party"]
    single_party = (
        f'config {{ name: "single_party" base_path: "{base_path}" model_platform: "tensorflow" }}'
    )
    path = temporary_directory / "models.config"
    path.write_text(config.replace("{", "{\n" + single_party, 1))
    port = find_free_port()
    flags = [f"--port={find_free_port()}", f"--rest_api_port={port}", f"--model_config_file={path}"]
    url = f"http://127.0.0.1:{port}/v1/models"
    with subprocess.Popen(["tensorflow_model_server", *flags]) as process:
        try:
            for _ in range(240):
                assert process.poll() is None, "the server has exited"
                try:
                    if all(
                        requests.get(f"{url}/{name}/metadata", timeout=5).ok
                        for name in model_directories
                    ):
                        break
                except requests.ConnectionError:
                    pass
                time.sleep(0.5)
            yield url
        finally:
            process.kill()


@pytest.fixture(scope="module", params=["mock", "tensorflow_model_server"])
def url(request, saved_models_directory, model_directories, tmp_path_factory):
    if request.param == "mock":
        yield request.getfixturevalue("mock_server").url
    elif shutil.which(request.param) is None:
        pytest.skip("tensorflow_model_server is not on PATH")
    else:
        with start_real_server(
            saved_models_directory, model_directories, tmp_path_factory.mktemp("server")
        ) as address:
            yield address


SOURCES = dict(
    zip(("alpha", "beta", "gamma"), np.random.default_rng(0).random((3, 25)), strict=True)
)
INPUTS = {
    "elegant": SOURCES,
    "fritz": SOURCES,
    "kcbs": cycle_data(5, 25).rows,
    "single_party": {"s": [0, 0.5, 1], "A_setting": [0, 1, 1]},
}


@pytest.mark.parametrize(
    ("name", "suffix"),
    [("elegant", ""), ("fritz", ":predict"), ("kcbs", "/versions/1"), ("single_party", "/")],
)
def test_remote_outputs_equal_local_outputs(url, model_directories, name, suffix):
    remote = load_model(f"{url}/{name}{suffix}", batch=10)(INPUTS[name])
    local = load_model(model_directories[name])(INPUTS[name])
    assert list(remote) == list(local)
    for output, values in local.items():
        np.testing.assert_allclose(remote[output], values, atol=2e-5)


def test_server_error_messages_are_reported(url):
    with pytest.raises(nl.InputError, match="404: Servable not found"):
        load_model(f"{url}/absent")
    with pytest.raises(nl.InputError, match=r"A_setting must lie.*row 1 fails.*from row 3"):
        load_model(f"{url}/single_party", batch=2)({"s": [0, 0, 0], "A_setting": [0, 0, 7]})


def test_predict_on_a_url_needs_no_tensorflow(url, cli, saved_models_directory, tmp_path):
    path = write_dataset(cycle_data(5, 4), tmp_path / "rows.csv")
    remote, local = (
        cli.run_json("predict", source, path)["rows"]
        for source in (f"{url}/kcbs", saved_models_directory / "kcbs")
    )
    assert remote == [pytest.approx(row, abs=2e-5) for row in local]
    assert "tensorflow" not in cli.list_imports("predict", f"{url}/kcbs", path)


def test_large_inputs_are_batched_and_pinned_to_one_version(mock_server):
    model = load_model(f"{mock_server.url}/kcbs", batch=10)
    mock_server.paths.clear()
    model(INPUTS["kcbs"])
    assert mock_server.paths[1:] == ["/v1/models/kcbs/versions/1:predict"] * 3


@pytest.mark.parametrize(
    ("status", "error", "expected_request_count"),
    [
        (400, "Task size 25 is larger than maximum input batch size 8", 1 + 4),
        (504, "Timed out waiting for notification", 1 + 9),
    ],
)
def test_requests_shrink_to_the_servers_limits(
    mock_server, model_directories, monkeypatch, status, error, expected_request_count
):
    monkeypatch.setattr(
        mock_server,
        "get_error_response",
        lambda row_count: row_count > 8 and (status, {"error": error}),
    )
    model = load_model(f"{mock_server.url}/elegant")
    mock_server.paths.clear()
    np.testing.assert_allclose(
        model(SOURCES)["A"], load_model(model_directories["elegant"])(SOURCES)["A"]
    )
    predict_paths = [path for path in mock_server.paths if path.endswith(":predict")]
    assert len(predict_paths) == expected_request_count
    assert all("/versions/1" in path for path in predict_paths)


def test_request_size_adapts_to_a_slow_server(mock_server, monkeypatch):
    request_sizes = []
    monkeypatch.setattr(mock_server, "get_error_response", request_sizes.append)
    # Each row takes 0.02 s, so all 2,000 would take the server 40 s.
    monkeypatch.setattr(client, "time", SimpleNamespace(monotonic=lambda: sum(request_sizes) / 50))
    load_model(f"{mock_server.url}/elegant")(dict.fromkeys(SOURCES, np.zeros(2000)))
    assert request_sizes == [1000, 250, 250, 250, 250]


@pytest.mark.parametrize(
    ("response", "expected_message"),
    [
        ((503, b"upstream is down"), "503: upstream is down"),
        ((504, {"error": "Timed out waiting for notification"}), "504: Timed out"),
        ((200, b"<html>"), "has no JSON"),
        ((200, {"outputs": [[0.5, 0.5, 0.0]]}), "has no outputs for every row"),
    ],
)
def test_invalid_response_raises_run_error(mock_server, monkeypatch, response, expected_message):
    model = load_model(f"{mock_server.url}/single_party")
    monkeypatch.setattr(mock_server, "get_error_response", lambda row_count: response)
    with pytest.raises(nl.RunError, match=expected_message):
        model(INPUTS["single_party"])


def test_unresponsive_or_closed_port_raises_run_error_without_the_password():
    with socket.socket() as server_socket:
        server_socket.bind(("127.0.0.1", 0))
        address = f"http://me:secret@127.0.0.1:{server_socket.getsockname()[1]}/v1/models/kcbs"
        with pytest.raises(nl.RunError, match="Cannot reach http://127") as exception_info:
            load_model(address, timeout=5)
        server_socket.listen()
        with pytest.raises(nl.RunError, match=r"did not answer within 0\.1 s"):
            load_model(address, timeout=0.1)
    assert "secret" not in str(exception_info.value)


def test_remote_columns_and_diagnostics_equal_local_ones(
    url, cli, saved_models_directory, tmp_path
):
    path = tmp_path / "rows.csv"
    path.write_text("e3,e1,e2\n0,0,0.9\n0.125,0.5,0.25\n")
    remote, local = (
        cli.run_json("predict", source, path)
        for source in (f"{url}/triangle", saved_models_directory / "triangle")
    )
    ghz, random_bits = remote["rows"]
    assert ghz["probability"] > 0.9 > 0.1 > random_bits["probability"]
    assert remote.pop("rows") == [pytest.approx(row, abs=2e-5) for row in local.pop("rows")]
    assert remote == local
    assert remote["converged"] and remote["max_rhat"] <= 1.05 and "not a proof" in remote["caveat"]


def test_named_columns_are_rejected_if_the_export_has_no_names(mock_server, monkeypatch, tmp_path):
    signature_defs, saved_model = mock_server.models["triangle"][1]
    released_signatures = {"serving_default": signature_defs["serving_default"]}
    monkeypatch.setitem(mock_server.models, "old", {1: (released_signatures, saved_model)})
    path = tmp_path / "rows.csv"
    path.write_text("e3,e1,e2\n0,0,0.9\n")
    with pytest.raises(nl.InputError, match="Export its run again, or remove the header"):
        nl.predict(f"{mock_server.url}/old", path)
    path.write_text("0,0.9,0\n")
    predictions = nl.predict(f"{mock_server.url}/old", path)
    assert predictions["probability"][0] > 0.9
    assert predictions.diagnostics["converged"] is None and "converged" in predictions.caveat


def test_batching_queue_timeout_retries_only_that_request(
    mock_server, model_directories, monkeypatch, delays
):
    request_sizes = []

    def reject_second_and_third_requests(row_count):
        request_sizes.append(row_count)
        return len(request_sizes) in (2, 3) and QUEUE_TIMEOUT

    monkeypatch.setattr(mock_server, "get_error_response", reject_second_and_third_requests)
    outputs = load_model(f"{mock_server.url}/elegant", batch=10)(SOURCES)
    np.testing.assert_allclose(outputs["A"], load_model(model_directories["elegant"])(SOURCES)["A"])
    assert request_sizes == [10, 10, 10, 10, 5]
    assert 0 < delays[0] < delays[1]


def test_persistent_overload_keeps_completed_rows(mock_server, model_directories, monkeypatch):
    monkeypatch.setattr(
        mock_server, "get_error_response", lambda row_count: row_count < 20 and QUEUE_TIMEOUT
    )
    with pytest.raises(PredictionFailed, match=r"429.*first 20 rows") as exception_info:
        load_model(f"{mock_server.url}/elegant", batch=20)(SOURCES)
    expected = load_model(model_directories["elegant"])(SOURCES)["A"][:20]
    np.testing.assert_allclose(exception_info.value.result["A"], expected)


@pytest.mark.parametrize("next_model_name", ["fritz", "kcbs"])
def test_version_change_during_a_call_resends_all_rows(
    mock_server, model_directories, monkeypatch, next_model_name
):
    monkeypatch.setitem(mock_server.models, "live", mock_server.models["elegant"])
    new_version = {2: mock_server.models[next_model_name][1]}
    monkeypatch.setattr(
        mock_server,
        "get_error_response",
        lambda row_count: mock_server.models.update(live=new_version),
    )
    model = load_model(f"{mock_server.url}/live", batch=10)
    if next_model_name == "kcbs":
        with pytest.raises(nl.RunError, match="version 2, which has other inputs"):
            model(SOURCES)
    else:
        np.testing.assert_allclose(
            model(SOURCES)["A"], load_model(model_directories["fritz"])(SOURCES)["A"]
        )


@pytest.mark.parametrize(
    ("name", "other_request"),
    [("single_party", {"s": [np.nan], "A_setting": [7]}), ("kcbs", {"behavior": [[np.nan] * 10]})],
)
def test_another_clients_invalid_row_in_the_batch_fails_no_row(
    mock_server, model_directories, monkeypatch, name, other_request
):
    monkeypatch.setattr(mock_server, "other_request", other_request)
    outputs = load_model(f"{mock_server.url}/{name}")(INPUTS[name])
    for key, expected in load_model(model_directories[name])(INPUTS[name]).items():
        np.testing.assert_allclose(outputs[key], expected, atol=2e-5)


def test_released_export_is_retried_after_a_failed_batch(mock_server, monkeypatch):
    directory = STORED / "0.2.0/exports/fit/1"
    monkeypatch.setitem(mock_server.models, "old", {1: load_version(directory)})
    responses = [(400, {"error": "assertion failed: [alpha must lie between 0 and 1]"})]
    monkeypatch.setattr(
        mock_server, "get_error_response", lambda row_count: responses and responses.pop()
    )
    outputs = load_model(f"{mock_server.url}/old")(SOURCES)
    np.testing.assert_allclose(outputs["A"], load_model(directory)(SOURCES)["A"])


def test_url_without_a_model_name_is_rejected(mock_server):
    with pytest.raises(nl.InputError, match="must look like"):
        load_model(mock_server.url)
