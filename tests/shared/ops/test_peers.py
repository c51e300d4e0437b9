from tests.support import problem, web_server


def test_token_goes_to_the_listed_peers_and_nowhere_else(deployment):
    strangers, tokens = [], []

    def stranger(headers, _):
        strangers.append(headers)
        return 200, b"{}"

    def peer(headers, _):
        tokens.append(headers["Authorization"])
        answers = {"good": (200, b'{"a":1}'), "moved": (307, b"{}"), "strict": (401, b"{}")}
        return *answers.get(headers["request-path"].split("/")[1], (200, b"<html>")), ("Location", elsewhere)

    with web_server(stranger) as elsewhere, web_server(peer) as url:
        peers = {name: f"{url}/{name}" for name in ("good", "moved", "strict", "page")}
        deployment.environment["HTTP_PROXY"] = elsewhere
        [sender] = deployment.start("sender", console_peers=",".join(peers.values()))

        def ask(peer, path="status", **options):
            return sender.http.get(f"/ops/peer/{path}", params={"peer": peer}, **options)

        assert ask(peers["good"]).json() == {"a": 1}
        for name, cause in (("moved", "unreadable"), ("strict", "refused"), ("page", "unreadable")):
            assert problem(ask(peers[name]), 503)["type"] == f"/problems/peer-{cause}"
        problem(ask(elsewhere), 404)
        problem(ask(peers["good"], "peer/status"), 404)
        problem(ask(peers["good"], "%2e%2e/notebooks"), 404)
        problem(ask(peers["good"], headers={"Authorization": "Bearer wrong"}), 401)
    assert problem(ask(peers["good"]), 503)["type"] == "/problems/peer-silent"
    assert (tokens, strangers) == ([sender.http.headers["Authorization"]] * 4, [])
