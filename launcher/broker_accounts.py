"""Who may do what on a broker that Midspan starts.

The scheduler, the edge, the encoder and the job store share a private account. All others reach it through imports
alone: the cloud has its streams, and the gateway and each caller have the job API.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

from midspan.shared.config.sites import SERVICES
from midspan.shared.protocol import jobs, stored
from midspan.shared.protocol.messages import Subjects, local_site

Passwords: TypeAlias = Mapping[str, str]

LOCAL = "LOCAL"
"""The private account of a cluster on one machine."""
PREMISES = "PREMISES"
"""The private account of a deployment's site. Each of the two has its own job store in a data folder."""
CALLOUT_USER = "callout"
USERS = *SERVICES, CALLOUT_USER
MAX_CALLERS = 512
"""Connected at once. Each account costs the broker a third of a millisecond at its start, and 30 kB."""
CALLER_ACCOUNTS = tuple(f"CALLER_{number}" for number in range(MAX_CALLERS))
NO_ROOM = "NO_ROOM"
"""It takes no connection, so a caller that is sent there is told of a limit, and not of a wrong key."""
MAX_REPLY_SILENCE = "24h"
"""For how long the broker keeps the route to a caller that has been sent nothing."""
AUTH_SECONDS = 10

STREAMED = jobs.GENERATE, jobs.ACK, jobs.EMBED, jobs.RERANK
ANSWERED_ONCE = (
    *(jobs.SUBMIT, jobs.RESULT, jobs.DELETE, jobs.CANCEL, jobs.STATUS),
    *(jobs.PREVIEW, jobs.TOKENIZE, jobs.DETOKENIZE, stored.STATES),
)
JOB_API = *STREAMED, *ANSWERED_ONCE
DOCTOR = "midspan.span.DOCTOR.>"
CALLER_PERMISSIONS = {
    "pub": {"allow": ["midspan.v1.*"]},
    # Nothing comes on these in a caller's account. Denying them tells a service that it lacks its credentials.
    "sub": {"deny": ["midspan.v1.*", "midspan.site.>", "midspan.span.>", "midspan.store.>"]},
}


def _user(name: str, passwords: Passwords, publish: list[str], subscribe: list[str]) -> dict[str, Any]:
    permissions = {"publish": [*publish, DOCTOR], "subscribe": [*subscribe, DOCTOR]}
    return {"user": name, "password": passwords[name], "permissions": permissions}


def accounts(private: str, site: str, passwords: Passwords, issuer: str) -> dict[str, Any]:
    """The broker's options. Only the subjects of `site`, which may be `*`, pass to and from the cloud."""
    subjects = Subjects(site)
    up = f"{subjects.up}.>"
    down = f"{subjects.down}.>"
    local = Subjects(local_site(site))
    edge = _user(
        "edge",
        passwords,
        # It passes on the heartbeat of a cloud that refuses its call.
        publish=[subjects.results, subjects.heartbeats("edge"), subjects.heartbeats("cloud"), up],
        subscribe=[subjects.to("edge"), subjects.link_keys("edge")],
    )
    edge["permissions"]["publish"] += [local.results, local.heartbeats("edge")]
    edge["permissions"]["subscribe"] += [local.to("edge"), local.link_keys("edge")]
    encoder = _user(
        "encoder",
        passwords,
        publish=[
            subjects.encoder_heartbeats,
            subjects.vision_heartbeats,
            subjects.image_replies("*"),
            subjects.retrieval_heartbeats,
        ],
        subscribe=[subjects.tags, subjects.images("*"), subjects.retrieval("*")],
    )
    encoder["permissions"]["allow_responses"] = {"max": 1, "expires": "1h"}
    exports: list[dict[str, Any]] = [{"stream": up, "accounts": ["SPAN"]}]
    for subject in JOB_API:
        kind = "stream" if subject in STREAMED else "singleton"
        exports.append({"service": subject, "response_type": kind, "response_threshold": MAX_REPLY_SILENCE})
    exports += [{"service": subject, "accounts": ["GATEWAY"]} for subject in stored.OF_THE_GATEWAY]
    storage = [{"service": {"account": private, "subject": subject}} for subject in stored.OF_THE_GATEWAY]
    job_api = [{"service": {"account": private, "subject": subject}} for subject in JOB_API]
    named = {
        private: {
            "users": [{"user": "scheduler", "password": passwords["scheduler"]}, edge, encoder],
            "jetstream": "enabled",
            "exports": exports,
            "imports": [{"stream": {"account": "SPAN", "subject": down}}],
        },
        "SPAN": {
            "users": [_user("cloud", passwords, publish=[down], subscribe=[up])],
            "exports": [{"stream": down, "accounts": [private]}],
            "imports": [{"stream": {"account": private, "subject": up}}],
        },
        "GATEWAY": {
            "users": [_user("gateway", passwords, publish=[*JOB_API, *stored.OF_THE_GATEWAY], subscribe=["_INBOX.>"])],
            "imports": job_api + storage,
        },
        "SYSTEM": {"users": [{"user": CALLOUT_USER, "password": passwords[CALLOUT_USER]}]},
        NO_ROOM: {"limits": {"max_connections": 0}},
    }
    limits = {"max_connections": 1, "max_subscriptions": -1, "max_payload": -1, "max_leafnodes": 0}
    # With `share`, the broker tells the scheduler the user name and the address of the connection behind each request.
    callers_job_api = [one | {"share": True} for one in job_api]
    callers = {name: {"imports": callers_job_api, "limits": limits} for name in CALLER_ACCOUNTS}
    callout = {"issuer": issuer, "account": "SYSTEM", "auth_users": list(USERS)}
    return {
        "accounts": named | callers,
        "system_account": "SYSTEM",
        "no_auth_user": "",
        "authorization": {"timeout": AUTH_SECONDS, "auth_callout": callout},
    }
