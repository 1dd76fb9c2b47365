"""Files of token ids: Megatron's pair, llm.c's shards, NumPy's arrays and raw ones."""
