"""The last lines of each `--help`: an example, and what to do next."""

EXAMPLES = {
    "": "To try it, run `kvfence demo`. To put it in front of an engine, start with `kvfence init --upstream URL`.",
    "demo": "Example: `kvfence demo --upstream http://127.0.0.1:8000`. For tenants that last, use `kvfence init`.",
    "serve": "It needs a policy, which `kvfence init --upstream URL` writes. `kvfence check` tests the setup first.",
    "init": "Example: `kvfence init --upstream http://127.0.0.1:8000`. Then run `kvfence check` and `kvfence serve`.",
    "check": "Run it with the gateway's own variables. Once it finds no fault, run `kvfence serve`.",
    "status": "Start the gateway with that key and --admin-listen, then: `kvfence status --url http://127.0.0.1:8081`.",
    "erase": "Example: `kvfence erase tenant_a --url http://127.0.0.1:8081`. It keeps the tenant and its keys.",
    "probe": "Example: `kvfence probe --url http://127.0.0.1:8080 --key $KEY_A --other-key $KEY_B`.",
    "scan": "Example: `kvfence scan request.json`. To turn a rule off, list it under disabled_rules in the policy.",
    "calibrate": "Example: `kvfence calibrate pairs.csv`. Put the threshold that it recommends in cache_policy.",
    "key": "Example: `kvfence key new tenant_b`. A running gateway picks up each change by itself.",
    "key new": "Example: `kvfence key new tenant_b --name ci`. The tenant sends it as 'Authorization: Bearer KEY'.",
    "key list": "To remove a key, give its id to `kvfence key revoke`.",
    "key revoke": "`kvfence key list` shows the ids. If the key was stolen, also run `kvfence erase TENANT`.",
}
