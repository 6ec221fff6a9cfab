"""openstacksdk's connection, with our errors. Credentials are found where every OpenStack tool finds them.

Requests go through its proxies as plain REST: its resource layer may answer from a cache, or repeat a request.
"""

import html
import logging
import os
import random
import re
import time
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, Literal
from urllib.parse import parse_qs, urlsplit

import openstack
from keystoneauth1 import exceptions
from openstack.exceptions import ConfigException, SDKException
from openstack.warnings import OpenStackWarning

from batchyard.model.errors import BatchyardError, InputError
from batchyard.providers.cloud.things import LostReplyError, NoCredentialsError, QuotaError
from batchyard.providers.protocol import SiteUnreachableError
from batchyard.tasks import pause

Service = Literal["compute", "network", "image", "block-storage"]

_NAMES = {"compute": "Nova", "network": "Neutron", "image": "Glance", "block-storage": "Cinder"}
_VERSIONS = {"compute": "2.67"}  # the first that takes the type of a boot volume
_PATIENT_SECONDS = 120
_HICCUP_SECONDS = 1
_NO_ROOM = re.compile(
    r"quota exceeded|exceeds allowed|exceeded for quota|OverQuota|LimitExceeded|ExceedsAvailableQuota"
    r"|No valid host|No more IP addresses|maximum number of .* exceeded",
    re.IGNORECASE,
)
_RENEW = "Renew them in clouds.yaml or the OS_* variables"


class RefusalError(BatchyardError):
    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


def line(text: object) -> str:
    return " ".join(str(text).split())[:400]


def failure(text: str) -> BatchyardError:
    """For a cause that the cloud reports after it has accepted the request."""
    return (QuotaError if _NO_ROOM.search(text) else BatchyardError)(line(text))


def waits(seconds: float) -> Iterator[None]:
    """Ever rarer, since many may wait at once and clouds limit the rate."""
    end, delay = time.monotonic() + seconds, 0.1
    yield
    while time.monotonic() < end:
        pause(delay := min(delay * random.uniform(1.2, 1.8), 5))
        yield


def _cause(reply: Any) -> str:
    """Each service has its own wrapping, and Glance and proxies answer in HTML."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        body = reply.json()
        return line(re.sub(r"<br />", " ", (body if "message" in body else next(iter(body.values())))["message"]))
    return line(html.unescape(re.sub(r"(?s)<head>.*</head>|<[^>]*>", " ", reply.text)))


def _root(error: BaseException) -> str:
    while inner := error.__cause__ or error.__context__:
        error = inner
    return line(getattr(error, "strerror", None) or error)


@contextmanager
def _connecting(what: str) -> Iterator[None]:
    try:
        yield
    except exceptions.Unauthorized:
        raise SiteUnreachableError(f"Keystone does not take your credentials. {_RENEW}") from None
    except exceptions.NotFound as error:  # also for an application credential that is gone
        raise SiteUnreachableError(f"{what} says: {line(error)}. Look at auth_url and the credentials") from None
    except (exceptions.ClientException, SDKException) as error:
        if isinstance(error, exceptions.HttpError) and error.http_status == 429:
            raise RefusalError(429, f"{what} throttles you") from None
        cause = _root(error) if isinstance(error, exceptions.DiscoveryFailure | exceptions.ConnectionError) else error
        raise SiteUnreachableError(f"cannot reach {what}: {line(cause)}") from None


class Api:
    def __init__(self, cloud: str | None, region: str | None, seconds: float) -> None:
        self.cloud, self._region, self._seconds = cloud or os.environ.get("OS_CLOUD"), region, seconds

    @cached_property
    def _connection(self) -> Any:
        region: dict[str, Any] = {"region_name": self._region} if self._region else {}
        logging.getLogger("keystoneauth").addHandler(logging.NullHandler())  # or it prints what we go on to raise
        warnings.filterwarnings("ignore", category=OpenStackWarning)
        try:
            return openstack.connect(self.cloud, "batchyard", api_timeout=self._seconds, **region)
        except exceptions.MissingRequiredOptions:
            raise NoCredentialsError(
                'no OpenStack credentials were found. Name an entry of clouds.yaml with "cloud" or OS_CLOUD, '
                "or source your openrc file"
            ) from None
        except ConfigException as error:
            raise InputError(f"clouds.yaml or OS_*: {line(error)}") from None
        except Exception as error:  # YAML's own message would quote the line, which may hold a password
            raise InputError(f"clouds.yaml or OS_* cannot be used ({type(error).__name__})") from None

    def _access(self) -> Any:
        session = self._connection.session
        with _connecting(f"Keystone at {getattr(session.auth, 'auth_url', '')}"):
            try:
                access = session.auth.get_access(session) if hasattr(session.auth, "get_access") else None
            except Exception as error:
                if type(error) is not Exception:  # keystoneauth has no class for a login that lacks a part
                    raise
                raise InputError(f"the OpenStack credentials are not whole: {line(error)}. {_RENEW}") from None
        if not (access and access.project_id):
            raise InputError("the OpenStack credentials name no project. Set project_name or OS_PROJECT_NAME")
        return access

    @cached_property
    def _first_access(self) -> Any:
        for _ in waits(_PATIENT_SECONDS):
            with suppress(RefusalError):
                return self._access()
        return self._access()

    @property
    def project(self) -> str:
        return str(self._first_access.project_id)

    def identity(self) -> str:
        return f"{self._first_access.username} in the project {self._first_access.project_name}"

    def has(self, service: Service) -> bool:
        catalog, config = self._first_access.service_catalog, self._connection.config
        where = {"interface": config.get_interface(service), "region_name": config.get_region_name(service) or None}
        return bool(config.get_endpoint(service) or catalog.get_urls(service_type=service, **where))

    def _send(self, service: Service, method: str, path: str, *, makes: bool, **request: Any) -> Any:
        name = _NAMES[service]
        if not self.has(service):
            raise InputError(f'the cloud lists no {name} ({service}) for your project. Look at "region"')
        self._access()
        with _connecting(name):
            proxy = getattr(self._connection, service.replace("-", "_"))
            try:
                reply = proxy.request(
                    path,
                    method,
                    microversion=request.pop("microversion", _VERSIONS.get(service)),
                    timeout=(self._seconds, 6 * self._seconds),
                    connect_retries=0,
                    status_code_retries=0,
                    skip_cache=True,
                    **request,
                )
            except exceptions.ConnectionError as error:
                if makes and "Failed to establish" not in str(error):
                    raise LostReplyError(f"{name} did not answer {method} {path}: {_root(error)}") from None
                raise
        if reply.ok:
            try:
                return reply.json() if reply.content else {}
            except ValueError:
                raise SiteUnreachableError(f"{reply.url} does not answer as {name} does") from None
        status, said = reply.status_code, f"{name} refuses {method} {path}: {_cause(reply)} ({reply.status_code})"
        if status == 401:
            raise SiteUnreachableError(f"{name} does not take your credentials. {_RENEW}")
        if status != 429 and _NO_ROOM.search(reply.text):
            raise QuotaError(said)
        if status == 429 or (status in (413, 503) and "Retry-After" in reply.headers):
            after = reply.headers.get("Retry-After", "")
            pause(min(int(after), 30) if after.isdigit() else 0)
            raise RefusalError(429, said)
        if status >= 500:
            raise (LostReplyError if makes else SiteUnreachableError)(said)
        raise RefusalError(status, said)

    def __call__(
        self,
        service: Service,
        method: str,
        path: str,
        body: object = None,
        *,
        makes: bool = False,
        wait_out: str = "",
        gone: Collection[int] = (),
        **request: Any,
    ) -> Any:
        """A refusal that matches `wait_out` comes from a lag, so it is tried again. A status in `gone` gives None.

        What `makes` something is not sent twice, unless the cloud has refused it.
        """
        began, failed = time.monotonic(), None
        for _ in waits(float("inf")):
            try:
                return self._send(service, method, path, makes=makes, json=body, **request)
            except RefusalError as error:
                if error.status in gone:
                    break
                is_passing = error.status == 429 or (wait_out and re.search(wait_out, str(error)))
                if not is_passing or time.monotonic() - began >= _PATIENT_SECONDS:
                    raise
            except SiteUnreachableError as error:
                failed = failed or time.monotonic()
                # Keystone may lock an account after a few wrong passwords.
                if _RENEW in str(error) or time.monotonic() - min(failed, began + self._seconds / 2) >= _HICCUP_SECONDS:
                    raise
        return None

    def get(self, service: Service, path: str, key: str | None = None) -> Any:
        """None if there is no such thing."""
        found = self(service, "GET", path, gone=[404])
        return found[key] if found and key else found

    def all(self, service: Service, path: str, *, optional: bool = False, **query: object) -> list[Any]:
        """Only the marker of the next page's link is used: behind a proxy, its host is often wrong."""
        key = path.removesuffix("/detail").replace("-", "_")
        found: dict[str, Any] = {}
        marker, restarts = None, 3
        while True:
            # Another client may have deleted the marker meanwhile.
            stale: list[int] = [400, 404] if marker and restarts else []
            page = self(service, "GET", path, gone=stale or [404] * optional, params=query | {"marker": marker})
            if page is None and not stale:
                return []
            if page is None:
                found, marker, restarts = {}, None, restarts - 1
                continue
            found |= {each["id"]: each for each in page[key]}
            links = [link["href"] for link in page.get(f"{key}_links", ()) if link["rel"] == "next"]
            if not (following := page.get("next") or next(iter(links), None)):
                return list(found.values())
            marker = parse_qs(urlsplit(following).query)["marker"][0]

    def close(self) -> None:
        if "_connection" in vars(self):
            self._connection.session.session.close()
