"""Serves oidc-provider-mock on a free port, which it prints, until its input ends. Its argument lists the people."""

import json
import sys
import threading

import flask
import oidc_provider_mock
from werkzeug.serving import make_server

people = [oidc_provider_mock.User(sub=name, claims=claims) for name, claims in json.loads(sys.argv[1]).items()]
app, sent = oidc_provider_mock.app(require_nonce=True, user_claims=people), {}
# It checks a client's secret, but ignores PKCE, so a test reads here what it was given.
app.before_request(lambda: sent.update(flask.request.values.to_dict()))
app.add_url_rule("/sent", "sent", lambda: sent)
server = make_server("127.0.0.1", 0, app, threaded=True)
threading.Thread(target=server.serve_forever, daemon=True).start()
print(server.server_port, flush=True)
sys.stdin.read()
