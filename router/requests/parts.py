"""Builds the parts that every API shares. Only wiring takes them all: a handler is handed those that it names."""

from functools import partial

from lockstep.proto.settings import BUDGET_PAYLOADS, RouterSettings
from lockstep.router import limits
from lockstep.router.engine.fleet import Fleet
from lockstep.router.engine.replica import FleetInfo
from lockstep.router.observability.reporter import Reporter
from lockstep.router.recording.recorder import Recorder
from lockstep.router.requests.admission import Admission
from lockstep.router.requests.catalog import Catalog
from lockstep.router.requests.format_check import FormatCheck
from lockstep.router.requests.images import Images
from lockstep.router.requests.memory_budget import MemoryBudget
from lockstep.router.requests.pooler import Pooler
from lockstep.router.requests.prompts import Prompts
from lockstep.router.requests.proof import own_text
from lockstep.router.requests.starter import Starter
from lockstep.router.requests.streams import Streams
from lockstep.router.requests.turns import Turns
from lockstep.router.text.grammar.compiler import GrammarCompiler
from lockstep.router.text.loading import ModelText


class Parts:
    def __init__(
        self, settings: RouterSettings, text: ModelText, fleet: Fleet, info: FleetInfo, reporter: Reporter
    ) -> None:
        self.settings, self.info, self.text = settings, info, text
        images, identity = Images.of(settings, text), info.identity | text.identity
        self.catalog = Catalog(settings, fleet.loaded, images.identity(identity) if images else identity)
        kv_tokens = info.max_batch_total_tokens * settings.num_replicas
        base_bytes = max(limits.BUDGET_BYTES[info.device_type], BUDGET_PAYLOADS * settings.payload_limit)
        self.budget = MemoryBudget(base_bytes + limits.BUDGET_BYTES_PER_KV_TOKEN * kv_tokens)
        self.turns = Turns()
        self.prompts = Prompts(text.tokenizer, info, settings.validation_workers, images)
        self._grammars = GrammarCompiler(text.tokenizer, info.vocab_size, settings.helper_bytes)
        self.admission = Admission(settings, info, fleet, self.catalog)
        format_check = FormatCheck(self._grammars, text.tokenizer.eos_ids)
        queue_bytes = limits.BUDGET_BYTES[info.device_type] // 2
        self.recorder = Recorder(settings, partial(own_text, text.tokenizer), queue_bytes) if settings.record else None
        self.streams = Streams(fleet, self.admission, self.catalog, format_check, self.budget, reporter, self.recorder)
        self.starter = Starter(settings, self.admission, self.prompts, self._grammars, self.catalog, self.streams)
        self.pooler = Pooler(settings, text, fleet, self.admission, self.prompts, self.catalog, self.streams)

    def close(self) -> None:
        """Ends the worker threads and helper processes, once no API calls in any more."""
        self.prompts.close()
        self._grammars.close()
        if self.recorder:
            self.recorder.close()
