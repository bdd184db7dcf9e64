"""The configuration of the two sites' brokers. The one on the premises dials the cloud's, as a leaf node."""

import json
from collections.abc import Iterable, Mapping

from midspan.shared.link.credentials import AUTHORITY, CERTIFICATE, KEY
from midspan.shared.protocol.addresses import join_address
from midspan.shared.protocol.messages import Subjects

HEADING = "# `midspan init` rewrites this file. Paths are from its own folder."
_FILES = f'cert_file: "{CERTIFICATE}", key_file: "{KEY}", ca_file: "{AUTHORITY}", timeout: 10'


def premises_accounts(site: str) -> str:
    """The cloud's broker is not trusted to keep to any rule, so the leaf node is bound to an account of its own.

    `midspan up` knows a site's file by this text, and puts the same accounts, with logins, in its place.
    """
    subjects = Subjects(site)
    return f"""no_auth_user: premises
accounts {{
  # Jobs, replies, plans and the job store.
  PREMISES {{
    users: [{{user: premises}}]
    jetstream: enabled
    exports: [{{stream: "{subjects.up}.>", accounts: [SPAN]}}]
    imports: [{{stream: {{account: SPAN, subject: "{subjects.down}.>"}}}}]
  }}
  # All that the cloud can reach.
  SPAN {{
    exports: [{{stream: "{subjects.down}.>", accounts: [PREMISES]}}]
    imports: [{{stream: {{account: PREMISES, subject: "{subjects.up}.>"}}}}]
  }}
}}
"""


def for_premises(site: str, clouds: Iterable[tuple[str, int]]) -> str:
    remotes = "".join(
        f'\n    {{url: "tls://{join_address(*cloud)}", account: SPAN, tls: {{{_FILES}}}}}' for cloud in clouds
    )
    return f"""{HEADING}
# Start it with `midspan up` or `midspan broker`, which add the services' logins and an account for each caller.
host: 127.0.0.1
{premises_accounts(site)}leafnodes {{
  remotes: [{remotes}
  ]
}}
"""


def for_cloud(listen: tuple[str, int], password: str, users: Mapping[str, str]) -> str:
    """`users` has each site's name in its certificate. A site's leaf node gets that site's subjects alone."""
    sites = "".join(
        f'\n    {{user: "{user}", allowed_connection_types: [LEAFNODE], '
        f'permissions: {{publish: "{Subjects(site).up}.>", subscribe: "{Subjects(site).down}.>"}}}}'
        for site, user in users.items()
    )
    return f"""{HEADING}
host: 127.0.0.1
authorization {{
  timeout: 10
  users: [
    {{user: cloud, password: {json.dumps(password)}, allowed_connection_types: [STANDARD]}}{sites}
  ]
}}
leafnodes {{
  listen: "{join_address(*listen)}"
  no_advertise: true
  tls: {{{_FILES}, verify_and_map: true}}
}}
"""
