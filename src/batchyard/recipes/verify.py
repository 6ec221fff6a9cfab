"""Who runs the jobs that prove a worker. Nothing of it reaches a node."""

from pydantic import Field

from batchyard.model.errors import InputError, unknown
from batchyard.model.recipe import Attributes, Yields, recipe
from batchyard.model.schema import Line
from batchyard.model.view import NodeView
from batchyard.recipes.users import UserName


class Settings(Attributes):
    account: UserName | None = Field(
        default=None, description="A user, local or of the directory. It is needed with an outside `/home`."
    )
    options: tuple[Line, ...] = Field(
        default=(), description="More words for the submit command, such as `--partition=trial` at an outside server."
    )


@recipe("verify", Settings)
def verify(node: NodeView, settings: Settings) -> Yields:
    node.require_same(node.cluster.head, "verify", ["account"])
    users = node.settings["users"].root
    if node.settings["home"].source and node.cluster.batch_system and not settings.account:
        raise InputError(
            "batchyard makes no home at an outside server, so name an account that has one there as verify.account.\n"
            "A job of that account proves each worker, and writes nothing to its home."
        )
    if settings.account and settings.account not in users and not node.settings["sssd"].servers:
        raise InputError(f"verify.account: {unknown('user', settings.account, users)}")
    return ()
