"""Whether a request gets pseudonyms, and what makes them when it does."""

import logging
from collections.abc import Container, Sequence
from typing import TYPE_CHECKING

from midspan.services.scheduler.cluster.encoder_client import EncoderClient
from midspan.shared.config.settings import Settings
from midspan.shared.protocol.errors import MidspanError, invalid
from midspan.shared.protocol.jobs import Preview, PreviewRequest, Request
from midspan.shared.protocol.messages import is_local_site

if TYPE_CHECKING:
    from midspan.services.scheduler.pseudonyms.pseudonymiser import Pseudonymiser
    from midspan.services.scheduler.text.disguise import Disguise

log = logging.getLogger(__name__)


class PseudonymPolicy:
    """The finders' word lists take a second and 150 MB to load, so a cluster without pseudonyms never imports them."""

    def __init__(self, settings: Settings, encoder: EncoderClient, markers: Container[str]) -> None:
        self._markers = markers
        self._settings = settings
        self._encoder = encoder
        self._pseudonymiser: Pseudonymiser | None = None
        if settings.uses_pseudonyms:
            self._turn_on()
        elif settings.crosses_sites:
            log.warning("pseudonyms are off, so the cloud can recover every name and number that is sent")
        elif settings.always_hide:
            log.warning("--always-hide has no effect while pseudonyms are off")

    def _turn_on(self) -> None:
        from midspan.services.scheduler.pseudonyms.pseudonymiser import Pseudonymiser
        from midspan.services.scheduler.pseudonyms.replacing.secret import Secret

        secret = Secret.from_file(self._settings.pseudonym_secret_file)
        self._pseudonymiser = Pseudonymiser(self._settings, secret, self._encoder.tag, self._markers)
        self._pseudonymiser.warm_up()

    def hear_of_other_site(self) -> bool:
        """A worker's settings may show what the scheduler's own do not. Returns whether that turns pseudonyms on."""
        if self._pseudonymiser or self._settings.pseudonyms == "off":
            return False
        log.info("pseudonyms are on, since a worker's link may leave its machine")
        self._turn_on()
        return True

    @property
    def is_on(self) -> bool:
        return self._pseudonymiser is not None

    @property
    def problem(self) -> str | None:
        if self.is_on and not self._encoder.is_present:
            return "waiting for the encoder, which finds the names for pseudonyms"
        return None

    def applies_to(self, request: Request) -> bool:
        """Raises for a request that asks for what it cannot have."""
        if request.hide and request.pseudonyms is False:
            raise invalid("hide needs pseudonyms, which the request turns off", "hide")
        self._check_hide(request.hide)
        if not self.is_on:
            if request.pseudonyms:
                raise invalid("this cluster has no pseudonyms; start it with --pseudonyms on", "pseudonyms")
            return False
        if request.pseudonyms is False:
            if not self._settings.allow_opt_out:
                message = "a request may turn pseudonyms off only on a cluster with --allow-opt-out - at `$.pseudonyms`"
                raise MidspanError(message, "forbidden")
            return False
        if request.prompt_token_ids is not None:
            raise invalid("prompt_token_ids cannot get pseudonyms; send the prompt as text", "prompt_token_ids")
        return True

    def _check_hide(self, terms: Sequence[str] | None) -> None:
        """The local model hides the whole request from the cloud, and so needs no pseudonyms for these."""
        if not terms or is_local_site(self._settings.site):
            return
        if not self.is_on:
            raise invalid("hide needs pseudonyms, and this cluster has none; start it with --pseudonyms on", "hide")
        from midspan.services.scheduler.pseudonyms.finding.lists import RequestList

        RequestList(terms)  # A wrong term is refused now, before the job is queued or stored.

    async def disguise(self, request: Request) -> "Disguise":
        from midspan.services.scheduler.text.disguise import disguise

        return await disguise(request, self._current())

    async def preview(self, request: PreviewRequest, owner: str) -> Preview:
        self._check_hide(request.hide)
        if not self.is_on:
            return Preview(request.text, [])
        return await self._current().preview(request.text, request.hide or (), owner)

    def _current(self) -> "Pseudonymiser":
        assert self._pseudonymiser
        self._pseudonymiser.follow_model(self._encoder.model)
        return self._pseudonymiser
