"""The `model_type`s that are served, and why others are not."""

from collections.abc import Callable

from lockstep.shard.model.families import bert, gemma, glm, gpt, granite, latent, lfm, llama, mamba, qwen, qwen4
from lockstep.shard.model.families.reading import Config
from lockstep.shard.model.spec import ModelSpec

# A family's function has the name of its type.
_READERS: list[Callable[[Config], ModelSpec]] = [
    *(llama.llama, llama.mistral, llama.ministral3, llama.mixtral, llama.smollm3),
    *(granite.granite, granite.granitemoe, granite.granitemoeshared, granite.granitemoehybrid),
    *(llama.olmo2, llama.olmo3, llama.phi3, llama.glm4, llama.gpt_oss, llama.cohere, llama.cohere2),
    *(qwen.qwen2, qwen.qwen2_moe, qwen.qwen3, qwen.qwen3_moe, qwen.qwen3_5, qwen.qwen3_5_moe, qwen.qwen3_next),
    *(qwen.qwen3_vl, qwen.qwen3_vl_moe, glm.glm4_moe),
    *(lfm.lfm2, lfm.lfm2_moe, lfm.lfm3),
    *(latent.deepseek_v2, latent.deepseek_v3, latent.glm4_moe_lite, latent.mistral4),
    *(latent.axk1, latent.youtu, latent.minicpm3),
    *(qwen4.qwen4, qwen4.qwen4_moe),
    *(mamba.bamba, mamba.nemotron_h),
    *(gemma.gemma, gemma.gemma2, gemma.gemma3, gemma.gemma4, gemma.gemma4_unified),
    *(
        gpt.gpt2,
        gpt.gpt_bigcode,
        gpt.opt,
        gpt.gptj,
        gpt.starcoder2,
        gpt.gpt_neox,
        gpt.phi,
        gpt.falcon,
        gpt.bloom,
        gpt.mpt,
    ),
]
FAMILIES = {reader.__name__: reader for reader in _READERS}
FAMILIES |= {"ministral": llama.mistral, "qwen2_vl": qwen.qwen2_vl, "qwen2_5_vl": qwen.qwen2_vl}
FAMILIES |= {"sarvam_mla": latent.deepseek_v3, "kimi_k2": latent.deepseek_v3}
ALIASES = {"kimi_k2": "deepseek_v3"}  # transformers knows these only by another type's name
FAMILIES |= {"qwen4_exp": qwen4.qwen4_moe}
ENCODERS = {
    reader.__name__: reader for reader in (bert.bert, bert.roberta, bert.mpnet, bert.distilbert, bert.modernbert)
}
ENCODERS |= {"xlm-roberta": bert.roberta, "camembert": bert.roberta}

# These were published with the language model's keys at the top of the config, and are saved with a `text_config`.
ONCE_FLAT = ("qwen2_vl", "qwen2_5_vl")
# The types that wrap a language model, and the type of their `text_config` if it names none.
MULTIMODAL = {"mistral3": "mistral", "idefics3": "llama", "smolvlm": "llama", "kimi_k25": "deepseek_v3"} | {
    name: f"{name}_text"
    for name in ("gemma3", "gemma4", "gemma4_unified", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe", *ONCE_FLAT)
}
MULTIMODAL |= {"lfm2_vl": "lfm2", "lfm3_vl": "lfm3"}
MULTIMODAL |= {name: f"{name}_text" for name in ("qwen4", "qwen4_moe", "qwen4_exp")}

# Why a type is refused, by a pattern that matches it or one of its config's keys.
REFUSALS = {
    "deepseek_v(32|4)|glm_moe_dsa|axk2|(glm5_next|hy_v4|mistral_large4|dots3_note).*": "has DeepSeek's sparse indexer",
    "kimi_linear|bailing_hybrid": "has linear attention beside its latent attention",
    "longcat_flash": "has double layers with a shortcut through the experts",
    "kv_lora_rank": "has latent attention in layers of its own design",
    ".*mamba.*|jamba|zamba2?|falcon_h1": "has Mamba layers in another form",
    "llama4.*": "is Llama 4, with chunked attention",
    "is_encoder_decoder|.*berta?|.*bert_.*|electra|deberta.*|m?t5|m?bart|whisper": "has another kind of encoder",
    "vision_config": "reads images",
}
