"""Turns tokens into text as they arrive."""

from collections.abc import Iterable, Sequence

from lm.text import Tokenizer


class TextStream:
    """Gives out only what is certain: whole characters, which cannot begin a stop string.

    With `spaced`, the prompt ends with a space that its tokens do not show.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: Iterable[int], spaced: bool, stop: Sequence[str]
    ):
        self.text = ""  # All that it has given out.
        self.tokens = 0  # How many it has read, which is none past a stop string.
        self.stopped = False
        self._decode, self._stop, self._spaced = tokenizer.decode, stop, spaced
        # Tokens are decoded after the last ones, since a space between two may belong to neither.
        self._before, self._pending = list(prompt), list[int]()
        self._held = ""

    def add(self, tokens: Iterable[int], final: bool) -> str:
        """The text that `tokens` make certain. After the `final` ones, nothing is held back."""
        certain = ""
        for token in tokens:
            if self.stopped:
                break
            self.tokens += 1
            self._pending.append(token)
            text = self._pending_text()
            if text and not text.endswith("\ufffd"):
                certain += self._release(text)
        if final and not self.stopped:
            certain += self._release(self._pending_text())
            certain, self._held = certain + self._held, ""
        self.text += certain
        return certain

    def _pending_text(self) -> str:
        return self._decode(self._before + self._pending)[len(self._decode(self._before)) :]

    def _release(self, text: str) -> str:
        text = self._held + (text.lstrip(" ") if self._spaced else text)
        self._before, self._pending, self._spaced = self._pending, [], False
        if found := [text.find(stop) for stop in self._stop if stop in text]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        begun = (n for stop in self._stop for n in range(len(stop)) if text.endswith(stop[:n]))
        certain = len(text) - max(begun, default=0)
        self._held = text[certain:]
        return text[:certain]
