"""LoRA adapters: which matrices take them, their slots, and the ops that apply them."""
