"""A model that the user has loaded. It is run as it is, and left as it was."""

import copy
import uuid
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from probegate.probes.models import loading
from probegate.probes.models.anatomy import Anatomy, Shape
from probegate.probes.models.language_model import LanguageModel
from probegate.probes.models.locating import ModelFiles
from probegate.probes.models.rendering import Renderer
from probegate.probes.store.store import Store
from probegate.probes.study.schema import ModelSection


class GivenModel(LanguageModel):
    """No hash could see its hooks or its disabled adapters, so its results last for one run."""

    def __init__(self, section: ModelSection, model: Any, tokenizer: Any, *, store: Store) -> None:
        self.store, self.tokenizer, self.shape = (
            store.temporary(),
            tokenizer,
            Shape.of(model.config),
        )
        self.files = ModelFiles(section.name, Path(), None, section.trust_remote_code)
        self.renderer = Renderer(tokenizer, section, self.shape.context_length)
        self.dtype, self.device = str(model.dtype).removeprefix("torch."), Anatomy(model).device
        self.weights_id, self.file_hashes, self.fingerprint = "not hashed", {}, [uuid.uuid4().hex]
        self.config, self.device_map = copy.deepcopy(model.config), None
        self.quantisation = loading.with_library_version(loading.quantisation(model.config))
        self._placement = partial(loading.placement, section, self.device)
        self._load = lambda placement: model
        self._in_use = ExitStack()

    def load(self) -> Any:
        model = super().load()
        self._in_use.enter_context(Anatomy(model).evaluating())
        return model

    def release(self) -> None:
        self._in_use.close()
        super().release()
