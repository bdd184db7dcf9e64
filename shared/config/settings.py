"""Every group of settings in one flat object, with the rules that involve two groups."""

from pathlib import Path
from typing import Self

from pydantic import model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from midspan.shared.config.access import AccessSettings
from midspan.shared.config.backend import BackendSettings
from midspan.shared.config.broker import BrokerSettings
from midspan.shared.config.cache import CacheSettings
from midspan.shared.config.client import ClientSettings
from midspan.shared.config.cloud import CloudSettings
from midspan.shared.config.debugging import DebuggingSettings
from midspan.shared.config.group import Group
from midspan.shared.config.http import ANY_MODEL_NAME, HttpSettings
from midspan.shared.config.images import ImageSettings
from midspan.shared.config.link import EmulationSettings, LinkSettings
from midspan.shared.config.model import ModelSettings
from midspan.shared.config.parallel import ParallelSettings
from midspan.shared.config.premises import PremisesSettings
from midspan.shared.config.pseudonyms import PseudonymSettings
from midspan.shared.config.scheduling import SchedulingSettings
from midspan.shared.config.sites import SERVICES, SiteSettings
from midspan.shared.config.speculation import SpeculationSettings
from midspan.shared.config.tracing import TracingSettings
from midspan.shared.host.folders import data_home
from midspan.shared.protocol.addresses import is_loopback, with_parameter
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.protocol.messages import ACCELERATOR_STEP_TOKENS


def check_chunk_fits(chunk_tokens: int | None, step_tokens: int, error: type[Exception] = MidspanError) -> None:
    if chunk_tokens and chunk_tokens > step_tokens:
        raise error(f"--chunk-tokens cannot be {chunk_tokens}: must not exceed --step-tokens, {step_tokens}")


class Settings(
    ModelSettings,
    PremisesSettings,
    BackendSettings,
    CacheSettings,
    ParallelSettings,
    SchedulingSettings,
    SpeculationSettings,
    LinkSettings,
    EmulationSettings,
    SiteSettings,
    CloudSettings,
    BrokerSettings,
    ClientSettings,
    HttpSettings,
    AccessSettings,
    PseudonymSettings,
    ImageSettings,
    TracingSettings,
    DebuggingSettings,
    BaseSettings,
):
    """A setting that is not given as an argument comes from its MIDSPAN_* variable, or else has its default."""

    model_config = SettingsConfigDict(env_prefix="MIDSPAN_", env_ignore_empty=True, frozen=True)

    @model_validator(mode="after")
    def _check_chunk_fits_a_step(self) -> Self:
        check_chunk_fits(self.chunk_tokens, self.given_step_tokens or ACCELERATOR_STEP_TOKENS, ValueError)
        return self

    @model_validator(mode="after")
    def _check_model_names(self) -> Self:
        """A name must say where its text goes."""
        if self.local_model and ANY_MODEL_NAME in self.model_aliases:
            raise ValueError("beside --local-model, --served-model-name * would send a misspelt name to the cloud")
        taken = self.served_names(self.model)
        for name in filter(None, [*self.retrieval_models.values(), self.local_name]):
            if name in taken:
                remedy = "; give the local one another with --local-model-name" if name == self.local_name else ""
                raise ValueError(f"two models have the name {name!r}{remedy}")
            taken.append(name)
        return self

    @property
    def client_url(self) -> str:
        """Where a caller of the job API connects. It may hold the key, and only Midspan's own clients read that."""
        return with_parameter(self.broker_url, "api_key", self.api_key) if self.api_key else self.broker_url

    @property
    def crosses_sites(self) -> bool:
        """Whether hidden states may leave this machine. The collectives go beyond loopback only by permission."""
        if self.unsplit:
            return False
        stays_here = self.link_host is not None and is_loopback(self.link_host)
        link_leaves = self.allows_unauthenticated("link") and not stays_here
        return self.link == "tls" or link_leaves or (self.hosts > 1 and self.allows_unauthenticated("ranks"))

    @property
    def uses_pseudonyms(self) -> bool:
        return self.pseudonyms == "on" or (self.pseudonyms == "auto" and self.crosses_sites)

    @property
    def services_to_start(self) -> list[str]:
        """Those that `up` runs on this machine, in order."""
        wanted = set(self.services.split(","))
        if self.host_index:  # A host other than the first only follows the cloud's leader.
            wanted &= {"cloud"}
        elif self.unsplit:
            wanted.discard("cloud")
        if "scheduler" in wanted:
            needs_encoder = self.uses_pseudonyms or self.retrieval_models
            wanted = wanted | {"encoder"} if needs_encoder else wanted - {"encoder"}
        return [name for name in SERVICES if name in wanted]

    @property
    def pseudonym_secret_file(self) -> Path:
        return self.pseudonym_secret or (self.data_dir or data_home()) / "pseudonym-secret.json"

    def as_environment(self) -> dict[str, str]:
        """For a child process. Unlike flags, variables keep a broker's password out of the process list."""
        values = self.model_dump(exclude_none=True)
        if not self.given_step_tokens:
            del values["step_tokens"]
        values["edge_layers"] = "{},{}".format(*self.edge_layers)
        return {f"MIDSPAN_{name.upper()}": str(value) for name, value in values.items()}


GROUPS = [base for base in Settings.__bases__ if issubclass(base, Group)]
"""In the order of --help and the reference."""
