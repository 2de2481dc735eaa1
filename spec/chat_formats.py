"""The names that --tool-call-parser and --reasoning-parser take, each with the formats that it means.

Of several formats, the first that the chat template shows is used, or else the last.
"""

TOOL_PARSERS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("hermes", "qwen", "qwen25", "granite4"), ("hermes",)),
    **dict.fromkeys(("llama3_json", "llama3"), ("llama3_json",)),
    "mistral": ("mistral_args", "mistral"),
    **dict.fromkeys(("qwen3_coder", "qwen3_xml"), ("qwen3_coder",)),
    "kimi_k2": ("kimi_k2",),
    "granite": ("granite",),
    "deepseek_v3": ("deepseek_v3",),
    "deepseek_v31": ("deepseek_v31",),
    **dict.fromkeys(("harmony", "openai", "gpt-oss"), ("harmony",)),
    "generic": ("generic",),
}
REASONING_PARSERS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("deepseek_r1", "deepseek_v3", "qwen3", "glm45"), ("think",)),
    "mistral": ("mistral",),
    **dict.fromkeys(("harmony", "openai_gptoss", "gpt-oss"), ("harmony",)),
    "none": (),
}
