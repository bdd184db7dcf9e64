"""A site's certificates, as TLS contexts, and what is wrong with one in plain words."""

import ssl
from pathlib import Path

from midspan.shared.protocol.errors import MidspanError

AUTHORITY, CERTIFICATE, KEY, REVOKED = FILES = "ca.pem", "certificate.pem", "key.pem", "revoked.pem"

_FOREIGN = "was not issued by this deployment's authority"
# By OpenSSL's X509_V_ERR codes, for the end that checks.
_FOUND = {
    **dict.fromkeys((2, 7, 18, 19, 20, 21), _FOREIGN),
    9: "is not valid yet",
    10: "has expired",
    23: "has been revoked",
    26: "is meant for the other side of the link",
    **dict.fromkeys((62, 64), "is for another host"),
}
# By the alert that the end that checks sends back.
_TOLD = {
    "UNKNOWN_CA": "was not issued by the authority that it trusts",
    "CERTIFICATE_EXPIRED": "has expired",
    "CERTIFICATE_REVOKED": "has been revoked",
    "CERTIFICATE_REQUIRED": "is missing",
    "UNSUPPORTED_CERTIFICATE": "is meant for the other side of the link",
    "BAD_CERTIFICATE": "is not valid yet, or is for another host",
}


class Credentials:
    """The files are read again when they change, so a new certificate or revocation needs no restart."""

    def __init__(self, folder: Path | None, listens: bool) -> None:
        if not folder:
            raise MidspanError("--link tls needs --certificates, a folder that `midspan init` wrote")
        self._folder = folder
        self._listens = listens
        self._stamp: object = None
        try:
            self.refresh()
        except OSError as error:
            raise MidspanError(str(error)) from None

    def refresh(self) -> bool:
        """Whether they have changed. Raises OSError if they cannot be used, and keeps the last that could."""
        paths = [self._folder / name for name in FILES]
        for path in paths:
            if not path.is_file():
                raise OSError(f"{path} is missing")
        if (stamp := [path.read_bytes() for path in paths]) == self._stamp:
            return False
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if self._listens else ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version, context.verify_mode = ssl.TLSVersion.TLSv1_3, ssl.CERT_REQUIRED
        context.verify_flags |= ssl.VERIFY_CRL_CHECK_LEAF | ssl.VERIFY_X509_STRICT
        if self._listens:
            context.num_tickets = 0  # A resumed session would not be checked for revocation.
        authority, certificate, key, revoked = paths
        for path in (authority, revoked, certificate):
            try:
                context.load_cert_chain(path, key, b"") if path == certificate else context.load_verify_locations(path)
            except ssl.SSLError as error:
                what = f"{path} with its {KEY}" if path == certificate else path
                raise OSError(f"cannot use {what}: {_words(error.reason or 'it is not PEM')}") from None
        if context.cert_store_stats()["crl"] != 1:
            raise OSError(f"{revoked} holds no list of revoked certificates")
        self.context, self._stamp = context, stamp
        return True


def explain(error: BaseException, peer: str) -> str:
    """Why a connection with the `peer` failed."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"the {peer}'s certificate {_FOUND.get(error.verify_code) or f'is refused: {error.verify_message}'}"
    if isinstance(error, ssl.SSLError) and (reason := getattr(error, "reason", None)):
        if reason == "PEER_DID_NOT_RETURN_A_CERTIFICATE":
            return f"the {peer}'s certificate is missing"
        told = _TOLD.get(reason.partition("_ALERT_")[2])
        return f"the {peer} says that our certificate {told}" if told else f"TLS failed: {_words(reason)}"
    return "it timed out" if isinstance(error, TimeoutError) else str(getattr(error, "strerror", None) or error)


def _words(reason: str) -> str:
    return reason.lower().replace("_", " ")
