"""The formats that a config.json says its weights are in. In loading, the tensors themselves tell."""

import fnmatch
import re

from greenroom.spec.block_layout import FLOAT_BYTES
from greenroom.spec.errors import SetupError
from greenroom.spec.families.shared import Json, text_config
from greenroom.spec.quantization import parse_quantization

_SKIP_LISTS = ("modules_to_not_convert", "ignored_layers", "ignore")


class DeclaredFormats:
    def __init__(self, raw: Json, source: str) -> None:
        named = (each.get(key) for each in (raw, text_config(raw)) for key in ("dtype", "torch_dtype"))
        self.floats: str = next((name for name in named if str(name) in FLOAT_BYTES), None) or "bfloat16"
        self._experts = self._others = None
        if not (quantization := parse_quantization(raw, source)):
            return
        settings = raw.get("quantization_config") or raw["compression_config"]
        try:
            self._skipped = _skipped_layers(settings)
        except (re.error, TypeError, AttributeError) as error:
            raise SetupError(f"{source} has an unusable list of unquantised layers: {error}.") from None
        self._others = _code_format(quantization.method, settings)
        has_small_experts = quantization.method == "mxfp4" or (raw | settings).get("expert_dtype") == "fp4"
        self._experts = "mxfp4" if has_small_experts else self._others

    def of_layer(self, layer: str) -> str | None:
        """None if it is left in floats."""
        format = self._experts if ".experts." in layer else self._others
        is_table = layer.endswith(("embed_tokens", "embed", "head"))
        return format if format and not is_table and not self._skipped.match(layer) else None


def _code_format(method: str, settings: Json) -> str | None:
    if method == "gptq":
        return f"q{settings['bits']}_{int(not settings.get('sym', True))}"
    if method != "compressed-tensors":
        return {"awq": "q4_1", "fp8": "fp8"}.get(method)
    schemes = (group.get("weights") for group in settings.get("config_groups", {}).values())
    if (scheme := next(filter(None, schemes), None)) is None:
        return None
    bits = scheme.get("num_bits", 8)
    if scheme.get("type", "int") == "int":
        return f"q{bits}_{int(not scheme.get('symmetric', True))}"
    return "fp8" if bits == 8 else "nvfp4" if scheme.get("group_size") == 16 else "mxfp4"


def _skipped_layers(settings: Json) -> re.Pattern[str]:
    """Makers list regular expressions, after "re:" or "-:", or else parts of names, with any wildcards."""
    patterns = [entry.removeprefix("-:") for entry in settings.get("dynamic") or ()]
    for entry in (entry for key in _SKIP_LISTS for entry in settings.get(key) or ()):
        if entry.startswith("re:"):
            patterns.append(entry.removeprefix("re:"))
        else:
            part = fnmatch.translate(entry.replace("language_model.", "")).removesuffix(r"\Z")
            patterns.append(rf"(?:.*\.)?{part}(?:\.|$)")
    return re.compile("|".join(f"(?:{pattern})" for pattern in patterns) or "(?!)")
