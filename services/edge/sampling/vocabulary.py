"""The model's tokenizer as llguidance needs it, with one change: text is never read as a special token."""

from llguidance import LLTokenizer, TokenizerWrapper


def load_vocabulary(tokenizer_json: str, size: int, eos: list[int]) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_TextTokenizer(tokenizer_json, size, eos)), size, eos)


class _TextTokenizer:
    """llguidance tokenizes the text that a grammar forces, and fails if the tokens do not spell just that text."""

    def __init__(self, tokenizer_json: str, size: int, eos: list[int]) -> None:
        self._tokenizer = LLTokenizer(tokenizer_json, size, eos, slices=[])
        self.eos_token_id = eos[0]
        self.bos_token_id = None
        self.tokens = [self._tokenizer.decode_bytes([token]) for token in range(size)]
        # A token that ends the answer is special whatever tokenizer.json says, or forced text could end it.
        self._specials = {token for token in range(size) if self._tokenizer.is_special_token(token)} | set(eos)
        self.special_token_ids = sorted(self._specials)
        self._bytes = {text: token for token, text in enumerate(self.tokens) if len(text) == 1}

    def __call__(self, text: bytes | str) -> list[int]:
        text = text.encode() if isinstance(text, str) else text
        tokens = []
        for token in self._tokenizer.tokenize_bytes(text):
            if token in self._specials:
                tokens += self._tokenize_halves(self.tokens[token])
            else:
                tokens.append(token)
        if b"".join(self.tokens[token] for token in tokens) == text:
            return tokens
        # The tokenizer has normalised the text, or a special token has swallowed the space beside it.
        if len(text) > 1:
            return self._tokenize_halves(text, len(text) // 2)
        return [self._bytes[text]] if text in self._bytes else []

    def _tokenize_halves(self, text: bytes, cut: int = 1) -> list[int]:
        return self(text[:cut]) + self(text[cut:]) if len(text) > 1 else []
