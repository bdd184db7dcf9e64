"""A request's own list of what to hide."""

import asyncio
import random

import pytest
from pseudonyms import by_no_model, pseudonymiser

from midspan import MidspanError
from midspan.services.scheduler.cluster.pseudonym_policy import PseudonymPolicy
from midspan.services.scheduler.pseudonyms.finding import lists
from midspan.services.scheduler.store.records import fingerprint_of
from midspan.services.scheduler.text.disguise import disguise
from midspan.shared.config.settings import Settings
from midspan.shared.protocol.jobs import PreviewRequest, Request
from midspan.shared.split.local_model import local_settings

TEXT = "the blue heron deal, or BLUE-HERON, is worth 48210 pounds in the café under a blue sky"


def preview(using, text, hide=()):
    return asyncio.run(using.preview(text, hide))


def test_terms_are_matched_as_the_operators_are_alone_or_beside_those(tmp_path, monkeypatch):
    monkeypatch.setattr(lists, "SETTLE_SECONDS", 0)
    chooser = random.Random(0)
    words = ["blue", "heron", "Café", "merger", "48210", "falcon", "diabetes", "zürich"]
    bare = pseudonymiser(by_no_model)
    for trial in range(20):
        text = "".join(chooser.choice(words) + chooser.choice([" ", ", ", "-", " and "]) for _ in range(14))
        terms = [" ".join(chooser.sample(words, chooser.randint(1, 2))).upper() for _ in range(6)]
        whole, half = tmp_path / f"whole{trial}", tmp_path / f"half{trial}"
        whole.write_text("\n".join(terms))
        half.write_text("\n".join(terms[:3]))
        expected = preview(pseudonymiser(by_no_model, always_hide=whole), text)
        assert preview(bare, text, terms) == expected
        assert preview(pseudonymiser(by_no_model, always_hide=half), text, terms[3:]) == expected


def test_a_term_is_hidden_as_previewed_and_restored_in_its_own_request_alone(tmp_path):
    (tmp_path / "keep").write_text("Blue Heron")
    using = pseudonymiser(by_no_model, never_hide=tmp_path / "keep")
    hide = ["Blue Heron", "cafe", "48,210"]
    result = asyncio.run(disguise(Request(prompt=TEXT, hide=hide), using))
    sent = result.request.prompt
    assert sent == preview(using, TEXT, hide).text and result.counts == {"listed": 4}
    assert not any(word in sent.lower() for word in ("heron", "café", "48210")) and sent.endswith("a blue sky")
    assert result.restorer.restored(sent) == TEXT
    assert asyncio.run(disguise(Request(prompt=TEXT), using)).request.prompt == preview(using, TEXT).text == TEXT


def test_terms_are_refused_without_pseudonyms_unless_the_model_is_the_local_one():
    settings = Settings(pseudonyms="off", local_model="small")
    policy = PseudonymPolicy(settings, None, ())
    request = Request(prompt=TEXT, hide=["heron"])
    with pytest.raises(MidspanError, match=r"this cluster has none.*\$\.hide"):
        policy.applies_to(request)
    with pytest.raises(MidspanError, match=r"this cluster has none.*\$\.hide"):
        asyncio.run(policy.preview(PreviewRequest(TEXT, ["heron"]), ""))
    assert not policy.applies_to(Request(prompt=TEXT, hide=[]))
    assert not PseudonymPolicy(local_settings(settings), None, ()).applies_to(request)


def test_a_stored_request_without_terms_keeps_its_fingerprint():
    stored_before = "13d6982769359f6daecb67c86af0ddf1"
    assert fingerprint_of(Request(prompt="Ask Okafor", max_tokens=3)) == stored_before
    assert fingerprint_of(Request(prompt="Ask Okafor", max_tokens=3, hide=["Ask"])) != stored_before
