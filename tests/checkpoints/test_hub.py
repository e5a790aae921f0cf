"""Models by name, through the real client, from a stand-in for the Hub on this machine."""

import hashlib
import http.server
import json
import threading
import time

import huggingface_hub.constants
import pytest

import jaxattn
from jaxattn.checkpoints.hugging_face.checkpoint import HubError, Pretrained
from jaxattn.checkpoints.loading import find_source
from jaxattn.errors import InputError
from tests.evaluation.subjects import checkpoint


class Hub(http.server.BaseHTTPRequestHandler):
    """It has `owner/model`, and gives the status and error code that a test puts in the server's `failures`."""

    def do_HEAD(self):
        repository, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        file = self.server.folder / name
        if repository != "owner/model":
            status, code = 404, "RepoNotFound"
        elif revision not in ("main", "v1"):
            status, code = 404, "RevisionNotFound"
        else:
            status, code = self.server.failures.get(name) or ((200, "") if file.is_file() else (404, "EntryNotFound"))
        body = file.read_bytes() if status == 200 else b""
        self.send_response(status)
        headers = {"X-Repo-Commit": "a" * 40, "ETag": hashlib.sha1(body).hexdigest(), "X-Error-Code": code}
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        return body

    def do_GET(self):
        if self.path != "/api/models/owner/model" or "list" in self.server.failures:
            self.wfile.write(self.do_HEAD())
            return
        paths = [path.relative_to(self.server.folder) for path in self.server.folder.rglob("*.*")]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"id": "owner/model", "siblings": [{"rfilename": str(x)} for x in paths]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.failures = checkpoint(tmp_path / "served", "mistral"), {}
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(time, "sleep", lambda seconds: None)  # the client waits between its tries
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_name_goes_to_the_hub_unless_it_looks_like_a_path(hub, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert jaxattn.load("owner/model", revision="v1").config.spans[0][1] == 5
    with pytest.raises(HubError, match=r"owner/other: there is no such folder, and the Hugging Face Hub .*404"):
        jaxattn.load("owner/other")
    with pytest.raises(HubError, match=r"^owner/model: the Hugging Face Hub .*Revision Not Found"):
        jaxattn.load("owner/model", revision="v2")
    (tmp_path / "owner" / "modal").mkdir(parents=True)
    with pytest.raises(InputError, match="the nearest is 'owner/modal'"):
        jaxattn.load("owner/model")


def test_a_model_in_the_cache_is_asked_for_only_by_its_config(hub, monkeypatch):
    jaxattn.load("owner/model")
    asked, answer = [], Hub.do_HEAD
    monkeypatch.setattr(Hub, "do_HEAD", lambda request: asked.append(request.path) or answer(request))
    jaxattn.load("owner/model")
    present = [path for path in asked if (hub.folder / path.rpartition("/")[2]).exists()]
    assert present == ["/owner/model/resolve/main/config.json"]


def test_a_model_has_the_same_digest_on_the_hub_as_in_a_folder(hub):
    assert Pretrained("owner/model").weights_digest() == Pretrained(hub.folder).weights_digest()


def test_a_model_that_we_refuse_is_no_failure_of_the_hub(hub):
    (hub.folder / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(InputError, match="model_type='bert'") as refusal:
        jaxattn.load("owner/model")
    assert not isinstance(refusal.value, HubError)


def test_an_outage_is_not_taken_for_a_missing_file(hub):
    hub.failures["generation_config.json"] = 500, ""
    with pytest.raises(HubError, match=r"no generation_config\.json: .*500"):
        jaxattn.load("owner/model").generate("it")


def test_a_gated_model_gets_the_hubs_own_cause(hub):
    hub.failures["config.json"] = 401, "GatedRepo"
    with pytest.raises(HubError, match=r"^owner/model: the Hugging Face Hub gave no config\.json: 401 .*gated repo"):
        jaxattn.load("owner/model")


@pytest.mark.parametrize("code", ["EntryNotFound", ""], ids=["the Hub", "a mirror"])
def test_a_model_may_lack_the_optional_files(hub, code):
    optional = "model.safetensors", "generation_config.json", "tokenizer_config.json", "chat_template.jinja"
    hub.failures = dict.fromkeys([*optional, "list"], (404, code))
    source = find_source("owner/model")
    assert list(source.text_files()) == ["config.json", "tokenizer.json"]
    assert source.load().tokenizer.encode("ab") == [6, 7]


def test_named_chat_templates_are_fetched_too(hub):
    name = "additional_chat_templates/tool_use.jinja"
    (hub.folder / name).parent.mkdir()
    (hub.folder / name).write_text("{{ tools }}")
    assert Pretrained("owner/model").text_files()[name].read_text() == "{{ tools }}"
