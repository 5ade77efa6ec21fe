"""Language models, with replies as iterators."""

import queue
import sys
import threading
from collections.abc import Generator
from dataclasses import dataclass

from . import _native
from ._records import Progress, Reply
from ._types import Event, Prompt


@dataclass
class _Stop:
    """Set once a stream is closed, or its caller's event is."""

    cancel: Event | None
    closed: bool = False

    def is_set(self) -> bool:
        return self.closed or (self.cancel is not None and self.cancel.is_set())


class Model(_native.Model):
    """A language model on its devices, with a cache of the tokens that it has seen.

    `name` is a GGUF file, a folder in Hugging Face's layout, `org/name` or `org/name/file.gguf`;
    `lora` is an adapter's folder. `context` defaults to 4,096 tokens or the trained length, and
    `kv_types`, the dtypes of the cached keys and values, to f16. A step has at most `batch` tokens.
    """

    def stream(
        self,
        prompt: Prompt,
        *,
        raw: bool = False,
        max_tokens: int = 512,
        temperature: float = 0.0,
        top_k: int = 40,
        top_p: float = 0.95,
        seed: int | None = None,
        cancel: Event | None = None,
    ) -> Generator[str, None, Reply]:
        """As `generate`, but yields the answer's text as it comes.

        The model runs ahead of the reader, on a thread, until the reply ends or this is closed.
        """
        news: queue.SimpleQueue[Progress | Reply | BaseException] = queue.SimpleQueue()
        stop = _Stop(cancel)

        def work() -> None:
            try:
                reply = self.generate(
                    prompt,
                    raw=raw,
                    max_tokens=max_tokens,
                    temperature=temperature,
                    top_k=top_k,
                    top_p=top_p,
                    seed=seed,
                    progress=news.put,
                    cancel=stop,
                )
                news.put(reply)
            except BaseException as error:
                news.put(error)

        thread = threading.Thread(target=work, name="opdock.stream", daemon=True)
        thread.start()
        try:
            while isinstance(item := news.get(), Progress):
                if item.stage == "reply" and item.text:
                    yield item.text
            if isinstance(item, BaseException):
                raise item
            return item
        finally:
            stop.closed = True
            # At exit a daemon thread never ends, and the collector may close this on any thread.
            if not sys.is_finalizing() and thread is not threading.current_thread():
                thread.join()
