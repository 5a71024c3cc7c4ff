"""Keeps a job on the fake from sending its made-up weights and figures away, where no variable can."""

import functools
import re
import sys
from collections.abc import Callable
from typing import Any

_CHANGES_THE_HUB = re.compile(r"/api/(models|datasets|spaces|kernels|repos|buckets|collections|jobs)\b|/info/lfs/")
_ONLY_ASKS = re.compile(r"/paths-info\b")


def _refusal(what: str) -> str:
    return f"moonpool: {what} was refused, since a job on the fake GPU has only made-up values"


def skip_uploads(hub: Any) -> None:
    """A job goes on after these, as it would on a card. Trainer makes its repository before the first step."""

    def address(api: Any, repo_id: str) -> str:
        return f"{api.endpoint}/{repo_id if '/' in repo_id else 'nobody/' + repo_id}"

    def create_repo(api: Any, repo_id: str, **_: object) -> Any:
        return hub.RepoUrl(address(api, repo_id), endpoint=api.endpoint)

    def upload(api: Any, repo_id: str, *_: object, run_as_future: bool = False, **__: object) -> Any:
        print(_refusal(f"an upload to {repo_id}"), file=sys.stderr)
        commit = hub.CommitInfo.__new__(hub.CommitInfo, commit_url=address(api, repo_id) + "/commit/0")
        vars(commit).update(commit_url=str(commit), commit_message="", commit_description="", oid="0", pr_url=None)
        return api.run_as_future(lambda: commit) if run_as_future else commit

    replacements: dict[str, Callable[..., Any]] = {"create_repo": create_repo}
    replacements |= dict.fromkeys(("create_commit", "upload_file", "upload_folder", "upload_large_folder"), upload)
    for name, function in replacements.items():
        setattr(hub.HfApi, name, function)
        setattr(hub, name, getattr(hub.api, name))


def refuse_changes(http: Any) -> None:
    """Any other request that would change the hub, such as one that deletes a repository, is an error."""
    get_session = http.get_session

    def checked(send: Callable[..., Any], request: Any, **options: object) -> Any:
        url = str(request.url)
        writes = request.method not in ("GET", "HEAD") or "write-token" in url
        if writes and _CHANGES_THE_HUB.search(url) and not _ONLY_ASKS.search(url):
            raise PermissionError(_refusal(f"{request.method} {url}"))
        return send(request, **options)

    @functools.wraps(get_session)
    def get_checked_session() -> Any:
        session = get_session()
        if "send" not in vars(session):
            session.send = functools.partial(checked, session.send)
        return session

    http.get_session = get_checked_session


def disable_wandb(wandb: Any) -> None:
    """`mode="online"` outranks WANDB_MODE."""
    if init := getattr(wandb, "init", None):  # A folder of its logs can be imported too.
        wandb.init = functools.wraps(init)(lambda *words, **options: init(*words, **options | {"mode": "disabled"}))


def keep_mlflow_local(tracking: Any) -> None:
    """A server that the job names outranks MLFLOW_TRACKING_URI."""
    set_uri = tracking.set_tracking_uri

    def local(uri: object) -> object:
        return None if str(uri).startswith(("http", "databricks", "postgresql", "mysql", "mssql", "azureml")) else uri

    tracking.set_tracking_uri = lambda uri: set_uri(local(uri))
    tracking._resolve_tracking_uri = lambda tracking_uri=None: local(tracking_uri) or tracking.get_tracking_uri()
