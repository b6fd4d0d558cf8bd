"""As much of the Hugging Face hub's HTTP API as an upload uses, for one repository, on loopback."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from types import SimpleNamespace

from flask import Flask, abort, request
from werkzeug.serving import make_server

LARGE = 50_000  # the hub takes larger files through git-lfs


def _application(hub):
    app, objects = Flask(__name__), {}
    route = "/api/models/<org>/<name>"

    def head():
        return f"{len(hub.commits):040x}"

    def files_at(revision):
        return hub.branches.get(revision, hub.files)

    @app.before_request
    def log_in():
        if request.method == "POST" and request.headers.get("Authorization") != "Bearer test":
            abort(401)

    @app.post("/api/repos/create")
    def create():
        return {"url": f"{hub.url}/{request.json['organization']}/{request.json['name']}"}

    @app.post("/api/validate-yaml")
    def validate():
        return {}

    @app.get(route)
    @app.get(f"{route}/revision/<revision>")
    def info(org, name, revision=None):
        return {"id": f"{org}/{name}", "sha": head(), "private": False, "cardData": hub.card}

    @app.get(f"{route}/refs")
    def refs(**_):
        tags = [
            {"name": t, "ref": f"refs/tags/{t}", "targetCommit": c} for t, c in hub.tags.items()
        ]
        branches = [
            {"name": b, "ref": f"refs/heads/{b}", "targetCommit": "0"} for b in hub.branches
        ]
        return {"branches": branches, "converts": [], "tags": tags}

    @app.route(f"{route}/branch/<name_of_branch>", methods=["POST", "DELETE"])
    def branch(name_of_branch, **_):
        if request.method == "DELETE":
            del hub.branches[name_of_branch]
        elif name_of_branch in hub.branches:
            abort(409)
        else:
            hub.branches[name_of_branch] = dict(hub.files)
        return {}

    @app.get(f"{route}/tree/<revision>")
    def tree(**_):
        def entry(path, data):
            lfs = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 1}
            plain = {"type": "file", "path": path, "size": len(data), "oid": "0"}
            return plain | ({"lfs": lfs} if len(data) > LARGE else {})

        folders = {path.rpartition("/")[0] for path in hub.files} - {""}
        listed = [{"type": "directory", "path": path, "oid": "0"} for path in folders]
        return listed + [entry(*each) for each in hub.files.items()]

    @app.get("/<org>/<name>/resolve/<revision>/<path:path>")
    def resolve(path, **_):
        etag = hashlib.sha256(hub.files[path]).hexdigest()
        return hub.files[path], {"ETag": f'"{etag}"', "X-Repo-Commit": head()}

    @app.post(f"{route}/preupload/<revision>")
    def preupload(**_):
        modes = {
            f["path"]: "lfs" if f["size"] > LARGE else "regular" for f in request.json["files"]
        }
        return {
            "files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]
        }

    @app.post("/<org>/<name>.git/info/lfs/objects/batch")
    def batch(**_):
        wanted = request.get_json(force=True)["objects"]
        actions = ({"upload": {"href": f"{hub.url}/lfs/{each['oid']}"}} for each in wanted)
        return {"objects": [o | {"actions": a} for o, a in zip(wanted, actions, strict=True)]}

    @app.put("/lfs/<oid>")
    def put(oid):
        objects[oid] = request.get_data()
        return {}

    @app.post(f"{route}/commit/<revision>")
    def commit(org, name, revision):
        files = files_at(revision)
        for line in map(json.loads, request.get_data().splitlines()):
            match line["key"], line["value"]:
                case "header", value:
                    hub.commits.append(value["summary"])
                case "file", value:
                    files[value["path"]] = base64.b64decode(value["content"])
                case "lfsFile", value:
                    files[value["path"]] = objects[value["oid"]]
                case "deletedFile", value:
                    del files[value["path"]]
        hub.trees[head()] = dict(files)
        return {"commitUrl": f"{hub.url}/{org}/{name}/commit/{head()}", "commitOid": head()}

    @app.post(f"{route}/tag/<revision>")
    def tag(revision, **_):
        hub.tags[request.json["tag"]] = revision
        return {}

    return app


@contextmanager
def serving(home):
    """`env` points huggingface_hub at it, in a new process, and at nothing else.

    `files` are the main branch's, and `trees` has each commit's.
    """
    hub = SimpleNamespace(files={}, commits=[], tags={}, card={}, branches={}, trees={})
    server = make_server("127.0.0.1", 0, _application(hub), threaded=True)
    hub.url = f"http://127.0.0.1:{server.server_port}"
    hub.env = {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": home,
        "HF_TOKEN": "test",
        "HF_HUB_DISABLE_XET": 1,
        "HF_HUB_DISABLE_TELEMETRY": 1,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield hub
    finally:
        server.shutdown()
