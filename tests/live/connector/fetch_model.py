"""Downloads the checks' model (270 MB, Apache-2.0), and prints its folder."""

from huggingface_hub import snapshot_download

print(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.txt", "model.safetensors"]))
