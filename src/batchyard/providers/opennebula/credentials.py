"""The address and the login, from where OpenNebula's own commands take them. No message may hold a secret."""

import os
import re
from pathlib import Path

from batchyard.model.sites.opennebula import checked_url
from batchyard.providers.cloud.things import NoCredentialsError
from batchyard.providers.protocol import SiteUnreachableError


def url_for(declared: str | None) -> str:
    if not (url := declared or os.environ.get("ONE_XMLRPC")):
        raise NoCredentialsError('OpenNebula\'s address is not known. Set ONE_XMLRPC, or "url" in the site file')
    try:
        return checked_url(url)
    except ValueError as error:
        raise SiteUnreachableError(f"{'url' if declared else 'ONE_XMLRPC'} {error}") from None


def auth_file() -> str:
    """For messages. ONE_AUTH's value is not shown, since people put the password itself there."""
    return "the file that ONE_AUTH names" if os.environ.get("ONE_AUTH") else "~/.one/one_auth"


def session() -> str:
    try:
        text = Path(os.environ.get("ONE_AUTH") or "~/.one/one_auth").expanduser().read_text("utf-8", "replace")
    except OSError as error:
        raise NoCredentialsError(f"cannot read {auth_file()}: {error.strerror}. It must hold USER:TOKEN") from None
    if not re.fullmatch(r"[^:\x00-\x1f]+:[^\x00-\x1f]+", text := text.strip("\r\n")):
        raise SiteUnreachableError(f"{auth_file()} must hold one line: USER:TOKEN")
    return text
