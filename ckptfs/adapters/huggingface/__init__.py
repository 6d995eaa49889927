"""safetensors files, and models that save_pretrained split into shards."""
