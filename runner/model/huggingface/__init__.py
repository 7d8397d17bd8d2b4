"""Models from transformers and peft. Neither library is imported unless the user's model comes from it."""
