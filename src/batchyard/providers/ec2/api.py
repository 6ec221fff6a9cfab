"""boto3's clients, with our errors. Credentials are found where every AWS tool finds them."""

import random
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import boto3
from botocore import exceptions
from botocore.config import Config
from botocore.parsers import ResponseParserError

from batchyard.model.errors import BatchyardError, InputError
from batchyard.providers.cloud.things import LostReplyError, NoCredentialsError, QuotaError
from batchyard.providers.protocol import SiteUnreachableError
from batchyard.tasks import pause

_PATIENT_SECONDS = 120
_HICCUP_SECONDS = 1
_THROTTLED = ("RequestLimitExceeded", "Throttling", "ThrottlingException", "SlowDown", "TooManyRequestsException")
_CREDENTIALS = (
    *("AuthFailure", "ExpiredToken", "RequestExpired", "InvalidClientTokenId", "InvalidAccessKeyId", "InvalidToken"),
    *("SignatureDoesNotMatch", "UnrecognizedClientException", "ExpiredTokenException"),
)
_RENEW = "Renew them, as with: aws sso login"


class RefusalError(BatchyardError):
    def __init__(self, code: str, text: str) -> None:
        super().__init__(text)
        self.code = code


def _is_about_room(code: str) -> bool:
    return code.endswith(("LimitExceeded", "CountExceeded")) or code.startswith(("Insufficient", "SpotMaxPrice"))


@contextmanager
def _translated(operation: str, *, makes: bool) -> Iterator[None]:
    lost = LostReplyError if makes else SiteUnreachableError
    try:
        yield
    except exceptions.ClientError as error:
        code, text = (error.response.get("Error", {}).get(key, "") for key in ("Code", "Message"))
        said = f"AWS refuses {operation}: {' '.join(text.split())[:300]} ({code})"
        if code in _CREDENTIALS:
            raise SiteUnreachableError(f"AWS does not take your credentials ({code}). {_RENEW}") from None
        if code not in _THROTTLED and _is_about_room(code):
            raise QuotaError(said) from None
        if code not in _THROTTLED and error.response["ResponseMetadata"].get("HTTPStatusCode", 0) >= 500:
            raise lost(said) from None
        raise RefusalError(code, said) from None
    except exceptions.NoCredentialsError:
        raise NoCredentialsError("no AWS credentials were found. Set AWS_PROFILE, or run: aws configure") from None
    except (exceptions.ProfileNotFound, exceptions.ParamValidationError, exceptions.NoRegionError) as error:
        raise InputError(" ".join(str(error).split())) from None
    except exceptions.HTTPClientError as error:
        raise lost(f"AWS did not finish its answer to {operation}: {error}") from None
    except ResponseParserError:
        raise lost(f"the answer to {operation} is not one of AWS's; look at the region and any proxy") from None
    except exceptions.BotoCoreError as error:
        raise SiteUnreachableError(f"cannot reach AWS: {' '.join(str(error).split())}") from None


class Api:
    def __init__(self, region: str | None, profile: str | None, seconds: float) -> None:
        self._region, self._profile, self._seconds = region, profile, seconds
        self._clients: dict[str, Any] = {}

    @cached_property
    def _session(self) -> Any:
        with _translated("a session", makes=False):
            return boto3.Session(region_name=self._region, profile_name=self._profile)

    @property
    def region(self) -> str | None:
        return self._session.region_name  # type: ignore[no-any-return]

    def _client(self, service: str) -> Any:
        if service not in self._clients:
            # We try again ourselves: botocore would also repeat a request that makes something.
            retries = {"mode": "standard", "total_max_attempts": 1}
            config = Config(connect_timeout=self._seconds, read_timeout=6 * self._seconds, retries=retries)
            self._clients[service] = self._session.client(service, config=config)
        return self._clients[service]

    def __call__(
        self,
        service: str,
        operation: str,
        *,
        wait_out: Collection[str] = (),
        gone: Collection[str] = (),
        **request: Any,
    ) -> Any:
        """A refusal with a code in `wait_out` comes from a lag, so it is tried again. One in `gone` gives None."""
        makes = operation.startswith(("create_", "run_", "allocate_")) and operation != "create_tags"
        began, delay = time.monotonic(), 0.2
        while True:
            try:
                with _translated(operation, makes=makes):
                    return getattr(self._client(service), operation)(**request)
            except RefusalError as error:
                if error.code in gone:
                    return None
                patience = _PATIENT_SECONDS if error.code in (*_THROTTLED, *wait_out) else 0
                if time.monotonic() - began >= patience:
                    raise
            except SiteUnreachableError:
                if time.monotonic() - began >= _HICCUP_SECONDS:
                    raise
            pause(delay := min(delay * random.uniform(1, 2.5), 10))

    def all(self, service: str, operation: str, key: str, **request: Any) -> list[Any]:
        """A page may be empty and still not be the last."""
        tokens = ("ContinuationToken", "NextContinuationToken") if service == "s3" else ("NextToken", "NextToken")
        found: list[Any] = []
        while True:
            page = self(service, operation, **request) or {}
            found += page.get(key, [])
            if not (token := page.get(tokens[1])):
                return found
            request[tokens[0]] = token
