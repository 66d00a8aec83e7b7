"""A client of TF Serving's REST API: https://www.tensorflow.org/tfx/serving/api_rest."""

import json
import math
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np
import requests

from tfnetlocal.core.errors import InputError, RunError, require_integer
from tfnetlocal.core.storage.run_directory import RUN_FORMAT
from tfnetlocal.core.types import JsonObject
from tfnetlocal.serving.export_format import (
    DEFAULT_SIGNATURE,
    PER_ROW_SIGNATURE,
    RECORD_INPUT,
    RECORD_SIGNATURE,
    ROW_ERROR_OUTPUT,
)
from tfnetlocal.serving.predictor import NamedArrays, Predictor, RowType, count_rows, slice_rows

DEFAULT_TIMEOUT = 60.0
DEFAULT_BATCH_SIZE = 10_000

_URL_PATTERN = re.compile(
    r"(?P<model_url>https?://[^?#]+/v1/models/[^/:?#]+)"
    r"(?P<version_path>/versions/\d+|/labels/[^/:?#]+)?(:predict|/metadata|/)?",
    re.IGNORECASE,
)
_CREDENTIALS_OR_QUERY_PATTERN = re.compile(r"(?<=//)[^/]*@|\?.*")
_DTYPES = {"DT_FLOAT": "float32", "DT_INT32": "int32"}
_MAX_ERROR_LENGTH = 2000
# Patterns in TF Serving's error messages.
_BATCH_LIMIT_PATTERN = re.compile(r"larger than maximum (?:input )?batch size (\d+)")
_TIMEOUT_PATTERN = re.compile(r"Timed out waiting for notification")
_BUSY_PATTERN = re.compile(r"waiting in batching queue|batch scheduling queue")
_FAILED_BATCH_PATTERN = re.compile(r"assertion failed|from different tasks have different shapes")


@dataclass(frozen=True)
class _RequestPolicy:
    """How requests are sized and retried.

    Attributes:
        initial_row_count: TF Serving aborts a request after 30 s, so a small first request
            measures its throughput. Later ones are sized to take `target_seconds`.
        shrink_factor: Divides the batch size when the server is overloaded.
        retry_delays: Seconds before each retry of a request that may have failed because of other
            clients' requests.
    """

    initial_row_count: int = 1000
    target_seconds: float = 5.0
    shrink_factor: int = 8
    max_shrink_count: int = 3
    max_version_change_count: int = 3
    retry_delays: tuple[float, ...] = (0.1, 0.2, 0.5, 1.0, 2.0, 4.0)
    max_failed_batch_retry_count: int = 3


_POLICY = _RequestPolicy()


class _ModelNotFoundError(InputError):
    """The server has no such model, or has unloaded that version of it."""


class RestPredictor(Predictor):
    """A model on a server.

    Args:
        url: `http://HOST:PORT/v1/models/NAME`, optionally with `/versions/N` or `/labels/LABEL`.
        timeout: Seconds to wait for a connection, and for the response to each request.
        batch_size: The maximum number of rows per request.
    """

    def __init__(
        self, url: str, *, timeout: float = DEFAULT_TIMEOUT, batch_size: int = DEFAULT_BATCH_SIZE
    ) -> None:
        # Messages use the redacted URL, so that they contain no password.
        self._redacted_url = _CREDENTIALS_OR_QUERY_PATTERN.sub("", url)
        url_match = _URL_PATTERN.fullmatch(url)
        if url_match is None:
            raise InputError(
                "A TF Serving URL must look like http://localhost:8501/v1/models/NAME, "
                f"but is {self._redacted_url}."
            )
        if not 0 < timeout < math.inf:
            raise InputError(f"timeout must be a positive number of seconds, but is {timeout!r}.")
        self._batch_size = require_integer("batch", batch_size, 1)
        self._model_url = url_match["model_url"]
        self._version_path = url_match["version_path"] or ""
        self._timeout = timeout
        self._session = requests.Session()
        self._version, signatures = self._fetch_metadata()
        super().__init__(*self._parse_types(signatures))
        self._signature_names = set(signatures)
        self.record = self._fetch_record(self._version, signatures)

    def _append_outputs(
        self, inputs: NamedArrays, row_count: int, batches: list[NamedArrays]
    ) -> None:
        """All rows go to one version: if the server unloads it, they all go to its successor."""
        self._follow_live_version()
        for change_count in range(_POLICY.max_version_change_count + 1):
            try:
                self._append_version_outputs(inputs, row_count, batches)
                return
            except _ModelNotFoundError as error:
                is_last_attempt = change_count == _POLICY.max_version_change_count
                if is_last_attempt or not self._wait_for_new_version():
                    raise RunError(str(error)) from None
                batches.clear()

    def _append_version_outputs(
        self, inputs: NamedArrays, row_count: int, batches: list[NamedArrays]
    ) -> None:
        """Send requests that stay within the server's limits on rows and on time."""
        target_seconds = min(_POLICY.target_seconds, self._timeout / 2)
        request_size = _POLICY.initial_row_count
        shrink_count = 0
        while (start := count_rows(*batches)) < row_count:
            request_size = min(request_size, self._batch_size, row_count - start)
            start_time = time.monotonic()
            try:
                batches.append(self._predict_batch(slice_rows(inputs, start, request_size)))
            except (InputError, RunError) as error:
                message = str(error)
                limit_match = _BATCH_LIMIT_PATTERN.search(message)
                is_overloaded = _TIMEOUT_PATTERN.search(message) or _BUSY_PATTERN.search(message)
                can_shrink = request_size > 1 and shrink_count < _POLICY.max_shrink_count
                if limit_match and 0 < int(limit_match[1]) < request_size:
                    self._batch_size = int(limit_match[1])
                elif is_overloaded and can_shrink:
                    self._batch_size = max(request_size // _POLICY.shrink_factor, 1)
                    shrink_count += 1
                else:
                    raise
                continue
            elapsed_seconds = max(time.monotonic() - start_time, 1e-3)
            request_size = math.ceil(request_size * target_seconds / elapsed_seconds)

    def _wait_for_new_version(self) -> bool:
        """Return whether another version becomes live. A server may unload the old one first."""
        if self._version_path.startswith("/versions"):
            return False
        for delay in (0, *_POLICY.retry_delays):
            time.sleep(delay)
            with suppress(_ModelNotFoundError):
                if self._follow_live_version():
                    return True
        return False

    def _follow_live_version(self) -> bool:
        """Adopt the version that the URL now names, and return whether it is a new one."""
        version, signatures = self._fetch_metadata()
        if version == self._version:
            return False
        record = self._fetch_record(version, signatures)
        has_same_types = self._parse_types(signatures) == (self.inputs, self.outputs)
        if not has_same_types or record.get("columns") != self.record.get("columns"):
            raise RunError(
                f"{self._redacted_url} changed to version {version}, which has other inputs or "
                "outputs. Load the model again."
            )
        self._version = version
        self._signature_names = set(signatures)
        self.record = record
        return True

    def _fetch_metadata(self) -> tuple[int, JsonObject]:
        """The live version, and its signatures by name."""
        metadata = self._request_json(f"{self._version_path}/metadata")
        with self._translate_parse_errors("model metadata"):
            signatures = metadata["metadata"]["signature_def"]["signature_def"]
            return int(metadata["model_spec"]["version"]), dict(signatures)

    def _parse_types(self, signatures: JsonObject) -> tuple[dict[str, RowType], dict[str, RowType]]:
        with self._translate_parse_errors(f"model with the signature {DEFAULT_SIGNATURE}"):
            signature = signatures[DEFAULT_SIGNATURE]
            return _parse_row_types(signature["inputs"]), _parse_row_types(signature["outputs"])

    def _fetch_record(self, version: int, signatures: JsonObject) -> JsonObject:
        """Empty for an export of tfnetlocal 0.2.0 or earlier."""
        if RECORD_SIGNATURE not in signatures:
            return {}
        body = {"signature_name": RECORD_SIGNATURE, "inputs": {RECORD_INPUT: [0]}}
        reply = self._request_json(f"/versions/{version}:predict", body)
        with self._translate_parse_errors("record"):
            record: JsonObject = json.loads(reply["outputs"][0])
            is_supported = record["format"] <= RUN_FORMAT
        if not is_supported:
            raise InputError(
                f"{self._redacted_url} has format {record['format']}; upgrade tfnetlocal."
            )
        return record

    def _predict_batch(self, inputs: NamedArrays) -> NamedArrays:
        is_per_row = PER_ROW_SIGNATURE in self._signature_names
        body = {
            "signature_name": PER_ROW_SIGNATURE if is_per_row else DEFAULT_SIGNATURE,
            "inputs": {name: values.tolist() for name, values in inputs.items()},
        }
        reply = self._request_json(f"/versions/{self._version}:predict", body)
        row_count = count_rows(inputs)
        with self._translate_parse_errors("outputs for every row"):
            outputs = reply["outputs"]
            if not isinstance(outputs, dict):  # TF Serving omits a single output's name.
                (name,) = self.outputs
                outputs = {name: outputs}
            row_errors = list(outputs[ROW_ERROR_OUTPUT]) if is_per_row else []
            arrays = {
                name: np.array(outputs[name], row_type.dtype).reshape(row_count, *row_type.shape)
                for name, row_type in self.outputs.items()
            }
        for row_number, error in enumerate(row_errors, 1):
            if error:
                raise InputError(f"{error}, but row {row_number} fails.")
        return arrays

    def _request_json(self, path: str, body: JsonObject | None = None) -> JsonObject:
        response = self._send_request(path, body)
        for retry_count, delay in enumerate(_POLICY.retry_delays):
            if not _is_transient(response, retry_count):
                break
            time.sleep(delay)
            response = self._send_request(path, body)
        if response.status_code != 200:
            status = response.status_code
            error_type = {400: InputError, 404: _ModelNotFoundError}.get(status, RunError)
            raise error_type(
                f"{self._redacted_url} answered {status}: {_get_error_message(response)}"
            )
        with self._translate_parse_errors("JSON"):
            reply: JsonObject = response.json()
        return reply

    def _send_request(self, path: str, body: JsonObject | None) -> requests.Response:
        try:
            return self._session.request(
                "GET" if body is None else "POST",
                self._model_url + path,
                json=body,
                timeout=self._timeout,
                allow_redirects=False,
            )
        except requests.Timeout:
            raise RunError(
                f"{self._redacted_url} did not answer within {self._timeout:g} s."
            ) from None
        except ValueError:
            raise InputError(f"{self._redacted_url} is not a valid URL.") from None
        except requests.RequestException as error:
            raise RunError(
                f"Cannot reach {self._redacted_url}: {_get_root_cause(error)}."
            ) from None

    @contextmanager
    def _translate_parse_errors(self, expected_content: str) -> Iterator[None]:
        """Convert an error in parsing a response to a `RunError` naming `expected_content`."""
        try:
            yield
        except LookupError, TypeError, ValueError, AttributeError:
            raise RunError(
                f"The response from {self._redacted_url} has no {expected_content}."
            ) from None


def _is_transient(response: requests.Response, retry_count: int) -> bool:
    """Whether the server was busy, or may have batched the request with an invalid one."""
    if response.status_code == 200:
        return False
    message = _get_error_message(response)
    if _FAILED_BATCH_PATTERN.search(message):
        return retry_count < _POLICY.max_failed_batch_retry_count
    return response.status_code == 429 or bool(_BUSY_PATTERN.search(message))


def _parse_row_types(tensors: JsonObject) -> dict[str, RowType]:
    return {
        name: RowType(
            _DTYPES.get(tensor["dtype"], tensor["dtype"]),
            tuple(int(axis["size"]) for axis in tensor["tensor_shape"].get("dim", [])[1:]),
        )
        for name, tensor in tensors.items()
    }


def _get_error_message(response: requests.Response) -> str:
    """The server's error message. A proxy in front of it may not return JSON."""
    try:
        text = str(response.json()["error"])
    except LookupError, TypeError, ValueError:
        text = response.text or response.reason
    return text.strip()[:_MAX_ERROR_LENGTH]


def _get_root_cause(error: BaseException) -> BaseException:
    return _get_root_cause(error.__context__) if error.__context__ else error
