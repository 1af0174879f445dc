"""The only module that uses the SDK below its documented surface. tests/plugins/comet pins each use.

The documented `Experiment` queues what it is given and never says what arrived. Its connection
sends one batch and raises unless the server accepts it, which is the proof that a relay needs.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from trainhooks import ConfigError

NO_TELEMETRY = {"COMET_ERROR_TRACKING_ENABLE": "false", "COMET_INTERNAL_REPORTING": "false"}
MESSAGES_FILE = "messages.json"
EXPERIMENT_FILE = "experiment.json"
MAX_BATCH = 1_000  # the most that the SDK puts in one request
_LONGEST_RETRY_AFTER_SECONDS = 60.0


class Point(NamedTuple):
    """One value of a metric or a param."""

    name: str
    value: Any
    step: int
    epoch: int
    milliseconds: int


class Asset(NamedTuple):
    """A file to upload, with the type and the query that the SDK's own `log_` methods give it."""

    id: str
    path: str
    upload_type: str
    query: dict[str, Any]
    metadata: dict[str, Any]
    milliseconds: int


class Refused(ConnectionError):
    """The server will never take this request."""


class NoAnswer(ConnectionError):
    """The server may or may not have acted on the request."""


def take_over_process() -> None:
    """For a helper process: the relay does the retrying and the reporting, so the SDK must not."""
    os.environ.update(NO_TELEMETRY | dict(os.environ))
    os.environ.update(COMET_HTTP_SESSION_RETRY_TOTAL="0", COMET_GET_OR_ADD_EXPERIMENT_RETRY_TOTAL="0")
    os.environ.update(COMET_DISABLE_AUTO_LOGGING="1", COMET_LOGGING_CONSOLE="CRITICAL")
    logging.getLogger("urllib3").setLevel(logging.CRITICAL)


@contextlib.contextmanager
def beside_other_experiments() -> Iterator[None]:
    """Starting an experiment ends the process's current one, so hide that one meanwhile."""
    from comet_ml import config

    current = config.get_global_experiment()
    config.set_global_experiment(None)
    try:
        yield
    finally:
        if current is not None and not current.ended:
            config.set_global_experiment(current)


class Server:
    """One experiment on Comet's server. Each method returns only if the server has accepted the request."""

    def __init__(self, api_key: str, experiment_key: str, timeout: float | None) -> None:
        from comet_ml import config
        from comet_ml.connection import connection_factory as factory

        try:
            # This also resolves a key that names its own server, or a secret manager.
            api_key = config.get_api_key(api_key, config.get_config())
        except ValueError:
            api_key = ""
        if not api_key:
            raise ConfigError("the API key is malformed: copy it again from your Comet account settings")
        self._api_key = api_key
        self._key = experiment_key
        self._connection = factory.get_rest_server_connection(
            api_key, experiment_key, default_timeout=timeout
        )
        self._rest = factory.get_rest_api_client("v2", api_key=api_key, check_version=False)

    def join(self, workspace: str | None, project_name: str | None) -> str:
        """Create the experiment unless it exists, and return its address."""
        from comet_ml import config, exceptions

        host = self._connection.server_hostname().rpartition("@")[2]
        bad_key = f"{host} refused the API key: check api_key, COMET_API_KEY or .comet.config"
        try:
            with self._request(refusal=bad_key):
                try:
                    answer = self._connection.add_run(project_name, workspace)
                except exceptions.ExperimentAlreadyUploaded:
                    answer = self._connection.get_run(self._key)
        except exceptions.InvalidAPIKey:
            raise ConfigError(bad_key) from None
        except exceptions.CometException as error:
            raise ConfigError(f"{host} refused the experiment: {error}") from None
        self._connection._low_level_http_client.default_timeout = config.get_config("comet.timeout.http")
        return f"{answer.focus_link or ''}{self._key}"

    def send_metrics(self, points: Sequence[Point]) -> None:
        with self._request():
            self._connection.log_metrics_batch(_batch([_metric_message(point) for point in points]))

    def send_params(self, points: Sequence[Point]) -> None:
        with self._request():
            self._connection.log_parameters_batch(_batch([_param_message(point) for point in points]))

    def send_asset(self, asset: Asset) -> None:
        from comet_ml import config, exceptions
        from comet_ml.config.config_api import get_check_tls_certificate
        from comet_ml.connection import connection_upload as upload
        from comet_ml.connection.http_session import get_cached_comet_http_session

        connection, settings = self._connection, config.get_config()
        query = {**upload.get_clientlib_params(self._key, connection.project_id), **asset.query}
        verify = get_check_tls_certificate(settings)
        with self._request():
            response = upload.send_file(
                connection.get_upload_url(asset.upload_type),
                asset.path,
                params={**query, "runId": connection.run_id},
                headers=upload.get_clientlib_headers(self._key) | upload.get_api_key_header(self._api_key),
                timeout=settings.get_int(None, "comet.timeout.file_upload"),
                session=get_cached_comet_http_session(retry=False, verify_tls=verify, api_key=self._api_key),
                metadata=asset.metadata,
            )
            # An asset's id comes from its event, so the server knows one that is sent again.
            if response.status_code != 200 and not upload.check_asset_was_already_uploaded(response):
                raise exceptions.CometRestApiException("POST", response)

    def has_metric(self, point: Point) -> bool:
        try:
            with self._request():
                stored = self._rest.get_experiment_metric(self._key, point.name)
        except NoAnswer:
            raise
        except ConnectionError:  # it cannot tell, and twice is better than never
            return False
        return any(
            (item.get("step"), item.get("timestamp")) == (point.step, point.milliseconds)
            for item in (stored or {}).get("metrics", ())
        )

    def send_other(self, name: str, value: object) -> None:
        with self._request():
            self._rest.log_experiment_other(self._key, name, value)

    def send_tags(self, tags: list[str]) -> None:
        with self._request():
            self._connection.add_tags(tags)

    def check_access(self) -> None:
        with self._request():
            self._rest.get_experiment_metadata(self._key)

    def beat(self) -> float:
        """Say that the run is alive, and return within how many seconds the server wants to hear it again."""
        with self._request():
            return float(self._connection.heartbeat()[0]) / 1000

    def send_state(self, *, alive: bool, error: str | None = None) -> None:
        connection = self._connection
        with self._request():
            connection.update_experiment_status(connection.run_id, connection.project_id, alive)
            self._rest.update_experiment_error_status(self._key, alive, error, has_crashed=error is not None)

    @contextlib.contextmanager
    def _request(self, refusal: str | None = None) -> Iterator[None]:
        """Turn the SDK's long errors into short ones."""
        from comet_ml.exceptions import CometRestApiException

        try:
            yield
        except CometRestApiException as error:
            status = error.response.status_code
            if refusal and status == 401:
                raise ConfigError(refusal) from None
            if status == 429:
                with contextlib.suppress(ValueError):
                    wait = float(error.response.headers.get("Retry-After-Custom", 0))
                    time.sleep(min(wait, _LONGEST_RETRY_AFTER_SECONDS))
            kind = Refused if status in (400, 413, 415, 422) else ConnectionError
            raise kind(f"the server answered {status}") from None
        except OSError as error:  # all of the HTTP library's errors
            raise NoAnswer(f"the server does not answer ({type(error).__name__})") from None


def metric_line(point: Point) -> bytes:
    """A line of an offline archive's messages file."""
    return _line(_metric_message(point))


def param_line(point: Point) -> bytes:
    return _line(_param_message(point))


def other_line(name: str, value: object) -> bytes:
    from comet_ml.messages import LogOtherMessage

    return _line(LogOtherMessage(name, value))


def asset_line(asset: Asset) -> bytes:
    """The archive holds the file under the asset's id."""
    payload = {
        "file_path": asset.id,
        "upload_type": asset.upload_type,
        "additional_params": asset.query,
        "metadata": asset.metadata,
        "clean": True,
        "local_timestamp": asset.milliseconds,
    }
    return json.dumps({"type": "file_upload", "payload": payload}).encode() + b"\n"


def write_experiment_file(directory: str, *, error: str | None, **fields: Any) -> None:
    from comet_ml.offline_utils import write_experiment_meta_file

    # With these settings, archives that share a key upload into one experiment.
    write_experiment_meta_file(
        directory,
        resume_strategy="get_or_create",
        user_provided_experiment_key=True,
        comet_start_sourced=True,
        customer_error_reported=error is not None,
        customer_error_message=error,
        **fields,
    )


def _metric_message(point: Point) -> Any:
    from comet_ml.messages import MetricMessage

    message = MetricMessage(timestamp=point.milliseconds)
    message.set_metric(point.name, point.value, point.step, point.epoch)
    return message


def _param_message(point: Point) -> Any:
    from comet_ml.messages import ParameterMessage

    message = ParameterMessage(timestamp=point.milliseconds)
    message.set_param(point.name, point.value, point.step, source="manual")
    return message


def _batch(messages: list[Any]) -> list[Any]:
    from comet_ml.batch_utils import MessageBatchItem

    return [MessageBatchItem(message) for message in messages]


def _line(message: Any) -> bytes:
    payload = {name: value for name, value in message.to_message_dict().items() if name != "message_id"}
    return json.dumps({"type": message.type, "payload": payload}).encode() + b"\n"
