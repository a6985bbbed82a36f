"""A model's configuration and tokenizer, which are loaded only if the cache cannot answer.

Loading either imports transformers, which would be a third of a run that needs no weights.
"""

from dataclasses import astuple
from functools import cached_property, partial
from importlib.metadata import version
from typing import Any

from probegate.probes.models import loading
from probegate.probes.models.anatomy import Shape
from probegate.probes.models.locating import ModelFiles
from probegate.probes.store.memo import Memo
from probegate.probes.store.store import Store

_LIBRARIES = ("jinja2", "tokenizers")  # which transformers uses
_METHODS = (
    "apply_chat_template",
    "batch_decode",
    "decode",
    "get_added_vocab",
    "get_chat_template",
)
_VALUES = ("bos_token", "chat_template", "response_template", "unk_token", "unk_token_id")


class RememberedFiles:
    def __init__(self, files: ModelFiles, store: Store) -> None:
        self._files = files
        key = RememberedFiles._facts, files.settings_hashes(), *map(version, _LIBRARIES)
        # A model's own code could read anything.
        self.memo = Memo(None) if files.trust_remote_code else store.memo(*key)
        shape, quantised = self.memo.ask(["facts"], self._facts)
        self.shape, self.quantisation = Shape(*shape), loading.with_library_version(quantised)

    @cached_property
    def config(self) -> Any:
        return loading.load_config(self._files)

    @cached_property
    def tokenizer(self) -> Any:
        return loading.load_tokenizer(self._files)

    def _facts(self) -> tuple[Any, ...]:
        config, _ = self.config, self.tokenizer  # so that a fault in either is named at once
        return astuple(Shape.of(config)), loading.quantisation(config)


class RememberedTokenizer:
    """Stands in for the tokenizer. What it does not remember, it passes on."""

    def __init__(self, files: RememberedFiles) -> None:
        self._files = files

    def __call__(self, *args: Any, **keys: Any) -> Any:
        return self._call("__call__", *args, **keys)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in _METHODS:
            return partial(self._call, name)
        if name in _VALUES:
            return self._files.memo.ask([name], lambda: getattr(self._files.tokenizer, name, None))
        return getattr(self._files.tokenizer, name)

    def _call(self, method: str, /, *args: Any, **keys: Any) -> Any:
        def answer() -> Any:
            return getattr(self._files.tokenizer, method)(*args, **keys)

        return self._files.memo.ask([method, args, keys], answer)
