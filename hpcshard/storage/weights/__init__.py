"""The files of models: safetensors, their index, and the folders that hold them."""
