"""The names that --tool-call-parser and --reasoning-parser take, each with the format that it means."""

TOOL_PARSERS = {
    name: name for name in ("hermes", "llama3_json", "mistral", "granite", "deepseek_v3", "generic")
}
REASONING_PARSERS = dict.fromkeys(("deepseek_r1", "qwen3"), "think")
